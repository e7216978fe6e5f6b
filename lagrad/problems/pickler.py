"""The pickle by which a problem is copied whole, so that closures, hooks and globals point at the copy."""

import builtins
import copyreg
import functools
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import torch
from torch import Tensor, nn

from lagrad.problems import generators, reach, writes
from lagrad.problems.reach import Reach

T = TypeVar("T")
Reduced = Any

MODULE_FIELDS = ("__name__", "__file__", "__package__", "__path__")
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
DEEPEST_NESTING = 10_000
_CACHED = type(functools.cache(len))
_GLOBAL_GENERATORS = {id(generator): place for place, generator in enumerate(generators.GLOBAL)}


class Attached(NamedTuple):
    """Stands in the pickle for an object that goes beside it."""

    value: Any


class Globals:
    """Stands in the pickle for the module that holds a function's globals."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, for what it loses: hooks, parametrisations, shared closures and the global generators.

    Tensors' storages are not written. They are collected in `attachments`, which `unpickled` takes back.
    """

    def __init__(self, file: Any, graph: Reach) -> None:
        super().__init__(file, protocol=5)
        self.graph = graph
        self.attachments: list[Any] = []
        self._places: dict[int, int] = {}
        self._globals: dict[int, Globals] = {}

    def persistent_id(self, thing: Any) -> int | None:
        if type(thing) is not Attached:
            return None
        key = thing.value._cdata if type(thing.value) is torch.UntypedStorage else id(thing.value)
        if key not in self._places:
            self._places[key] = len(self.attachments)
            self.attachments.append(thing.value)
        return self._places[key]

    def reducer_override(self, thing: Any) -> Reduced:
        kind = type(thing)
        if issubclass(kind, Tensor) and writes.is_dense(thing):
            return self._tensor(thing)
        if kind is torch.TypedStorage:
            return _typed, (self.storage(thing._untyped_storage, None), thing.dtype)
        if issubclass(kind, nn.Module) and nn.utils.parametrize.is_parametrized(thing):
            return copyreg.__newobj__, (kind,), vars(thing)  # type: ignore[attr-defined]
        if kind is FunctionType and not self.by_name(thing):
            return self._function(thing)
        if kind is Globals:
            return self.module(thing.namespace)
        if issubclass(kind, ModuleType):
            values = self.carried(vars(thing), self.graph.named_in(thing))
            return same, (self.globals(vars(thing)),), values, None, None, set_attributes
        if kind is CellType:
            contents = [] if reach.is_empty(thing) else [thing.cell_contents]
            return _new_cell, (), contents, None, None, _fill_cell
        if kind is weakref.ref and thing() is not None:
            return _weak, (thing(),)
        if kind in weakref.ProxyTypes:
            return _proxy, (reach.referent_of(thing),)
        if kind is functools.cached_property:  # it holds a lock
            return kind, (thing.func,), {"attrname": thing.attrname}
        if kind is _CACHED and not self.by_name(thing):
            return _cached, (thing.__wrapped__, thing.cache_parameters())
        # Or `from random import gauss` would be bound to a copy, which nothing seeds.
        if id(thing) in _GLOBAL_GENERATORS:
            return generators.global_generator, (_GLOBAL_GENERATORS[id(thing)],)
        if hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__") and not isinstance(thing, type):
            # pickle would ask the empty instance for `__setstate__`, which a delegating class cannot answer.
            reduced = thing.__reduce_ex__(5)
            return (
                reduced if isinstance(reduced, str) else (*(*reduced, None, None, None)[:5], _fill_instance)
            )
        return super().reducer_override(thing)

    def dump(self, thing: Any) -> None:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, DEEPEST_NESTING))
        try:
            super().dump(thing)
        finally:
            sys.setrecursionlimit(limit)

    def globals(self, namespace: dict[str, Any]) -> Globals:
        return self._globals.setdefault(id(namespace), Globals(namespace))

    def storage(self, storage: torch.UntypedStorage, owner: Tensor | None) -> Any:
        """What stands in the pickle for the memory of `owner`."""
        raise NotImplementedError

    def by_name(self, function: Any) -> bool:
        """Whether the copy looks this function up, and does not get one of its own."""
        raise NotImplementedError

    def module(self, namespace: dict[str, Any]) -> Reduced:
        """How the copy gets the module with these globals."""
        raise NotImplementedError

    def imports(self, function: FunctionType) -> list[ModuleType]:
        """The modules that must be there before the copy of this function runs."""
        raise NotImplementedError

    def carried(self, namespace: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
        """Which of these globals the copy gets."""
        return values if reach.is_users(namespace) or not is_importable(namespace) else {}

    def _tensor(self, tensor: Tensor) -> Reduced:
        data = tensor.detach().resolve_conj().resolve_neg()
        storage = self.storage(data.untyped_storage(), tensor)
        view = data.dtype, data.storage_offset(), tuple(data.shape), data.stride()
        learns = tensor.requires_grad and tensor.is_leaf  # pruning and weight_norm keep computed tensors
        hooks = reach.hooks_of(tensor) if learns else ([], [])
        state = (vars(tensor), *hooks) if vars(tensor) or any(hooks) else None
        return _new_tensor, (type(tensor), storage, *view, learns), state, None, None, _fill_tensor

    def _function(self, function: FunctionType) -> Reduced:
        if getattr(function, "_torchdynamo_wrapper_id", None) == id(function):
            return same, (function._torchdynamo_orig_callable,)  # type: ignore[attr-defined]
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS} | vars(function)
        values = self.carried(function.__globals__, reach.globals_of(function))
        arguments = function.__code__, self.globals(function.__globals__), function.__closure__
        return _new_function, arguments, (fields, values, self.imports(function)), None, None, _fill_function


