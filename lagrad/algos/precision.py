"""Half-precision vectors travel as they are, and are summed in float32.

bfloat16 has 8 bits, so a sum in it stops growing after 256 equal terms, and a mean stops moving.
For float32 and float64, the functions here return the very tensor that they are given.
"""

import torch
from torch import Tensor

_HALF = (torch.bfloat16, torch.float16)


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in _HALF


def wide(tensor: Tensor) -> Tensor:
    """The tensor in float32 at least. A checkpoint may hold a sum in half precision, so widen at each use."""
    return tensor.float() if tensor.dtype in _HALF else tensor


def narrow(tensor: Tensor, like: Tensor) -> Tensor:
    """The tensor in the dtype of `like`, as it travels or meets the model."""
    return tensor if tensor.dtype == like.dtype else tensor.to(like.dtype)
