"""Gradients of linear layers, left as the two factors whose product they are.

Autograd would form the product in a new tensor, to be copied or added into the flat vector. On a small
batch those passes cost as much as a tenth of the call. Multiplying straight into the vector spares them.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

LEAST_NUMBERS = 1 << 15
"""In a weight, and on average in all the tensors of a model, to pay for a look at its graph."""

# For each kind of product: where the weight stands among its operands, and the name of the other factor.
_PRODUCTS = {"AddmmBackward0": (2, "mat1"), "MmBackward0": (1, "self")}

Node = Any


class Factors(NamedTuple):
    """The gradient `slopes.T @ inputs`, with a row of each for every example."""

    slopes: Tensor
    inputs: Tensor


Gradient = Tensor | Factors | None


def large_weights(module: nn.Module, parameters: Sequence[Tensor], dtype: torch.dtype) -> set[int]:
    """The ids of the parameters that are worth factoring."""
    if any(layer._backward_hooks for layer in module.modules()):  # the old kind edits a product's gradients
        return set()
    plain = (p for p in parameters if p.is_cpu and p.dtype == dtype and dtype.is_floating_point)
    large = [p for p in plain if p.ndim == 2 and p.numel() >= LEAST_NUMBERS]
    return set(map(id, large)) if sum(p.numel() for p in large) >= LEAST_NUMBERS * len(parameters) else set()


def gradients(loss: Tensor, parameters: Sequence[Tensor], large: Collection[int]) -> Sequence[Gradient]:
    """As `torch.autograd.grad` gives them, but `Factors` for those of `large` that only one product uses."""
    products = _products(loss, large) if large else {}
    passed: dict[int, Tensor] = {}
    for key, (node, _) in products.items():
        # What autograd returns for a node that it also runs lacks the changes of the user's hooks.
        node.register_hook(lambda _, slopes, key=key: passed.__setitem__(key, slopes[0]))
    wanted: list[Any] = [GradientEdge(products[id(p)][0], 0) if id(p) in products else p for p in parameters]
    found: list[Gradient] = list(torch.autograd.grad(loss, wanted, allow_unused=True))
    for place, key in enumerate(map(id, parameters) if products else ()):
        if key in products and (slopes := passed.get(key, found[place])) is not None:
            assert isinstance(slopes, Tensor)
            found[place] = Factors(slopes, products[key][1])
    return found


def _products(loss: Tensor, large: Collection[int]) -> dict[int, tuple[Node, Tensor]]:
    """By the weight's id: the node of its product, and the inputs that it multiplied."""
    users: dict[Node, tuple[Node, int] | None] = {}  # the one user of each node, or None if there are several
    pending: list[Node] = [loss.grad_fn] if loss.grad_fn else []
    leaves = []
    while pending:
        node = pending.pop()
        if not (operands := node.next_functions):
            leaves.append(node)
        for place, (operand, _) in enumerate(operands):
            if operand in users:
                users[operand] = None
            elif operand is not None:
                users[operand] = node, place
                pending.append(operand)
    products = {}
    for leaf in leaves:
        weight = getattr(leaf, "variable", None)
        if weight is None or id(weight) not in large or weight._backward_hooks:
            continue
        transpose = users[leaf]
        product = users.get(transpose[0]) if transpose and transpose[0].name() == "TBackward0" else None
        if product and (inputs := _inputs_of(*product, weight)) is not None:
            products[id(weight)] = product[0], inputs
    return products


def _inputs_of(node: Node, place: int, weight: Tensor) -> Tensor | None:
    """None unless `node` is a plain product whose factors take less memory than its gradient would."""
    expected, name = _PRODUCTS.get(node.name(), (None, ""))
    if place != expected or getattr(node, "_saved_alpha", 1) != 1:
        return None
    if getattr(node, f"_raw_saved_{name}").unpack_hook:  # as under activation checkpointing
        return None
    inputs: Tensor = getattr(node, f"_saved_{name}").detach()
    plain = type(inputs) is Tensor and inputs.layout == torch.strided
    return inputs if plain and len(inputs) * sum(weight.shape) < weight.numel() else None
