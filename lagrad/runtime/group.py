"""A torch.distributed process group of lagrad's own. Only tensors cross it, never pickles."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from lagrad.errors import RunFailed
from lagrad.runtime.mean import dtype_name
from lagrad.runtime.transport import Log, Patience
from lagrad.workers.tree import Packed

GLANCE = timedelta(seconds=0.2)  # Python sees no signal during a wait
MESSAGE_BYTES = 64 << 20

Shapes = dict[str, tuple[str, tuple[int, ...]]]
"""The dtype and shape of each name."""


class Group:
    """A gloo group. It leaves the default process group, which the user's script may have, alone."""

    backend = "gloo"

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, address: str, patience: Patience
    ) -> None:
        self.rank, self.size, self.device = rank, size, device
        self._patience = patience
        self.log: Log = lambda *_, **__: None
        timeout = timedelta(seconds=patience.wait_seconds)
        self._gloo: Any
        try:
            if "GLOO_SOCKET_IFNAME" in os.environ:
                self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
            else:  # left to itself, gloo listens on what the host's name resolves to, often 127.0.1.1
                options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
                options._timeout = timeout
                options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
                self._gloo = dist.ProcessGroupGloo(store, rank, size, options)
        except RuntimeError as error:
            raise RunFailed(f"rank {rank} could not join the {self.backend} group: {error}") from None
        self._gloo._set_default_timeout(timedelta(seconds=patience.task_seconds))  # it has connected by now

    def rank_of(self, machine: int) -> int:
        return machine % self.size

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a real tensor on `device` over the ranks, in place."""
        self._on_device(lambda group: group.allreduce([tensor]))
        return tensor

    def broadcast(self, tensor: Tensor, root: int) -> Tensor:
        """Overwrite a contiguous tensor on `device` with that of `root`."""
        if tensor.numel():
            self._on_device(lambda group: _start_broadcast(group, tensor, root))
        return tensor

    def gather(self, data: bytes) -> list[bytes]:
        """Every rank's bytes."""
        return [self._announce(data if root == self.rank else b"", root) for root in range(self.size)]

    def send(self, packed: Packed | None) -> None:
        """Send a tree of any size, or None. Every other rank must call `receive`."""
        tensors = packed.tensors if packed else {}
        shapes = {name: (dtype_name(tensor.dtype), tuple(tensor.shape)) for name, tensor in tensors.items()}
        self._announce(msgspec.json.encode((packed and packed.skeleton, shapes)), self.rank)
        for pieces in _messages(tensors.values()):
            self._from_root(torch.cat(pieces), self.rank)

    def receive(self, root: int, keep: bool = True) -> Packed | None:
        """What `root` sends. Without `keep` it passes through and takes no memory, and the result is None."""
        skeleton, shapes = msgspec.json.decode(self._announce(b"", root), type=tuple[str | None, Shapes])
        tensors = {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device="cpu" if keep else "meta")
            for name, (dtype, shape) in shapes.items()
        }
        for pieces in _messages(tensors.values()):
            lengths = [len(piece) for piece in pieces]
            message = self._from_root(torch.empty(sum(lengths), dtype=torch.uint8), root)
            for piece, part in zip(pieces, message.split(lengths), strict=True):
                piece.copy_(part)
        return Packed(skeleton, tensors) if keep and skeleton is not None else None

    def close(self) -> None:
        del self._gloo

    def _on_device(self, start: Callable[[Any], Any]) -> None:
        """Carry out the collective that `start` begins on a torch process group."""
        self._wait(start(self._gloo))

    def _from_root(self, tensor: Tensor, root: int) -> Tensor:
        self._wait(_start_broadcast(self._gloo, tensor, root))
        return tensor

    def _announce(self, data: bytes, root: int) -> bytes:
        """The bytes of `root`, which are not empty. The other ranks give none."""
        length = int(self._from_root(torch.tensor([len(data)]), root))
        text = torch.frombuffer(bytearray(data or length), dtype=torch.uint8)
        return self._from_root(text, root).numpy().tobytes()

    def _wait(self, work: Any) -> None:
        began, reported = time.monotonic(), False
        while not work.is_completed():
            reported = reported or self._report_stall(time.monotonic() - began)
            with suppress(RuntimeError):  # not yet, or a failure that the next wait raises again
                work.wait(GLANCE)
        try:
            work.wait()
        except RuntimeError as error:
            raise self._lost(error) from None

    def _report_stall(self, seconds: float) -> bool:
        if stalled := seconds > self._patience.liveness_seconds:
            self.log("stalled", f"rank {self.rank} has been waiting for the others for {seconds:.0f} s")
        return stalled

    def _lost(self, error: Exception) -> RunFailed:
        cause = str(error).splitlines()[0]
        return RunFailed(
            f"rank {self.rank} lost contact with another rank of the {self.backend} group: {cause}"
        )


def _start_broadcast(group: Any, tensor: Tensor, root: int) -> Any:
    options = dist.BroadcastOptions()
    options.rootRank = root
    return group.broadcast([tensor.view(-1).view(torch.uint8)], options)


def _messages(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Views of the tensors' bytes, cut and grouped into lists of at most `MESSAGE_BYTES`."""
    pieces: list[Tensor] = []
    size = 0
    for tensor in tensors:
        for piece in tensor.view(-1).view(torch.uint8).split(MESSAGE_BYTES) if tensor.numel() else ():
            if size + len(piece) > MESSAGE_BYTES:
                yield pieces
                pieces, size = [], 0
            pieces.append(piece)
            size += len(piece)
    if pieces:
        yield pieces
