"""The layer that scales a table's features."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_NOISE = 1e-15  # values that differ by a smaller share are equal but for float64's rounding
_NARROW = 0.1  # a sparse feature whose range is a smaller share of its size is centred all the same
_LEAST_SPREAD = 2**-14  # as a share of the centre: below it float32 has under ten bits for the differences
_FLOAT32_RANGE = 1e30


class Scaling(nn.Module):
    """Centres and scales features inside the model, so that the trained one takes the file's own numbers.

    `seen` holds the training rows. Dense features get mean 0 and deviation 1, and sparse ones a largest
    size of 1. Where float32 would blur a feature, as it does Unix times, this layer works in float64.
    """

    def __init__(self, seen: Any) -> None:
        super().__init__()
        dense = isinstance(seen, np.ndarray)
        low, high = (end if dense else end.toarray().ravel() for end in (seen.min(0), seen.max(0)))
        size, span = np.maximum(abs(low), abs(high)).astype(float), high.astype(float) - low
        varies = span > _NOISE * size
        if dense:
            centre, spread = seen.mean(0, dtype=float), np.where(varies, seen.std(0, dtype=float), 0)
        else:
            narrow = varies & (span < _NARROW * size)
            centre, spread = np.where(narrow, low + span / 2, 0), np.where(narrow, span / 2, size)
        spread = np.where(spread > 0, spread, np.inf)  # a constant feature says nothing
        blurred = (spread < _LEAST_SPREAD * abs(centre)) | (spread < 1 / _FLOAT32_RANGE)
        self.wide = bool((blurred | (size > _FLOAT32_RANGE)).any())
        dtype = torch.float64 if self.wide else torch.float32
        self.centre = nn.Parameter(torch.tensor(centre, dtype=dtype), requires_grad=False)
        self.spread = nn.Parameter(torch.tensor(spread, dtype=dtype), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        scaled = (x - self.centre) / self.spread
        return scaled.float() if self.wide else scaled
