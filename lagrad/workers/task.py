"""A task as it travels: a job and its tensors one way, a report and its tensors back."""

import math
from types import SimpleNamespace
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from lagrad.schedulers import Slot

Tensors = dict[str, Tensor]
Count = Annotated[int, msgspec.Meta(ge=0)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e300)]

BUFFER = "@"
"""Marks the names under which the model's buffers travel beside the algorithm's tensors."""


class Job(msgspec.Struct, array_like=True, tag=0, gc=False):
    task: int
    slot: Slot
    node: int  # nodes granted before it: indexes the samples of shared data
    turn: int  # nodes granted to its machine before it: indexes own data and injected delays
    version: int  # updates in the point that it carries
    values: dict[str, Any]
    crash: bool = False  # injected: the worker is to die


class Report(msgspec.Struct, array_like=True, tag=1, gc=False):
    task: Count
    version: Count
    calls: Count
    weight: Amount
    values: dict[str, Any]
    loss: float | None = None
    finished: Amount = 0.0  # on the worker's own clock
    seconds: Amount = 0.0
    injected: Amount = 0.0
    remembers: bool = False  # its machine has state, which now exists only on that worker
    not_finite: tuple[Count, Count] | None = None  # the first and last call that can have caused it
    unused: list[Count] = []  # the places in the layout of the parameters that none of its calls used
    spoilt: list[str] = []  # buffers that it leaves out, as they turned NaN or infinite

    @staticmethod
    def empty(job: Job, finished: float = 0.0) -> "Report":
        return Report(job.task, job.version, 0, 0.0, {}, finished=finished)


def split(named: SimpleNamespace) -> tuple[dict[str, Any], Tensors]:
    """The plain values and the tensors of a task or a result."""
    values, tensors = {}, {}
    for name, value in vars(named).items():
        if isinstance(value, Tensor):
            tensors[name] = value.detach() if value.requires_grad else value
        else:
            values[name] = value
    if values:  # so that they are the same whether or not they cross a socket
        values = msgspec.msgpack.decode(msgspec.msgpack.encode(values, enc_hook=_plain))
    return values, tensors


def take_buffers(tensors: Tensors) -> Tensors:
    return {name[1:]: tensors.pop(name) for name in list(tensors) if name[0] == BUFFER}


def marked(buffers: Tensors) -> Tensors:
    return {BUFFER + name: buffer for name, buffer in buffers.items()}


def size_of(tensors: Tensors) -> int:
    return sum([tensor.nbytes for tensor in tensors.values()])


def is_finite(tensor: Tensor) -> bool:
    # The sum is the fastest pass that NaN and infinity survive, but it can overflow by itself.
    return math.isfinite(abs(tensor.sum().item())) or bool(torch.isfinite(tensor).all())


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor) or not hasattr(value, "tolist"):
        raise TypeError(f"a task or result holds named tensors and plain values, not a nested {type(value)}")
    return value.tolist()
