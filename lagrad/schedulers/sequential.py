"""Schedules that release one task at a time."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import ClassVar, Self

from lagrad.errors import BadInput, check_count, unwrap_numpy
from lagrad.schedulers.base import MAX_MACHINES, Program, Release, Scheduler, Slot


@dataclass(frozen=True)
class Path(Scheduler):
    """One call after another. A step is a node."""

    def program(self, seed: int, start: int, unreleased: Sequence[Slot]) -> Program:
        return Delay(tau=1).program(seed, start, unreleased)

    @property
    def machine_count(self) -> int:
        return 1


@dataclass(frozen=True)
class Delay(Scheduler):
    """Node t sees the nodes up to t - tau, whatever the workers' speeds. A step is a node.

    A list gives each node its own delay, in a cycle: node t sees the nodes s with s + tau_s <= t.
    """

    tau: int | Sequence[int]

    def __post_init__(self) -> None:
        unwrap_numpy(self)
        if isinstance(self.tau, Sequence):
            object.__setattr__(self, "tau", tuple(self.tau))
        if not self.delays or None in self.delays:
            raise BadInput("tau must be a delay or a list of delays")
        for tau in self.delays:
            check_count("tau", tau, most=MAX_MACHINES)

    def program(self, seed: int, start: int, unreleased: Sequence[Slot]) -> Program:
        delays, machines = self.delays, self.machine_count
        due = sorted((slot.step + delays[slot.step % len(delays)], slot.step) for slot in unreleased)
        for step in count(start):
            while due and due[0][0] <= step:
                yield Release(heapq.heappop(due)[1])
            yield Slot(step, step % machines)
            heapq.heappush(due, (step + delays[step % len(delays)], step))

    @property
    def delays(self) -> Sequence[int]:
        return self.tau if isinstance(self.tau, Sequence) else (self.tau,)

    @property
    def machine_count(self) -> int:
        return max(self.delays)

    @property
    def lag(self) -> int:
        return self.machine_count


@dataclass(frozen=True)
class Async(Scheduler):
    """A free run: one task of k calls in flight on each machine, released as it arrives.

    A step is a released task: the run ends at release number `steps`, and abandons the tasks in flight.
    `machines` defaults to the number of workers. With `max_delay`, task t is not granted until task
    t - max_delay has been released.
    """

    machines: int | None = None
    k: int = 1
    max_delay: int | None = None
    free: ClassVar[bool] = True

    def __post_init__(self) -> None:
        unwrap_numpy(self)
        check_count("machines", self.machines, most=MAX_MACHINES)
        check_count("k", self.k)
        check_count("max_delay", self.max_delay)

    def program(self, seed: int, start: int, unreleased: Sequence[Slot]) -> Program:
        machines = self.machine_count
        running = {slot.step: slot.machine for slot in unreleased}
        free = set(range(machines)) - set(running.values())
        for step in count(start):
            while not free or (self.max_delay and step - self.max_delay in running):
                free.add(running.pop((yield Release())))
            # Taking turns keeps a small max_delay from starving the later machines.
            running[step] = machine = step % machines if step % machines in free else min(free)
            free.discard(machine)
            yield Slot(step, machine, self.k)

    def fitted(self, parts: int | None, workers: int) -> Self:
        return replace(self, machines=self.machines or parts or workers)

    @property
    def machine_count(self) -> int:
        assert self.machines is not None
        return self.machines

    @property
    def width(self) -> int:
        return min(self.machine_count, self.max_delay or MAX_MACHINES)

    @property
    def chain(self) -> int:
        return self.k

    @property
    def lag(self) -> int:
        return self.width
