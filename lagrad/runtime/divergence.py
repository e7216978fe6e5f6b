"""Find the last finite state of a run that has diverged.

An update can overflow although its gradient is finite, and that shows only in a later gradient. Checking
and copying each new point would slow every run, so a run that has diverged repeats its steps since the last
checkpoint, and does it then.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress

from lagrad.errors import RunFailed
from lagrad.records import Entry
from lagrad.runtime.evaluation import Snapshot
from lagrad.runtime.loop import Coordinator
from lagrad.runtime.supervisor import Course
from lagrad.runtime.transport import MemoryLost
from lagrad.schedulers import Program, Release
from lagrad.workers.task import is_finite


class LastFinite:
    """Keeps a copy of the latest finite state that it is shown."""

    snapshot: Snapshot | None = None

    def note(self, coordinator: Coordinator) -> bool:
        """Keep the coordinator's state if it is finite or the first, and return whether it was kept."""
        if self.snapshot and not is_finite(coordinator.output()):
            return False
        row = {**coordinator.ledger.position(), "batch_loss": None}
        self.snapshot = Snapshot(
            coordinator.output().clone(), coordinator.buffers, row, coordinator.ledger.begun
        )
        return True


class Search:
    """Supervises the repetition, up to the first state that is not finite or to where the run ended."""

    deadline = math.inf

    def __init__(self, kept: LastFinite, diverged: Coordinator, interrupted: Callable[[], bool]) -> None:
        self._kept = kept
        self._diverged = diverged
        self._interrupted = interrupted

    def run(self, coordinator: Coordinator, program: Program) -> None:
        """`coordinator` stands at the last checkpoint, and gives its trace to `on_release`."""
        self._coordinator = coordinator
        self._kept.note(coordinator)
        with suppress(_Found, RunFailed, MemoryLost):  # what has been found by then stands
            coordinator.run(_in_order(program, self._diverged.decided), self)

    def on_release(self, entry: Entry) -> None:
        released = self._coordinator.ledger.released
        if entry.order != released - 1:
            return  # not the last task of its barrier
        if not self._kept.note(self._coordinator) or released >= self._diverged.ledger.released:
            raise _Found

    def between_steps(self) -> Course:
        if self._interrupted():
            return Course.HALT
        ledger = self._coordinator.ledger
        return Course.GO if ledger.free or ledger.begun < self._diverged.ledger.begun else Course.DRAIN

    def while_waiting(self, free: bool) -> Course:
        return Course.HALT if self._interrupted() else Course.GO


class _Found(Exception):
    pass


def _in_order(program: Program, decided: Iterable[int]) -> Program:
    """`program`, with the releases that it leaves to arrival taken from `decided`."""
    steps, answer = iter(decided), None
    with suppress(StopIteration):
        while True:
            event = program.send(answer)  # type: ignore[arg-type]
            answer = yield Release(next(steps)) if event == Release() else event
