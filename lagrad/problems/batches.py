"""Batches of a data set, as a function of the sample."""

import os
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, IterableDataset, StackDataset, Subset, TensorDataset, default_collate

from lagrad.errors import BadInput
from lagrad.problems import mapped, reach, writes
from lagrad.problems.sample import Sample, key_of

Collate = Callable[[list[Any]], Any]
_CACHED_EPOCHS = 4
_CPU = torch.device("cpu")


def as_dataset(name: str, data: Any) -> Any:
    """`data` as a map-style data set with at least one example. A tuple or dict of arrays holds columns."""
    if isinstance(data, DataLoader):
        raise BadInput(f"{name} is a DataLoader: pass its .dataset, with batch_size= and collate_fn=")
    if isinstance(data, IterableDataset) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise BadInput(f"{name} needs __len__ and __getitem__, and a {type(data).__name__} is not indexable")
    if isinstance(data, tuple | dict) and data:
        columns: dict[Any, Any] = data if isinstance(data, dict) else dict(enumerate(data))
        if all(isinstance(column, Tensor | np.ndarray) for column in columns.values()):
            if len(set(lengths := [len(column) for column in columns.values()])) > 1:
                raise BadInput(f"the tensors of {name} differ in length: {lengths}")
            tensors: dict[Any, Any] = {key: torch.as_tensor(column) for key, column in columns.items()}
            data = StackDataset(**tensors) if isinstance(data, dict) else TensorDataset(*tensors.values())
    if len(data) == 0:
        raise BadInput(f"{name} is empty")
    return data


class Batches(reach.Opaque):
    """Reads examples by row. Data that is all tensors, or a `Subset` of such, takes one gather a tensor."""

    def __init__(self, data: Any, collate: Collate | None) -> None:
        self.size = len(data)
        self._rows: Tensor | None = None
        while type(data) is Subset:  # exact types, since a subclass may change what an example is
            whole: Any = data.dataset
            rows = torch.as_tensor(data.indices, dtype=torch.int64, device="cpu") % len(whole)
            self._rows, data = rows if self._rows is None else rows[self._rows], whole
        self._data, self._collate = data, collate or default_collate
        self._columns = None if collate else _columns(data)
        self._orders: dict[Sample, Tensor] = {}

    def fetch(self, rows: Tensor) -> Any:
        if self._rows is not None:
            rows = self._rows.index_select(0, rows)
        if isinstance(self._columns, dict):
            return {key: _gather(column, rows) for key, column in self._columns.items()}
        if self._columns is not None:
            return [_gather(column, rows) for column in self._columns]
        if many := getattr(self._data, "__getitems__", None):
            return self._collate(many(rows.tolist()))
        return self._collate([self._data[row] for row in rows.tolist()])

    def in_epochs(self, sample: Sample, count: int) -> Tensor:
        """The sample's rows, when a stream reads one shuffle of the data after another."""
        count = min(count, self.size)
        epoch, start = divmod(sample.index * count, self.size)
        rows = self._order(sample, epoch)[start : start + count]
        if missing := count - len(rows):
            return torch.cat([rows, self._order(sample, epoch + 1)[:missing]])
        return rows

    def drawn(self, sample: Sample, count: int) -> Tensor:
        """The sample's rows, drawn with replacement."""
        return torch.randint(self.size, (count,), generator=sample.generator())

    def selected(self, most: int) -> Tensor:
        """All rows, or a fixed random sample of `most`. Evenly spaced ones may all be of one class."""
        if self.size <= most:
            return torch.arange(self.size)
        return torch.tensor(sorted(random.Random(0).sample(range(self.size), most)))

    def checksum(self, count: int, prepare: Callable[[Any], Any]) -> str:
        """Of a few examples. It is the same at every call, and leaves the global generators as they were."""

        count = min(count, self.size)
        rows = torch.arange(count) * self.size // count

        def read() -> str:
            with seeded_globals(Sample(0, 0)):
                batch = prepare(self.fetch(rows))
            leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
            return checksum(leaf for leaf in leaves if isinstance(leaf, Tensor))

        return first if (first := read()) == read() else "drawn from the data set's own generator"

    def _order(self, sample: Sample, epoch: int) -> Tensor:
        key = Sample(sample.seed, key_of(sample.stream, epoch))
        if key not in self._orders:
            if len(self._orders) == _CACHED_EPOCHS:
                del self._orders[next(iter(self._orders))]
            self._orders[key] = torch.randperm(self.size, generator=key.generator())
        return self._orders[key]


