"""A run from its first task to its last: stopping, checkpoints, signals and going back after a loss."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lagrad import schedulers
from lagrad.algos import State
from lagrad.errors import BadInput, Diverged, Interrupted, RunFailed
from lagrad.runtime import storage
from lagrad.runtime.capture import capture, first, opened, revive
from lagrad.runtime.divergence import LastFinite, Search
from lagrad.runtime.evaluation import Snapshot
from lagrad.runtime.journal import Journal
from lagrad.runtime.ledger import Ledger
from lagrad.runtime.loop import Coordinator
from lagrad.runtime.monitor import Monitor
from lagrad.runtime.supervisor import Course
from lagrad.runtime.transport import MemoryLost, Transport
from lagrad.schedulers import Program, Slot
from lagrad.schedulers.rules import checked
from lagrad.workers.runner import Plan
from lagrad.workers.task import is_finite
from lagrad.workers.tree import Packed, check_packable, saved_part

# What one rank of a collective can wish for, and all then act on. A signal's number lies above these bits.
OUT_OF_TIME, HALT, CHECKPOINT, SIGNAL = 1, 2, 4, 8

TICK_SECONDS = 0.1
SIGNAL_GRACE_SECONDS = 20  # torchrun and SLURM kill 30 seconds after SIGTERM
CHECKPOINT_SHARE = 0.05  # of the run's time, at most: a large model's checkpoints space themselves out


@dataclass(frozen=True)
class Limits:
    steps: float
    calls: float
    seconds: float
    checkpoint_seconds: float
    keeps: bool  # whether checkpoints are written, by this rank or another


@dataclass
class Session:
    """The loop's supervisor."""

    plan: Plan
    transport: Transport
    journal: Journal
    monitor: Monitor
    limits: Limits
    device: torch.device
    start: Packed
    program: Callable[[int, int, Sequence[Slot]], Program]
    progress: Callable[[Ledger], None] | None = None
    fallback: Packed | Path | None = None  # where the run goes back to; None is the start
    signal: int = 0
    stopped: str | None = None
    last_finite: Snapshot | None = None  # the output of a run that diverged past it
    warnings: list[str] = field(default_factory=list)  # for the summary

    def __post_init__(self) -> None:
        self.deadline = self.limits.seconds
        self._closing: Packed | None = None
        self._next_tick = 0.0
        self._next_checkpoint = time.monotonic() + self.limits.checkpoint_seconds

    @property
    def free(self) -> bool:
        """Whether the run ends at a release, and abandons the tasks that are out."""
        return self.plan.setting.scheduler.free

    @property
    def failure(self) -> RunFailed | None:
        """What has gone wrong beside the training, which then stops with its state whole."""
        return self.monitor.failure or self.journal.failure

    def run(self) -> Coordinator:
        while True:
            self.coordinator = coordinator = self._revive()
            self._safe_tasks = coordinator.ledger.tasks - len(coordinator.running)
            try:
                coordinator.run(self._program_for(coordinator), self)
                self._check_finite()
            except MemoryLost as loss:
                undone = coordinator.ledger.tasks - self._safe_tasks
                self.journal.event(
                    "rollback", f"{loss}; going back to the last checkpoint", repeated_tasks=undone
                )
                continue
            except Diverged:
                self._closing = None
                self.last_finite = self.find_last_finite()
                raise
            finally:
                # Written only now, so that the disk does not count in the run's time.
                if self._closing:
                    self._keep(self._closing)
            if not self.stopped and self.program == self.plan.setting.scheduler.program:
                self.warnings.append(
                    f"the scheduler's program ended after {coordinator.ledger.begun} steps with "
                    f"{len(coordinator.outstanding())} tasks unreleased: it should go on for ever"
                )
            return coordinator

    def between_steps(self) -> Course:
        ledger, monitor, limits = self.coordinator.ledger, self.monitor, self.limits
        steps, ending = ledger.steps, Course.HALT if ledger.free else Course.DRAIN
        if steps >= limits.steps or (limits.calls < math.inf and ledger.spent >= limits.calls):
            return self.close("steps" if steps >= limits.steps else "calls", ending)
        if monitor.every and steps % monitor.every == 0:
            monitor.observe(self.coordinator)
        return self._act(self.transport.agree(self._wishes()), ending)

    def while_waiting(self, free: bool) -> Course:
        wishes = self._wishes()
        if self.stopped:  # draining: the last checkpoint has been captured
            if self.signal:
                raise self.interruption(self.signal)
            return Course.HALT if free and wishes & OUT_OF_TIME else Course.GO
        # An imposed schedule stops only between steps, so that its result is that of a shorter run.
        return self._act(wishes if free else wishes & ~(OUT_OF_TIME | HALT | CHECKPOINT), Course.HALT)

    def _wishes(self) -> int:
        now, monitor = time.monotonic(), self.monitor
        if monitor.evaluator.busy:
            monitor.poll()
        if now >= self._next_tick:
            self._next_tick = now + TICK_SECONDS
            self.journal.flush()
            if self.progress:
                self.progress(self.coordinator.ledger)
        wishes = self.signal * SIGNAL
        if monitor.reached or monitor.failure or self.journal.failure:
            wishes |= HALT
        if now >= self._next_checkpoint:
            wishes |= CHECKPOINT
        if self.deadline < math.inf and self.coordinator.now() >= self.deadline - 1e-9:
            wishes |= OUT_OF_TIME
        return wishes

    def _act(self, wishes: int, on_time: Course) -> Course:
        if not wishes:
            return Course.GO
        if wishes >= SIGNAL:
            self.close("signal", Course.HALT)
            raise self.interruption(wishes // SIGNAL)
        if wishes & HALT:
            return self.close("goal", Course.HALT)
        if wishes & OUT_OF_TIME:
            return self.close("seconds", on_time)
        self.checkpoint()
        return Course.GO

    def checkpoint(self) -> None:
        """Without a folder it stays in memory, for a lost worker or a divergence to go back to."""
        began = time.monotonic()
        try:
            if packed := self.capture():
                self._keep(packed)
        except BadInput:  # state that cannot be saved, which matters only to a folder or a rollback
            if self.limits.keeps or (self.coordinator.ledger.remembers and not self.transport.simulated):
                raise
        now = time.monotonic()
        self._next_checkpoint = now + max(self.limits.checkpoint_seconds, (now - began) / CHECKPOINT_SHARE)

    def _keep(self, packed: Packed) -> None:
        """A rollback rewinds the logs, so it must never go behind a checkpoint that vouches for them."""
        ledger = self.coordinator.ledger
        self.fallback = self.journal.checkpoint(ledger.steps, packed) or packed
        self._safe_tasks = ledger.tasks
        del self.coordinator.decided[:]

    def close(self, reason: str, course: Course) -> Course:
        # Captured before the last tasks are drained: a longer run would have granted more in between.
        self._closing = self.capture() if self.limits.keeps else None
        self.stopped = reason
        return course

    def capture(self) -> Packed | None:
        """None if a signal came and the running tasks do not come back in time."""
        coordinator, give_up = self.coordinator, math.inf
        self._check_finite()
        while coordinator.ledger.remembers and coordinator.running and not self.transport.simulated:
            coordinator.collect(math.inf)
            if self.signal:
                give_up = min(give_up, time.monotonic() + SIGNAL_GRACE_SECONDS)
            if time.monotonic() > give_up:
                return None
        monitor = self.monitor.state()
        return capture(coordinator, {"monitor": monitor, "marks": self.journal.marks()})

    def find_last_finite(self) -> Snapshot | None:
        """Search for the last finite state of a run that has diverged. None if it is the present one."""
        diverged, transport, kept = self.coordinator, self.transport, LastFinite()
        if is_finite(diverged.output()):
            return None
        self.journal.event("diverged", step=diverged.ledger.steps)
        while diverged.running and self.plan.setting.scheduler.barrier and not transport.pool:
            diverged.collect(math.inf)  # the rest of an all-reduce, which cannot be forgotten
        search = Search(kept, diverged, lambda: transport.agree(self.signal * SIGNAL) >= SIGNAL)
        again = revive(self._fallback_tree(), self.plan, transport, search.on_release, self.free)
        search.run(again, self._program_for(again))
        return kept.snapshot

    def _check_finite(self) -> None:
        if not is_finite(self.coordinator.output()):
            raise Diverged(f"NaN or infinity in the last update, by step {self.coordinator.ledger.steps}")

    def _program_for(self, coordinator: Coordinator) -> Program:
        setting, start, slots = self.plan.setting, coordinator.ledger.begun, coordinator.outstanding()
        program = self.program(setting.seed, start, slots)
        if type(setting.scheduler) in schedulers.BUILTIN:  # their tests check the rules, at no cost here
            return program
        return checked(program, setting.scheduler, start, slots)

    def _fallback_tree(self) -> dict[str, Any]:
        saved = storage.load(self.fallback) if isinstance(self.fallback, Path) else self.fallback
        return opened(saved, self.device) if saved else first(self.plan, self.start, self.device)

    def _revive(self) -> Coordinator:
        tree = self._fallback_tree()
        if self.limits.keeps and not self.fallback:
            check_packable({"state": saved_part(State(**tree["state"]))})
        self._closing = self.stopped = None
        self.journal.rewind(tree.get("marks", {}))
        self.monitor.restore(tree.get("monitor"))
        return revive(tree, self.plan, self.transport, self.journal.trace, self.free)

    def interruption(self, number: int) -> Interrupted:
        step = self.coordinator.ledger.steps
        self.journal.event("interrupted", signal=number, step=step)
        return Interrupted.by(number, f" at step {step}")
