"""What an algorithm is: frozen settings, a half for the coordinator and a half for the workers."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar, Literal, Protocol, Self

import torch
from torch import Tensor

from lagrad.algos.precision import narrow, wide
from lagrad.problems.base import Constants, Parameter
from lagrad.problems.tuning import Pace
from lagrad.schedulers import Scheduler, Slot


@dataclass(frozen=True)
class Setting:
    """What an algorithm knows before the first call."""

    scheduler: Scheduler
    steps: int | None
    seed: int
    constants: Constants
    layout: tuple[Parameter, ...]
    offers: frozenset[str]

    def project(self, x: Tensor) -> Tensor:
        """Project `x` in place on the problem's ball, if it has one."""
        radius = self.constants.B
        if radius is not None and (norm := float(wide(x).norm())) > radius:
            x.mul_(radius / norm)
        return x


class State(SimpleNamespace):
    """Named tensors and plain values, in lists and dicts if need be, which checkpoints hold.

    Names that start with an underscore are caches: they are not saved, and may be gone at any call.
    """


class Task(SimpleNamespace):
    """What `ask` sends to `work`: named tensors, and numbers, strings or lists of them.

    The runtime takes a snapshot of the tensors, which `work` must not change. It adds `slot`.
    """

    slot: Slot


class Result(SimpleNamespace):
    """What `work` sends to `tell`: named tensors and numbers, which `tell` may keep or change.

    At a barrier each name holds its weighted mean over the tasks that returned it. `work` may set
    `weight`, and otherwise it is the size of the machine's shard, or the number of calls.
    """

    weight: float  # summed over a barrier
    tasks: int  # how many results went into this one
    staleness: int  # updates since the point was read
    slot: Slot  # at a barrier, the last one
    machine: int


class Oracle(Protocol):
    """A worker's view of the problem, for one task. It counts calls and refuses more than the slot grants.

    Tensors that it returns are the caller's own. They come from a pool, so they cost no allocation,
    and reach the coordinator without a copy.
    """

    setting: Setting

    @property
    def memory(self) -> State:
        """The machine's own state. It starts empty and lasts from one of its tasks to the next."""

    def sample(self) -> int:
        """The key of the next node's fresh sample. Pass it to calls, here or in a later task, to reuse it."""

    def grad(self, x: Tensor, sample: int | None = None) -> Tensor:
        """One call: a stochastic gradient at `x`."""

    def add_grad(self, out: Tensor, x: Tensor, alpha: float = 1.0, sample: int | None = None) -> Tensor:
        """One call: `out += alpha * grad(x)`, a pass cheaper than the two apart. `out` may be `x`."""

    def prox(self, x: Tensor, beta: float, sample: int | None = None) -> Tensor:
        """One call: the minimiser of f(y; z) + beta |y - x|^2 / 2."""

    def copy(self, x: Tensor) -> Tensor:
        """`x.clone()`, from the pool."""


Verdict = Literal["held", "dropped"] | None


@dataclass(frozen=True)
class Algorithm:
    """An update rule. Every method is deterministic, and none does I/O or reads a clock.

    As it stands it asks for the mean gradient at `state.x`, so the simplest subclass defines only `tell`.
    """

    schedules: ClassVar[tuple[type[Scheduler], ...]] = (Scheduler,)
    """The schedulers that it can run under."""

    needs: ClassVar[frozenset[str]] = frozenset()
    """What the problem must offer: "prox", "repeat", "helpers"."""

    updates: ClassVar[frozenset[str]] = frozenset({"grad", "delta"})
    """The tensors of its results that add up over time, so that compression may send a part of one later.

    Any other tensor, such as a point, travels whole.
    """

    def fitted(self, setting: Setting) -> Self:
        """These settings with those left out filled in. Raises `BadInput` if they do not suit `setting`.

        Whatever depends on `setting.steps` must show in a field: a run can be extended only if its
        fitted settings stay the same.
        """
        return self

    def pace(self, setting: Setting) -> Pace:
        """How it will use its step size, which is what a default depends on. It is asked before `fitted`."""
        return Pace(setting.steps, setting.scheduler.batch, setting.scheduler.lag)

    def start(self, state: State) -> None:
        """Add to the first state, which comes with the starting point `x` and with `setting`."""

    def ask(self, state: State, slot: Slot) -> Task | None:
        """The task for a slot. None leaves the slot idle."""
        return Task(x=state.x)

    def work(self, oracle: Oracle, task: Task) -> Result:
        """Run a task, on a worker."""
        return Result(grad=mean_gradient(oracle, task.x, task.slot.k))

    def tell(self, state: State, result: Result) -> Verdict:
        """Take in a released result. That counts as an update, unless it is "held" for later or "dropped"."""
        raise NotImplementedError

    def output(self, state: State) -> Tensor:
        """The point that the run would return now. It must leave the state as it is."""
        x: Tensor = state.x
        return x


def successor(state: State, tensor: Tensor, spare: Tensor | None = None) -> Tensor:
    """Where to write the value that replaces `tensor`. Nothing else may change that value afterwards.

    Tasks share it without a snapshot. It may take the place of `spare`, a result that is used up.
    A subclass may change the state at any time, so for all but the built-ins this is `tensor` itself.
    """
    blank: Tensor = state._successor(tensor, spare) if hasattr(state, "_successor") else tensor
    return blank


def move(state: State, direction: Tensor, alpha: float = 1.0) -> None:
    """x = Proj(x + alpha * direction), using up `direction`."""
    out = successor(state, state.x, direction if direction.dtype == state.x.dtype else None)
    state.x = state.setting.project(torch.add(state.x, direction, alpha=alpha, out=out))


def mean_gradient(oracle: Oracle, x: Tensor, calls: int) -> Tensor:
    if calls == 1:
        return oracle.grad(x)
    total = wide(oracle.grad(x))
    for _ in range(calls - 1):
        accumulate(oracle, total, x)
    return narrow(total.div_(calls), x)


def accumulate(
    oracle: Oracle, total: Tensor, x: Tensor, alpha: float = 1.0, sample: int | None = None
) -> Tensor:
    """Call `oracle.add_grad` for a `total` that may be wider than `x`."""
    if total.dtype == x.dtype:
        return oracle.add_grad(total, x, alpha, sample)
    return total.add_(oracle.grad(x, sample), alpha=alpha)


def for_tasks(state: State, tensor: Tensor) -> Tensor:
    """A sum of the state in the dtype of `state.x`. Tasks share one rounded copy until the sum changes."""
    if tensor.dtype == state.x.dtype:
        return tensor
    source, version, rounded = getattr(state, "_rounded", (None, 0, tensor))
    if source is not tensor or version != tensor._version:
        rounded = narrow(tensor, state.x)
        state._rounded = tensor, tensor._version, rounded
    return rounded
