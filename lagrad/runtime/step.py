"""The unreleased tasks of one step, on their way to becoming one result."""

from collections.abc import Callable

from lagrad.algos.base import Result
from lagrad.errors import Diverged
from lagrad.runtime.ledger import Grant
from lagrad.runtime.mean import Mean
from lagrad.workers.task import Tensors


class Step:
    """`mean` is that of the first `folded` grants."""

    def __init__(self) -> None:
        self.grants: list[Grant] = []
        self.mean = Mean()
        self.folded = 0

    def fold(self, opened: Callable[[Tensors], Tensors], now: Callable[[], float]) -> bool:
        """Average what has come back, in the order of the grants. Returns whether that is all."""
        while self.folded < len(self.grants):
            grant = self.grants[self.folded]
            if grant.running:
                return False
            if (report := grant.report) and grant.tensors is not None and grant.entry.worker is not None:
                if report.not_finite:
                    raise Diverged(f"NaN or infinity at {grant.place_of(*report.not_finite)}")
                began = now()
                self.mean.add(report.values, opened(grant.tensors), report.weight)
                grant.tensors = None
                grant.entry.coordinator += now() - began
            self.folded += 1
        self.mean.finish()
        return True

    def result(self, updates: int) -> Result:
        mean, last = self.mean, self.grants[-1]
        result = Result(**mean.values, **mean.tensors)
        result.weight, result.tasks = mean.weight, mean.tasks
        result.slot, result.machine = last.job.slot, last.entry.machine
        result.staleness = updates - last.entry.version
        return result
