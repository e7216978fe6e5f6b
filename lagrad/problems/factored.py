"""Gradients of linear layers, left as the two factors whose product they are.

Autograd would form the product in a new tensor, to be copied or added into the flat vector. On a small
batch those passes cost as much as a tenth of the call. Multiplying straight into the vector spares them.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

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
    products = _products(loss, parameters, large) if large else {}
    found: dict[int, Gradient] = {}

    def keep(key: int, inputs: Tensor, _: object, slopes: Sequence[Tensor | None]) -> None:
        if slopes[0] is not None:  # as copies: the rest of the pass, or a step in place, may change both
            found[key] = Factors(slopes[0].clone(), inputs.clone())

    for key, (node, inputs) in products.items():
        node.register_hook(partial(keep, key, inputs))
    others = [p for p in parameters if id(p) not in products]
    found.update(zip(map(id, others), torch.autograd.grad(loss, others, allow_unused=True), strict=True))
    return [found.pop(id(p), None) for p in parameters]


def _products(
    loss: Tensor, parameters: Sequence[Tensor], large: Collection[int]
) -> dict[int, tuple[Node, Tensor]]:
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
    # Autograd runs a product only on the way to a gradient that it was asked for.
    weights = {id(getattr(leaf, "variable", None)): leaf for leaf in leaves}
    if not weights.keys() <= set(map(id, parameters)):
        return {}
    products = {}
    for key in weights.keys() & large:
        transpose = users[weights[key]]
        product = users.get(transpose[0]) if transpose and transpose[0].name() == "TBackward0" else None
        if product and (inputs := _inputs_of(*product, weights[key].variable)) is not None:
            products[key] = product[0], inputs
    return products


def _inputs_of(node: Node, place: int, weight: Tensor) -> Tensor | None:
    """None unless `node` is a plain product, with no hook on its weight, whose factors are small."""
    expected, name = _PRODUCTS.get(node.name(), (None, ""))
    if place != expected or getattr(node, "_saved_alpha", 1) != 1:
        return None
    leads_on = any(operand for operand, _ in node.next_functions[:place])
    if not leads_on or getattr(node, f"_raw_saved_{name}").unpack_hook:  # as under activation checkpointing
        return None
    inputs, transposed = getattr(node, f"_saved_{name}").detach(), node._saved_mat2
    if weight._backward_hooks or (transposed is not None and transposed._backward_hooks):
        return None
    plain = type(inputs) is Tensor and inputs.layout == torch.strided
    return inputs if plain and 2 * len(inputs) * sum(weight.shape) < weight.numel() else None
