"""Injected links and crashes, laid over any transport. They go by its clock, real or virtual."""

import heapq
import itertools
from collections import defaultdict

import msgspec
from torch import Tensor

from lagrad.runtime.transport import Arrival, Simulation, Transport
from lagrad.workers.inject import Crash, Injector, Link, transfer_seconds
from lagrad.workers.task import Job, Tensors, size_of
from lagrad.workers.tree import Packed


class Injected(Transport):
    """Messages wait in a queue of timers, so a slow link never blocks another."""

    def __init__(self, inner: Transport, injector: Injector) -> None:
        self._inner = inner
        self.pool, self.simulated = inner.pool, inner.simulated
        self._links = injector.of(Link)
        self._crashes = {f"{place} {crash}": crash for place, crash in enumerate(injector.of(Crash))}
        self._crashed: list[str] = []  # each happens once
        self._machines: dict[int, int] = {}
        self._free: defaultdict[tuple[int, bool], float] = defaultdict(float)
        self._timers: list[tuple[float, int, Arrival | tuple[Job, Tensors]]] = []
        self._ties = itertools.count()

    @staticmethod
    def around(inner: Transport, injector: Injector) -> Transport:
        return Injected(inner, injector) if injector.touches_messages else inner

    def now(self) -> float:
        return self._inner.now()

    def snapshot(self, tensor: Tensor) -> Tensor:
        return self._inner.snapshot(tensor)

    def submit(self, job: Job, tensors: Tensors) -> None:
        self._machines[job.task] = machine = job.slot.machine
        for name, crash in self._crashes.items():
            if crash.hits(machine) and job.slot.step >= crash.step and name not in self._crashed:
                self._crashed.append(name)
                job = msgspec.structs.replace(job, crash=True)
                break
        if not self._delay(machine, True, tensors, (job, tensors)):
            self._inner.submit(job, tensors)

    def receive(self, until: float) -> Arrival | None:
        timers = self._timers
        while True:
            while timers and timers[0][0] <= self.now():
                message = heapq.heappop(timers)[2]
                if isinstance(message, Arrival):
                    return message
                self._inner.submit(*message)
            due = timers[0][0] if timers else until
            arrival = self._inner.receive(min(due, until))
            if arrival is None:
                if not timers or self.now() < due or self.now() >= until:
                    return None
            elif not self._delay(self._machines.pop(arrival.report.task), False, arrival.tensors, arrival):
                return arrival

    def memories(self) -> dict[int, Packed]:
        return self._inner.memories()

    def restore(self, memories: dict[int, Packed]) -> None:
        self._timers.clear()
        self._inner.restore(memories)

    def simulation(self) -> Simulation:
        simulation, timers = self._inner.simulation(), []
        for due, _, message in sorted(self._timers):
            if isinstance(message, Arrival):
                simulation["arrivals"][message.report.task] = message
                timers.append((due, message.report.task, False))
            else:
                timers.append((due, message[0].task, message[0].crash))
        links = {"timers": timers, "free": self._free, "machines": self._machines, "crashed": self._crashed}
        return simulation | {"links": links}

    def take_up(self, simulation: Simulation, unsent: dict[int, tuple[Job, Tensors]]) -> bool:
        inner = {**simulation, "arrivals": dict(simulation["arrivals"])}
        if not (links := inner.pop("links", None)):
            return False
        timers = []
        for due, task, crash in links["timers"]:
            if task in unsent:
                message = msgspec.structs.replace(unsent[task][0], crash=crash), unsent[task][1]
            else:
                message = inner["arrivals"].pop(task)
            timers.append((due, next(self._ties), message))
        if not self._inner.take_up(inner, {}):
            return False
        self._timers[:], self._machines, self._crashed = timers, links["machines"], links["crashed"]
        self._free = defaultdict(float, links["free"])
        return True

    def _delay(
        self, machine: int, outward: bool, tensors: Tensors, message: Arrival | tuple[Job, Tensors]
    ) -> bool:
        """Start a message on the machine's link, if it has one."""
        links = [link for link in self._links if link.hits(machine)]
        if links:
            transfer = max(transfer_seconds(size_of(tensors), link.mbit) for link in links)
            self._free[machine, outward] = sent = max(self._free[machine, outward], self.now()) + transfer
            heapq.heappush(
                self._timers, (sent + sum(link.ms for link in links) / 1e3, next(self._ties), message)
            )
        return bool(links)
