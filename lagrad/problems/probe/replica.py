"""A copy of a problem whose calls depend only on the point and the sample."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lagrad.problems import generators
from lagrad.problems.base import Problem
from lagrad.problems.batches import seeded_globals
from lagrad.problems.buffers import Buffers
from lagrad.problems.copying import copied
from lagrad.problems.metrics import check_names
from lagrad.problems.probe.reading import Reading
from lagrad.problems.reach import Generator, Reach
from lagrad.problems.sample import Sample

Address = tuple[int, str]
"""A machine, and the oracle that it calls."""


class Start(NamedTuple):
    """What every replica of a run begins with."""

    x: Tensor | None = None  # None if the problem runs none of the user's code
    buffers: Buffers = {}  # noqa: RUF012
    makes_generators: bool = False  # a first call makes generators, which later calls draw from


class Part(NamedTuple):
    """What answers the calls of one machine."""

    problem: Problem
    generators: list[Generator]

    def seed(self, sample: Sample, device: torch.device) -> None:
        if self.problem.runs_user_code:
            sample.seed_globals(device)
            generators.seed(self.generators, sample)


class Replica:
    """A problem on a device, with its parts opened as they are needed.

    A `plain` one is not a copy: it works on the user's own objects, inside `snapshot.preserved`.
    """

    def __init__(self, problem: Problem, device: torch.device, start: Start, plain: bool = False) -> None:
        self.problem = copied(problem) if problem.runs_user_code and not plain else problem
        self.device = device
        self._start = start
        self._plain = plain
        self._parts: dict[Address, Part] = {}
        self._opened: dict[int, tuple[Problem, Part]] = {}
        self._root: Problem | None = None
        self._layout = problem.layout()
        self._first_states = _states(self.problem) if problem.runs_user_code else []

    def part(self, machine: int, oracle: str) -> Part:
        if (machine, oracle) not in self._parts:
            given = self.problem.part(machine, oracle)
            if id(given) not in self._opened:
                self._opened[id(given)] = given, self._open(given)
            self._parts[machine, oracle] = self._opened[id(given)][1]
        return self._parts[machine, oracle]

    def knows(self, generator: Generator) -> bool:
        """Whether it was there from the start, or was found when a part was opened."""
        later = (known for _, part in self._opened.values() for known in part.generators)
        return any(generator is known for known, _ in self._first_states) or any(
            generator is k for k in later
        )

    def read(self, address: Address, x: Tensor, sample: Sample) -> Reading:
        """Make one uncounted call, from the starting buffers."""
        part, x = self.part(*address), x.to(self.device, copy=True)
        if part.problem.buffers:
            part.problem.buffers.set({})
        with seeded_globals(sample, self.device):
            part.seed(sample, self.device)
            state = self._device_state()
            loss = part.problem.gradient(x, sample, gradient := torch.empty_like(x))
            return Reading.of(loss, gradient, self._layout, self._has_drawn(state))

    def evaluate(self, x: Tensor, buffers: Buffers) -> dict[str, Any]:
        """The metrics of a point. Whatever they draw is the same at every evaluation."""
        with self._evaluating(x, buffers) as problem:
            return problem.evaluate(x.to(self.device))

    def rehearse(self, x: Tensor) -> Reading:
        """Evaluate one batch, and read its loss."""
        with self._evaluating(x, {}) as problem:
            state = self._device_state()
            check_names(metrics := problem.rehearse(x.to(self.device)))
            return Reading.of(metrics.get("loss", metrics.get("test_loss")), x, [], self._has_drawn(state))

    @contextmanager
    def _evaluating(self, x: Tensor, buffers: Buffers) -> Iterator[Problem]:
        if self._root is None:
            self._root = self._placed(self.problem)
            if self._start.makes_generators:  # they must exist, to be rewound
                self.rehearse(x)
                self._first_states += _states(self.problem)
        root = self._root
        if root.buffers:
            root.buffers.set({name: values.to(self.device) for name, values in buffers.items()})
        with seeded_globals(Sample(0, 0), self.device) if root.runs_user_code else nullcontext():
            self._rewind()
            yield root

    def _device_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state()

    def _has_drawn(self, state: Tensor) -> bool:
        # A plain function is handed a generator of its own, and may have used that.
        return self.problem.module is None or not torch.equal(state, self._device_state())

    def _placed(self, problem: Problem) -> Problem:
        placed = problem.placed(self.device, self._plain)
        if placed.buffers:
            placed.buffers.start_from(self._start.buffers)
        return placed

    def _open(self, given: Problem) -> Part:
        problem = self._placed(given)
        if not problem.runs_user_code:
            return Part(problem, [])
        if self._first_states or self._start.makes_generators:
            found = generators.within(Reach(problem))
            if found or self._start.makes_generators:
                self._warm_up(problem)
                return Part(problem, generators.within(Reach(problem)))
        return Part(problem, [])

    def _warm_up(self, problem: Problem) -> None:
        """Data that a first call draws and keeps must come from the user's own seed, on every worker."""
        x = (problem.initial() if self._start.x is None else self._start.x).to(self.device, copy=True)
        with seeded_globals(sample := Sample(0, 0), self.device):
            self._rewind()
            problem.gradient(x, sample, torch.empty_like(x))

    def _rewind(self) -> None:
        for generator, state in reversed(self._first_states):
            generators.set_state(generator, state)


def _states(problem: Problem) -> list[tuple[Generator, Any]]:
    return [(generator, generators.get_state(generator)) for generator in generators.within(Reach(problem))]
