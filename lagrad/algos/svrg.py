"""SVRG (Johnson and Zhang, 2013) across rounds: full gradients in parallel, inner steps on one machine."""

import bisect
import math
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from lagrad.algos import step_sizes
from lagrad.algos.base import Algorithm, Oracle, Result, Setting, State, Task, Verdict, accumulate, for_tasks
from lagrad.algos.one_machine import longest_chain
from lagrad.algos.precision import is_half, narrow, wide
from lagrad.errors import BadInput, check_choice, check_count, check_number
from lagrad.problems.sample import Sample
from lagrad.problems.tuning import Pace
from lagrad.schedulers import Intermittent, Layer, Path, Slot

_STAGES = 5  # fewer leave the last anchor far off, and more leave each stage few samples


@dataclass(frozen=True)
class SVRG(Algorithm):
    """Variance-reduced steps on a fixed set of `samples`, whose full gradient all machines share out.

    A stage computes mu = mean_j grad f(x; z_j), then takes `inner` steps from y = x, each with a random j,

        y = Proj(y - lr (grad f(y; z_j) - grad f(x; z_j) + mu + lam y))

    and keeps a random one of them, or the last, as x. It takes ceil(samples / (K M)) + ceil(2 inner / K)
    rounds. With `lr` set, `samples` and `inner` default to half each of a fifth of the run, `lam` to 0 and
    `keep` to the last. Without it, all are the proof's, which halve the regularised gap at every stage.
    """

    lr: float | None = None
    samples: int | None = None
    inner: int | None = None
    lam: float | None = None
    keep: Literal["random", "last"] | None = None
    stages: int | None = field(default=None, kw_only=True)
    """Set by `fitted`: the whole stages that `steps` has room for. Any rounds left over stay idle."""

    schedules = (Path, Layer, Intermittent)
    needs = frozenset({"repeat"})

    def __post_init__(self) -> None:
        check_number("lr", self.lr)
        check_count("samples", self.samples)
        check_count("inner", self.inner)
        check_number("lam", self.lam, zero=True)
        if self.keep is not None:
            check_choice("keep", self.keep, ("random", "last"))
        if self.lr and self.lam and self.lr * self.lam >= 1:
            raise BadInput(f"lr * lam must be below 1, not {self.lr * self.lam:g}")

    def fitted(self, setting: Setting) -> Self:
        longest_chain(self, setting)
        fit = self._budgeted(setting) if self.lr and not (self.samples and self.inner) else self
        fit = fit._sized(fit.samples or fit._most_samples(setting), setting)
        if fit.stages == 0:
            raise BadInput(f"steps={setting.steps} is too few: a stage takes {fit._rounds(setting)} rounds")
        return replace(fit, keep=None) if fit.keep == "random" else fit  # one rule has one spec

    def pace(self, setting: Setting) -> Pace:
        fit = self._budgeted(setting)
        return Pace(setting.steps and fit.inner and setting.steps // fit._rounds(setting) * fit.inner)

    def start(self, state: State) -> None:
        state.machine = longest_chain(self, state.setting)
        state.y, state.kept, state.mu = state.x.clone(), state.x.clone(), state.x.new_zeros(state.x.shape)
        state.stage = state.asked = state.summed = state.calls = 0

    def ask(self, state: State, slot: Slot) -> Task | None:
        assert self.samples is not None
        assert self.inner is not None
        if state.stage == self.stages:
            return None
        if state.summed < self.samples:
            first, state.asked = state.asked, min(state.asked + slot.k, self.samples)
            return Task(x=state.x, first=first, end=state.asked) if first < state.asked else None
        if slot.machine != state.machine:
            return None
        first, state.calls = state.calls, min(state.calls + slot.k, 2 * self.inner)
        mu = for_tasks(state, state.mu)
        return Task(x=state.x, y=state.y, mu=mu, stage=state.stage, first=first, end=state.calls)

    def work(self, oracle: Oracle, task: Task) -> Result:
        if hasattr(task, "y"):
            return self._inner_calls(oracle, task)
        total = wide(oracle.grad(task.x, task.first))
        for sample in range(task.first + 1, task.end):
            accumulate(oracle, total, task.x, sample=sample)
        if is_half(task.x):  # the sum might overflow float16, so its mean travels, with the count as weight
            count = task.end - task.first
            return Result(total=narrow(total.div_(count), task.x), weight=count)
        return Result(total=total, weight=1)

    def tell(self, state: State, result: Result) -> Verdict:
        assert self.samples is not None
        assert self.inner is not None
        if hasattr(result, "total"):
            state.mu = wide(state.mu).add_(result.total, alpha=result.weight / self.samples)
            state.summed = state.asked
            return "held"
        state.y.copy_(result.y)
        if hasattr(result, "kept"):
            state.kept.copy_(result.kept)
        if state.calls < 2 * self.inner:
            return "held"
        state.y.copy_(state.x.copy_(state.kept))
        state.mu.zero_()
        state.stage += 1
        state.asked = state.summed = state.calls = 0
        return None

    def draw(self, seed: int, purpose: str, index: int, choices: int) -> int:
        """The `index`-th of the run's shared random numbers below `choices`."""
        return Sample(seed, index).word(purpose) * choices >> 32

    def _inner_calls(self, oracle: Oracle, task: Task) -> Result:
        """Calls 2 i and 2 i + 1 make step i. Only y passes between them, so a round may end there."""
        lr, lam, samples, inner, seed = self.lr, self.lam, self.samples, self.inner, oracle.setting.seed
        assert lr and samples and inner and lam is not None  # noqa: PT018
        kept = inner - 1 if self.keep == "last" else self.draw(seed, "kept", task.stage, inner)
        y, result, decay = wide(oracle.copy(task.y)), Result(), 1 - lr * lam
        for call in range(task.first, task.end):
            step, second = divmod(call, 2)
            sample = self.draw(seed, "inner", task.stage * inner + step, samples)
            if not second:
                accumulate(oracle, y, narrow(y, task.x), -lr / decay, sample).mul_(decay)
                continue
            oracle.setting.project(accumulate(oracle, y, task.x, lr, sample).sub_(task.mu, alpha=lr))
            if step == kept:
                result.kept = narrow(oracle.copy(y), task.x)
        result.y = narrow(y, task.x)
        return result

    def _budgeted(self, setting: Setting) -> Self:
        """Share a stage's rounds equally between the full gradient and the inner steps."""
        if not setting.steps:
            return self
        graph, rounds = setting.scheduler, setting.steps // _STAGES
        samples = self.samples or max(rounds // 2, 1) * graph.batch
        inner = self.inner or max((rounds - rounds // 2) * graph.chain // 2, 1)
        return replace(self, samples=samples, inner=inner, lam=self.lam or 0.0, keep=self.keep or "last")

    def _most_samples(self, setting: Setting) -> int:
        """The largest n that leaves log2(n) stages, which is what it takes to reach the error of n."""
        c = setting.constants
        steps = step_sizes.required(self, "samples", setting.steps if c.L and c.B else None, setting)

        def too_many(n: int) -> bool:
            return steps // self._sized(n, setting)._rounds(setting) < math.log2(n)

        return bisect.bisect_left(range(2, steps * setting.scheduler.batch + 1), True, key=too_many) + 1

    def _sized(self, samples: int, setting: Setting) -> Self:
        c, lam = setting.constants, self.lam
        if lam is None:
            lam = c.L / (c.B * math.sqrt(samples)) if c.L and c.B else 0.0
        smoothness = c.H + lam
        if not (self.lr and self.inner) and not (lam and smoothness < math.inf):
            raise BadInput("svrg needs lr and inner (their defaults need a smooth problem, and lam above 0)")
        lr, inner = self.lr or 1 / (10 * smoothness), self.inner or math.ceil(50 * smoothness / lam)
        fit = replace(self, lr=lr, samples=samples, inner=inner, lam=lam)
        return replace(fit, stages=setting.steps and setting.steps // fit._rounds(setting))

    def _rounds(self, setting: Setting) -> int:
        assert self.samples is not None
        assert self.inner is not None
        graph = setting.scheduler
        return math.ceil(self.samples / graph.batch) + math.ceil(2 * self.inner / graph.chain)
