"""Minimising a target f with the help of cheaper, similar functions h: the round, and two baselines."""

from dataclasses import dataclass, replace
from typing import Self

from lagrad.algos.base import Oracle, Result, Setting, State, Task, Verdict, move
from lagrad.algos.local import LocalMethod
from lagrad.errors import BadInput, check_count, check_number
from lagrad.schedulers import Helpers, Slot
from lagrad.specs import name_of


@dataclass(frozen=True)
class Helped(LocalMethod):
    """A round is a task of the target, then local steps on the helpers, whose mean displacement x takes."""

    schedules = (Helpers,)
    needs = frozenset({"helpers"})

    def fitted(self, setting: Setting) -> Self:
        if self.lr is None:
            raise BadInput(f"{name_of(type(self))} needs lr, as in {name_of(type(self))}:lr=0.01")
        return self

    def work(self, oracle: Oracle, task: Task) -> Result:
        return self.work_target(oracle, task) if task.slot.oracle == "f" else super().work(oracle, task)

    def tell(self, state: State, result: Result) -> Verdict:
        return self.tell_target(state, result) if result.slot.oracle == "f" else super().tell(state, result)

    def work_target(self, oracle: Oracle, task: Task) -> Result:
        return Result(grad=oracle.grad(task.x))

    def tell_target(self, state: State, result: Result) -> Verdict:
        assert self.lr is not None
        move(state, result.grad, -self.lr)
        return None


@dataclass(frozen=True)
class Naive(Helped):
    """One step on the target, then k - 1 on the helpers, as if they were the target.

    A baseline: where the gradients differ, it settles at a point that is neither function's minimiser.
    """

    def ask(self, state: State, slot: Slot) -> Task | None:
        return Task(x=state.x) if slot.oracle == "f" or slot.k > 1 else None

    def step_count(self, task: Task) -> int:
        return task.slot.k - 1


@dataclass(frozen=True)
class FineTuning(Helped):
    """`pretrain` rounds of k steps on the helpers alone, then one step a round on the target alone.

    `pretrain` defaults to half of the rounds, and `target_lr` to `lr`.
    """

    pretrain: int | None = None
    target_lr: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("pretrain", self.pretrain, least=0)
        check_number("target_lr", self.target_lr)

    def fitted(self, setting: Setting) -> Self:
        if self.pretrain is not None:
            return super().fitted(setting)
        if setting.steps is None:
            raise BadInput("fine-tuning needs steps or pretrain, as in fine-tuning:pretrain=100")
        return replace(super().fitted(setting), pretrain=setting.steps // 2)

    def ask(self, state: State, slot: Slot) -> Task | None:
        assert self.pretrain is not None
        return Task(x=state.x) if slot.oracle == ("h" if slot.step < self.pretrain else "f") else None

    def tell_target(self, state: State, result: Result) -> Verdict:
        return Naive(self.target_lr or self.lr).tell_target(state, result)
