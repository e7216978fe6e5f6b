"""Tensors in shared memory that is used again as soon as the last view of it dies."""

import math
import mmap
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")
ALIGNMENT = 64  # less than 16 bytes changes the bits of matrix products


class Block(NamedTuple):
    offset: int
    memory: np.ndarray


class _Lease(np.ndarray):
    """The storage of a leased tensor. Its death, after that of every view, puts `token` in `home`."""

    home: list[Any]
    token: object

    def __del__(self) -> None:
        self.home.append(self.token)


def lease(
    block: Block, shape: Sequence[int], dtype: torch.dtype, count: int, home: list[Any], token: object
) -> Tensor:
    storage = block.memory.view(_Lease)
    storage.home, storage.token = home, token
    tensor = torch.frombuffer(storage, dtype=dtype, count=count)
    return tensor if len(shape) == 1 else tensor.view(shape)


class Mapping:
    """A growing file, this process's or a peer's, seen as blocks.

    With `pinned`, its blocks are page-locked through the GPU that is current now.
    """

    def __init__(self, file: IO[bytes], pinned: bool) -> None:
        self.file = file
        self.pinned = pinned
        self._gpu = torch.cuda.current_device() if pinned else -1
        self._whole = np.empty(0, np.uint8)
        self._blocks: dict[int, Block] = {}
        self._offsets: dict[int, int] = {}
        weakref.finalize(self, file.close)

    def block(self, offset: int, size: int) -> Block:
        block = self._blocks.get(offset)
        if block is None:
            size = capacity(size)
            if offset + size > len(self._whole):  # earlier blocks keep the earlier, shorter map alive
                self._whole = np.frombuffer(mmap.mmap(self.file.fileno(), 0), np.uint8)
            if offset % ALIGNMENT or not 0 <= offset <= len(self._whole) - size:
                raise ValueError(f"no block of {size} bytes at {offset}")
            block = self._blocks[offset] = Block(offset, self._whole[offset : offset + size])
            self._offsets[block.memory.ctypes.data] = offset
            if self.pinned and size >= mmap.PAGESIZE:
                _pin(block.memory, self._gpu)
        return block

    def offset_of(self, tensor: Tensor) -> int | None:
        """Where a peer finds `tensor`, if it lies at the start of one of these blocks."""
        return self._offsets.get(tensor.data_ptr()) if tensor.is_contiguous() else None


class Pool:
    """Hands out tensors without allocating. No name and no file outlives it, and /dev/shm is not used."""

    def __init__(self, pinned: bool = False) -> None:
        self.mapping = Mapping(_nameless_file(), pinned)
        self._free: defaultdict[int, list[Block]] = defaultdict(list)
        self._end = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
        """On a GPU, torch's own allocator is the pool."""
        count = math.prod(shape)
        if not count or device != CPU:
            return torch.empty(shape, dtype=dtype, device=device)
        size = capacity(count * dtype.itemsize)
        free = self._free[size]
        block = free.pop() if free else self._grow(size)
        return lease(block, shape, dtype, count, free, block)

    def like(self, tensor: Tensor) -> Tensor:
        return self.empty(tensor.shape, tensor.dtype, tensor.device)

    def copy(self, tensor: Tensor) -> Tensor:
        return self.like(tensor).copy_(tensor)

    def stage(self, tensor: Tensor) -> Tensor:
        """A copy in shared memory, from any device."""
        return self.empty(tensor.shape, tensor.dtype).copy_(tensor)

    def _grow(self, size: int) -> Block:
        offset = self._end + -self._end % (mmap.PAGESIZE if size >= mmap.PAGESIZE else ALIGNMENT)
        self._end = offset + size
        file = self.mapping.file.fileno()
        if self._end > os.fstat(file).st_size:
            os.ftruncate(file, max(2 * self._end, 1 << 20))  # pages cost nothing until they are touched
        return self.mapping.block(offset, size)


def capacity(size: int) -> int:
    """The size of the block that holds `size` bytes: one of eight in each doubling."""
    return size + -size % max(ALIGNMENT, 1 << size.bit_length() >> 4)


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("lagrad"), "r+b", buffering=0)
    return tempfile.TemporaryFile()


def _pin(memory: np.ndarray, gpu: int) -> None:
    # Both calls open the current GPU, which in a new thread or after the run is GPU 0.
    cuda, address = torch.cuda.cudart(), memory.ctypes.data

    def unpin() -> None:
        with torch.cuda.device(gpu):
            cuda.cudaHostUnregister(address)

    with torch.cuda.device(gpu):
        torch.cuda.check_error(cuda.cudaHostRegister(address, memory.nbytes, 0))
    weakref.finalize(memory, unpin).atexit = False
