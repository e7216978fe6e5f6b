"""What a problem is: a stochastic oracle over one flat vector."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from lagrad.errors import BadInput
from lagrad.problems.buffers import Buffers, ModuleBuffers, TrackedBuffers
from lagrad.problems.copying import copied
from lagrad.problems.reach import Searched
from lagrad.problems.sample import Sample


@dataclass(frozen=True)
class Constants:
    """What is known about a problem. Default step sizes, `gap` and the bounds come from here."""

    L: float | None = None  # every sample's loss is L-Lipschitz on the ball
    H: float = math.inf  # and H-smooth
    B: float | None = None  # iterates are projected on the ball of this radius
    sigma: float | None = None  # standard deviation of one call's gradient
    optimum: float | None = None  # the least value, on the ball if there is one
    convex: bool = False
    delta: float | None = None  # with helpers: the largest distance between the Hessians of f and h
    sigma_d: float | None = None  # standard deviation of one sample of grad f - grad h
    sigma_h: float | None = None  # standard deviation of one call of a helper
    F0: float | None = None  # f(x0) less the least value


def check_constants(constants: object) -> None:
    if not isinstance(constants, Constants):
        raise BadInput(f"constants must be a problems.Constants, not a {type(constants).__name__}")


class Parameter(NamedTuple):
    """Where a trainable parameter lies in the flat vector."""

    name: str
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def view(self, x: Tensor) -> Tensor:
        return x.as_strided(self.shape, self.stride, x.storage_offset() + self.offset)


class Problem(Searched):
    """A function to minimise, known through its oracle.

    A subclass needs `initial` and `gradient`. The runtime calls the oracle and `evaluate` only on a
    `replica`. Only a problem with a `module` may write to the `x` that it is given.
    """

    constants: Constants = Constants()

    defaults: Mapping[str, Mapping[str, Any]] = {}
    """Settings that suit this problem, by the spec name of an algorithm: {"local-sgd": {"lr": 0.1}}."""

    offers: frozenset[str] = frozenset({"repeat"})
    """What algorithms may need: "repeat" (a sample can be used again), "prox", "helpers"."""

    parts: int | None = None
    """How many shards or helpers it has; part i is the data of machine i."""

    spec: str | None = None
    """The spec that builds it again, if there is one."""

    runs_user_code: ClassVar[bool] = True
    """Whether its calls run the user's code, which must be copied, seeded and probed."""

    def initial(self) -> Tensor:
        """A new flat tensor on the CPU: the starting point."""
        raise NotImplementedError

    def gradient(self, x: Tensor, sample: Sample, out: Tensor) -> float | None:
        """Write the sample's gradient at `x` into `out`. Return the sample's loss, if it comes free."""
        raise NotImplementedError

    def add_gradient(
        self, x: Tensor, sample: Sample, out: Tensor, alpha: float, spare: Tensor
    ) -> float | None:
        """`out += alpha * gradient`, where `out` may be `x` itself. `spare` is scratch space."""
        loss = self.gradient(x, sample, spare)
        out.add_(spare, alpha=alpha)
        return loss

    def prox(self, x: Tensor, beta: float, sample: Sample, out: Tensor) -> float | None:
        """Write the minimiser of f(y; sample) + beta |y - x|^2 / 2 into `out`."""
        raise NotImplementedError

    def evaluate(self, x: Tensor) -> dict[str, Any]:
        """Plain-valued metrics of a point, such as `loss` and `accuracy`. The runtime adds `gap`."""
        return {}

    def floor(self, depth: int, size: int) -> float | None:
        """The least gap that a graph allows on this very instance, if it was built to be hard for it."""
        return None

    def rehearse(self, x: Tensor) -> dict[str, Any]:
        """As `evaluate`, but on as little data as shows that evaluation works."""
        return self.evaluate(x)

    @property
    def rehearsals(self) -> float:
        """How many times the work of `rehearse` an evaluation is."""
        return 1

    def replica(self, device: torch.device) -> Self:
        """An instance on `device` whose use leaves this one, and the caller's model, untouched."""
        return (copied(self) if self.runs_user_code else self).placed(device)

    def placed(self, device: torch.device, plain: bool = False) -> Self:
        """An instance on `device` that takes over this one's objects.

        A `plain` one uses them as a plain training loop would, so that the probe can compare the two.
        """
        return self

    def recipe(self, name: Callable[[object], object]) -> object:
        """A key that is equal for parts with one model, whose functions have the same `name`."""
        return type(self)

    @property
    def module(self) -> nn.Module | None:
        """The user's module, whose trainable parameters the flat vector holds."""
        return None

    def part(self, machine: int, oracle: str) -> "Problem":
        """What answers the calls of `machine` to oracle "f" or "h". Factories are called here, on workers."""
        return self

    def is_private(self, machine: int, oracle: str) -> bool:
        """Whether that part comes from a factory, so that only some hosts may have its data."""
        return False

    @property
    def sharded(self) -> bool:
        """Whether its parts are shards of the target, and not helpers."""
        return self.parts is not None and "helpers" not in self.offers

    @property
    def weight(self) -> float | None:
        """A part's weight in the mean at a barrier. None weighs a task by the calls that it made."""
        return None

    def layout(self) -> list[Parameter]:
        return [Parameter("x", 0, (self.initial().numel(),), (1,))]

    @property
    def buffers(self) -> TrackedBuffers | None:
        """What calls may change in a replica's module, beside its weights."""
        return None

    @property
    def unused(self) -> frozenset[int]:
        """The places in `layout` of the parameters that the last call did not use. Optimisers skip them."""
        return frozenset()

    def read_buffers(self) -> Buffers:
        """A copy of the module's buffers as they are now, on the CPU."""
        found = {} if self.module is None else ModuleBuffers(self.module).read()
        return {key: values.cpu() for key, values in found.items()}

    def model_at(self, x: Tensor, buffers: Buffers) -> nn.Module | None:
        """An independent copy of the user's module with these parameters and buffers."""
        return None

    def identity(self) -> dict[str, str]:
        """Short readable facts that two hosts, or a run and its resume, must agree on.

        The starting point is not among them: the coordinator sends it.
        """
        x = self.initial()
        return {"parameters": f"{x.numel()} of {x.dtype}"}
