"""Files that are whole or absent, and packed trees as files and as bytes."""

import errno
import fcntl
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor

from lagrad.workers.tree import Packed

HEADER_TREE_BYTES = 10_000_000  # a longer tree is stored as a tensor, since a header holds only 100 MB

# How a file system, such as Lustre or a mounted bucket, says that it lacks an operation.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOLCK, errno.EPERM}


class Damaged(Exception):
    """A stored tree cannot be read, or is not what was written."""


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Whatever happens, `path` holds what it held before or all that `write` wrote."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        partial.touch()
        mode = partial.stat().st_mode  # as the umask has it; safetensors puts a private file in its place
        write(partial)
        with _where_supported():
            partial.chmod(mode)
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)
    except safetensors.SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        raise OSError(os.strerror(int(code[1])) if code else str(error)) from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(file: IO[Any]) -> Iterator[None]:
    """Hold the lock of an open file, where there are locks. Raises `BlockingIOError` if it is taken."""
    with _where_supported():
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    try:
        yield
    finally:
        # Closing is not enough: a child that was forked meanwhile, as by a DataLoader, shares the lock.
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)


def sync(descriptor: int) -> None:
    with _where_supported():
        os.fsync(descriptor)


def save(path: Path, packed: Packed) -> None:
    tensors, metadata = packed.tensors, {"tree": packed.skeleton, "sha256": _checksum(packed)}
    if len(packed.skeleton) > HEADER_TREE_BYTES:
        text = bytearray(metadata.pop("tree").encode())
        tensors = tensors | {"tree": torch.frombuffer(text, dtype=torch.uint8)}
    write_whole(path, lambda partial: safetensors.torch.save_file(tensors, partial, metadata))


def load(path: Path) -> Packed:
    """Its tensors map the file, so they take no memory that the kernel cannot have back."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata(), file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            tree = metadata.get("tree") or str(bytes_of(tensors.pop("tree")), errors="replace")
            packed = Packed(tree, tensors)
            if _checksum(packed) != metadata["sha256"]:
                raise Damaged(f"{path} is damaged: its checksum does not match")
    except (OSError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise Damaged(f"{path} is damaged: {error}") from None
    return packed


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor of any dtype."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def digest(x: Tensor) -> str:
    return hashlib.sha256(bytes_of(x.cpu())).hexdigest()


def _checksum(packed: Packed) -> str:
    checksum = hashlib.sha256(packed.skeleton.encode())
    for name, tensor in sorted(packed.tensors.items()):
        checksum.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        checksum.update(bytes_of(tensor))
    return checksum.hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
