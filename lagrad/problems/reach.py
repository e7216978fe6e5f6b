"""Find the Python objects that a problem can reach through attributes, closures and globals."""

import dis
import enum
import functools
import gc
import inspect
import logging
import os
import random
import site
import sys
import sysconfig
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

Generator = np.random.Generator | np.random.RandomState | torch.Generator | random.Random
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = (dict, list, tuple, set, frozenset, deque)
LONGEST_CONTAINER, LONGEST_IN_DATA_SET = 1000, 32
"""A longer container holds rows of data and is not searched, unless a look at it shows otherwise."""
STAND_INS = "__lagrad_modules__"
"""The global through which a copied function finds the copies of the modules that it imports."""

_INSTALLED = (
    *(os.path.join(folder, "") for folder in (*site.getsitepackages(), site.getusersitepackages())),
    os.path.join(sysconfig.get_path("stdlib"), ""),
    os.path.join(Path(__file__).parents[1], ""),
)
_LEAVES = (np.ndarray, np.generic, enum.Enum, logging.Logger, CodeType)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))

Edges = Iterable[tuple[object, Any]]


class Opaque:
    """A base class for lagrad's own caches, which are not part of the user's problem."""


class Searched:
    """A base class for objects that are searched even inside a long container."""


_NOT_ROWS = (Generator, nn.Module, nn.Parameter, Searched, FunctionType)


class Names(NamedTuple):
    """The names that a piece of code uses."""

    globals: tuple[str, ...]
    stored: tuple[str, ...]  # the globals that it assigns to
    imports: tuple[str, ...]
    attributes: tuple[str, ...]


