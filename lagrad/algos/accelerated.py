"""Accelerated SGD (AC-SA of Lan, 2012) on every graph."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from lagrad.algos import step_sizes
from lagrad.algos.base import Algorithm, Oracle, Result, Setting, State, Task, Verdict, successor
from lagrad.algos.precision import narrow, wide
from lagrad.errors import BadInput, check_count, check_number
from lagrad.problems.base import Constants
from lagrad.problems.tuning import Pace
from lagrad.schedulers import Delay, Intermittent, Layer, Path, Scheduler, Slot


def aim(w: Tensor, x: Tensor, y: Tensor, t: int) -> Tensor:
    """Write the query point of stage t into `w`, which may be narrower than `x` and `y`."""
    if w.dtype != x.dtype:
        return w.copy_(x.lerp(y, 2 / (t + 1)))
    return torch.lerp(x, y, 2 / (t + 1), out=w)


def settle(x: Tensor, y: Tensor, t: int, setting: Setting) -> None:
    """End stage t, once `y` has taken its step."""
    x.lerp_(setting.project(y), 2 / (t + 1))


@dataclass(frozen=True)
class AcceleratedSGD(Algorithm):
    """Accelerated minibatch SGD: a stage averages the gradients of `batch` steps at one point.

        w = x + (y - x) 2 / (t + 1)
        y = Proj(y - t gamma g),    where g is the mean gradient at w
        x = x + (y - x) 2 / (t + 1)

    On layers and rounds a stage is one step. Under a delay this is `WaitAndCollect`. With the default
    gamma, S stages of gradients whose mean has deviation sigma give

        E gap <= min(4 H B^2 / S^2 + 1.64 sigma B / sqrt(S), 1.16 (2 L + sigma) B / sqrt(S))
    """

    gamma: float | None = None
    batch: int | None = None
    idle: bool = True
    until: int | None = field(default=None, kw_only=True)
    """Set by `fitted` when `steps` would cut a stage short: the steps from here on stay idle."""

    schedules: ClassVar[tuple[type[Scheduler], ...]] = (Path, Layer, Intermittent, Delay)

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma)
        check_count("batch", self.batch)

    def fitted(self, setting: Setting) -> Self:
        fit = replace(self, batch=self.batch or setting.scheduler.lag, until=None)
        batch, period = fit._timing(setting)
        stages = fit._stages(setting)
        if stages == 0:
            raise BadInput(
                f"steps={setting.steps} is too few: a stage takes {batch if self.idle else period}"
            )
        if self.idle and stages and setting.steps and stages * period < setting.steps:
            fit = replace(fit, until=stages * period)
        fit, constants = fit._objective(setting, stages)
        gamma = self.gamma or step_sizes.accelerated(constants, stages, batch * setting.scheduler.batch)
        return replace(fit, gamma=step_sizes.required(self, "gamma", gamma, setting))

    def pace(self, setting: Setting) -> Pace:
        batch = self.batch or setting.scheduler.lag
        return Pace(replace(self, batch=batch)._stages(setting), batch * setting.scheduler.batch)

    def start(self, state: State) -> None:
        state.batch, state.period = self._timing(state.setting)
        chains = 1 if self.idle else state.period // state.batch
        state.others = [state.x.clone() for _ in range(chains - 1)]  # the x of each chain after the first
        state.y = [state.x.clone() for _ in range(chains)]
        state.w = [state.x.clone() for _ in range(chains)]
        state.collected = [0] * chains

    def ask(self, state: State, slot: Slot) -> Task | None:
        chain = slot.step % state.period // state.batch
        if chain >= len(state.w) or (self.until is not None and slot.step >= self.until):
            return None
        return Task(x=state.w[chain])

    def tell(self, state: State, result: Result) -> Verdict:
        assert self.gamma is not None
        t, chain = result.slot.step // state.period + 1, result.slot.step % state.period // state.batch
        if chain:
            x = state.others[chain - 1] = wide(state.others[chain - 1])
        else:
            x = state.x = wide(state.x)
        y = state.y[chain] = wide(state.y[chain])
        y.add_(result.grad, alpha=-t * self.gamma / state.batch)
        state.collected[chain] += 1
        if state.collected[chain] % state.batch:
            return "held"
        settle(x, y, t, state.setting)
        state.w[chain] = aim(successor(state, state.w[chain], result.grad), x, y, t + 1)
        return None

    def output(self, state: State) -> Tensor:
        x = sum(state.others, wide(state.x)) / len(state.y) if state.others else state.x
        return narrow(x, state.w[0])

    def _timing(self, setting: Setting) -> tuple[int, int]:
        """The steps that a stage collects, and the steps from its start to the start of the next."""
        assert self.batch is not None
        least = self.batch + setting.scheduler.lag - 1
        return self.batch, least if self.idle else -(-least // self.batch) * self.batch

    def _stages(self, setting: Setting) -> int | None:
        if setting.steps is None:
            return None
        batch, period = self._timing(setting)
        last_wait = period - batch if self.idle else 0  # the output sees every node, so this is saved
        return (setting.steps + last_wait) // period

    def _objective(self, setting: Setting, stages: int | None) -> tuple[Self, Constants]:
        """The constants of the function whose gradients `work` returns, and any setting that defines it."""
        return self, setting.constants


@dataclass(frozen=True)
class WaitAndCollect(AcceleratedSGD):
    """Accelerated SGD under a delay: query one point on `batch` nodes, then wait for the answers.

    A stage takes batch + tau - 1 nodes, with tau the largest delay, and `batch` defaults to tau. With
    `idle=False` independent chains take turns in each other's waits, and the output is their mean.
    """

    schedules = (Path, Delay)


@dataclass(frozen=True)
class SmoothedSGD(AcceleratedSGD):
    """Accelerated SGD on the Moreau envelope, through the prox oracle: 1/S where the problem is not smooth.

        g = beta (w - prox(w, beta)),    E gap <= 4.5 L B / S + 1.64 L B / sqrt(calls)

    `beta` defaults to L S / B for S stages. A problem that is smoother than that gets plain gradients,
    because the envelope's bias would not vanish.
    """

    beta: float | None = None

    needs = frozenset({"prox"})

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("beta", self.beta)

    def work(self, oracle: Oracle, task: Task) -> Result:
        if self.beta is None:
            return super().work(oracle, task)
        total = wide(oracle.prox(task.x, self.beta))
        for _ in range(task.slot.k - 1):
            total.add_(oracle.prox(task.x, self.beta))
        return Result(grad=narrow(total.div_(-task.slot.k).add_(task.x).mul_(self.beta), task.x))

    def _objective(self, setting: Setting, stages: int | None) -> tuple[Self, Constants]:
        c = setting.constants
        default = c.L * stages / c.B if c.L and c.B and stages else None
        beta = step_sizes.required(self, "beta", self.beta or default, setting)
        if self.beta is None and beta >= c.H:
            return self, c
        # Of the noise in the envelope's gradients, only L is known.
        return replace(self, beta=beta), replace(c, H=beta, sigma=0.0 if c.sigma == 0 else None)
