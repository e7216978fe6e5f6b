"""Messages as frames: a msgpack header, and tensors in shared memory or in the frames that follow."""

import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from lagrad.runtime.messages import Message, Share
from lagrad.runtime.storage import bytes_of
from lagrad.workers.pool import Mapping, Pool, lease
from lagrad.workers.task import Count, Tensors

FRAME_BYTES = 1 << 20  # small frames are faster: one is encrypted while the last is on its way
HEADER_BYTES = 16 << 20

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_DTYPES = {name: dtype for name, dtype in _DTYPES.items() if "qint" not in name and "quint" not in name}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

Shape = Annotated[tuple[Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)], ...], msgspec.Meta(max_length=8)]
Name = Annotated[str, msgspec.Meta(min_length=1)]
Frames = Sequence[Any]


class Malformed(Exception):
    """Frames that are not a message."""


class _Header(msgspec.Struct, array_like=True, gc=False):
    message: Message
    # Name, dtype, shape, the offset if it is shared, and whether that is in the receiver's own memory.
    tensors: list[tuple[Name, str, Shape, Count | None, bool]]
    returned: list[Count]  # offsets of the receiver's blocks that the sender no longer reads


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Header).decode


class Channel:
    """One end of a conversation.

    A shared tensor is lent: its block is not used again until the peer's last view of it has died and a
    later message has said so. A buffer therefore has one owner at a time, and no tensor is seen half written.
    A borrowed tensor goes back to its lender, changed or not, without a copy.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._peer_memory: Mapping | None = None
        self._lent: dict[int, list[Tensor]] = {}
        self._to_return: list[int] = []

    @property
    def shares(self) -> bool:
        return self._peer_memory is not None

    def offer(self) -> Share | None:
        host = _host()
        return Share(host, os.getpid(), self._pool.mapping.file.fileno()) if host else None

    def accept(self, share: Share | None) -> None:
        """Use shared memory from now on, if the peer's can be reached."""
        if share is None or share.host != _host():
            return
        path = Path(f"/proc/{share.pid}/fd/{share.descriptor}")
        try:
            if os.readlink(path).startswith("/memfd:lagrad"):
                self._peer_memory = Mapping(path.open("r+b", buffering=0), self._pool.mapping.pinned)
        except OSError:
            pass  # tensors then go in frames

    def pack(self, message: Message, tensors: Tensors) -> list[Any]:
        """Frames that refer to `tensors`, which must not change while they are on their way."""
        pool, frames = self._pool, [b""]
        described: list[Any] = []
        for name, tensor in tensors.items():
            offset, theirs = None, False
            if self._peer_memory is not None and tensor.numel():
                offset = self._peer_memory.offset_of(tensor)
                if not (theirs := offset is not None):
                    offset = self._lend(tensor)
            else:
                data = bytes_of(tensor if tensor.is_cpu and tensor.is_contiguous() else pool.stage(tensor))
                frames += [data[start : start + FRAME_BYTES] for start in range(0, len(data), FRAME_BYTES)]  # type: ignore[misc]
            described.append((name, _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), offset, theirs))
        returned = self._to_return[:]
        del self._to_return[: len(returned)]  # another thread may be appending
        frames[0] = _encode(_Header(message, described, returned))
        if len(frames[0]) > HEADER_BYTES:
            raise ValueError(
                f"plain values of more than {HEADER_BYTES >> 20} MiB cannot be sent: use tensors"
            )
        return frames

    def unpack(self, frames: Frames) -> tuple[Message, Tensors]:
        """Raises `Malformed`, and nothing else, whatever the frames hold."""
        header = _header_of(frames)
        try:
            return self._unpack(header, frames)
        except (ValueError, LookupError, RuntimeError, OverflowError) as error:
            raise Malformed(f"{type(error).__name__}: {error}") from None

    def _lend(self, tensor: Tensor) -> int:
        while (offset := self._pool.mapping.offset_of(tensor)) is None:
            tensor = self._pool.stage(tensor)
        self._lent.setdefault(offset, []).append(tensor)
        return offset

    def _unpack(self, header: _Header, frames: Frames) -> tuple[Message, Tensors]:
        tensors, place = {}, 1
        for name, dtype_name, shape, offset, ours in header.tensors:
            dtype, count = _DTYPES[dtype_name], math.prod(shape)
            size = count * dtype.itemsize
            if offset is None:
                parts = frames[place : (place := place + -(-size // FRAME_BYTES))]
                tensors[name] = self._assemble(parts, shape, dtype, count)
            elif self._peer_memory is None:
                raise ValueError("a tensor is said to be in shared memory, and there is none")
            elif ours:
                tensors[name] = tensor = self._lent[offset][-1]
                if (tensor.dtype, tensor.shape) != (dtype, shape):
                    raise ValueError("a tensor came back in another shape than it was lent in")
            else:
                block = self._peer_memory.block(offset, size)
                tensors[name] = lease(block, shape, dtype, count, self._to_return, offset)
        if place != len(frames):
            raise ValueError(f"{len(frames)} frames where the header announces {place}")
        for offset in header.returned:
            self._lent[offset].pop()
        return header.message, tensors

    def _assemble(self, parts: Frames, shape: Sequence[int], dtype: torch.dtype, count: int) -> Tensor:
        # Checked before allocating, so that a header cannot claim more memory than its frames have filled.
        if sum(map(len, parts)) != count * dtype.itemsize:
            raise ValueError("the frames of a tensor do not match its shape")
        tensor = self._pool.empty(shape, dtype)
        if count:
            np.concatenate(
                [np.frombuffer(part, np.uint8) for part in parts], out=np.asarray(bytes_of(tensor))
            )
        return tensor


def message_of(frames: Frames) -> Message:
    """The message without its tensors. Raises `Malformed`, and nothing else."""
    return _header_of(frames).message


def _header_of(frames: Frames) -> _Header:
    if not frames or len(frames[0]) > HEADER_BYTES:
        raise Malformed("the header is missing or too long")
    try:
        return _decode(frames[0])
    except (ValueError, TypeError, OverflowError, RecursionError, MemoryError, msgspec.MsgspecError) as error:
        raise Malformed(f"{type(error).__name__}: {error}") from None


@functools.cache
def _host() -> str | None:
    """Equal for processes that can open each other's memory. A container counts as a host of its own."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.readlink('/proc/self/ns/net')} {os.geteuid()}"
    except OSError:
        return None
