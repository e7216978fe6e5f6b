"""A gradient as a few numbers for each parameter, and how two such readings are compared."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import msgspec
import numpy as np
import torch
from torch import Tensor

from lagrad.problems.base import Parameter

_PERIOD = 4099  # a prime, so that the pattern falls differently on each row of a weight
_SHARE_OF_WHOLE = 0.01  # a gradient that should be 0 is rounding noise, on the scale of the others
_NOISE_MARGIN = 10


class Reading(msgspec.Struct, frozen=True):
    """One call's loss, and for each parameter its gradient's norm and two projections. None is not finite."""

    loss: float | None
    gradients: dict[str, list[float | None]]
    draws: bool  # from its device's generator, whose numbers differ between kinds of device

    @staticmethod
    def of(loss: float | None, gradient: Tensor, layout: Sequence[Parameter], draws: bool) -> "Reading":
        parts = {p.name: gradient[p.offset : p.offset + math.prod(p.shape)] for p in layout}
        summaries = {name: list(map(_finite, _summary(part))) for name, part in parts.items()}
        return Reading(_finite(loss), summaries, draws)

    @property
    def is_finite(self) -> bool:
        return all(None not in numbers for numbers in self.gradients.values())

    def difference(
        self, other: "Reading", tolerance: float, noise: Callable[[], Iterable["Reading"]] = tuple
    ) -> str | None:
        """What differs most, in words, or None if the two agree within a relative `tolerance`.

        `noise` gives this reading again with other rounding. Ten times that difference is allowed too.
        """
        distances = self._distances(other)
        if max(distances.values(), default=0) <= tolerance:
            return None
        spreads = [self._distances(again) for again in noise()]
        allowed = {
            name: max([tolerance, *(_NOISE_MARGIN * s[name] for s in spreads if math.isfinite(s[name]))])
            for name in distances
        }
        if not (beyond := [name for name in distances if distances[name] > allowed[name]]):
            return None
        if beyond == [""]:
            return f"the loss is {other.loss} in place of {self.loss}"
        name = max(filter(None, beyond), key=distances.__getitem__)
        by = f" by {distances[name]:.2g} of its size" if math.isfinite(distances[name]) else ""
        return f"the gradient of {name} differs{by}"

    def _distances(self, other: "Reading") -> dict[str, float]:
        """Relative ones, by parameter. The loss has the empty name."""
        whole = math.hypot(*(numbers[0] or 0 for numbers in self.gradients.values()))
        found = {"": _distance([self.loss], [other.loss], _SHARE_OF_WHOLE)}
        for name, numbers in self.gradients.items():
            found[name] = _distance(numbers, other.gradients.get(name, [None] * 3), _SHARE_OF_WHOLE * whole)
        return found


def nudged(x: Tensor, size: float, pattern: int, least: float = 0.0) -> Tensor:
    """`x` with each entry moved by up to `size` times its magnitude plus `least`, alike on every host."""
    moved = torch.empty_like(x)
    noise = _patterns()[pattern].div(math.sqrt(3)).to(x.device).repeat(256)
    for part, out in zip(x.split(len(noise)), moved.split(len(noise)), strict=True):
        out.copy_(part + size * (part * noise[: len(part)] + least * noise[: len(part)].abs()))
    return moved


def _summary(values: Tensor) -> list[float]:
    values = torch.view_as_real(values).flatten() if values.is_complex() else values
    squares, folded = 0.0, torch.zeros(min(len(values), _PERIOD), dtype=torch.float64)
    for chunk in values.split(256 * _PERIOD):
        wide = chunk.double()
        squares += float(wide.square().sum())
        if len(values) > _PERIOD:
            wide = torch.nn.functional.pad(wide, (0, -len(wide) % _PERIOD)).view(-1, _PERIOD).sum(0)
        folded += wide.cpu()
    return [math.sqrt(squares), *(_patterns()[:2, : len(folded)] * folded).sum(1).tolist()]


def _distance(ours: Sequence[float | None], theirs: Sequence[float | None], least: float) -> float:
    if None in ours or None in theirs:
        return 0.0 if (None in ours) == (None in theirs) else math.inf
    gap = max(abs((a or 0) - (b or 0)) for a, b in zip(ours, theirs, strict=True))
    return gap and gap / max(abs(ours[0] or 0), abs(theirs[0] or 0), least)


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


@functools.cache
def _patterns() -> Tensor:
    """Fixed numbers of mean 0 and variance 1. NumPy promises never to change this generator."""
    return torch.from_numpy(np.random.RandomState(0).uniform(-math.sqrt(3), math.sqrt(3), (8, _PERIOD)))
