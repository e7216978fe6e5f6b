"""What a row of the benchmark is, and how it is measured and judged."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import lagrad
from lagrad.errors import RunFailed
from lagrad.launch.bench.team import Place, Team

Side = Callable[[], float]
"""Measures once."""

WARM_UP = 0.2
"""The share of every timed run's steps, on either side, that does not count."""
LEAST_STEPS = 10


class Unavailable(Exception):
    """The row needs data or a privilege that is absent."""


class Sides(NamedTuple):
    lagrad: Side
    peer: Side | None = None
    note: str = ""
    exact: bool = False  # a simulation or a count, which is the same every time


@dataclass(eq=False)
class Bench:
    """What the rows of one benchmark share."""

    repeats: int = 5
    seconds: float = 1.0  # of one measurement of a rate
    full: bool = False  # run the slow link's peer from end to end
    stack: ExitStack = field(default_factory=ExitStack)
    _teams: dict[str, Team] = field(default_factory=dict)

    def team(self, size: int, join: Callable[..., object], *arguments: Any) -> Team:
        """A team on this host, started on first use."""
        key = repr((size, join, arguments))
        if key not in self._teams:
            self._teams[key] = self.stack.enter_context(Team([Place()] * size)).joined(join, *arguments)
        return self._teams[key]

    def dismiss(self) -> None:
        """End the teams. Later rows start their own."""
        self.stack.close()
        self._teams.clear()

    def rate(
        self,
        timed: Callable[[int], list[float]],
        each: int = 1,
        turn: int = 1,
        least: int = 0,
        share: float = 1,
    ) -> Side:
        """`each` times the rate of `timed(steps)`, where `turn` steps can be under way at once.

        Two short trials find the steps for a measurement, which are `least` for each second of it or more.
        """

        def lasting(seconds: float, rate: float) -> float:
            return rate_of(timed(max(round(share * seconds * rate), LEAST_STEPS * turn)), turn)

        guess = lasting(self.seconds / 5, lasting(0, 0))
        return lambda: each * lasting(self.seconds, max(guess, least))


@dataclass(frozen=True)
class Row:
    name: str
    group: str
    title: str
    unit: str
    sides: Callable[[Bench], AbstractContextManager[Sides]]
    target: float | None = None
    kind: Literal["rate", "time", "cost"] = "rate"
    """The ratio is lagrad / peer, but peer / lagrad for a time. The target of a cost is its limit."""
    peer: str | None = None
    judged: Literal["ratio", "figure"] = "ratio"
    """Whether the target is for the ratio or for lagrad's own figure."""


@dataclass(frozen=True)
class Figure:
    median: float
    least: float
    most: float
    values: list[float]

    @staticmethod
    def of(values: list[float]) -> "Figure":
        return Figure(statistics.median(values), min(values), max(values), values)


@dataclass(frozen=True)
class Measured:
    """A row of the output."""

    name: str
    group: str
    title: str
    unit: str
    peer_name: str | None
    target: float | None
    bound: Literal["at least", "at most"]
    judged: str
    lagrad: Figure | None = None
    peer: Figure | None = None
    ratio: float | None = None
    met: bool | None = None
    note: str = ""
    failed: bool = False


def measure(row: Row, bench: Bench) -> Measured:
    """Peer and lagrad take turns, so that a change in the machine's load falls on both."""
    bound: Literal["at least", "at most"] = "at most" if row.kind == "cost" else "at least"
    heading = (row.name, row.group, row.title, row.unit, row.peer, row.target, bound, row.judged)
    try:
        with row.sides(bench) as sides:
            repeats = 1 if sides.exact else bench.repeats
            pairs = [(sides.peer() if sides.peer else None, sides.lagrad()) for _ in range(repeats)]
    except Unavailable as reason:
        return Measured(*heading, note=f"not measured: {reason}")
    except RunFailed as error:  # the other rows are still worth their minutes
        bench.dismiss()
        return Measured(*heading, note=f"failed: {error}", failed=True)
    ours = Figure.of([value for _, value in pairs])
    theirs = Figure.of([value for value, _ in pairs if value is not None]) if sides.peer else None
    ratio = (ours.median / theirs.median) ** (-1 if row.kind == "time" else 1) if theirs else None
    judged, met = ratio if row.judged == "ratio" else ours.median, None
    if row.target is not None and judged is not None:
        met = judged <= row.target if row.kind == "cost" else judged >= row.target
    return Measured(*heading, ours, theirs, ratio, met, sides.note)


def rate_of(stamps: list[float], turn: int = 1) -> float:
    """Steps a second, from the times at which they ended, after the warm-up.

    Steps that are under way together end in bursts, so only whole turns count.

    >>> rate_of([5.0, 9.0, 9.5, 10.0, 10.5, 11.0])
    2.0
    >>> rate_of([1.0, 1.0, 2.0, 2.0, 3.0, 3.0, 4.0, 4.0, 5.0, 5.0], turn=2)
    2.0
    """
    counted = stamps[int(len(stamps) * WARM_UP) :]
    steps = (len(counted) - 1) // turn * turn
    return steps / (counted[steps] - counted[0])


@contextmanager
def recorded(*pieces: Any, **options: Any) -> Iterator["lagrad.Result"]:
    """A run with the defaults of `lagrad run`: it has a folder, and evaluates to fill its curves."""
    with tempfile.TemporaryDirectory() as folder:
        defaults: dict[str, Any] = {"out": folder}
        yield lagrad.run(*pieces, **defaults | options)


def stamps_of(result: "lagrad.Result") -> list[float]:
    """When each step of a run ended, by its trace. A follower has none, and takes the steps to be even."""
    if result.folder is None:
        steps, seconds = result.summary["steps"], result.summary["seconds"]
        return [seconds * step / steps for step in range(steps)]
    released = (entry for entry in lagrad.Record(result.folder).trace() if entry.order is not None)
    return sorted({entry.step: entry.released for entry in released}.values())


def release_times(*pieces: Any, **options: Any) -> list[float]:
    with recorded(*pieces, **options) as result:
        return stamps_of(result)
