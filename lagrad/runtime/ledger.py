"""The books of a run: what has been granted and released, and the graph that makes."""

from typing import Any

import msgspec

from lagrad.records import Entry, Outcome
from lagrad.runtime.transport import Arrival
from lagrad.schedulers import Slot
from lagrad.workers.task import Job, Report, Tensors, size_of


class Grant(msgspec.Struct, gc=False):
    """An unreleased task."""

    job: Job
    entry: Entry
    depth: int  # of the graph above it
    path: float  # seconds of the longest chain of calls that was released before it
    tensors: Tensors | None = None  # its inputs while it runs, then its outputs until they are averaged
    report: Report | None = None
    running: bool = False

    def place_of(self, first: int, last: int) -> str:
        """Where some of its calls stand in the graph, in words."""
        entry = self.entry
        where = f"step {entry.step}, machine {entry.machine}, worker {entry.worker}"
        base = 1 if self.job.slot.open else entry.node  # an open slot's nodes are numbered at its release
        nodes = f"node {base + first}" + ("" if first == last else f" to {base + last}")
        return f"{nodes} of the task of {where}" if self.job.slot.open else f"{nodes} ({where})"


class Ledger(msgspec.Struct):
    """Plain numbers only, so that a checkpoint can hold them as they are."""

    begun: int = msgspec.field(default=0, name="steps")  # steps of the scheduler's program
    free: bool = False  # the run counts its releases, and will abandon what is out at its end
    tasks: int = 0  # granted
    released: int = 0
    updates: int = 0
    size: int = 0
    depth: int = 0  # of the released tasks
    critical_seconds: float = 0.0  # the same with each task's measured time as its length
    seconds: float = 0.0  # of the latest release
    committed: int = 0  # calls made, and those granted to unreleased tasks
    bytes: int = 0
    dropped: int = 0
    lost: int = 0
    used: int = 0
    staleness_sum: int = 0
    staleness_max: int = 0
    loss_sum: float = 0.0
    losses: int = 0
    remembers: bool = False  # some machine has state
    calls: dict[str, int] = msgspec.field(default_factory=lambda: {"f": 0, "h": 0})
    oracle_seconds: dict[str, float] = msgspec.field(default_factory=lambda: {"f": 0.0, "h": 0.0})
    turns: dict[int, int] = {}  # nodes granted to each machine
    supplied: dict[int, int] = {}  # each machine's part of `used`
    depths: dict[int, int] = {}  # of each machine's latest node
    paths: dict[int, float] = {}
    granted_at_write: int = 0  # tasks, when what a call wrote to the weights was last taken in
    spoilt: dict[str, int] = {}  # tasks that left out each group of buffers, as it was not finite
    unused: list[int] | None = None  # parameters that none of the results held for the next update used

    @property
    def steps(self) -> int:
        """What the option `steps` counts."""
        return self.released if self.free else self.begun

    @property
    def spent(self) -> int:
        """What the option `max_calls` counts."""
        return self.calls["f"] + self.calls["h"] if self.free else self.committed

    def grant(self, slot: Slot, now: float) -> Grant:
        machine = slot.machine
        nodes = 0 if slot.open else slot.k  # an open slot's are known when it comes back
        turn = self.turns.get(machine, 0)
        job = Job(self.tasks, slot, self.size, turn, self.updates, {})
        entry = Entry(
            self.tasks, slot.step, machine, self.size + 1, nodes, self.released, self.updates, slot.oracle
        )
        entry.granted = entry.started = entry.finished = entry.arrived = now
        depth = max(self.depth, self.depths.get(machine, 0))
        self.turns[machine], self.depths[machine] = turn + nodes, depth + nodes
        self.tasks += 1
        self.size += nodes
        return Grant(job, entry, depth, self.critical_seconds)

    def sent(self, grant: Grant, tensors: Tensors) -> None:
        grant.tensors, grant.running = tensors, True
        grant.entry.bytes = size_of(tensors)
        self.committed += grant.entry.nodes

    def arrived(self, grant: Grant, arrival: Arrival, now: float, origin: float) -> None:
        report, entry = arrival.report, grant.entry
        grant.report, grant.tensors, grant.running = report, arrival.tensors, False
        entry.version, entry.calls, entry.loss = report.version, report.calls, report.loss
        entry.worker, entry.injected = arrival.worker, report.injected
        entry.bytes += size_of(arrival.tensors) if arrival.size is None else arrival.size
        entry.arrived = now
        entry.finished = max(min(arrival.finished - origin, now), entry.granted)  # other hosts' clocks drift
        entry.started = max(entry.finished - report.seconds, entry.granted)
        self.committed += report.calls - entry.nodes
        self.remembers |= report.remembers
        if arrival.declined:
            grant.report = None

    def unused_in(self, grants: list[Grant]) -> list[int]:
        """The places in the layout of the parameters that neither these tasks nor any held ones used."""
        unused = self.unused
        for grant in grants:
            if grant.report and grant.report.calls:
                if not grant.report.unused:
                    return []
                unused = grant.report.unused if unused is None else sorted({*unused} & {*grant.report.unused})
        return unused or []

    def release(self, grants: list[Grant], outcome: Outcome, now: float) -> None:
        before = self.updates
        self.updates += outcome == "applied"
        self.seconds = now
        if outcome in ("applied", "held"):
            self.unused = self.unused_in(grants) if outcome == "held" else None
        for grant in grants:
            entry, machine = grant.entry, grant.entry.machine
            if grant.job.slot.open:
                entry.node, entry.nodes = self.size + 1, entry.calls
                self.size += entry.calls
                self.turns[machine] += entry.calls
            entry.order, entry.updates, entry.released = self.released, self.updates, now
            entry.staleness = before - entry.version
            self.released += 1
            self.bytes += entry.bytes
            self.depth = max(self.depth, grant.depth + entry.nodes)
            seconds = entry.finished - entry.started
            self.paths[machine] = path = max(grant.path, self.paths.get(machine, 0.0)) + seconds
            self.critical_seconds = max(self.critical_seconds, path)
            if grant.report is not None:
                entry.outcome = "lost" if entry.worker is None else outcome
                self._count(entry, seconds)
                for name in grant.report.spoilt:
                    self.spoilt[name] = self.spoilt.get(name, 0) + 1

    def abandon(self, grant: Grant) -> Entry:
        """Close the books on a task that the end of the run overtook."""
        self.depth = max(self.depth, grant.depth + grant.entry.nodes)
        return msgspec.structs.replace(grant.entry, outcome="abandoned", updates=self.updates)

    def _count(self, entry: Entry, seconds: float) -> None:
        self.calls[entry.oracle] += entry.calls
        self.oracle_seconds[entry.oracle] += seconds
        if entry.outcome == "lost":
            self.lost += 1
        elif entry.outcome == "dropped":
            self.dropped += 1
        else:
            self.used += 1
            self.supplied[entry.machine] = self.supplied.get(entry.machine, 0) + 1
            self.staleness_sum += entry.staleness
            self.staleness_max = max(self.staleness_max, entry.staleness)
        if entry.loss is not None and entry.oracle == "f":
            self.loss_sum += entry.loss
            self.losses += 1

    def position(self) -> dict[str, Any]:
        """Where the run stands, as the first keys of a row of metrics."""
        return {
            "step": self.steps,
            "released": self.released,
            "updates": self.updates,
            "calls": dict(self.calls),
            "depth": self.depth,
            "size": self.size,
            "seconds": self.seconds,
        }
