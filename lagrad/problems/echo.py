"""A problem that costs next to nothing."""

from typing import Any

import torch
from torch import Tensor

from lagrad.errors import check_count
from lagrad.problems.base import Parameter, Problem
from lagrad.problems.sample import Sample
from lagrad.problems.tuning import suited
from lagrad.specs import remembered

MAX_DIMENSION = 2**31


class Echo(Problem):
    """The quadratic |x|^2 / 4, from a vector of ones."""

    runs_user_code = False
    # Steps so small that x stays clear of the subnormal numbers, which are slow, for 10^8 updates.
    defaults = suited(lr=1e-6, gamma=1e-15)

    def __init__(self, dim: int) -> None:
        self.dim, self.dtype = dim, torch.get_default_dtype()

    def initial(self) -> Tensor:
        return torch.ones(self.dim, dtype=self.dtype)

    def layout(self) -> list[Parameter]:
        return [Parameter("x", 0, (self.dim,), (1,))]  # without making the vector, which may not fit

    def gradient(self, x: Tensor, sample: Sample, out: Tensor) -> None:
        torch.mul(x, 0.5, out=out)

    def add_gradient(self, x: Tensor, sample: Sample, out: Tensor, alpha: float, spare: Tensor) -> None:
        out.add_(x, alpha=alpha / 2)

    def evaluate(self, x: Tensor) -> dict[str, Any]:
        return {"loss": float(x.dot(x)) / 4}


@remembered
def echo(dim: int = 112) -> Problem:
    """The gradient is x/2 and costs next to nothing, so that a run times the runtime alone."""
    check_count("dim", dim, most=MAX_DIMENSION)
    return Echo(dim)
