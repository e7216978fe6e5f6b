"""Nested state as JSON and named tensors, which can be stored or sent without a pickle."""

import json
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
    copied: set[int] = set()  # the tensors of a packed branch are copies already, and nobody changes them
    names: dict[int, tuple[str, Tensor]] = {}
    tensors: dict[str, Tensor] = {}

    def skeleton(node: Any, path: str) -> Any:
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, np.generic):
            return node.item()
        if isinstance(node, Tensor):
            if id(node) not in names:
                names[id(node)] = str(len(names)), node  # kept, so that its id is not used again
                tensors[names[id(node)][0]] = node if id(node) in copied else copy(node.detach())
            return {"tensor" if node.is_cpu else "device": names[id(node)][0]}
        if isinstance(node, Packed):
            copied.update(map(id, node.tensors.values()))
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

    return Packed(json.dumps(skeleton(tree, "")), tensors)


def check_packable(tree: Any) -> None:
    """So that what cannot be saved is refused at the start, and not at the first checkpoint."""
    pack(tree, copy=lambda tensor: tensor)


def unpack(packed: Packed, device: torch.device = CPU) -> Any:
    """A new copy of the tree. Tensors that were not on the CPU go to `device`."""
    copies: dict[str, Tensor] = {}

    def tree(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        [(kind, content)] = node.items()
        if kind in ("tensor", "device"):
            if content not in copies:
                copies[content] = packed.tensors[content].to(device if kind == "device" else "cpu", copy=True)
            return copies[content]
        if kind == "dict":
            return {tree(key): tree(value) for key, value in content}
        if kind == "counter":
            return Counter(tree(content))
        if kind == "deque":
            return deque(tree(content[1]), content[0])
        return _SEQUENCES[kind](map(tree, content))

    return tree(json.loads(packed.skeleton))


def saved_part(state: SimpleNamespace) -> dict[str, Any]:
    return {name: value for name, value in vars(state).items() if name[0] != "_" and name != "setting"}


def tensors_in(node: Any) -> Iterator[Tensor]:
    if isinstance(node, Tensor):
        yield node
    elif isinstance(node, dict | list | tuple | deque):
        for item in node.values() if isinstance(node, dict) else node:
            yield from tensors_in(item)
