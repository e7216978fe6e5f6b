"""Where a run's time went: against the least that its graph allows, and on each worker."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lagrad.analysis.graph import Floats, Graph, Ints, Names, previous
from lagrad.records import Record

CLOCK_ERROR = 1e-5
"""Seconds by which two times in a trace may be out of order through rounding."""


@dataclass(frozen=True)
class TimeSplit:
    """Five parts of a run's seconds, none negative, that add up to the whole.

    The graph is timed with the measured calls alone, and again each time one more measured cost is put
    back. A part is what its cost added, so a cost that was hidden behind others counts for nothing.
    """

    critical: float  # the longest path of calls: a worker for every task, and all else free
    compute: float  # calls that the graph lets overlap, but that took turns on one worker
    coordinator: float  # granting and releasing, one task at a time
    transfer: float  # tasks on their way out and results on their way back
    waiting: float  # the rest, when none of these was under way on the path that decided the time

    @property
    def seconds(self) -> float:
        return self.critical + self.compute + self.coordinator + self.transfer + self.waiting

    @property
    def share(self) -> float | None:
        """How much of the graph's best speed the run achieved, from 0 to 1. None if it took no time."""
        return self.critical / self.seconds if self.seconds else None


def time_split(run: str | Path | Graph) -> TimeSplit:
    """Where the time went in a run folder, from its first grant to its last release."""
    graph = (run if isinstance(run, Graph) else Graph.read(Record(run))).done
    ran = graph.ran
    started = np.where(ran, np.maximum(graph.started, graph.granted), graph.granted)
    work = np.where(ran, graph.finished - graph.started, 0)
    finished = started + work

    rows = np.lexsort((graph.task, started))
    behind = previous(graph.worker, rows[ran[rows]])
    behind[finished[behind] > started + CLOCK_ERROR] = -1  # they overlapped, so it did not wait
    free = np.where(behind < 0, graph.granted, np.maximum(graph.granted, finished[behind]))
    out = np.maximum(started - free, 0)
    back = np.where(ran, np.maximum(graph.arrived - finished, 0), 0)

    seconds = graph.released.max(initial=0)
    totals = [
        0,
        graph.longest(work)[1],
        graph.longest(work, rows=rows, behind=behind)[1],
        graph.longest(work, rows=rows, behind=behind, serial=graph.coordinator)[1],
        graph.longest(out + work, rows=rows, behind=behind, serial=graph.coordinator, travel=back)[1],
        seconds,
    ]
    # A grant's own cost lies in `out` as well as in `coordinator`, so a total can pass the real one.
    return TimeSplit(*np.diff(np.maximum.accumulate(totals).clip(max=seconds)).tolist())


class Spans(NamedTuple):
    """When each task was on its worker, as columns. `end` is the last time that the trace knows of."""

    worker: Ints
    outcome: Names
    granted: Floats
    started: Floats
    finished: Floats
    arrived: Floats
    end: float


def worker_spans(graph: Graph, workers: int) -> Spans:
    """The spans of all tasks that went to a worker, also of those that the end of the run overtook.

    A task that never came back has no measured times. It counts as at work from when its worker was free
    until the end. If the trace names no worker, that is its machine's last, or else the usual one.
    """
    end = float(max(graph.released.max(initial=0), graph.arrived.max(initial=0)))
    abandoned = graph.outcome == b"abandoned"
    sent = (graph.bytes > 0) | ~np.isnan(graph.worker)  # an idle slot can be abandoned too
    unfinished = abandoned & sent & (graph.finished == graph.granted)
    measured = graph.ran | (abandoned & sent & ~unfinished)
    worker = np.nan_to_num(graph.worker).astype(np.int64)
    started, finished, arrived = graph.started.copy(), graph.finished.copy(), graph.arrived.copy()
    if unfinished.any():
        rows = np.flatnonzero(measured)
        rows = rows[np.argsort(finished[rows], kind="stable")]
        last_worker = dict(zip(graph.machine[rows].data, worker[rows].data, strict=True))
        free: dict[int, float] = dict(zip(worker[rows].data, finished[rows].data, strict=True))
        for row in graph.by_grant[unfinished[graph.by_grant]]:
            if np.isnan(graph.worker[row]):
                worker[row] = last_worker.get(graph.machine[row], graph.machine[row] % max(workers, 1))
            started[row] = max(graph.granted[row], free.get(worker[row], 0))
            finished[row] = arrived[row] = free[worker[row]] = end
    columns = worker, graph.outcome, graph.granted, started, finished, arrived
    return Spans._make([*(column[measured | unfinished] for column in columns), end])
