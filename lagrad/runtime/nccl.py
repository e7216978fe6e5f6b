"""A process group that keeps the tensors of a barrier on the GPUs."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lagrad.errors import BadInput
from lagrad.runtime.group import GLANCE, Group
from lagrad.runtime.transport import Patience

_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
_UNREAD_TAG = 2**30


class NcclGroup(Group):
    """NCCL carries the tensors of a barrier, and gloo all else.

    Between the GPUs of one host NCCL waits for a dead rank for ever. gloo's connection to it breaks at once,
    so a rank that is kept waiting tries those connections.
    """

    backend = "nccl"

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, address: str, patience: Patience
    ) -> None:
        super().__init__(dist.PrefixStore("gloo", store), rank, size, device, address, patience)
        torch.cuda.set_device(device)
        self._check_gpus()
        options: Any = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=patience.task_seconds)
        with _no_watchdog():
            self._nccl: Any = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, size, options)
        # The first sum connects the ranks, in a call that cannot be watched. All are known to be here now.
        self.sum(torch.zeros(1, device=device))

    def close(self) -> None:
        self._nccl.abort()  # `shutdown` waits for ranks that may be gone
        super().close()

    def _on_device(self, start: Callable[[Any], Any]) -> None:
        began, reported = time.monotonic(), False
        next_look = began + GLANCE.total_seconds()
        try:
            work = start(self._nccl)
            while not work.is_completed():  # a wait with a timeout would give the communicator up
                seconds = (now := time.monotonic()) - began
                if now > next_look:
                    next_look = now + GLANCE.total_seconds()
                    reported = reported or self._report_stall(seconds)
                    self._check_ranks(seconds)
                time.sleep(min(seconds / 100, 0.01))  # adds about a hundredth to the wait
            work.wait()
        except RuntimeError as error:
            self._nccl.abort()  # or the next synchronisation with the GPU would hang
            raise self._lost(error) from None

    def _check_gpus(self) -> None:
        """Ranks may number the GPUs differently, so they compare the GPUs' own identifiers."""
        gpus = self.gather(str(torch.cuda.get_device_properties(self.device).uuid).encode())
        for rank, gpu in enumerate(gpus):
            if (first := gpus.index(gpu)) < rank:
                raise BadInput(
                    f"nccl needs a GPU for each rank, but ranks {first} and {rank} share one: "
                    'start fewer ranks, give device="cuda", or use gloo'
                )

    def _check_ranks(self, waited: float) -> None:
        if waited > self._patience.task_seconds:
            raise RuntimeError(f"Timed out after task_timeout ({self._patience.task_seconds:g} s)")
        for rank in range(self.size):
            if rank != self.rank:  # nobody receives it, but on a broken connection it raises
                self._gloo.send([torch.zeros(1)], rank, _UNREAD_TAG)


@contextmanager
def _no_watchdog() -> Iterator[None]:
    """A group made inside has no watchdog thread, which would answer a failure by aborting the process."""
    before = os.environ.get(_BLOCKING_WAIT)
    os.environ[_BLOCKING_WAIT] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_BLOCKING_WAIT]
        else:
            os.environ[_BLOCKING_WAIT] = before
