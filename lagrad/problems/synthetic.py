"""What the problems that are given by a formula have in common."""

import copy
import math
from typing import Self

import torch
from torch import Tensor

from lagrad.errors import BadInput, check_number
from lagrad.problems.base import Problem

SCALE_LIMIT = 1e30


class Synthetic(Problem):
    """A float64 problem that starts at 0 and holds nothing but numbers and constant tensors."""

    runs_user_code = False
    dimension: int

    def initial(self) -> Tensor:
        return torch.zeros(self.dimension, dtype=torch.float64)

    def placed(self, device: torch.device, plain: bool = False) -> Self:
        moved = copy.copy(self)
        vars(moved).update({name: t.to(device) for name, t in vars(self).items() if isinstance(t, Tensor)})
        return moved

    def identity(self) -> dict[str, str]:
        return {**super().identity(), "instance": type(self).__name__}


def check_scale(name: str, value: float) -> None:
    """Refuse a constant that is not positive, or whose products with others float64 might not hold."""
    check_number(name, value, most=SCALE_LIMIT)
    if value is None or value < 1 / SCALE_LIMIT:
        raise BadInput(f"{name} must be at least {1 / SCALE_LIMIT:g}, not {value}")


def check_class(L: float, H: float, B: float) -> None:
    check_scale("L", L)
    check_scale("B", B)
    if math.inf != H:
        check_scale("H", H)
