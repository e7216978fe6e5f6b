"""Share a tensor until it is written, and tell whether it has been, by torch's copy-on-write storage.

Unlike a tensor's version counter, this also sees writes through `.data`, NumPy and compiled kernels.
"""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from lagrad.problems.reach import Reach

LARGE_BYTES = 1 << 20
"""Smaller tensors are simply copied. Larger ones are data or frozen weights, which are worth sharing."""


def small_arrays(graph: Reach) -> list[np.ndarray]:
    """The NumPy arrays that a call may keep state in."""
    arrays = graph.of_type(np.ndarray)
    return [
        a for a in arrays if a.nbytes < LARGE_BYTES and a.flags.writeable and not isinstance(a, np.memmap)
    ]


def private(tensor: Tensor) -> Tensor:
    """A copy of `tensor` that takes no memory until one of the two is written."""
    # Memory that NumPy can see must stay where it is. torch marks it as not resizable.
    if tensor.untyped_storage().resizable():
        with suppress(RuntimeError):  # memory that torch did not allocate, such as a mapped file
            return torch._lazy_clone(tensor.detach())
    return tensor.detach().clone()


def watch(tensor: Tensor) -> None:
    """Make `untouched` true of `tensor` until its next write. It copies nothing."""
    with suppress(RuntimeError):  # it then counts as touched
        torch._lazy_clone(tensor)


def untouched(tensor: Tensor) -> bool:
    """Whether `tensor` is sure not to have been written since `watch`. A few reads count as writes."""
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def same_values(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (torch.equal(a, b) or not differing(a, b).any())


def differing(a: Tensor, b: Tensor) -> Tensor:
    """Where two tensors differ. NaN equals NaN."""
    return (a != b) & ~(a.isnan() & b.isnan())


def is_dense(tensor: Tensor) -> bool:
    """Whether `tensor` is ordinary numbers in memory: not sparse, quantised, lazy or a wrapper."""
    special = tensor.is_quantized or tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor)
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not special and not wraps
