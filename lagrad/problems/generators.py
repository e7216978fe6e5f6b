"""Random generators that the user's own objects hold, such as `rng = np.random.default_rng(0)`.

Each worker gets a copy of one. Left alone, the copies would all draw the same numbers, whatever the seed.
"""

import functools
import inspect
import random
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from lagrad.problems.sample import Sample

Generator = np.random.Generator | np.random.RandomState | torch.Generator | random.Random

GLOBAL = (vars(random)["_inst"], np.random.mtrand._rand, torch.default_generator)

MOST_OBJECTS = 20_000
LONGEST_CONTAINER = 100  # a longer one is data
_LIBRARIES = {"lagrad", "numpy", "torch", *sys.stdlib_module_names} - {"__main__"}


def global_generator(place: int) -> Generator:
    generator: Generator = GLOBAL[place]
    return generator


def held_by(root: object) -> list[Generator]:
    """Those that `root` reaches through attributes, closures, and the globals that its code names."""
    found, met, pending = [], {id(known): known for known in (root, *GLOBAL)}, deque[Any]([root])
    while pending and len(met) < MOST_OBJECTS:
        item = pending.popleft()
        if issubclass(type(item), Generator):
            found.append(item)
            continue
        for part in _parts(item):
            if id(part) not in met:
                met[id(part)] = part
                pending.append(part)
    return found


def seed(generators: Sequence[Generator], sample: Sample) -> None:
    for place, generator in enumerate(generators):
        word = sample.word(f"own generator {place}")
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(word).state
        elif isinstance(generator, np.random.RandomState):
            fresh = np.random.RandomState(type(generator._bit_generator)(word))
            generator.set_state(fresh.get_state(legacy=False))
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(word)
        else:
            generator.seed(word)


def _parts(item: Any) -> Iterable[object]:
    if issubclass(type(item), (ModuleType, torch.Tensor, *weakref.ProxyTypes)):
        return ()
    if isinstance(item, dict | list | tuple):
        parts = item.values() if isinstance(item, dict) else item
        return list(parts) if len(item) <= LONGEST_CONTAINER else ()
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, type):
        return () if _is_library(item) else [*vars(item).values(), *item.__bases__]
    if isinstance(item, FunctionType):
        cells = [cell.cell_contents for cell in item.__closure__ or () if cell != CellType()]
        named = () if _is_library(item) else map(item.__globals__.get, _names(item.__code__))
        return [*cells, item.__defaults__, item.__kwdefaults__, *named]
    if inspect.isroutine(item):
        return [getattr(item, name, None) for name in ("__self__", "__func__")]
    state: Any = object.__getstate__(item)  # its attributes, and apart from them any slots
    tables = filter(None, state if isinstance(state, tuple) else [state])
    return [type(item), *(value for table in tables for value in table.values())]


def _names(code: CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for nested in inner for name in _names(nested))]


def _is_library(item: type | FunctionType) -> bool:
    return str(item.__module__).partition(".")[0] in _LIBRARIES
