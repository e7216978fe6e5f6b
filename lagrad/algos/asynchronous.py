"""SGD for free runs, where one slow worker can make a gradient arbitrarily stale."""

from dataclasses import dataclass, replace
from typing import Self

from lagrad.algos.base import Result, Setting, State, Verdict
from lagrad.algos.precision import wide
from lagrad.algos.sgd import DelayedSGD
from lagrad.errors import BadInput, check_count
from lagrad.problems.tuning import Pace


@dataclass(frozen=True)
class DelayAdaptiveSGD(DelayedSGD):
    """Delayed SGD that shrinks the step of a very stale gradient (Mishchenko et al., 2022).

        x = Proj(x - lr * min(1, n / staleness) * g)

    n is the number of tasks in flight. No gradient is dropped.
    """

    def tell(self, state: State, result: Result) -> Verdict:
        n = state.setting.scheduler.width
        self.descend(state, result.grad, scale=n / max(n, result.staleness))
        return None


@dataclass(frozen=True)
class RennalaSGD(DelayedSGD):
    """Minibatch SGD on the first `batch` fresh gradients; drops the stale (Tyurin and Richtarik, 2023).

        x = Proj(x - lr * mean of `batch` gradients at x)

    Each step wastes the other tasks in flight, so `batch` defaults to twice their number.
    """

    batch: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("batch", self.batch)

    def fitted(self, setting: Setting) -> Self:
        batch = self._batch(setting)
        if setting.steps and setting.steps < batch:
            raise BadInput(f"steps={setting.steps} is too few: an update takes batch={batch}, so lower that")
        return replace(super().fitted(setting), batch=batch)

    def pace(self, setting: Setting) -> Pace:
        """Its gradients are all fresh, and each update drops those in flight."""
        graph, batch = setting.scheduler, self._batch(setting)
        return Pace(
            setting.steps and max((setting.steps + graph.width - 1) // (batch + graph.width - 1), 1),
            batch * graph.chain,
        )

    def start(self, state: State) -> None:
        state.total, state.count = None, 0

    def tell(self, state: State, result: Result) -> Verdict:
        if result.staleness:
            return "dropped"
        state.total = wide(state.total).add_(result.grad) if state.count else wide(result.grad)
        state.count += 1
        if state.count != self.batch:
            return "held"
        self.descend(state, state.total, scale=1 / state.count)
        self.start(state)
        return None

    def _batch(self, setting: Setting) -> int:
        return self.batch or 2 * setting.scheduler.width


@dataclass(frozen=True)
class RingmasterASGD(DelayedSGD):
    """Delayed SGD that drops a gradient once it is `threshold` updates stale (Maranjyan et al., 2025).

    `threshold` defaults to twice the number of tasks in flight, so that equal workers lose nothing.
    """

    spec_name = "ringmaster-asgd"

    threshold: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("threshold", self.threshold)

    def fitted(self, setting: Setting) -> Self:
        return replace(super().fitted(setting), threshold=self.threshold or 2 * setting.scheduler.width)

    def tell(self, state: State, result: Result) -> Verdict:
        assert self.threshold is not None
        return "dropped" if result.staleness >= self.threshold else super().tell(state, result)
