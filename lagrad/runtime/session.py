"""A run from its first task to its last: stopping, checkpoints, signals and going back after a loss."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lagrad.algos import State
from lagrad.errors import Interrupted
from lagrad.runtime import storage
from lagrad.runtime.capture import capture, first, revive
from lagrad.runtime.journal import Journal
from lagrad.runtime.ledger import Ledger
from lagrad.runtime.loop import Coordinator
from lagrad.runtime.monitor import Monitor
from lagrad.runtime.supervisor import Course
from lagrad.runtime.transport import MemoryLost, Transport
from lagrad.schedulers import Program, Slot
from lagrad.workers.runner import Plan
from lagrad.workers.tree import Packed, check_packable, saved_part, unpack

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
    warnings: list[str] = field(default_factory=list)  # for the summary

    def __post_init__(self) -> None:
        self.deadline = self.limits.seconds
        self._closing: Packed | None = None
        self._next_tick = 0.0
        self._next_checkpoint = time.monotonic() + self.limits.checkpoint_seconds

    def run(self) -> Coordinator:
        while True:
            self.coordinator = coordinator = self._revive()
            slots = [grant.job.slot for step in coordinator.unreleased.values() for grant in step.grants]
            self._safe_tasks = coordinator.ledger.tasks - len(coordinator.running)
            try:
                coordinator.run(self.program(self.plan.setting.seed, coordinator.ledger.steps, slots), self)
            except MemoryLost as loss:
                undone = coordinator.ledger.tasks - self._safe_tasks
                self.journal.event(
                    "rollback", f"{loss}; going back to the last checkpoint", repeated_tasks=undone
                )
                continue
            finally:
                # Written only now, so that the disk does not count in the run's time.
                if self._closing:
                    self._keep(self._closing)
            return coordinator

    def between_steps(self) -> Course:
        ledger, monitor = self.coordinator.ledger, self.monitor
        if ledger.steps >= self.limits.steps or ledger.committed >= self.limits.calls:
            return self.close("steps" if ledger.steps >= self.limits.steps else "calls", Course.DRAIN)
        if monitor.every and ledger.steps % monitor.every == 0:
            monitor.observe(self.coordinator)
        return self._act(self.transport.agree(self._wishes()), Course.DRAIN)

    def while_waiting(self, free: bool) -> Course:
        wishes = self._wishes()
        if self.stopped:  # draining: the last checkpoint has been captured
            if self.signal:
                raise self._interruption(self.signal)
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
        if monitor.reached:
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
            raise self._interruption(wishes // SIGNAL)
        if wishes & HALT:
            return self.close("goal", Course.HALT)
        if wishes & OUT_OF_TIME:
            return self.close("seconds", on_time)
        self.checkpoint()
        return Course.GO

    def checkpoint(self) -> None:
        began, ledger = time.monotonic(), self.coordinator.ledger
        if (self.limits.keeps or ledger.remembers) and (packed := self.capture()):
            self._keep(packed)
        now = time.monotonic()
        self._next_checkpoint = now + max(self.limits.checkpoint_seconds, (now - began) / CHECKPOINT_SHARE)

    def _keep(self, packed: Packed) -> None:
        """A rollback rewinds the logs, so it must never go behind a checkpoint that vouches for them."""
        ledger = self.coordinator.ledger
        file = self.journal.checkpoint(ledger.steps, packed)
        if ledger.remembers or file:
            self.fallback, self._safe_tasks = file or packed, ledger.tasks

    def close(self, reason: str, course: Course) -> Course:
        # Captured before the last tasks are drained: a longer run would have granted more in between.
        self._closing = self.capture() if self.limits.keeps else None
        self.stopped = reason
        return course

    def capture(self) -> Packed | None:
        """None if a signal came and the running tasks do not come back in time."""
        coordinator, give_up = self.coordinator, math.inf
        while coordinator.ledger.remembers and coordinator.running:
            coordinator.collect(math.inf)
            if self.signal:
                give_up = min(give_up, time.monotonic() + SIGNAL_GRACE_SECONDS)
            if time.monotonic() > give_up:
                return None
        monitor = self.monitor.state()
        return capture(coordinator, {"monitor": monitor, "marks": self.journal.marks()})

    def _revive(self) -> Coordinator:
        saved = storage.load(self.fallback) if isinstance(self.fallback, Path) else self.fallback
        tree: dict[str, Any]
        tree = unpack(saved, self.device) if saved else first(self.plan, self.start, self.device)
        if self.limits.keeps and not self.fallback:
            check_packable({"state": saved_part(State(**tree["state"]))})
        self._closing = self.stopped = None
        self.journal.rewind(tree.get("marks", {}))
        self.monitor.restore(tree.get("monitor"))
        return revive(tree, self.plan, self.transport, self.journal.trace)

    def _interruption(self, number: int) -> Interrupted:
        step = self.coordinator.ledger.steps
        self.journal.event("interrupted", signal=number, step=step)
        return Interrupted.by(number, f" at step {step}")
