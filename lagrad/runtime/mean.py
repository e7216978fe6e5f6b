"""The weighted mean of a release's results."""

from typing import Any

import torch

from lagrad.workers.task import BUFFER, Tensors


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which floats of `dtype` are summed: at least single precision.

    >>> wide(torch.bfloat16), wide(torch.float64)
    (torch.float32, torch.float64)
    """
    single = torch.complex64 if dtype.is_complex else torch.float32
    return single if dtype.itemsize < single.itemsize else dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Mean:
    """A running mean, taken in the order of `add`, so that results need not wait in memory.

    Numbers and float tensors are averaged by name. Of anything else the last one stands. A mean of
    half-precision tensors is kept in float32 until `finish`. Checkpoints hold the attributes as they are.
    """

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.tensors: Tensors = {}
        self.sent_as: dict[str, str] = {}  # the dtype of each name whose mean has been widened
        self.weights: dict[str, float] = {}
        self.weight = 0.0
        self.tasks = 0

    def add(self, values: dict[str, Any], tensors: Tensors, weight: float) -> None:
        """Takes `tensors` over: the first of each name becomes the mean."""
        self.weight += weight
        self.tasks += 1
        for name, tensor in tensors.items():
            share = self._share(name, weight)
            if share == 1 or not (tensor.is_floating_point() or tensor.is_complex()):
                self.tensors[name] = tensor
                continue
            mean = self.tensors[name]
            if tensor.dtype != wide(tensor.dtype):
                self.sent_as[name] = dtype_name(tensor.dtype)
                mean, tensor = mean.to(wide(mean.dtype)), tensor.to(wide(tensor.dtype))
            if name[0] == BUFFER:  # a constant buffer may hold infinities, which lerp turns into NaN
                self.tensors[name] = torch.where(mean == tensor, mean, mean.lerp(tensor, share))
            else:
                self.tensors[name] = mean.lerp_(tensor, share)
        for name, value in values.items():
            share, mean = self._share(name, weight), self.values.get(name, value)
            numbers = type(value) in (int, float) and type(mean) in (int, float)
            self.values[name] = mean + share * (value - mean) if numbers and value != mean else value

    def finish(self) -> None:
        """Round each mean, once, to the dtype in which its tensors came."""
        for name, dtype in self.sent_as.items():
            self.tensors[name] = self.tensors[name].to(getattr(torch, dtype))

    def _share(self, name: str, weight: float) -> float:
        self.weights[name] = total = self.weights.get(name, 0.0) + weight
        return weight / total if total else 1
