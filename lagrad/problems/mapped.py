"""Recognise arrays and tensors that map a file, so that another process can map it too and need no copy."""

import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lagrad.problems.writes import LARGE_BYTES

_CHUNK_BYTES = 8 << 20
_MAPS = Path("/proc/self/maps")


class Region(NamedTuple):
    """A range of a file. It is pickled as a storage that maps the range."""

    path: str
    mode: Any  # as for `np.memmap`
    offset: int
    size: int

    def mapped(self) -> np.ndarray:
        return np.memmap(self.path, np.uint8, self.mode, self.offset, self.size)

    def __reduce__(self) -> Any:
        return _storage_in, tuple(self)


def region_of_storage(storage: torch.UntypedStorage) -> Region | None:
    if storage.device.type != "cpu" or storage.resizable():  # torch's own memory
        return None
    return _region(storage.data_ptr(), storage.nbytes())


def region_of_array(array: np.ndarray) -> tuple[Any, ...] | None:
    """The arguments of `array_in` that give `array` again."""
    if array.flags.owndata or array.dtype.hasobject or type(array) not in (np.ndarray, np.memmap):
        return None
    low, high = np.lib.array_utils.byte_bounds(array)
    region = _region(low, high - low)
    return region and (
        tuple(region),
        type(array),
        array.shape,
        array.dtype,
        array.ctypes.data - low,
        array.strides,
    )


def array_in(region: tuple[Any, ...], kind: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, Region(*region).mapped(), offset, strides).view(kind)


def _storage_in(*region: Any) -> torch.UntypedStorage:
    with warnings.catch_warnings(action="ignore"):  # that it is read-only, which the user has been told
        return torch.from_numpy(Region(*region).mapped()).untyped_storage()


def _region(address: int, size: int) -> Region | None:
    if size < LARGE_BYTES or not _MAPS.exists():
        return None
    for line in os.fsdecode(_MAPS.read_bytes()).splitlines():
        span, rights, offset, _, _, *path = line.split(maxsplit=5)
        low, high = (int(end, 16) for end in span.split("-"))
        if low <= address and address + size <= high and path and os.path.isfile(path[0]):
            mode = "r" if "w" not in rights else "r+" if "s" in rights else "c"
            region = Region(path[0], mode, int(offset, 16) + address - low, size)
            return region if mode != "c" or _is_unchanged(region, address) else None
    return None


def _is_unchanged(region: Region, address: int) -> bool:
    """Whether a private mapping, as `torch.load(mmap=True)` makes, still holds what its file does."""
    here = np.ctypeslib.as_array((np.ctypeslib.as_ctypes_type(np.uint8) * region.size).from_address(address))
    there = region.mapped()
    starts = range(0, region.size, _CHUNK_BYTES)
    return all(np.array_equal(here[at : at + _CHUNK_BYTES], there[at : at + _CHUNK_BYTES]) for at in starts)
