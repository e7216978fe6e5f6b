"""Watch a run's metrics: when to evaluate, and whether the goal has been reached."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lagrad.errors import BadInput, RunFailed, cause_of
from lagrad.runtime.evaluation import Evaluator, Snapshot
from lagrad.runtime.journal import Journal
from lagrad.runtime.loop import Coordinator
from lagrad.workers.task import is_finite

Goal = Callable[[dict[str, Any]], str | None]
"""Sees each row of metrics, and ends the run by returning the reason."""

UNASKED_SHARE = 0.05
"""Evaluations that only fill a folder's curves get this share of the time, their snapshots included.

The promise is a tenth. The rest is for what no timer here sees: the caches and cores that they take.
"""

UNASKED_SECONDS = 0.1  # they may always take this much, so that a short run has its curves too

CHEAP_SECONDS = 2.0  # the curves of a run that could afford none still begin at its start, if it costs less
_PACKAGE = f"{Path(__file__).parents[1]}/"


class Monitor:
    """The first snapshot that meets the goal is the run's output, however far the loop has got by then."""

    def __init__(
        self, evaluator: Evaluator, journal: Journal, every: int, goal: Goal | None, optional: bool
    ) -> None:
        self.evaluator = evaluator
        self.every = every
        self.rows: list[dict[str, Any]] = []
        self.reached: Snapshot | None = None
        self.reason: str | None = None
        self.failure: RunFailed | None = None  # of an evaluation or the goal; it ends the run
        self._journal = journal
        self._goal = goal
        self._optional = optional
        self._began = time.monotonic()
        self._copy_seconds = 0.0
        self._spent_before = 0.0  # until the latest snapshot
        self._spare: Tensor | None = None  # new memory would cost several times the copy
        self._postponed: Snapshot | None = None  # the first, until the run can afford it

    def observe(self, coordinator: Coordinator) -> None:
        if self.reached or self.failure or coordinator.ledger.steps <= self._last["step"]:
            return
        began, spent = time.monotonic(), self._copy_seconds + self.evaluator.seconds
        allowance = max(UNASKED_SECONDS, UNASKED_SHARE * (began - self._began))
        # The next is taken to cost what the last one did.
        cost = spent - self._spent_before if self.evaluator.seconds else self.evaluator.expected_seconds
        if self._optional and (self.evaluator.busy or spent + cost > allowance):
            if self._last["step"] < 0:
                self._postponed = self._snapshot(coordinator)
            return
        snapshot, self._postponed = self._postponed or self._snapshot(coordinator), None
        self._spent_before = spent
        self._copy_seconds += time.monotonic() - began
        self.evaluator.submit(snapshot)

    def poll(self, wait: bool = False) -> None:
        for snapshot in self.evaluator.finished(wait):
            self._record(snapshot)
            if self.reached or self.failure:
                self.evaluator.discard()
            elif self._optional:
                self._spare = snapshot.x

    def final(self, coordinator: Coordinator, earlier: Snapshot | None = None) -> Snapshot:
        """Evaluate the run's output: the snapshot that met the goal, or `earlier`, or the last state."""
        if self._postponed and self.evaluator.expected_seconds < CHEAP_SECONDS:
            self.evaluator.submit(self._postponed)
        self.poll(wait=True)
        if self.reached:
            return self.reached
        snapshot = self.evaluator.evaluate(self._snapshot(coordinator))
        self._record(snapshot)
        return self.evaluator.evaluate(earlier) if earlier and not self.reached else snapshot

    def state(self) -> dict[str, Any]:
        """It holds the snapshots that are still to be evaluated, so a checkpoint does not wait for them."""
        self.poll()
        waiting = self.evaluator.waiting
        return {
            "evaluations": len(self.rows),
            "last": self._last,
            "reached": self.reached,
            "waiting": waiting,
            "postponed": self._postponed,
        }

    def restore(self, state: dict[str, Any] | None) -> None:
        self.evaluator.discard()
        # The rows of an earlier process are in the folder. Some checkpoints of format 1 hold them too.
        count = state.get("evaluations", len(state.get("rows", ()))) if state else 0
        self.rows = self.rows[:count] if count <= len(self.rows) else self._journal.recorded_metrics(count)
        self._last: dict[str, Any] = state["last"] if state else {"step": -1, "loss_sum": 0.0, "losses": 0}
        self.reached = self.reason = self._postponed = None
        if state and state.get("postponed"):
            self._postponed = Snapshot(*state["postponed"])
        if state and state["reached"]:
            self._judge(Snapshot(*state["reached"]))  # a resumed run may have another goal
        for snapshot in state["waiting"] if state else ():
            self.evaluator.submit(Snapshot(*snapshot))

    def _snapshot(self, coordinator: Coordinator) -> Snapshot:
        ledger, last = coordinator.ledger, self._last
        losses = ledger.losses - last["losses"]
        batch_loss = (ledger.loss_sum - last["loss_sum"]) / losses if losses else None
        self._last = {"step": ledger.steps, "loss_sum": ledger.loss_sum, "losses": ledger.losses}
        row = {**ledger.position(), "batch_loss": batch_loss}
        x, spare, self._spare = coordinator.output(), self._spare, None
        if spare is None or (spare.dtype, spare.device) != (x.dtype, x.device):
            spare = torch.empty_like(x)
        return Snapshot(spare.copy_(x), coordinator.buffers, row, ledger.begun)

    def _record(self, snapshot: Snapshot) -> None:
        if snapshot.error:
            self._fail("the evaluation", snapshot, snapshot.error)
            return
        self.rows.append(snapshot.row)
        self._journal.metrics(snapshot.row)
        self._judge(snapshot)

    def _judge(self, snapshot: Snapshot) -> None:
        try:
            reason = self._goal(dict(snapshot.row)) if self._goal and not self.failure else None
        except Exception as error:
            self._fail("the callback", snapshot, error)
            return
        if reason and is_finite(snapshot.x):  # NaN has an accuracy too
            self.reached, self.reason = snapshot, reason

    def _fail(self, what: str, snapshot: Snapshot, error: Exception) -> None:
        if isinstance(error, BadInput) and not snapshot.row["step"]:
            raise error
        if self.failure:
            return
        caller = error.__traceback__  # `cause_of` names a line in the file that the first frame called
        while caller and caller.tb_next and caller.tb_next.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            caller = caller.tb_next
        cause = cause_of(error.with_traceback(caller))
        self.failure = RunFailed(f"{what} failed at step {snapshot.row['step']}: {cause}")
        self.failure.__cause__ = error
