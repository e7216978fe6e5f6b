"""Local steps that are corrected for the drift of unlike shards."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lagrad.algos.base import Oracle, Result, Setting, State, Task, Verdict, for_tasks
from lagrad.algos.local import LocalMethod, overlaps
from lagrad.algos.precision import narrow, wide
from lagrad.errors import BadInput
from lagrad.schedulers import Intermittent, Layer, Path, Slot
from lagrad.specs import name_of


@dataclass(frozen=True)
class Scaffold(LocalMethod):
    """Local SGD with control variates, against the drift of unlike shards (Karimireddy et al., 2020).

        k times: y_i = y_i - lr * (grad f_i(y_i) - c_i + c);  c_i = c_i - c + (x - y_i) / (k lr)

    c is the mean of the c_i of all machines, sampled or not, weighted as their results are.
    """

    schedules = (Intermittent, Layer, Path)
    updates = frozenset({"delta", "change"})

    def fitted(self, setting: Setting) -> Self:
        if overlaps(setting):
            raise BadInput(f"{name_of(type(self))} cannot run with overlap: use local-sgd or diloco")
        if "steps" in setting.offers:
            raise BadInput(f"{name_of(type(self))} must take its own steps: use local-sgd or diloco")
        return super().fitted(setting)

    def start(self, state: State) -> None:
        state.c = torch.zeros_like(state.x)
        state.met, state.met_weight, state.whole = {}, 0.0, 0.0

    def ask(self, state: State, slot: Slot) -> Task | None:
        state.met[slot.machine] = True
        return Task(x=state.x, c=for_tasks(state, state.c))

    def begin(self, oracle: Oracle, task: Task) -> Tensor:
        memory = oracle.memory
        memory._drift = wide(oracle.copy(task.c)).sub_(memory.c) if hasattr(memory, "c") else task.c
        return super().begin(oracle, task)

    def step(self, oracle: Oracle, y: Tensor, task: Task) -> None:
        self.corrected_step(oracle, y, oracle.memory._drift)

    def finish(self, oracle: Oracle, y: Tensor, task: Task) -> Result:
        assert self.lr is not None
        memory, result = oracle.memory, super().finish(oracle, y, task)
        del memory._drift
        change = wide(oracle.copy(result.delta)).div_(-task.slot.k * self.lr).sub_(task.c)
        result.change = narrow(change, y)  # c_i takes it as rounded, so that c stays their mean
        result.new = float(not hasattr(memory, "c"))
        memory.c = wide(result.change.clone()) if result.new else wide(memory.c).add_(result.change)
        return result

    def tell(self, state: State, result: Result) -> Verdict:
        # Until a machine has been met its weight is unknown, and it counts as an average one.
        state.met_weight += result.new * result.weight
        whole = state.met_weight * state.setting.scheduler.machine_count / len(state.met)
        state.c = wide(state.c)
        if whole != state.whole:
            state.c.mul_(state.whole / whole)
        state.c.add_(result.change, alpha=result.weight / whole)
        state.whole = whole
        return super().tell(state, result)
