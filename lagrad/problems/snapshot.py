"""Record the Python state of the user's objects, to tell what a call has changed and to put it back."""

import operator
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lagrad.problems import generators, reach, writes
from lagrad.problems.reach import Reach
from lagrad.problems.writes import small_arrays

_MISSING = object()


class Snapshot:
    """The contents of every container, instance, closure and global of the user's that `root` reaches."""

    def __init__(self, root: object) -> None:
        self.graph = Reach(root)
        self._saved = [
            (item, found) for item in self.graph.objects.values() if (found := self._read(item)) is not None
        ]
        modules = self.graph.of_type(nn.Module)
        held = {id(t) for m in modules for t in (*m._parameters.values(), *m._buffers.values())}
        loose = [t for t in self.graph.of_type(Tensor) if id(t) not in held and not t.is_inference()]
        self._marks = [(item, _mark(item)) for item in (*loose, *small_arrays(self.graph))]

    @property
    def size(self) -> int:
        """The work of `changes`, in values compared."""
        arrays = sum(item.nbytes for item, _ in self._marks if isinstance(item, np.ndarray))
        return sum(len(contents) + 1 for _, contents in self._saved) + arrays // 256

    def changes(self) -> Iterator[str]:
        """The names of the places that hold another object by now, and of arrays that were written."""
        for item, _, keys in self._changed():
            yield from (f"{self.graph.name(item)}.{key}".strip(".") for key in keys)
        yield from (self.graph.name(item) for item, mark in self._marks if _mark(item) != mark)

    def restore(self) -> None:
        for item, contents, keys in list(self._changed()):
            if isinstance(item, list | deque | set):
                item.clear()
                (item.update if isinstance(item, set) else item.extend)(contents.values())
                continue
            for key in keys:
                with suppress(AttributeError, TypeError):  # it cannot be set from Python
                    _put(item, key, contents.get(key, _MISSING))

    def _changed(self) -> Iterator[tuple[Any, dict[Any, Any], list[Any]]]:
        for item, before in self._saved:
            now = self._read(item) or {}
            if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
                keys = [
                    key for key in before | now if before.get(key, _MISSING) is not now.get(key, _MISSING)
                ]
                yield item, before, keys

    def _read(self, item: Any) -> dict[Any, Any] | None:
        kind = type(item)
        if issubclass(kind, dict | list | deque | set):
            if id(item) in self.graph.data:
                return None
            return dict(dict.items(item) if isinstance(item, dict) else enumerate(item))
        if kind is CellType:
            return {} if reach.is_empty(item) else {"": item.cell_contents}
        if kind is FunctionType:
            return reach.globals_of(item) | vars(item) if reach.is_users(item.__globals__) else None
        if issubclass(kind, ModuleType):
            return self.graph.named_in(item) if reach.is_users(vars(item)) else None
        if issubclass(kind, type):
            return reach.settings_of(item) if reach.is_users_class(item) else None
        if issubclass(kind, nn.Module) or reach.is_users_class(kind) or kind.__name__.endswith("Namespace"):
            return dict(reach.attributes_of(item))
        return None  # a library looks after its own objects, which other threads may be using


@contextmanager
def restored(root: object) -> Iterator[Snapshot]:
    """Put back afterwards the Python state that calls change, such as a list that they append to."""
    snapshot = Snapshot(root)
    try:
        yield snapshot
    finally:
        snapshot.restore()


@contextmanager
def preserved(root: object) -> Iterator[Snapshot]:
    """Put back afterwards all that calls change: attributes, weights, gradients and generators.

    Large tensors and arrays that are not a module's are taken to be data, and are not protected.
    """
    snapshot = Snapshot(root)
    graph = snapshot.graph
    states = [(generator, generators.get_state(generator)) for generator in generators.within(graph)]
    arrays = [(array, array.copy()) for array in small_arrays(graph)]
    held = {id(tensor) for module in graph.of_type(nn.Module) for tensor in reach.tensors_of(module)}
    tensors = []
    for tensor in (t for t in graph.of_type(Tensor) if t.is_leaf and writes.is_dense(t)):
        data, backup = tensor.data, None
        if tensor.requires_grad or tensor.nbytes < writes.LARGE_BYTES:
            backup = data.clone()
        elif isinstance(tensor, nn.Parameter) or id(tensor) in held:
            tensor.data = writes.private(data)
        tensors.append((tensor, data, backup, tensor.grad, tensor.requires_grad))
        tensor.grad = None
    try:
        yield snapshot
    finally:
        snapshot.restore()
        for generator, state in states:
            generators.set_state(generator, state)
        for array, copy in arrays:
            np.copyto(array, copy)
        with torch.no_grad():
            for tensor, data, backup, grad, learns in tensors:
                if backup is not None and not writes.same_values(data, backup):
                    data.copy_(backup)
                tensor.grad = None
                tensor.data, tensor.grad, tensor.requires_grad = data, grad, learns


def _mark(item: Tensor | np.ndarray) -> int:
    return item._version if isinstance(item, Tensor) else zlib.crc32(item.tobytes())


def _put(item: Any, key: Any, value: Any) -> None:
    if isinstance(item, CellType):
        key = "cell_contents"
    elif isinstance(item, FunctionType):
        item = item.__globals__ if key in reach.names_in(item.__code__).globals else vars(item)
    elif not isinstance(item, dict | type) and hasattr(item, "__dict__"):
        item = vars(item)  # past any __setattr__
    if not isinstance(item, dict):
        delattr(item, key) if value is _MISSING else setattr(item, key, value)
    elif value is _MISSING:
        item.pop(key, None)
    else:
        item[key] = value
