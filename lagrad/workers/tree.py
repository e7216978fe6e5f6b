"""Nested state as JSON and named tensors, which can be stored or sent without a pickle."""

import functools
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lagrad.errors import BadInput
from lagrad.workers.pool import CPU

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


class Packed(NamedTuple):
    skeleton: str
    tensors: dict[str, Tensor]


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)


def pack(tree: Any, copy: Callable[[Tensor], Tensor] = _on_cpu) -> Packed:
    """A copy of `tree` on the CPU. A tensor that stands in it twice is one tensor again when unpacked."""
    packer = _Packer(copy)
    return Packed(json.dumps(packer.skeleton(tree, "")), packer.tensors)


def check_packable(tree: Any) -> str:
    """Refuse at the start, and not at the first checkpoint, what cannot be saved. Returns the skeleton."""
    return pack(tree, copy=lambda tensor: tensor).skeleton


def unpack(packed: Packed, device: torch.device = CPU, copy: bool = True) -> Any:
    """The tree, with tensors of its own if `copy`. Those that were not on the CPU go to `device`."""

    @functools.cache
    def tensor(kind: str, name: str) -> Tensor:
        return packed.tensors[name].to(device if kind == "device" else CPU, copy=copy)

    return _grown(json.loads(packed.skeleton), tensor)


def for_any_device(packed: Packed) -> Packed:
    """Mark a tree that was wholly on the CPU, so that `unpack` takes it to the device that it is given.

    Bytes stay on the CPU, where a generator wants its state.
    """

    def marked(found: re.Match[str]) -> str:
        return found[0] if packed.tensors[found[1]].dtype == torch.uint8 else f'{{"device": "{found[1]}"}}'

    if '{"device": ' in packed.skeleton:
        return packed
    return Packed(re.sub(r'\{"tensor": "(\d+)"\}', marked, packed.skeleton), packed.tensors)


class _Packer:
    def __init__(self, copy: Callable[[Tensor], Tensor]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._copy = copy
        self._names: dict[int, tuple[str, Tensor]] = {}  # each tensor is kept, so that its id stays its own
        self._copies: set[int] = set()  # those of a packed branch, which nobody changes

    def skeleton(self, node: Any, path: str) -> Any:
        skeleton = self.skeleton
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, np.generic):
            return node.item()
        if isinstance(node, Tensor):
            return {"tensor" if node.is_cpu else "device": self._name(node)}
        if isinstance(node, Packed):
            self._copies.update(map(id, node.tensors.values()))
        if hasattr(node, "state_dict"):
            return skeleton(node.state_dict(), path)
        if isinstance(node, Counter):  # MultiStepLR keeps one, and needs it back as one
            return {"counter": skeleton(dict(node), path)}
        if isinstance(node, Mapping):
            return {"dict": [[skeleton(key, path), skeleton(node[key], f"{path}.{key}")] for key in node]}
        if isinstance(node, deque):
            return {"deque": [node.maxlen, skeleton(list(node), path)]}
        for kind, sequence in _SEQUENCES.items():
            if isinstance(node, sequence):
                return {kind: [skeleton(item, path) for item in node]}
        raise BadInput(
            f"cannot save {path[1:]}, a {type(node).__name__}: keep tensors and plain values in state"
        )

    def _name(self, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            name = str(len(self._names))
            self._names[id(tensor)] = name, tensor
            self.tensors[name] = tensor if id(tensor) in self._copies else self._copy(tensor.detach())
        return self._names[id(tensor)][0]


def _grown(node: Any, tensor: Callable[[str, str], Tensor]) -> Any:
    if not isinstance(node, dict):
        return node
    [(kind, content)] = node.items()
    if kind in ("tensor", "device"):
        return tensor(kind, content)
    if kind == "dict":
        return {_grown(key, tensor): _grown(value, tensor) for key, value in content}
    if kind == "counter":
        return Counter(_grown(content, tensor))
    if kind == "deque":
        return deque(_grown(content[1], tensor), content[0])
    return _SEQUENCES[kind](_grown(item, tensor) for item in content)


def saved_part(state: SimpleNamespace) -> dict[str, Any]:
    return {name: value for name, value in vars(state).items() if name[0] != "_" and name != "setting"}


def tensors_in(node: Any) -> Iterator[Tensor]:
    if isinstance(node, Tensor):
        yield node
    elif isinstance(node, dict | list | tuple | deque):
        for item in node.values() if isinstance(node, dict) else node:
            yield from tensors_in(item)
