"""A problem around another."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from lagrad.errors import BadInput
from lagrad.problems.base import Buffers, Parameter, Problem
from lagrad.problems.sample import Sample
from lagrad.problems.similarity import hessian_times


class Wrapper(Problem):
    """A problem that answers as `target` does, but for what a subclass overrides."""

    def __init__(self, target: Problem, weight: float | None = None) -> None:
        if not isinstance(target, Problem):
            raise BadInput(f"the target must be a Problem, not a {type(target).__name__}")
        self.target, self._weight = target, weight
        self.constants, self.defaults = target.constants, target.defaults
        self.offers = target.offers - {"helpers", "correlated"}
        vars(self)["seeds_globals"] = target.seeds_globals

    @property
    def weight(self) -> float | None:
        return self._weight

    @property
    def size(self) -> int | None:
        return getattr(self.target, "size", None)

    def initial(self) -> Tensor:
        return self.target.initial()

    def gradient(self, x: Tensor, sample: Sample, out: Tensor) -> float | None:
        return self.target.gradient(x, sample, out)

    def add_gradient(
        self, x: Tensor, sample: Sample, out: Tensor, alpha: float, spare: Tensor
    ) -> float | None:
        return self.target.add_gradient(x, sample, out, alpha, spare)

    def prox(self, x: Tensor, beta: float, sample: Sample, out: Tensor) -> float | None:
        return self.target.prox(x, beta, sample, out)

    def hessian_times(self, x: Tensor, sample: Sample, vector: Tensor) -> Tensor:
        return hessian_times(self.target, x, sample, vector)

    def evaluate(self, x: Tensor) -> dict[str, Any]:
        return self.target.evaluate(x)

    def replica(self, device: torch.device) -> Self:
        replica = copy.copy(self)
        replica.target = self.target.replica(device)
        return replica

    def layout(self) -> list[Parameter]:
        return self.target.layout()

    def read_buffers(self) -> Buffers:
        return self.target.read_buffers()

    def write_buffers(self, buffers: Buffers) -> None:
        self.target.write_buffers(buffers)

    def model_at(self, x: Tensor, buffers: Buffers) -> nn.Module | None:
        return self.target.model_at(x, buffers)

    def identity(self) -> dict[str, str]:
        return self.target.identity()
