"""Problems given by plain functions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lagrad.errors import BadInput
from lagrad.problems.base import Constants, Parameter, Problem, check_constants
from lagrad.problems.flat import check_loss
from lagrad.problems.sample import Sample


class Function(Problem):
    """Any stochastic objective, given by `loss(x, rng)` or by `grad(x, rng)`.

    `x` has the shape of `x0`, and must be neither changed nor kept. `rng` is a `torch.Generator` seeded
    by the sample. `value(x)` is the exact objective, which with `optimum` gives the gap.
    `prox(x, beta, rng)` returns the minimiser of f(y; sample) + beta |y - x|^2 / 2.

    >>> problem = Function([3.0, 4.0], loss=lambda x, rng: x.square().sum() / 2)
    >>> out = torch.empty(2)
    >>> problem.gradient(problem.initial(), Sample(seed=0, key=0), out), out
    (12.5, tensor([3., 4.]))
    """

    def __init__(
        self,
        x0: Any,
        loss: Callable[[Tensor, torch.Generator], Tensor] | None = None,
        grad: Callable[[Tensor, torch.Generator], Any] | None = None,
        *,
        value: Callable[[Tensor], Any] | None = None,
        optimum: float | None = None,
        constants: Constants | None = None,
        prox: Callable[[Tensor, float, torch.Generator], Any] | None = None,
    ) -> None:
        if (loss is None) == (grad is None):
            raise BadInput("Function needs exactly one of loss= and grad=")
        for name, given in {"loss": loss, "grad": grad, "value": value, "prox": prox}.items():
            if given is not None and not callable(given):
                raise BadInput(f"{name} must be a function, not a {type(given).__name__}")
        self.x0 = _starting_point(x0)
        self._loss, self._grad, self._value, self._prox = loss, grad, value, prox
        self.constants = constants or Constants()
        check_constants(self.constants)
        if optimum is not None:
            self.constants = replace(self.constants, optimum=float(optimum))
        if prox is not None:
            self.offers = self.offers | {"prox"}

    def initial(self) -> Tensor:
        return self.x0.flatten().clone()

    def layout(self) -> list[Parameter]:
        return [Parameter("x", 0, tuple(self.x0.shape), self.x0.stride())]

    def recipe(self, name: Callable[[object], object]) -> object:
        return name(self._loss), name(self._grad)

    def gradient(self, x: Tensor, sample: Sample, out: Tensor) -> float | None:
        gradient, loss = self._gradient(x, sample)
        out.copy_(gradient)
        return loss

    def add_gradient(
        self, x: Tensor, sample: Sample, out: Tensor, alpha: float, spare: Tensor
    ) -> float | None:
        gradient, loss = self._gradient(x, sample)
        out.add_(gradient, alpha=alpha)
        return loss

    def prox(self, x: Tensor, beta: float, sample: Sample, out: Tensor) -> None:
        if self._prox is None:
            raise BadInput("this Function was given no prox=")
        out.copy_(self._vector("prox", self._prox, x, beta, sample.generator(x.device)))

    def evaluate(self, x: Tensor) -> dict[str, Any]:
        return {} if self._value is None else {"loss": float(self._call("value", self._value, x))}

    def _gradient(self, x: Tensor, sample: Sample) -> tuple[Tensor, float | None]:
        rng = sample.generator(x.device)
        if self._grad is not None:
            return self._vector("grad", self._grad, x, rng), None
        assert self._loss is not None
        with torch.enable_grad():
            point = x.detach().view(self.x0.shape).requires_grad_()
            loss = check_loss(self._loss(point, rng))
            [gradient] = torch.autograd.grad(loss, point)
        torch.clear_autocast_cache()
        return gradient.reshape(-1), loss.item()

    def _vector(self, name: str, function: Callable[..., Any], x: Tensor, *arguments: Any) -> Tensor:
        returned = self._call(name, function, x, *arguments)
        if returned is None:
            raise BadInput(f"{name} returned None, where a tensor shaped like x is needed")
        vector = torch.as_tensor(returned, dtype=x.dtype, device=x.device).detach()
        if vector.shape != self.x0.shape and (vector.numel(), x.numel()) != (1, 1):
            raise BadInput(f"{name} returned shape {tuple(vector.shape)} for x of {tuple(self.x0.shape)}")
        return vector.reshape(-1)

    def _call(self, name: str, function: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
        version = x._version
        returned = function(x.detach().view(self.x0.shape), *arguments)
        if x._version != version:
            raise BadInput(f"{name} changed x in place; work on x.clone()")
        return returned


def _starting_point(x0: Any) -> Tensor:
    try:
        point = torch.as_tensor(x0).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadInput(f"x0 must be a tensor, an array or a list of numbers: {error}") from None
    if point.numel() == 0 or not point.isfinite().all():
        raise BadInput("x0 must hold at least one number, and only finite ones")
    whole = not (point.is_floating_point() or point.is_complex())
    dtype = torch.get_default_dtype() if whole else point.dtype
    return point.to(dtype, memory_format=torch.contiguous_format, copy=True)