def unpickled(data: bytes, attachments: list[Any]) -> Any:
    unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": lambda _, i: attachments[i]})
    return unpickler(io.BytesIO(data)).load()


def is_importable(namespace: dict[str, Any]) -> bool:
    """Whether another process gets the module with these globals by importing it."""
    package = str(namespace.get("__name__")).partition(".")[0]
    by_value = package == "__main__" or package in cloudpickle.list_registry_pickle_by_value()
    return reach.is_loaded(namespace) and not by_value


def is_found_by_name(definition: FunctionType | type) -> bool:
    """Whether importing its module and looking up its name gives this very function or class."""
    found = sys.modules.get(definition.__module__)
    if found is None or not is_importable(vars(found)):
        return False
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition  # type: ignore[comparison-overlap]


def same(thing: T) -> T:
    return thing


def set_attributes(holder: object, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(holder, name, value)


def new_module(namespace: dict[str, Any]) -> ModuleType:
    module = ModuleType(str(namespace.get("__name__")))
    vars(module).update({name: namespace[name] for name in MODULE_FIELDS if name in namespace})
    vars(module)["__builtins__"] = vars(builtins)  # an import made from C looks for them here
    return module


def _new_function(code: types.CodeType, home: ModuleType, cells: Any) -> FunctionType:
    return FunctionType(code, vars(home), closure=cells)


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any], Any]) -> None:
    set_attributes(function, state[0])
    function.__globals__.update(state[1])


def _new_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]


def _new_tensor(
    kind: type[Tensor],
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    learns: bool,
) -> Tensor:
    data = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
    return data.requires_grad_(learns) if kind is Tensor else Tensor._make_subclass(kind, data, learns)


def _fill_tensor(tensor: Tensor, state: tuple[dict[str, Any], list[Any], list[Any]]) -> None:
    vars(tensor).update(state[0])
    for hook in state[1]:
        tensor.register_hook(hook)
    for hook in state[2]:
        tensor.register_post_accumulate_grad_hook(hook)


def _typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _fill_instance(instance: object, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        object.__getattribute__(instance, "__dict__").update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(instance, name, value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _proxy(thing: object) -> Any:
    return None if thing is None else weakref.proxy(thing)


def _weak(thing: T) -> Callable[[], T | None]:
    return weakref.ref(thing)
