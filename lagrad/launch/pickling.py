"""Send a run to this host's other processes, with the user's modules as they are now."""

import enum
import importlib
import io
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from lagrad.errors import BadInput
from lagrad.problems import mapped, pickler, reach, writes
from lagrad.problems.pickler import Attached, Reduced
from lagrad.problems.reach import Reach


class _ToProcess(pickler.Pickler):
    """The other process imports the user's modules, and then gets the values that their globals have here."""

    def __init__(self, file: Any, graph: Reach, trial: bool = False) -> None:
        super().__init__(file, graph)
        self.weights: set[int] = set()  # the storages of parameters
        self.last: object = None
        self._trial = trial
        self._picklable: dict[int, bool] = {}

    def reducer_override(self, thing: Any) -> Reduced:
        self.last = thing
        if issubclass(type(thing), torch.jit.ScriptModule | torch.jit.ScriptFunction):
            raise pickle.PicklingError("TorchScript cannot be pickled")
        if (
            issubclass(type(thing), np.ndarray)
            and not self._trial
            and (region := mapped.region_of_array(thing))
        ):
            return mapped.array_in, region
        return super().reducer_override(thing)

    def storage(self, storage: torch.UntypedStorage, owner: Tensor | None) -> Any:
        if isinstance(owner, nn.Parameter):
            self.weights.add(storage._cdata)
        elif not self._trial and (region := mapped.region_of_storage(storage)):
            return region
        return Attached(storage)

    def by_name(self, function: FunctionType) -> bool:
        return pickler.is_found_by_name(function)

    def module(self, namespace: dict[str, Any]) -> Reduced:
        if pickler.is_importable(namespace):
            return importlib.import_module, (namespace["__name__"],)
        return pickler.new_module, (
            {name: namespace[name] for name in pickler.MODULE_FIELDS if name in namespace},
        )

    def imports(self, function: FunctionType) -> list[ModuleType]:
        """After `import scipy.special` a function names only `scipy`."""
        names = reach.names_in(function.__code__).attributes
        cells = [cell.cell_contents for cell in function.__closure__ or () if not reach.is_empty(cell)]
        modules = [m for m in (*reach.globals_of(function).values(), *cells) if isinstance(m, ModuleType)]
        named = len(modules)
        for module in modules:  # it grows as it goes
            inner = (sys.modules.get(f"{module.__name__}.{name}") for name in names)
            modules += [found for found in inner if isinstance(found, ModuleType) and found not in modules]
        return modules[named:]

    def carried(self, namespace: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
        values = super().carried(namespace, values)
        return self._replacing(values) if pickler.is_importable(namespace) else values

    def settings(self) -> list[tuple[object, dict[str, Any]]]:
        """The modules and classes that the other process imports, each with the attributes to set on it."""
        found: list[tuple[object, dict[str, Any]]] = [(m, {}) for m in self.graph.of_type(ModuleType)]
        for function in self.graph.of_type(FunctionType):
            if pickler.is_importable(home := function.__globals__) and reach.is_users(home):
                found.append((self.globals(home), self._replacing(reach.globals_of(function))))
        for kind in filter(reach.is_users_class, self.graph.of_type(type)):
            if pickler.is_found_by_name(kind):
                own = reach.settings_of(kind).items()
                found.append((kind, self._replacing({k: v for k, v in own if not _is_part_of(kind, v)})))
        return found

    def _replacing(self, values: dict[str, Any]) -> dict[str, Any]:
        """The values that can replace imported ones. The probe shows whether any other one mattered."""
        return {} if self._trial else {name: v for name, v in values.items() if self._can_pickle(v)}

    def _can_pickle(self, value: object) -> bool:
        if id(value) not in self._picklable:
            self._picklable[id(value)] = False
            with suppress(Exception):
                _ToProcess(io.BytesIO(), self.graph, trial=True).dump(value)
                self._picklable[id(value)] = (
                    type(value) is not object
                )  # a copy of a sentinel would be another
        return self._picklable[id(value)]


def save(work: object, file: Path | IO[bytes]) -> None:
    """Write `work` in torch's format, whose tensors the reader can map."""
    from torch.utils.serialization import config

    writer = _ToProcess(stream := io.BytesIO(), graph := Reach(work))
    try:
        writer.dump((writer.settings(), work))
    except (TypeError, AttributeError, RuntimeError, ValueError, pickle.PickleError) as error:
        place = graph.name(writer.last).removeprefix("launch.").removeprefix("plan.")
        raise BadInput(
            f"{place or 'the problem or algorithm'} cannot be sent to a worker process: {error}. "
            'Open or make it on first use, or pass backend="inline"'
        ) from None
    storages = [torch.empty(0, dtype=torch.uint8, device=s.device).set_(s) for s in writer.attachments]
    weights = [storage._cdata in writer.weights for storage in writer.attachments]
    with config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
        torch.save((torch.frombuffer(stream.getbuffer(), dtype=torch.uint8), storages, weights), file)


def load(file: Path | IO[bytes]) -> Any:
    data, tensors, weights = torch.load(file, "cpu", weights_only=True, mmap=isinstance(file, Path))
    # Weights move to torch's own memory, where forked workers share them and `writes.private` is free.
    pairs = zip(tensors, weights, strict=True)
    storages = [(writes.private(tensor) if weight else tensor).untyped_storage() for tensor, weight in pairs]
    settings, work = pickler.unpickled(data.numpy().tobytes(), storages)
    for holder, values in settings:
        pickler.set_attributes(holder, values)
    return work


def dumps(thing: object) -> bytes:
    save(thing, file := io.BytesIO())
    return file.getvalue()


def loads(data: bytes) -> Any:
    return load(io.BytesIO(data))


def _is_part_of(kind: type, value: object) -> bool:
    """Whether it is a method or the like, which the import of `kind` makes again."""
    if isinstance(value, FunctionType):
        return value.__qualname__.startswith(f"{kind.__qualname__}.")
    return hasattr(type(value), "__get__") or isinstance(value, kind) or issubclass(kind, enum.Enum)
