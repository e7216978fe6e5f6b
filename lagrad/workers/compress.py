"""Lossy compression around `work`. It is part of the task, so every back end gives the same bits."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lagrad.algos.base import State
from lagrad.algos.precision import is_half, wide
from lagrad.errors import check_number
from lagrad.workers.pool import Pool
from lagrad.workers.task import BUFFER, Tensors

_PART = "/"  # a compressed tensor travels as parts named NAME/DTYPE/SIZE/PART
_SMALLEST = 16  # numbers in a vector that is worth compressing
_STRIDE = 61  # a prime, so that a sample meets every column of a weight


@dataclass(frozen=True)
class Codec:
    """Sends vectors as their largest entries, or in bfloat16, or both.

    What an update loses stays with its machine and is added to its next one: error feedback. That suits only
    values that add up, so the other vectors of a result travel as those of a task do, with every entry.
    """

    def encode_task(self, name: str, tensor: Tensor) -> Tensors:
        """What is sent for one tensor of a task."""
        if self.rounds and _compressible(name, tensor) and not is_half(tensor):
            return {_label(name, tensor, "values"): tensor.bfloat16()}
        return {name: tensor}

    def encode_result(self, tensors: Tensors, updates: Collection[str], memory: State, pool: Pool) -> Tensors:
        sent: Tensors = {}
        for name, tensor in tensors.items():
            if name not in updates or not _compressible(name, tensor):
                sent |= self.encode_task(name, tensor)
                continue
            residuals, residual = vars(memory).setdefault("compression_residuals", {}), wide(tensor)
            residuals[name] = residual.add_(residuals[name]) if name in residuals else residual
            indices = self.largest(residual, pool)
            exact = residual if indices is None else residual[indices]
            values = sent[_label(name, tensor, "values")] = self._rounded(exact, tensor)
            if indices is None:
                residual.sub_(values)
            else:
                sent[_label(name, tensor, "indices")] = indices.int() if len(tensor) < 2**31 else indices
                residual[indices] = exact - values
        return sent

    def decode(self, tensors: Tensors, pool: Pool) -> Tensors:
        whole = {name: tensor for name, tensor in tensors.items() if _PART not in name}
        for label, values in tensors.items():
            if label.endswith(f"{_PART}values"):
                name, dtype, size, _ = label.split(_PART)
                whole[name] = out = pool.empty((int(size),), getattr(torch, dtype), values.device)
                indices = tensors.get(_label(name, out, "indices"))
                if indices is None:
                    out.copy_(values)
                else:
                    out.zero_()[indices] = values.to(out.dtype)
        return whole

    @property
    def rounds(self) -> bool:
        return True

    def largest(self, vector: Tensor, pool: Pool) -> Tensor | None:
        """The indices of the entries to send, or None for all."""
        return None

    def _rounded(self, exact: Tensor, original: Tensor) -> Tensor:
        if is_half(original):  # a residual can outgrow float16, and then the rest of it waits
            most = torch.finfo(original.dtype).max
            return exact.clamp(-most, most).to(original.dtype)
        return exact.bfloat16() if self.rounds else exact


@dataclass(frozen=True)
class Bf16(Codec):
    """Send points and results as bfloat16: half the bytes of float32."""


@dataclass(frozen=True)
class TopK(Codec):
    """Send only the largest `fraction` of each update's entries. With `bf16`, round those and the points."""

    fraction: float = 0.01
    bf16: bool = False

    def __post_init__(self) -> None:
        check_number("fraction", self.fraction, most=1)

    @property
    def rounds(self) -> bool:
        return self.bf16

    def largest(self, vector: Tensor, pool: Pool) -> Tensor:
        sizes = torch.abs(vector, out=pool.like(vector))
        count = math.ceil(self.fraction * len(vector))
        sample, rank = sizes[::_STRIDE], 2 * count // _STRIDE + 8
        if sizes.is_cpu and rank < len(sample) / 2:
            # A sample gives a threshold that few more than `count` pass, and only those need ranking.
            threshold = sample.topk(rank).values[-1]
            passing = torch.from_numpy(np.flatnonzero((sizes >= threshold).numpy()))
            if len(passing) >= count:
                return passing[sizes[passing].topk(count, sorted=False).indices]
        return sizes.topk(count, sorted=False).indices


BUILTIN = (Bf16, TopK)


def _compressible(name: str, tensor: Tensor) -> bool:
    return name[0] != BUFFER and tensor.is_floating_point() and tensor.ndim == 1 and len(tensor) >= _SMALLEST


def _label(name: str, tensor: Tensor, part: str) -> str:
    return _PART.join([name, str(tensor.dtype).removeprefix("torch."), str(len(tensor)), part])
