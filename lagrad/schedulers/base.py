"""What a scheduler is: an endless program of grants and releases."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

MAX_MACHINES = 1_000_000


class Slot(NamedTuple):
    """A grant: `machine` may make a chain of `k` oracle calls, knowing all that has been released."""

    step: int
    machine: int
    k: int = 1
    oracle: str = "f"  # "f" is the target and "h" the machine's own helper
    open: bool = False  # k counts local steps, and the method decides how many calls they take


class Release(NamedTuple):
    """Wait for the unreleased tasks of `step`, if there are any, and hand them to the algorithm as one.

    With no step, take the first task to arrive. The `yield` then evaluates to its step.
    """

    step: int | None = None


Program = Generator[Slot | Release, int, None]


@dataclass(frozen=True)
class Scheduler:
    """Who may see what, and when."""

    barrier: ClassVar[bool] = False
    """Whether a step's tasks are released together. Without it, a step has one slot."""

    free: ClassVar[bool] = False
    """Whether arrival decides the releases. A free run counts them as its steps, and abandons the rest."""

    def program(self, seed: int, start: int, unreleased: Sequence[Slot]) -> Program:
        """The grants of steps `start`, `start` + 1, ..., each after the releases that it may see.

        A resumed run passes the slots that were granted before `start` and are still unreleased.
        """
        raise NotImplementedError

    def fitted(self, parts: int | None, workers: int) -> Self:
        """This scheduler with sizes left out taken from the problem's shards or helpers, or the workers."""
        return self

    @property
    def machine_count(self) -> int:
        """Slots name the machines from 0 up to this."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        """The most tasks that can run at once."""
        return self.machine_count

    @property
    def chain(self) -> int:
        """The largest `k` of any slot."""
        return 1

    @property
    def batch(self) -> int:
        """The nodes in one release; their mean number, rounded up, where that varies."""
        return self.chain

    @property
    def lag(self) -> int:
        """tau: a task misses up to tau - 1 releases that precede its own (in a free run, typically)."""
        return 1
