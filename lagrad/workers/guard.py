"""Keep the user's code from writing to a point that other tasks share."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lagrad.errors import BadInput
from lagrad.problems import writes

WRITTEN = "written weights"
"""The name under which a task returns, beside the buffers, what its calls added to the weights."""


class PointGuard:
    """Gives each call a copy of a shared point, and notes what the call writes to it."""

    def __init__(self) -> None:
        self._copy = torch.empty(0)
        self._shared: set[int] = set()
        self._may_write = False
        self._copied: Tensor | None = None  # the point that `_copy` equals
        self._lent = False
        self._written: Tensor | None = None
        self._calls = 0

    def over(self, inputs: Iterable[Tensor], may_write: bool) -> "PointGuard":
        """Begin a task with these tensors. A write is an error unless `may_write`."""
        self._shared = {tensor.untyped_storage()._cdata for tensor in inputs}
        self._may_write, self._copied, self._lent, self._written, self._calls = (
            may_write,
            None,
            False,
            None,
            0,
        )
        return self

    def lend(self, x: Tensor) -> Tensor:
        """The point to call at. One of the algorithm's own is given as it is, and keeps what is written."""
        self._lent = x.untyped_storage()._cdata in self._shared
        if not self._lent:
            return x
        if x is not self._copied:
            if (x.shape, x.dtype, x.device) != (self._copy.shape, self._copy.dtype, self._copy.device):
                self._copy = torch.empty_like(x)
            self._copy.copy_(x)
            self._copied = x
        writes.watch(self._copy)
        return self._copy

    def take_back(self) -> None:
        """Note what the call wrote to the copy."""
        x, self._calls = self._copied, self._calls + self._lent
        if x is None or not self._lent or writes.untouched(self._copy) or writes.same_values(self._copy, x):
            return
        if not self._may_write:
            raise BadInput("loss, prox or grad changed x in place; work on x.clone()")
        change, self._copied = self._copy - x, None
        self._written = change if self._written is None else self._written.add_(change)

    def close(self) -> Tensor | None:
        """End the task, and return the mean of what its calls added to the shared point, if anything."""
        written, self._copied, self._written = self._written, None, None
        return None if written is None else written.div_(self._calls)
