"""A problem around another."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from lagrad.errors import BadInput
from lagrad.problems.base import Parameter, Problem
from lagrad.problems.buffers import Buffers, TrackedBuffers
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
        vars(self)["runs_user_code"] = target.runs_user_code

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

    def rehearse(self, x: Tensor) -> dict[str, Any]:
        return self.target.rehearse(x)

    @property
    def rehearsals(self) -> float:
        return self.target.rehearsals

    def placed(self, device: torch.device, plain: bool = False) -> Self:
        placed = copy.copy(self)
        placed.target = self.target.placed(device, plain)
        return placed

    def recipe(self, name: Callable[[object], object]) -> object:
        return type(self), self.target.recipe(name)

    @property
    def module(self) -> nn.Module | None:
        return self.target.module

    @property
    def buffers(self) -> TrackedBuffers | None:
        return self.target.buffers

    @property
    def unused(self) -> frozenset[int]:
        return self.target.unused

    def layout(self) -> list[Parameter]:
        return self.target.layout()

    def model_at(self, x: Tensor, buffers: Buffers) -> nn.Module | None:
        return self.target.model_at(x, buffers)

    def identity(self) -> dict[str, str]:
        return self.target.identity()
