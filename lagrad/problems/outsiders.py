"""Refuse gradients that land outside the model, where nothing would train them."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn

from lagrad.errors import BadInput
from lagrad.problems.reach import Opaque, Reach


class Outsiders(Opaque):
    """A guard around a call, over the tensors of a problem that may get a gradient and are not trained."""

    def __init__(self, problem: object, trained: Iterable[Tensor]) -> None:
        graph, own = Reach(problem), set(map(id, trained))
        tensors = [t for t in graph.of_type(Tensor) if id(t) not in own]
        tensors = [t for t in tensors if t.requires_grad or isinstance(t, nn.Parameter)]
        self._leaves = [(graph.name(t), t, t.grad) for t in tensors if t.is_leaf]
        self._computed = [(graph.name(t), t.grad_fn) for t in tensors if not t.is_leaf]
        self._handles: list[Any] = []

    def __enter__(self) -> None:
        if self._computed:
            self._handles = [node.register_prehook(partial(_stale, name)) for name, node in self._computed]

    def __exit__(self, error: object, *_: object) -> None:
        for handle in self._handles:
            handle.remove()
        for name, tensor, grad in self._leaves if error is None else ():
            if tensor.grad is not grad:
                raise BadInput(
                    f"{name} gets a gradient, but would never be trained: it is not a parameter of the model "
                    "that is trainable from the start. Make it one, or freeze it with requires_grad_(False). "
                    "To derive by an input, take x.detach().requires_grad_() inside the loss"
                )


def _stale(name: str, _: object) -> NoReturn:
    raise BadInput(
        f"{name} was computed with gradients before the run, and the loss sends gradients through it: "
        "detach it, or compute it in each call"
    )
