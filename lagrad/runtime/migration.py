"""Read the start and the checkpoints of format 1, whose buffers were one flat tensor for each dtype."""

from typing import Any

import torch
from torch import Tensor, nn

from lagrad.problems.buffers import FROZEN, Buffers, ModuleBuffers, dtype_name
from lagrad.workers.task import BUFFER
from lagrad.workers.tree import Packed, pack, unpack

_NOT_BUFFERS = ("state", "memories")  # the algorithm's own, under any names


def migrated(packed: Packed, module: nn.Module | None) -> Packed:
    """The same tree, with the buffers of `module` named as they are today."""
    dtypes = set() if module is None else {dtype_name(buffer) for buffer in module.buffers()}
    outline = unpack(Packed(packed.skeleton, dict.fromkeys(packed.tensors, torch.empty(0))))
    if module is None or not dtypes & outline["buffers"].keys():
        return packed

    def renamed(node: Any) -> Any:
        if isinstance(node, list | tuple):
            return type(node)(map(renamed, node))
        if not isinstance(node, dict):
            return node
        old = {key: value for key, value in node.items() if str(key).removeprefix(BUFFER) in dtypes}
        kept = {
            key: value if key in _NOT_BUFFERS else renamed(value)
            for key, value in node.items()
            if key not in old
        }
        mark = BUFFER if any(key.startswith(BUFFER) for key in old) else ""
        by_dtype = {key.removeprefix(BUFFER): value for key, value in old.items()}
        return (
            kept | {mark + key: value for key, value in _by_name(module, by_dtype).items()} if old else kept
        )

    return pack(renamed(unpack(packed, copy=False)))


def _by_name(module: nn.Module, by_dtype: dict[str, Any]) -> Buffers:
    """Format 1 joined the buffers in the order of their registration. A mean's weights are just renamed."""
    groups = {key: group for key, group in ModuleBuffers(module).groups.items() if not key.endswith(FROZEN)}
    if not all(isinstance(value, Tensor) for value in by_dtype.values()):
        return {key: by_dtype[dtype_name(group[0].home)] for key, group in groups.items()}
    pieces, used = {}, dict.fromkeys(by_dtype, 0)
    for owner in module.modules():
        for _, buffer in owner.named_buffers(recurse=False, remove_duplicate=False):
            start = used[dtype := dtype_name(buffer)]
            used[dtype] += buffer.numel()
            pieces[id(buffer)] = by_dtype[dtype][start : used[dtype]]
    return {key: torch.cat([pieces[id(member.home)] for member in group]) for key, group in groups.items()}
