"""Copy a problem within this process, for `inline`, for evaluation and for the trained model."""

import abc
import builtins
import copyreg
import enum
import functools
import io
import pickle
import sys
import types
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lagrad.errors import BadInput
from lagrad.problems import generators, reach, writes
from lagrad.problems.pickler import (
    Attached,
    Pickler,
    Reduced,
    is_found_by_name,
    is_importable,
    new_module,
    same,
    set_attributes,
    unpickled,
)
from lagrad.problems.reach import Reach

T = TypeVar("T")

_CODE = (FunctionType, CellType, ModuleType, type)
_CLASS_FIELDS = ("__module__", "__qualname__", "__slots__", "__orig_bases__", "__annotations__")


class _InProcess(Pickler):
    """Copies what a call can change, and whatever leads to that. The copy shares all the rest.

    That is modules, tensors, arrays, generators and instances of the user's classes. So a tokeniser,
    an open file, or a list that a closure appends to stays the caller's own object.
    """

    def __init__(self, file: Any, graph: Reach, independent: bool) -> None:
        super().__init__(file, graph)
        self._independent = independent
        self._copied = graph.leading_to(_changeable(graph))
        # A class stays the user's own if instances of it are shared, as rows and members of enums are.
        rows = set().union(*graph.data.values())
        kept = (
            kind for kind in graph.of_type(type) if independent or issubclass(kind, enum.Enum) or kind in rows
        )
        self._copied -= set(map(id, kept))
        self._shared = graph.reached_from(filter(self._is_shared, graph.objects.values())) - self._copied
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._stand_ins: dict[str, ModuleType] = {}

    def persistent_id(self, thing: Any) -> int | None:
        shared = id(thing) in self._shared or (
            issubclass(type(thing), type) and id(thing) not in self._copied
        )
        return super().persistent_id(Attached(thing) if shared else thing)

    def reducer_override(self, thing: Any) -> Reduced:
        kind = type(thing)
        if issubclass(kind, type):
            return _class(thing)
        if issubclass(kind, io.IOBase | types.CodeType | torch.jit.ScriptModule):
            return _shared(thing)
        reduced = super().reducer_override(thing)
        if reduced is not NotImplemented or type(thing) is FunctionType or type(thing) in self.dispatch_table:
            return reduced
        try:
            make, *rest = reduced = thing.__reduce_ex__(5)
        except Exception:
            if isinstance(thing, nn.Module | Tensor):
                raise
            return _shared(thing)  # a handle, such as a lock or a connection
        if make is copyreg.__newobj__ and hasattr(kind, "__del__"):  # type: ignore[attr-defined]
            return _without_finaliser, *rest
        return reduced

    def storage(self, storage: torch.UntypedStorage, owner: Tensor | None) -> Any:
        if storage._cdata not in self._storages:
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            if storage.nbytes() < writes.LARGE_BYTES or (self._independent and id(owner) in self._held):
                whole = whole.clone()
            elif id(owner) in self._held and not (owner is not None and owner.requires_grad):
                whole = writes.private(whole)  # trainable ones give way to the flat vector anyway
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
    def _held(self) -> set[int]:
        return {id(tensor) for module in self.graph.of_type(nn.Module) for tensor in reach.tensors_of(module)}

    def _is_shared(self, item: Any) -> bool:
        """Whether it is shared in its own right, and not only as a part of something that is."""
        if id(item) in self._copied:
            return False
        if issubclass(type(item), _CODE):
            return not isinstance(item, type) or not self._independent
        if issubclass(type(item), reach.CONTAINERS) or self._independent:
            holders = (self.graph.objects[key] for key in self.graph.referrers[id(item)])
            is_data = id(item) in self.graph.data
            return (is_data and not self._independent) or any(issubclass(type(h), _CODE) for h in holders)
        return True


def copied(root: T, *, independent: bool = False) -> T:
    """A copy of `root` in this process. Calls to it change neither `root` nor the user's classes.

    Large data is shared, and so are large trainable weights until `FlatModule` replaces them. An
    `independent` copy is for the user to keep: it has weights of its own, and the user's own classes.
    """
    pickler = _InProcess(file := io.BytesIO(), Reach(root), independent)
    try:
        pickler.dump(root)
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
        raise BadInput(f"the problem cannot be copied: {error}") from error
    copy: T = unpickled(file.getvalue(), pickler.attachments)
    return copy


def _changeable(graph: Reach) -> Iterator[object]:
    yield from generators.within(graph)
    yield from writes.small_arrays(graph)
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
    """Neither the user's metaclass nor `__init_subclass__` runs, since they may enter it in a registry."""
    maker: Any = abc.ABCMeta if issubclass(metaclass, abc.ABCMeta) else type
    quiet = type("Quiet", (), {"__slots__": (), "__init_subclass__": lambda kind: None})
    bases = quiet, *(base for base in bases if base is not object)
    made: type = maker.__new__(metaclass, name, bases, dict(fields))
    return made


def _without_finaliser(kind: type, *arguments: Any) -> Any:
    """An instance that does not close or delete, as it dies, what it shares with the caller's own."""
    fields = {"__slots__": (), "__module__": kind.__module__, "__del__": lambda self: None}
    subclass: Any = _new_class(type(kind), kind.__name__, (kind,), fields)
    return subclass.__new__(subclass, *arguments)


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
