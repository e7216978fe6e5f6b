"""Local methods: each machine takes several steps on its own, and reports how far it moved."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from lagrad.algos import step_sizes
from lagrad.algos.base import Algorithm, Oracle, Result, Setting, State, Task, Verdict, move
from lagrad.algos.optimizers import Descent, Optimizer, settle_optimizer
from lagrad.algos.precision import is_half, narrow, wide
from lagrad.errors import check_count, check_number
from lagrad.problems.tuning import Pace
from lagrad.schedulers import Async, Delay, Intermittent, Layer, Path


@dataclass(frozen=True)
class LocalMethod(Algorithm):
    """A method whose task is `begin`, then `step` k times, then `finish`.

    The caller may take the steps in its own way between `begin` and `finish`. It then offers "steps"
    in the setting, and no `lr` is needed. Results hold the displacement `delta`, which compresses
    better than the end point.
    """

    lr: float | None = None

    def __post_init__(self) -> None:
        check_number("lr", self.lr)

    def fitted(self, setting: Setting) -> Self:
        if self.lr or "steps" in setting.offers:
            return self
        lr = self._default_lr(setting)
        if lr is None:
            raise step_sizes.missing(self, "lr", setting)
        return replace(self, lr=lr)

    def pace(self, setting: Setting) -> Pace:
        return Pace(setting.steps, setting.scheduler.width, local=setting.scheduler.chain)

    def work(self, oracle: Oracle, task: Task) -> Result:
        y = self.begin(oracle, task)
        for _ in range(self.step_count(task)):
            self.step(oracle, y, task)
        return self.finish(oracle, y, task)

    def step_count(self, task: Task) -> int:
        return task.slot.k

    def begin(self, oracle: Oracle, task: Task) -> Tensor:
        """The machine's first point, which is the caller's to change."""
        return oracle.copy(task.x)

    def step(self, oracle: Oracle, y: Tensor, task: Task) -> None:
        """One local step, in place."""
        assert self.lr is not None
        oracle.setting.project(oracle.add_grad(y, y, -self.lr))

    def corrected_step(self, oracle: Oracle, y: Tensor, correction: Tensor) -> None:
        """One local step against the gradient plus `correction`."""
        assert self.lr is not None
        if is_half(y):  # the two may nearly cancel, so `y` is rounded only after both
            y.sub_(wide(oracle.grad(y)).add_(correction), alpha=self.lr)
        else:
            oracle.add_grad(y, y, -self.lr).sub_(correction, alpha=self.lr)
        oracle.setting.project(y)

    def finish(self, oracle: Oracle, y: Tensor, task: Task) -> Result:
        """The result for the end point `y`, which it uses up."""
        return Result(delta=y.sub_(task.x))

    def tell(self, state: State, result: Result) -> Verdict:
        move(state, result.delta)
        return None

    def _default_lr(self, setting: Setting) -> float | None:
        """min(1 / (4 H), B / (L sqrt(T k))). Without noise the first term will do."""
        c = setting.constants
        smooth = 1 / (4 * c.H) if 0 < c.H < math.inf else None
        if c.B and c.L and setting.steps:
            return min(smooth or math.inf, c.B / (c.L * math.sqrt(setting.steps * setting.scheduler.chain)))
        return smooth if c.sigma == 0 else None


@dataclass(frozen=True)
class Averaging(LocalMethod, Descent):
    """Local steps by `optimizer`, then a step by `outer` that takes -delta for its gradient.

    Both are plain SGD unless given. Each machine keeps its optimiser from round to round.
    """

    outer_lr: float | None = field(default=None, kw_only=True)
    outer: Optimizer | str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        Descent.__post_init__(self)
        check_number("outer_lr", self.outer_lr)
        settle_optimizer(self, "outer", "outer_lr", sgd=1.0)

    @property
    def outer_step(self) -> Descent:
        return Descent(self.outer_lr or 1.0, optimizer=self.outer)

    def fitted(self, setting: Setting) -> Self:
        self.check_optimizer(setting)
        self.outer_step.check_optimizer(setting)
        return super().fitted(setting)

    def step(self, oracle: Oracle, y: Tensor, task: Task) -> None:
        if isinstance(self.optimizer, Optimizer) and self.lr:
            self.optimizer.step(oracle.memory, oracle.setting, y, oracle.grad(y), self.lr)
        else:
            super().step(oracle, y, task)

    def tell(self, state: State, result: Result) -> Verdict:
        self.outer_step.descend(state, result.delta, scale=-1.0)
        return None


@dataclass(frozen=True)
class LocalSGD(Averaging):
    """Each machine takes k steps from x, and x becomes the mean of their end points (FedAvg).

        y_i = x;  k times: y_i = Proj(y_i - lr * grad f_i(y_i));  x = x + outer_lr * mean_i (y_i - x)

    Under `Intermittent(overlap=True)` the last round's mean is still on its way when a round begins.
    The machine's own last displacement stands in for it, for that one round.
    """

    schedules = (Intermittent, Layer, Path)

    def begin(self, oracle: Oracle, task: Task) -> Tensor:
        y = oracle.copy(task.x)
        if overlaps(oracle.setting) and hasattr(memory := oracle.memory, "delta"):
            last_round = task.slot.step - 1
            if getattr(memory, "round", last_round) == last_round:  # an earlier one is in x by now
                oracle.setting.project(y.add_(memory.delta))
        return y

    def finish(self, oracle: Oracle, y: Tensor, task: Task) -> Result:
        if not overlaps(oracle.setting):
            return super().finish(oracle, y, task)
        y.sub_(self.begin(oracle, task))
        if hasattr(oracle.memory, "delta"):
            oracle.memory.delta.copy_(y)
        else:
            oracle.memory.delta = y.clone()
        oracle.memory.round = task.slot.step
        return Result(delta=y)


@dataclass(frozen=True)
class DiLoCo(LocalSGD):
    """Local AdamW steps, and an outer step with Nesterov momentum (Douillard et al., 2023).

        d = mean_i (x - y_i);  v = outer_momentum * v + d;  x = x - outer_lr * (d + outer_momentum * v)

    The defaults are the published ones. In a short run, try `outer_momentum=0.5` too.
    """

    spec_name = "diloco"

    optimizer: Optimizer | str | None = field(default="adamw", kw_only=True)
    outer_lr: float | None = field(default=0.7, kw_only=True)
    outer_momentum: float = field(default=0.9, kw_only=True)
    outer: None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("outer_momentum", self.outer_momentum, zero=True, most=1)

    def tell(self, state: State, result: Result) -> Verdict:
        if not hasattr(state, "velocity"):
            state.velocity = torch.zeros_like(state.x)
        state.velocity, result.delta = wide(state.velocity), wide(result.delta)
        torch.add(result.delta, state.velocity, alpha=self.outer_momentum, out=state.velocity)
        result.delta.add_(state.velocity, alpha=self.outer_momentum)
        return super().tell(state, result)


@dataclass(frozen=True)
class FedBuff(Averaging):
    """Local SGD with no barrier: a step for each `buffer` arrivals (Nguyen et al., 2022).

        x = x + outer_lr * mean over the buffer of (y - x_read) / sqrt(1 + staleness)

    `buffer` defaults to the number of machines, up to 10. Where the caller takes the steps, tasks
    differ in size, and the mean is weighted by their samples. The output includes a buffer that is not
    full, at its share of a step.
    """

    spec_name = "fedbuff"
    schedules = (Async, Delay, Path)

    buffer: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("buffer", self.buffer)

    def fitted(self, setting: Setting) -> Self:
        return replace(super().fitted(setting), buffer=self.pace(setting).batch)

    def pace(self, setting: Setting) -> Pace:
        """Staleness counts updates, and there is one for each buffer of arrivals."""
        graph = setting.scheduler
        buffer = self.buffer or min(graph.width, 10)
        lag = 1 + (graph.lag - 1) / buffer
        return Pace(setting.steps and math.ceil(setting.steps / buffer), buffer, lag, graph.chain, lag**-0.5)

    def start(self, state: State) -> None:
        state.total, state.count, state.weight = None, 0, 0.0

    def tell(self, state: State, result: Result) -> Verdict:
        assert self.buffer is not None
        weight = result.weight if "steps" in state.setting.offers else 1.0
        share = weight * (1 + result.staleness) ** -0.5
        if state.count:
            state.total = wide(state.total).add_(result.delta, alpha=share)
        else:
            state.total = wide(result.delta).mul_(share)
        state.weight += weight
        state.count = (state.count + 1) % self.buffer
        if state.count:
            return "held"
        self.outer_step.descend(state, state.total, scale=-1 / state.weight)
        self.start(state)
        return None

    def output(self, state: State) -> Tensor:
        assert self.buffer is not None
        if not state.count:
            return super().output(state)
        full_step = self.outer_step.foresee(state, state.total, scale=-1 / state.weight)
        return narrow(wide(state.x).lerp(full_step, state.count / self.buffer), state.x)

    def _default_lr(self, setting: Setting) -> float | None:
        """That of delayed SGD at its pace, with the discount made up for, and at most 1 / (4 H)."""
        c, pace = setting.constants, self.pace(setting)
        lr = step_sizes.sgd(c, pace.updates and pace.updates * pace.local, pace.batch, pace.delay)
        return lr and min(lr / pace.scale, 1 / (4 * c.H) if 0 < c.H < math.inf else math.inf)


def overlaps(setting: Setting) -> bool:
    return isinstance(setting.scheduler, Intermittent) and setting.scheduler.overlap
