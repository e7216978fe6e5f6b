"""Copy a problem whole, by one pickle, so that closures, hooks and globals point at the copy."""

import builtins
import copyreg
import enum
import functools
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import torch
from torch import Tensor, nn

from lagrad.errors import BadInput
from lagrad.problems import generators, reach, writes
from lagrad.problems.reach import Reach

T = TypeVar("T")
Reduced = Any

MODULE_FIELDS = ("__name__", "__file__", "__package__", "__path__")
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_CODE = (FunctionType, CellType, ModuleType, type)
_CLASS_FIELDS = ("__module__", "__qualname__", "__slots__", "__orig_bases__", "__annotations__")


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
        if issubclass(kind, torch.jit.ScriptModule):
            raise BadInput(
                "a TorchScript module cannot be copied: give lagrad the module from before torch.jit.script "
                "or torch.jit.trace, and script the trained one"
            )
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
        for place, generator in enumerate(generators.GLOBAL):
            if (
                thing is generator
            ):  # or `from random import gauss` would be bound to a copy, which nothing seeds
                return generators.global_generator, (place,)
        return super().reducer_override(thing)

    def globals(self, namespace: dict[str, Any]) -> Globals:
        return self._globals.setdefault(id(namespace), Globals(namespace))

    def storage(self, storage: torch.UntypedStorage, owner: Tensor | None) -> Any:
        """What stands in the pickle for the memory of `owner`."""
        raise NotImplementedError

    def by_name(self, function: FunctionType) -> bool:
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


class _InProcess(Pickler):
    """Copies what a call can change, and whatever leads to that. The copy shares all the rest.

    That is modules, tensors, generators and instances of the user's classes. So a data frame, a tokeniser,
    an open file, or a list that a closure appends to stays the caller's own object.
    """

    def __init__(self, file: Any, graph: Reach, independent: bool) -> None:
        super().__init__(file, graph)
        self._independent = independent
        self._copied = graph.leading_to(_changeable(graph))
        if independent:
            self._copied -= set(map(id, graph.of_type(type)))
        self._shared = graph.reached_from(filter(self._is_shared, graph.objects.values())) - self._copied
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._stand_ins: dict[str, ModuleType] = {}

    def persistent_id(self, thing: Any) -> int | None:
        shared = id(thing) in self._shared or (isinstance(thing, type) and id(thing) not in self._copied)
        return super().persistent_id(Attached(thing) if shared else thing)

    def reducer_override(self, thing: Any) -> Reduced:
        if isinstance(thing, type):
            return _class(thing)
        if isinstance(thing, io.IOBase | types.CodeType) or (
            isinstance(thing, torch.jit.ScriptModule) and not any(p.requires_grad for p in thing.parameters())
        ):
            return _shared(thing)
        reduced = super().reducer_override(thing)
        if reduced is not NotImplemented or type(thing) is FunctionType or type(thing) in self.dispatch_table:
            return reduced
        try:
            return thing.__reduce_ex__(5)
        except Exception:
            if isinstance(thing, nn.Module | Tensor):
                raise
            return _shared(thing)  # a handle, such as a lock or a connection

    def storage(self, storage: torch.UntypedStorage, owner: Tensor | None) -> Any:
        if storage._cdata not in self._storages:
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            if storage.nbytes() < writes.LARGE_BYTES or (self._independent and id(owner) in self._weights):
                whole = whole.clone()
            self._storages[storage._cdata] = whole.untyped_storage()
        return Attached(self._storages[storage._cdata])

    def by_name(self, function: FunctionType) -> bool:
        return id(function) not in self._copied and is_found_by_name(function)

    def module(self, namespace: dict[str, Any]) -> Reduced:
        if is_importable(namespace) and not reach.is_users(namespace):
            return _shared(sys.modules[namespace["__name__"]])
        return _stand_in, (Attached(namespace), Attached(self._stand_ins))

    def imports(self, function: FunctionType) -> list[ModuleType]:
        return [module for module in reach.imports_of(function).values() if id(module) in self._copied]

    @functools.cached_property
    def _weights(self) -> set[int]:
        modules = self.graph.of_type(nn.Module)
        return {
            id(t) for module in modules for t in (*module._parameters.values(), *module._buffers.values())
        }

    def _is_shared(self, item: Any) -> bool:
        """Whether it is shared in its own right, and not only as a part of something that is."""
        if id(item) in self._copied:
            return False
        if issubclass(type(item), _CODE):
            return not isinstance(item, type) or not self._independent
        if issubclass(type(item), reach.CONTAINERS) or self._independent:
            holders = (self.graph.objects[key] for key in self.graph.referrers[id(item)])
            is_data = issubclass(type(item), reach.CONTAINERS) and reach.is_data(item)
            return (is_data and not self._independent) or any(issubclass(type(h), _CODE) for h in holders)
        return True


