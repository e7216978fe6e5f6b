"""The ordinary session, for machines that come and go."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lagrad.algos.base import Algorithm, Result, State, Task, Verdict
from lagrad.launch.attach.roster import Memories, Roster
from lagrad.runtime.divergence import LastFinite
from lagrad.runtime.evaluation import Snapshot
from lagrad.runtime.loop import Coordinator
from lagrad.runtime.session import Session
from lagrad.runtime.supervisor import Course
from lagrad.schedulers import Async, Program, Slot
from lagrad.workers.task import is_finite
from lagrad.workers.tree import Packed, pack, unpack

_LONG_AGO = -(2**62)


@dataclass
class Rounds(Session):
    """Ends when every rank has left or one has asked for it. Checkpoints hold up no rank."""

    transport: Roster

    def __post_init__(self) -> None:
        super().__post_init__()
        absent, scheduler = self.transport.absent, self.plan.setting.scheduler
        self.plan = replace(self.plan, algorithm=_IdleWhenAbsent(self.plan.algorithm, absent))
        self.transport.on_metrics, self.transport.on_loss = self._record, self._mourn
        if isinstance(scheduler, Async):
            self.program = functools.partial(_passing_over, scheduler, absent)
        self._kept = LastFinite()

    @property
    def free(self) -> bool:
        """No round is abandoned at `steps`: its rank has used up those batches, and finishes it anyway."""
        return False

    def run(self) -> Coordinator:
        coordinator = super().run()
        self.transport.farewell(pack({"x": coordinator.output(), "buffers": coordinator.buffers}))
        return coordinator

    def between_steps(self) -> Course:
        roster = self.transport
        self._kept.note(self.coordinator)  # a rank's rounds cannot be repeated to find it later
        if asked := roster.wishes & {"signal", "stop"}:
            return self.close(min(asked), Course.DRAIN)
        if roster.deserted:
            return self.close("finished", Course.DRAIN)
        if "checkpoint" in roster.wishes:
            roster.wishes.remove("checkpoint")
            self.checkpoint()
        return super().between_steps()

    def capture(self) -> None:
        """The checkpoint is written later, when the ranks' shares of it are in."""
        if self.limits.keeps:
            self.coordinator.ledger.remembers = True  # every rank has state: its optimizer's, at least
            if captured := super().capture():
                self.transport.recall(functools.partial(self._save, captured))

    def find_last_finite(self) -> Snapshot | None:
        return None if is_finite(self.coordinator.output()) else self._kept.snapshot

    def _save(self, captured: Packed, memories: Memories) -> None:
        tree = unpack(captured, self.device)
        self.journal.checkpoint(tree["ledger"]["steps"], pack(tree | {"memories": memories}))

    def _mourn(self, rank: int) -> None:
        step = self.coordinator.ledger.steps
        self.warnings.append(f"rank {rank} was lost in step {step}, and the run went on without its data")

    def _record(self, metrics: dict[str, float]) -> None:
        unknown = dict.fromkeys(["loss", "accuracy", "gap"])
        self.journal.metrics({**unknown, **metrics, **self.coordinator.ledger.position()})


class _IdleWhenAbsent(Algorithm):
    def __init__(self, algorithm: Algorithm, absent: Collection[int]) -> None:
        self._algorithm, self._absent = algorithm, absent

    def start(self, state: State) -> None:
        self._algorithm.start(state)

    def ask(self, state: State, slot: Slot) -> Task | None:
        return None if slot.machine in self._absent else self._algorithm.ask(state, slot)

    def tell(self, state: State, result: Result) -> Verdict:
        return self._algorithm.tell(state, result)

    def output(self, state: State) -> Tensor:
        return self._algorithm.output(state)


def _passing_over(
    scheduler: Async, absent: Collection[int], seed: int, step: int, unreleased: Sequence[Slot]
) -> Program:
    """A free run would spend its steps on a machine that answers at once, so absent ones count as busy."""
    out = {slot.step: slot for slot in unreleased}
    while True:
        # With nobody left one slot is let through, for the session to end at.
        away = absent if len(absent) < scheduler.machine_count else ()
        busy = [*out.values(), *(Slot(_LONG_AGO - machine, machine) for machine in away)]
        event = next(scheduler.program(seed, step, busy))
        released = yield event
        if isinstance(event, Slot):
            out[step] = event
            step += 1
        else:
            del out[released]
