"""Helpers' steps, corrected towards the target (Chayti and Karimireddy, "Auxiliary Information")."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from lagrad.algos import auxiliary_theory as theory
from lagrad.algos.base import (
    Oracle,
    Result,
    Setting,
    State,
    Task,
    Verdict,
    accumulate,
    for_tasks,
    mean_gradient,
)
from lagrad.algos.helped import Helped
from lagrad.algos.precision import is_half, narrow, wide
from lagrad.errors import check_count, check_number
from lagrad.schedulers import Slot
from lagrad.specs import name_of

TUNED_A = 0.1  # as in the paper's experiments; its formula for a holds only at its own small step


@dataclass(frozen=True)
class Momentum(Helped):
    """Helpers' steps corrected by a running mean m, which gives its newest term the weight `a`.

    m starts at the mean of `warmup` samples at the first point, or at zero if that is 0. Those samples
    are the first round's own, so a warm-up of 1 costs nothing.
    """

    a: float | None = None
    warmup: int | None = None

    updates = frozenset({"delta"})  # the target's gradient is set against the helpers' whole ones

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("a", self.a, most=1)
        check_count("warmup", self.warmup, least=0)

    def fitted(self, setting: Setting) -> Self:
        warmup = 1 if self.warmup is None else self.warmup
        return replace(super().fitted(setting), a=self.a or TUNED_A, warmup=warmup)

    def work_target(self, oracle: Oracle, task: Task) -> Result:
        calls = self.warmup if self.warmup and self.warms(task.slot) else 1
        return Result(grad=mean_gradient(oracle, task.x, calls))

    def warms(self, slot: Slot) -> bool:
        return slot.step == 0 and bool(self.warmup)


@dataclass(frozen=True)
class AuxMOMV0(Momentum):
    """Helpers' steps corrected by momentum on the target's gradient. The one to use on networks.

        m = (1 - a) m + a grad f(x);  k times: y = y - lr * (grad h(y; z) - grad h(x; z) + m)

    With k = 1 it is SGD with momentum. It has no guarantee, and helpers keep no state.
    """

    spec_name = "auxmom-v0"
    needs = frozenset({"helpers", "repeat"})

    def start(self, state: State) -> None:
        state.m = torch.zeros_like(state.x)

    def ask(self, state: State, slot: Slot) -> Task | None:
        return Task(x=state.x) if slot.oracle == "f" else Task(x=state.x, m=for_tasks(state, state.m))

    def tell_target(self, state: State, result: Result) -> Verdict:
        assert self.a is not None
        state.m = wide(state.m).lerp_(wide(result.grad), 1.0 if self.warms(result.slot) else self.a)
        return "held"

    def begin(self, oracle: Oracle, task: Task) -> Tensor:
        assert self.lr is not None  # in the first step the two gradients cancel, so it needs no call
        return oracle.setting.project(oracle.copy(task.x).sub_(task.m, alpha=self.lr))

    def step_count(self, task: Task) -> int:
        return task.slot.k - 1

    def step(self, oracle: Oracle, y: Tensor, task: Task) -> None:
        assert self.lr is not None
        z = oracle.sample()
        end = accumulate(oracle, wide(y), y, -self.lr, z)
        accumulate(oracle, end, task.x, self.lr, z)
        oracle.setting.project(end.sub_(task.m, alpha=self.lr))
        if is_half(y):
            y.copy_(end)


@dataclass(frozen=True)
class AuxMOM(Momentum):
    """Helpers' steps corrected by momentum on D = grad f - grad h. It has a guarantee.

        m_i = (1 - a) m_i + a D_i(x);  k times: y = y - lr * (grad h_i(y) + m_i)

    Each helper keeps its m_i, and refreshes it in the rounds that sample it. With `lr` left out, `lr`,
    `a` and `warmup` are the theory's, which are very cautious. On networks prefer `AuxMOMV0`.
    """

    spec_name = "auxmom"
    rule: ClassVar[theory.Rule] = theory.MOM

    def fitted(self, setting: Setting) -> Self:
        if self.lr is not None:
            return super().fitted(setting)
        lr, a = self.rule.settings(name_of(type(self)), setting)
        warmup = setting.steps if setting.constants.sigma_d else 1
        return replace(self, lr=lr, a=self.a or a, warmup=warmup if self.warmup is None else self.warmup)

    def guarantee(self, setting: Setting) -> float | None:
        """A bound on the mean of E|grad f|^2 over all the local steps' points, where the theory gives one."""
        fitted = self.fitted(setting)
        assert fitted.lr is not None
        assert fitted.a is not None
        return self.rule.guarantee(setting, fitted.lr, fitted.a, fitted.warmup) if fitted.warmup else None

    def start(self, state: State) -> None:
        state.last = {}  # the last round of each helper that has run

    def ask(self, state: State, slot: Slot) -> Task | None:
        if slot.oracle == "f":
            return Task(x=state.x)
        task = Task(x=state.x) if self.warms(slot) else self.news(state, slot)
        if self.warmup and slot.machine not in state.last:
            task.x0, task.grad0, task.sample0 = state.first
        state.last[slot.machine] = slot.step
        if len(state.last) == state.setting.scheduler.helpers:
            state.first = None
        return task

    def tell_target(self, state: State, result: Result) -> Verdict:
        state.grad, state.sample = result.grad, int(result.sample)
        if self.warms(result.slot):
            state.first = state.x.clone(), state.grad, state.sample
        return "held"

    def work_target(self, oracle: Oracle, task: Task) -> Result:
        sample = oracle.sample()
        return Result(sample=sample, weight=1.0, grad=super().work_target(oracle, task).grad)

    def begin(self, oracle: Oracle, task: Task) -> Tensor:
        memory, correlated = oracle.memory, "correlated" in oracle.setting.offers
        if not hasattr(memory, "m"):
            memory.m = wide(task.grad0.clone() if self.warmup else torch.zeros_like(task.x))
            for i in range(warmup := self.warmup or 0):
                accumulate(oracle, memory.m, task.x0, -1 / warmup, task.sample0 + i if correlated else None)
        if not self.warms(task.slot):
            memory.m = wide(memory.m)
            self.refresh(oracle, task, memory.m, task.sample if correlated else oracle.sample())
        return super().begin(oracle, task)

    def step(self, oracle: Oracle, y: Tensor, task: Task) -> None:
        self.corrected_step(oracle, y, oracle.memory.m)

    def news(self, state: State, slot: Slot) -> Task:
        """What a helper needs in order to `refresh`."""
        return Task(x=state.x, grad=state.grad, sample=state.sample)

    def refresh(self, oracle: Oracle, task: Task, m: Tensor, z: int) -> None:
        assert self.a is not None
        accumulate(oracle, m.lerp_(wide(task.grad), self.a), task.x, -self.a, z)


