"""The oracle that `work` calls: it counts, seeds, checks and slows down each call."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from lagrad.algos.base import Setting, State
from lagrad.problems.probe.replica import Part
from lagrad.problems.sample import Sample
from lagrad.workers.guard import PointGuard
from lagrad.workers.pool import Pool
from lagrad.workers.task import Job, is_finite

Pace = Callable[[int, int, float], float]
"""Called after each oracle call with its machine, its number there and its start. Returns the delay."""


class CountingOracle:
    """The `algos.Oracle` of one task."""

    def __init__(
        self,
        job: Job,
        part: Part,
        guard: PointGuard | None,
        first_key: int,
        setting: Setting,
        memories: dict[int, State],
        pool: Pool,
        pace: Pace | None,
    ) -> None:
        self.setting = setting
        self.calls = 0
        self.injected = 0.0
        self.unused: frozenset[int] = frozenset()  # by every call so far
        self._job = job
        self._part = part
        self._problem = part.problem
        self._guard = guard
        self._first_key = first_key
        self._memories = memories
        self._pool = pool
        self._pace = pace
        self._began = 0.0
        self._loss_sum = 0.0
        self._losses = 0
        self._first_bad: int | None = None
        self._bad_answer = False
        self._checked = (0, 0)

    @property
    def memory(self) -> State:
        return self._memories.setdefault(self._job.slot.machine, State())

    @property
    def loss(self) -> float | None:
        return self._loss_sum / self._losses if self._losses else None

    def sample(self) -> int:
        return self._first_key + self.calls

    def copy(self, x: Tensor) -> Tensor:
        return self._pool.copy(x)

    def grad(self, x: Tensor, sample: int | None = None) -> Tensor:
        out = self._pool.like(x)
        self._end(self._problem.gradient(self._point(x), self._begin(x.device, sample), out), out)
        return out

    def add_grad(self, out: Tensor, x: Tensor, alpha: float = 1.0, sample: int | None = None) -> Tensor:
        spare, point = self._pool.like(x), self._point(x)
        self._end(self._problem.add_gradient(point, self._begin(x.device, sample), out, alpha, spare), None)
        return out

    def prox(self, x: Tensor, beta: float, sample: int | None = None) -> Tensor:
        out = self._pool.like(x)
        self._end(self._problem.prox(self._point(x), beta, self._begin(x.device, sample), out), out)
        return out

    def not_finite(self, outputs: list[Tensor]) -> tuple[int, int] | None:
        """The first and last call that can have caused NaN or infinity, if there is any."""
        unchecked = [out for out in outputs if (out.data_ptr(), out._version) != self._checked]
        if not self._bad_answer and all(map(is_finite, unchecked)):
            return None
        return (0, max(self.calls - 1, 0)) if self._first_bad is None else (self._first_bad, self._first_bad)

    def _point(self, x: Tensor) -> Tensor:
        return self._guard.lend(x) if self._guard else x

    def _begin(self, device: torch.device, key: int | None) -> Sample:
        slot = self._job.slot
        if self.calls == slot.k and not slot.open:
            raise RuntimeError(f"the algorithm made more oracle calls than the {slot.k} that its slot grants")
        sample = Sample(self.setting.seed, self._first_key + self.calls if key is None else key)
        if self._pace:
            self._began = time.monotonic()
        self._part.seed(sample, device)
        return sample

    def _end(self, loss: float | None, answer: Tensor | None) -> None:
        if self._guard:
            self._guard.take_back()
            unused = self._problem.unused
            self.unused = self.unused & unused if self.calls else unused
            if unused or self._job.slot.machine in self._memories:
                self.memory._unused = unused
        bad = loss is not None and not math.isfinite(loss)
        if loss is not None:
            self._loss_sum += loss
            self._losses += 1
        if answer is not None:
            self._checked = answer.data_ptr(), answer._version
            if not is_finite(answer):
                bad = self._bad_answer = True
        else:
            self._checked = (0, 0)  # a problem may write through views that keep their own version
        if bad and self._first_bad is None:
            self._first_bad = self.calls
        if self._pace:
            self.injected += self._pace(self._job.slot.machine, self._job.turn + self.calls, self._began)
        self.calls += 1
