"""A problem on a model with some of its parameters switched off."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from lagrad.errors import BadInput, check_number, unknown
from lagrad.problems.base import Problem
from lagrad.problems.sample import Sample
from lagrad.problems.similarity import hessian_times
from lagrad.problems.wrapper import Wrapper


class Masked(Wrapper):
    """h(x) = f(M x), whose gradient is M grad f(M x), for a mask M that multiplies entry by entry.

    `mask` maps patterns of parameter names to a number or a tensor, as in {"head.*": 0}; parameters that
    match none have 1. A plain number instead is the share to keep, drawn anew for each sample.
    With `gradient_only` the model runs whole, and the masked parameters just get no gradient.
    """

    def __init__(
        self, target: Problem, mask: float | Mapping[str, float | Tensor], *, gradient_only: bool = False
    ) -> None:
        super().__init__(target)
        self.constants = replace(Problem.constants, B=target.constants.B)
        self.offers &= {"repeat"}
        self._gradient_only = gradient_only
        if not isinstance(mask, Mapping):
            check_number("the share to keep", mask, most=1)
        self._mask = _flat_mask(target, mask) if isinstance(mask, Mapping) else mask

    def gradient(self, x: Tensor, sample: Sample, out: Tensor) -> float | None:
        mask, point = self._at(x, sample)
        loss = self.target.gradient(point, sample, out)
        out.mul_(mask)
        return loss

    add_gradient = Problem.add_gradient

    def hessian_times(self, x: Tensor, sample: Sample, vector: Tensor) -> Tensor:
        mask, point = self._at(x, sample)
        return hessian_times(self.target, point, sample, vector * mask).mul_(mask)

    def evaluate(self, x: Tensor) -> dict[str, object]:
        return self.target.evaluate(self._at(x, Sample(0, 0))[1])

    def _at(self, x: Tensor, sample: Sample) -> tuple[Tensor, Tensor]:
        if isinstance(self._mask, Tensor):
            mask = self._mask = self._mask.to(x.device)
        else:
            rng = torch.Generator(x.device).manual_seed(sample.word("mask"))
            mask = torch.rand(x.shape, generator=rng, device=x.device) < self._mask
        return mask, x if self._gradient_only else x * mask


def _flat_mask(problem: Problem, mask: Mapping[str, float | Tensor]) -> Tensor:
    flat, layout = problem.initial().fill_(1), problem.layout()
    for pattern, value in mask.items():
        matches = [place for place in layout if fnmatchcase(place.name, pattern)]
        if not matches:
            raise unknown("parameter", pattern, [place.name for place in layout])
        for place in matches:
            if (shape := tuple(torch.as_tensor(value).shape)) not in ((), place.shape):
                raise BadInput(f"the mask of {place.name} has shape {shape}, not {place.shape}")
            place.view(flat).copy_(torch.as_tensor(value).detach())
    return flat