@dataclass(frozen=True)
class AuxMVR(AuxMOM):
    """AuxMOM with variance-reduced momentum, which has the better guarantee under noise.

        m_i = D_i(x; z) + (1 - a) (m_i - D_i(x_prev; z))

    x_prev is where helper i last ran, so sampled helpers cost the target up to one more call each.
    """

    spec_name = "auxmvr"
    needs = frozenset({"helpers", "repeat"})
    rule = theory.MVR

    def start(self, state: State) -> None:
        super().start(state)
        state.origin, state.previous = state.x.clone(), {}  # the helpers of a round share one tensor

    def ask(self, state: State, slot: Slot) -> Task | None:
        if slot.oracle == "h" or self.warms(slot):
            return super().ask(state, slot)
        helpers = state.setting.scheduler.drawn(state.setting.seed, slot.step)
        points = {state.last.get(i, 0): state.previous.get(i, state.origin) for i in helpers}
        state.places = {step: place for place, step in enumerate(points)}
        named = {f"x_prev{place}": point for place, point in enumerate(points.values())}
        return Task(x=state.x, places=len(points), **named)

    def work_target(self, oracle: Oracle, task: Task) -> Result:
        assert self.a is not None
        result = super().work_target(oracle, task)
        if not self.warms(task.slot):
            grad = vars(result).pop("grad")
            for place in range(task.places):
                earlier = wide(oracle.grad(getattr(task, f"x_prev{place}"), result.sample))
                change = torch.add(grad, earlier, alpha=self.a - 1, out=earlier)
                setattr(result, f"change{place}", narrow(change, grad))
        return result

    def tell_target(self, state: State, result: Result) -> Verdict:
        if self.warms(result.slot):
            return super().tell_target(state, result)
        state.changes = {step: getattr(result, f"change{place}") for step, place in state.places.items()}
        state.here, state.sample = state.x.clone(), int(result.sample)
        return "held"

    def news(self, state: State, slot: Slot) -> Task:
        x_prev = state.previous.get(slot.machine, state.origin)
        state.previous[slot.machine] = state.here
        change = state.changes[state.last.get(slot.machine, 0)]
        return Task(x=state.x, x_prev=x_prev, change=change, sample=state.sample)

    def refresh(self, oracle: Oracle, task: Task, m: Tensor, z: int) -> None:
        assert self.a is not None
        torch.add(task.change, m, alpha=1 - self.a, out=m)
        accumulate(oracle, m, task.x, -1.0, z)
        accumulate(oracle, m, task.x_prev, 1 - self.a, z)