def copied(root: T, *, independent: bool = False) -> T:
    """A copy of `root` in this process. Calls to it change neither `root` nor the user's classes.

    Large tensors are shared, so whoever may write to one must first take `writes.private` of it. An
    `independent` copy is for the user to keep: it has weights of its own, and the user's own classes.
    """
    pickler = _InProcess(file := io.BytesIO(), Reach(root), independent)
    try:
        pickler.dump(root)
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
        raise BadInput(f"the problem cannot be copied: {error}") from error
    copy: T = unpickled(file.getvalue(), pickler.attachments)
    return copy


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
    return module


def _changeable(graph: Reach) -> Iterator[object]:
    yield from generators.within(graph)
    yield from graph.of_type(Tensor | nn.Module | reach.Searched)
    for item in graph.objects.values():
        if not issubclass(type(item), (type, enum.Enum, *reach.CONTAINERS)) and reach.is_users_class(
            type(item)
        ):
            yield item
    # Functions that talk through a global must all be copied, or they would each have their own.
    functions = [f for f in graph.of_type(FunctionType) if reach.is_users(f.__globals__)]
    stored = {name for f in functions for name in reach.names_in(f.__code__).stored}
    for name in stored:
        if len(users := [f for f in functions if name in reach.names_in(f.__code__).globals]) > 1:
            yield from users


def _shared(thing: object) -> Reduced:
    return same, (Attached(thing),)


def _class(kind: type) -> Reduced:
    """cloudpickle would load a class into the one that this process already has, and so rewrite that."""
    fields = {name: vars(kind)[name] for name in _CLASS_FIELDS if name in vars(kind)}
    made_by_type = types.MemberDescriptorType | types.GetSetDescriptorType
    rest = {
        name: value
        for name, value in vars(kind).items()
        if name not in (*fields, "_abc_impl") and not isinstance(value, made_by_type)
    }
    rest = {
        name: value if name in reach.settings_of(kind) else Attached(value) for name, value in rest.items()
    }
    arguments = type(kind), kind.__name__, kind.__bases__, Attached(fields)
    return _new_class, arguments, rest, None, None, set_attributes


def _new_class(metaclass: type, name: str, bases: tuple[type, ...], fields: dict[str, Any]) -> type:
    return types.new_class(name, bases, {"metaclass": metaclass}, lambda namespace: namespace.update(fields))


def _stand_in(namespace: dict[str, Any], stand_ins: dict[str, ModuleType]) -> ModuleType:
    """An empty module in place of one of the user's. Imports in its functions find the other stand-ins."""

    def redirected(*arguments: Any, **keywords: Any) -> ModuleType:
        module = builtins.__import__(*arguments, **keywords)
        return stand_ins.get(module.__name__, module)

    def original(name: str) -> Any:
        if name not in namespace:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return namespace[name]

    module = new_module(namespace)
    hooks = {"__builtins__": vars(builtins) | {"__import__": redirected}, "__getattr__": original}
    vars(module).update(hooks | {reach.STAND_INS: stand_ins})
    if reach.is_loaded(namespace):
        stand_ins[module.__name__] = module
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


def _weak(thing: T) -> Callable[[], T | None]:
    return weakref.ref(thing)