def moved(batch: Any, device: torch.device) -> Any:
    def movable(node: Any) -> bool:
        return hasattr(node, "to")

    return tree_map(lambda leaf: leaf.to(device) if movable(leaf) else leaf, batch, is_leaf=movable)


def checksum(tensors: Iterable[Tensor]) -> str:
    total = 0
    for tensor in tensors:
        total = _crc(tensor, total)
    return f"{total:08x}"


def checksum_of_data(data: object) -> str:
    """A checksum of all the numbers and text that a data set holds in memory, or reads from globals.

    What may differ by host is left out: mapped files, the folders in paths, and a data set's single values.
    """
    met: dict[int, Any] = {}
    pending: list[Any] = [data, *_named_arrays(data)]
    total = 0
    while pending:
        item = pending.pop()
        if type(item) in reach.ATOMS:
            is_path = isinstance(item, str) and item.startswith(("/", "./", "../", "~/"))
            total = zlib.crc32(ascii(os.path.basename(item) if is_path else item).encode(), total)
        elif id(item) not in met:
            met[id(item)] = item  # holding it keeps its id from being used again
            if isinstance(item, Tensor):
                if writes.is_dense(item) and not mapped.region_of_storage(item.untyped_storage()):
                    total = _crc(item, total)
            elif isinstance(item, np.ndarray | np.generic) and item.dtype.kind not in "OSUT":
                if not mapped.region_of_array(array := np.asarray(item)):
                    total = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, total)
            else:
                pending += _contents(item)
    return f"{total:08x}"


def _contents(item: Any) -> Iterable[Any]:
    if isinstance(item, np.ndarray | np.generic):
        return list(np.asarray(item).reshape(-1).tolist())
    if type(item).__module__.startswith("pandas") and hasattr(item, "to_numpy"):
        return [column.to_numpy() for _, column in item.items()] if item.ndim == 2 else [item.to_numpy()]
    if isinstance(item, list | tuple | dict):
        return item.values() if isinstance(item, dict) else item
    if reach.is_data_set(type(item)):
        parts = reach.attributes_of(item).values()
        return [part for part in parts if isinstance(part, Sized) and not isinstance(part, str | nn.Module)]
    is_row = reach.is_users_class(type(item)) or isinstance(item, SimpleNamespace)
    return reach.attributes_of(item).values() if is_row and not callable(item) else ()


def _named_arrays(data: object) -> list[Any]:
    """The globals, and values of closures, from which the methods of a data set may read its rows."""
    graph = reach.Reach(data)
    arrays = [*graph.of_type(Tensor | np.ndarray), *(graph.objects[key] for key in graph.data)]
    holders = {id(holder) for holder in graph.of_type(FunctionType | CellType | ModuleType)}
    named = (array for array in arrays if holders.intersection(graph.referrers[id(array)]))
    return [array for array in named if not getattr(array, "requires_grad", False)]


def _crc(tensor: Tensor, total: int) -> int:
    dense = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    for chunk in dense.reshape(-1).split(1 << 18):  # copies, since NumPy would pin the tensor's own memory
        total = zlib.crc32(chunk.to("cpu", copy=True).contiguous().view(torch.uint8).numpy().data, total)
    return total


def _columns(data: Any) -> Any:
    if type(data) is TensorDataset:
        return data.tensors
    if type(data) is StackDataset and all(isinstance(c, Tensor) for c in tree_leaves(data.datasets)):
        return data.datasets
    return None


def _gather(column: Tensor, rows: Tensor) -> Tensor:
    return column.index_select(0, rows if column.is_cpu else rows.to(column.device))


@contextmanager
def seeded_globals(sample: Sample, device: torch.device = _CPU) -> Iterator[None]:
    """Seed the global generators from `sample`, and put them back afterwards."""
    states = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            sample.seed_globals(device)
            yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])
