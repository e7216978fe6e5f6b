"""SGD that returns the mean of the points it queried, which is what its convex guarantees are about."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from lagrad.algos import step_sizes
from lagrad.algos.base import Setting, State, Task
from lagrad.algos.precision import narrow, wide
from lagrad.algos.sgd import SGD
from lagrad.schedulers import Async, Delay, Intermittent, Layer, Path, Slot


@dataclass(frozen=True)
class AveragedSGD(SGD):
    """SGD, delayed or minibatch as the graph has it, that returns the mean of its query points.

    With the default step, E gap <= L B sqrt((2 tau - 1) / T) even if the problem is not smooth.
    """

    schedules = (Path, Delay, Async, Layer, Intermittent)

    def fitted(self, setting: Setting) -> Self:
        graph = setting.scheduler
        lr = self.lr or step_sizes.averaged(setting.constants, setting.steps, graph.batch, graph.lag)
        return replace(self, lr=step_sizes.required(self, "lr", lr, setting))

    def start(self, state: State) -> None:
        state.mean, state.points = state.x.clone(), 0

    def ask(self, state: State, slot: Slot) -> Task:
        if slot.step == state.points:  # the machines of a round share their point
            state.points += 1
            state.mean = wide(state.mean).lerp_(wide(state.x), 1 / state.points)
        return Task(x=state.x)

    def output(self, state: State) -> Tensor:
        return narrow(state.mean, state.x)