class Reach:
    """The graph of the objects that `root` refers to, in the same order in every process.

    The user's functions lead on to the globals that they name, and the user's modules to the attributes that
    any of those functions names. Installed code is taken as it is: only its instances and closures lead on.
    """

    def __init__(self, root: object) -> None:
        self.objects: dict[int, Any] = {id(root): root}
        self.referrers: defaultdict[int, list[int]] = defaultdict(list)
        self._parts: defaultdict[int, list[int]] = defaultdict(list)
        self.attributes: dict[str, None] = {}
        self.data: dict[int, set[type]] = {}
        """The containers that are not searched, each with the classes of its rows."""
        self._first: dict[int, tuple[int, object]] = {}
        pending, known = deque([root]), None
        while pending:
            item = pending.popleft()
            self._follow(item, self._edges(item), pending)
            if not pending and known != len(self.attributes):  # code found later may name more of them
                known = len(self.attributes)
                for module in self.of_type(ModuleType):
                    self._follow(module, self._edges(module), pending)

    def of_type(self, kind: Any) -> list[Any]:
        return [item for item in self.objects.values() if issubclass(type(item), kind)]

    def name(self, item: object) -> str:
        """The shortest way from the root to `item`, such as `model.head.weight`."""
        labels, key = [], id(item)
        while key in self._first:
            key, label = self._first[key]
            labels.append(str(label))
        hidden = ("_modules", "_parameters", "_buffers", "target", "")
        return ".".join(label.lstrip("_") for label in reversed(labels) if label not in hidden)

    def leading_to(self, targets: Iterable[object]) -> set[int]:
        """The ids of `targets`, and of every object from which one of them is reached."""
        return _closure(targets, self.referrers)

    def reached_from(self, sources: Iterable[object]) -> set[int]:
        """The ids of `sources`, and of every object that one of them reaches."""
        return _closure(sources, self._parts)

    def named_in(self, module: ModuleType) -> dict[str, Any]:
        """The attributes of one of the user's modules that the code may read."""
        return {
            name: value
            for name, value in vars(module).items()
            if not is_special(name) and (name in self.attributes or type(value) in ATOMS)
        }

    def _follow(self, item: object, edges: Edges, pending: deque[Any]) -> None:
        for label, part in edges:
            if type(part) not in ATOMS:
                self.referrers[id(part)].append(id(item))
                self._parts[id(item)].append(id(part))
                if id(part) not in self.objects:
                    self.objects[id(part)], self._first[id(part)] = part, (id(item), label)
                    pending.append(part)

    def _edges(self, item: Any) -> Edges:
        kind = type(item)
        if kind in weakref.ProxyTypes:
            return [("", referent_of(item))]
        if kind in _VIEWS:
            return [("", table) for table in gc.get_referents(item)]
        if issubclass(kind, (*_LEAVES, Opaque, Generator)):
            return ()
        if issubclass(kind, ModuleType):
            return self.named_in(item).items() if is_users(vars(item)) else ()
        if issubclass(kind, type):
            own = settings_of(item).items() if is_users_class(item) else ()
            return [*own, *(("", base) for base in item.__bases__)]
        if kind is FunctionType:
            return self._function_edges(item)
        if kind is CellType:
            return [] if is_empty(item) else [("", item.cell_contents)]
        if issubclass(kind, weakref.ref):
            return [("", item())]
        if issubclass(kind, property):
            return [("", item.fget), ("", item.fset)]
        if issubclass(kind, functools.partial):
            return [("", item.func), ("", item.args), ("", item.keywords)]
        if issubclass(kind, staticmethod | classmethod) or inspect.ismethod(item) or inspect.isbuiltin(item):
            return [("", getattr(item, name, None)) for name in ("__self__", "__func__")]
        if issubclass(kind, Tensor):
            return [*vars(item).items(), *(("hook", hook) for hooks in hooks_of(item) for hook in hooks)]
        if issubclass(kind, torch.jit.ScriptModule):
            return list(item.named_parameters())
        if kind in CONTAINERS:
            return self._items(item)
        items = self._items(item) if issubclass(kind, CONTAINERS) else ()
        return [("", kind), *attributes_of(item).items(), *items]

    def _items(self, container: Any) -> Edges:
        if len(container) > LONGEST_IN_DATA_SET and self._holds_rows(container):
            return ()
        if isinstance(container, dict):
            keys = [("key", key) for key in dict.keys(container) if type(key) not in ATOMS]
            return [*((key if type(key) in ATOMS else "value", v) for key, v in dict.items(container)), *keys]
        if isinstance(
            container, set | frozenset
        ):  # its order follows addresses, which differ between processes
            return [("", item) for item in sorted(container, key=lambda item: type(item).__name__)]
        base = next(kind for kind in CONTAINERS if isinstance(container, kind))
        return list(enumerate(base.__iter__(container)))

    def _holds_rows(self, container: Any) -> bool:
        holder = self.objects.get(self._first.get(id(container), (0,))[0])
        in_data_set = isinstance(holder, Searched) or is_data_set(type(holder))
        if isinstance(holder, nn.Module) or (len(container) <= LONGEST_CONTAINER and not in_data_set):
            return False
        rows = [*dict.keys(container), *dict.values(container)] if isinstance(container, dict) else container
        kinds = set(map(type, rows))
        first = [row for row in islice(rows, 2) if isinstance(row, tuple | list)]
        inner = {type(cell) for row in first for cell in row[:LONGEST_IN_DATA_SET]}
        if any(issubclass(kind, _NOT_ROWS) or is_data_set(kind) for kind in kinds | inner):
            return False
        self.data[id(container)] = kinds
        return True

    def _function_edges(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        yield from zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        yield from (("", function.__defaults__), ("", function.__kwdefaults__), *vars(function).items())
        if is_users(function.__globals__):
            names = names_in(function.__code__)
            self.attributes |= dict.fromkeys(names.attributes)
            yield from globals_of(function).items()
            stand_ins = function.__globals__.get(STAND_INS, {})
            yield from ((name, stand_ins.get(name, module)) for name, module in imports_of(function).items())


def is_users(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of the user's own code, and not those of an installed package."""
    file, name = namespace.get("__file__"), namespace.get("__name__")
    if name == "__main__":
        return True
    if isinstance(file, str):
        return file.endswith(".py") and not file.startswith(_INSTALLED) and os.path.exists(file)
    if name in sys.builtin_module_names or name in sys.stdlib_module_names:
        return False
    if "__path__" in namespace:  # a package without an __init__.py
        return not any(str(folder).startswith(_INSTALLED) for folder in namespace["__path__"])
    return str(name).partition(".")[0] not in ("torch", "numpy")


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is None or is_users(vars(module))


def is_loaded(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of the module that `sys.modules` has under their name."""
    return getattr(sys.modules.get(str(namespace.get("__name__"))), "__dict__", None) is namespace


def is_special(name: object) -> bool:
    return str(name).startswith("__") and str(name).endswith("__")


def is_empty(cell: CellType) -> bool:
    return cell == CellType()


def is_data_set(kind: type) -> bool:
    indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    return indexed and not issubclass(kind, (*CONTAINERS, *ATOMS, Tensor, np.ndarray, nn.Module, Mapping))


def referent_of(proxy: Any) -> Any:
    """The object behind a weak proxy, or None if it is gone."""
    try:
        return proxy.__repr__.__self__
    except (ReferenceError, AttributeError):
        return None


def tensors_of(module: nn.Module) -> list[Any]:
    """The tensors that a module holds itself: parameters, buffers and plain attributes."""
    held = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
    return [tensor for tensor in held if issubclass(type(tensor), Tensor)]


def attributes_of(instance: object) -> dict[str, Any]:
    """An object's own attributes, those in slots too, read without running any of its code."""
    try:
        state: Any = object.__getstate__(instance)
    except (TypeError, AttributeError):
        return {}
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}


def settings_of(kind: type) -> dict[str, Any]:
    """A class's own attributes and methods, without Python's bookkeeping."""
    return {
        name: value
        for name, value in vars(kind).items()
        if name != "_abc_impl" and (not is_special(name) or isinstance(value, FunctionType))
    }


def hooks_of(tensor: Tensor) -> tuple[list[Any], list[Any]]:
    """The hooks that see a tensor's gradient, and those that run once it has been accumulated."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return list((before or {}).values()), list((after or {}).values())


def code_of(function: object) -> object:
    """What closures, partials and instances of one piece of code have in common."""
    if isinstance(function, functools.partial):
        return code_of(function.func)
    return getattr(function, "__code__", type(function))


def globals_of(function: FunctionType) -> dict[str, Any]:
    known = function.__globals__
    return {name: known[name] for name in names_in(function.__code__).globals if name in known}


def imports_of(function: FunctionType) -> dict[str, ModuleType]:
    """The modules, of those that are loaded, that a function imports as it runs."""
    package = function.__globals__.get("__package__") or ""
    names = [name for path in names_in(function.__code__).imports for name in (path, path.partition(".")[0])]
    names += [f"{package}.{name}".rstrip(".") for name in names if package]
    return {name: sys.modules[name] for name in names if name in sys.modules}


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    used: defaultdict[str, list[str]] = defaultdict(list)
    for instruction in dis.get_instructions(code):
        used[instruction.opname].append(instruction.argval)
    texts = [constant for constant in code.co_consts if isinstance(constant, str)]  # for getattr
    stored = used["STORE_GLOBAL"]
    own = ((*used["LOAD_GLOBAL"], *used["LOAD_NAME"], *stored), stored, used["IMPORT_NAME"])
    nested = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    columns = zip((*own, (*code.co_names, *texts)), *nested, strict=True)
    return Names(*(tuple(dict.fromkeys(name for names in column for name in names)) for column in columns))


def _closure(objects: Iterable[object], edges: dict[int, list[int]]) -> set[int]:
    found = set(map(id, objects))
    pending = list(found)
    while pending:
        new = set(edges.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
