"""Stochastic gradient descent: one step for each release, however stale it is."""

from dataclasses import dataclass, replace
from typing import Self

from lagrad.algos import step_sizes
from lagrad.algos.base import Result, Setting, State, Verdict
from lagrad.algos.optimizers import Descent
from lagrad.schedulers import Async, Delay, Intermittent, Layer, Path


@dataclass(frozen=True)
class SGD(Descent):
    """x = Proj(x - lr * g), or a step of `optimizer`, where g is the mean gradient of a release."""

    def fitted(self, setting: Setting) -> Self:
        self.check_optimizer(setting)
        pace = self.pace(setting)
        lr = self.lr or step_sizes.sgd(setting.constants, pace.updates, pace.batch, pace.lag)
        return replace(self, lr=step_sizes.required(self, "lr", lr, setting))

    def tell(self, state: State, result: Result) -> Verdict:
        self.descend(state, result.grad)
        return None


@dataclass(frozen=True)
class DelayedSGD(SGD):
    """SGD that applies each gradient when it is released, however stale.

        x_t = Proj(x_{t-1} - lr * grad f(x_{t-tau}))

    On a quadratic of curvature H it is stable exactly when lr H < 2 sin(pi / (4 tau - 2)).
    """

    schedules = (Path, Delay, Async)


@dataclass(frozen=True)
class MinibatchSGD(SGD):
    """SGD on the mean of all the gradients of a layer or a round, taken at one point.

        x_t = Proj(x_{t-1} - lr * mean_i grad f(x_{t-1}; z_i))

    A machine with a chain of k calls spends them all on that point.
    """

    schedules = (Path, Layer, Intermittent)
