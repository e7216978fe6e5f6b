"""Sequential methods on one chain of the intermittent graph, which win when rounds are few and long."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from lagrad.algos import step_sizes
from lagrad.algos.accelerated import aim, settle
from lagrad.algos.base import Algorithm, Oracle, Result, Setting, State, Task, Verdict, accumulate
from lagrad.algos.precision import is_half, narrow, wide
from lagrad.errors import BadInput, check_number
from lagrad.problems.tuning import Pace
from lagrad.schedulers import Intermittent, Slot
from lagrad.specs import name_of


def longest_chain(algorithm: Algorithm, setting: Setting) -> int:
    """The machine for the sequential work. It must take part in every round and see the one before."""
    graph = setting.scheduler
    if not isinstance(graph, Intermittent):
        return 0
    if graph.sample or graph.overlap:
        raise BadInput(f"{name_of(type(algorithm))} needs plain rounds: leave out sample and overlap")
    return graph.chains.index(graph.chain)


def _calls(algorithm: Algorithm, setting: Setting) -> int | None:
    longest_chain(algorithm, setting)
    return setting.steps and setting.steps * setting.scheduler.chain


@dataclass(frozen=True)
class OneMachineSGD(Algorithm):
    """Averaged SGD on one machine, while the others idle: E gap <= L B / sqrt(T K)."""

    lr: float | None = None

    schedules = (Intermittent,)

    def __post_init__(self) -> None:
        check_number("lr", self.lr)

    def fitted(self, setting: Setting) -> Self:
        calls = _calls(self, setting)
        lr = self.lr or step_sizes.averaged(setting.constants, calls)
        return replace(self, lr=step_sizes.required(self, "lr", lr, setting))

    def pace(self, setting: Setting) -> Pace:
        return Pace(_calls(self, setting))

    def start(self, state: State) -> None:
        state.machine, state.mean = longest_chain(self, state.setting), state.x.clone()

    def ask(self, state: State, slot: Slot) -> Task | None:
        return Task(x=state.x) if slot.machine == state.machine else None

    def work(self, oracle: Oracle, task: Task) -> Result:
        assert self.lr is not None
        x, mean = oracle.copy(task.x), wide(oracle.copy(task.x))
        for points in range(1, task.slot.k + 1):
            mean.lerp_(wide(x), 1 / points)
            oracle.setting.project(oracle.add_grad(x, x, -self.lr))
        return Result(x=x, mean=narrow(mean, x))

    def tell(self, state: State, result: Result) -> Verdict:
        state.x.copy_(result.x)
        state.mean = wide(state.mean).lerp_(wide(result.mean), 1 / (result.slot.step + 1))
        return None

    def output(self, state: State) -> Tensor:
        return narrow(state.mean, state.x)


@dataclass(frozen=True)
class OneMachineAcceleratedSGD(Algorithm):
    """Accelerated SGD on one machine, while the others idle: T K stages of one gradient."""

    gamma: float | None = None

    schedules = (Intermittent,)

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma)

    def fitted(self, setting: Setting) -> Self:
        calls = _calls(self, setting)
        gamma = self.gamma or step_sizes.accelerated(setting.constants, calls, batch=1)
        return replace(self, gamma=step_sizes.required(self, "gamma", gamma, setting))

    def pace(self, setting: Setting) -> Pace:
        return Pace(_calls(self, setting))

    def start(self, state: State) -> None:
        state.machine, state.y = longest_chain(self, state.setting), state.x.clone()

    def ask(self, state: State, slot: Slot) -> Task | None:
        return Task(x=state.x, y=state.y) if slot.machine == state.machine else None

    def work(self, oracle: Oracle, task: Task) -> Result:
        assert self.gamma is not None
        x, y, w = wide(oracle.copy(task.x)), wide(oracle.copy(task.y)), oracle.copy(task.x)
        done = task.slot.step * task.slot.k
        for t in range(done + 1, done + task.slot.k + 1):
            accumulate(oracle, y, aim(w, x, y, t), -t * self.gamma)
            settle(x, y, t, oracle.setting)
        if is_half(w):  # a round's moves may be too small to show in the rounded points
            return Result(dx=narrow(x.sub_(task.x), w), dy=narrow(y.sub_(task.y), w))
        return Result(x=x, y=y)

    def tell(self, state: State, result: Result) -> Verdict:
        if hasattr(result, "dx"):
            exact_x, exact_y = state.exact = getattr(state, "exact", None) or (wide(state.x), wide(state.y))
            result.x, result.y = exact_x.add_(result.dx), exact_y.add_(result.dy)
        state.x.copy_(result.x)
        state.y.copy_(result.y)
        return None
