"""What lagrad itself uses: memory, the coordinator's time, and imports."""

import gc
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import lagrad
from lagrad import algos, schedulers
from lagrad.algos.base import Result, State, Verdict
from lagrad.launch.backends import ALWAYS_SLEEP
from lagrad.launch.bench.rows import WARM_UP, Bench, Row, Sides, recorded
from lagrad.launch.bench.team import Place, Seat, Team
from lagrad.launch.bench.throughput import ECHOES, LR, WORKERS, python

MANY_WORKERS = 64
MACHINES = 10_000
MEMORY_TAUS = (2, 6)


def watched(look: Callable[[], float], at: list[int], dim: int, graph: Any, **options: Any) -> list[float]:
    """What `look` sees in the coordinator after each of the updates `at`, while all tasks are still out.

    Nothing is evaluated meanwhile, since a snapshot's memory and time belong to no task.
    """
    seen, updates = [], frozenset(at)

    @dataclass(frozen=True)
    class Watched(algos.DelayedSGD):
        def tell(self, state: State, result: Result) -> Verdict:
            state.told = getattr(state, "told", 0) + 1
            if state.told in updates:
                seen.append(look())
            return super().tell(state, result)

    with recorded(f"echo:dim={dim}", Watched(LR), graph, steps=at[-1] + graph.lag, eval_every=0, **options):
        return seen


def memory(kind: str, pid: int | None = None) -> int:
    """A process's "Rss" or "Pss", in bytes."""
    rollup = Path(f"/proc/{pid or os.getpid()}/smaps_rollup").read_text()
    return 1024 * int(re.findall(rf"^{kind}: +(\d+) kB", rollup, re.MULTILINE)[0])


def worker_megabytes(workers: int) -> float:
    with TemporaryDirectory() as folder:

        def look() -> float:
            pids = [event["pid"] for event in lagrad.Record(folder).events() if event["event"] == "joined"]
            return statistics.mean(memory("Pss", pid) for pid in pids) / 1e6

        graph = schedulers.Delay(workers)
        return watched(look, [20 * workers], ECHOES["small"], graph, workers=workers, out=folder)[0]


def copies_per_task(dim: int) -> float:
    """To a tenth. The model must be so large that the allocator does not keep freed copies."""

    def peak(tau: int) -> float:
        gc.collect()  # what earlier runs have left
        before, at = memory("Rss"), list(range(1, 3 * tau))
        return max(watched(partial(memory, "Rss"), at, dim, schedulers.Delay(tau), workers=WORKERS)) - before

    few, many = MEMORY_TAUS
    return round((peak(many) - peak(few)) / (many - few) / (4 * dim), 1)


def bytes_per_step(seat: Seat, steps: int) -> float:
    at, graph = [int(steps * WARM_UP), steps], schedulers.Async(WORKERS)
    early, late = watched(partial(memory, "Rss"), at, ECHOES["small"], graph, workers=WORKERS)
    return (late - early) / (at[1] - at[0])


def coordinator_seconds(dim: int, workers: int, steps: int) -> float:
    """Processor time of the coordinator's process, all its threads included, for an update."""
    at = [int(steps * WARM_UP), steps]
    with patch.dict(os.environ, {ALWAYS_SLEEP: "1"}):  # or waiting would count as work
        early, late = watched(time.process_time, at, dim, schedulers.Async(workers), workers=workers)
    return (late - early) / (at[1] - at[0])


def inline_calls(machines: int) -> float:
    with recorded(
        "echo", algos.MinibatchSGD(LR), schedulers.Layer(machines), steps=2, backend="inline"
    ) as run:
        return float(run.summary["calls"]["f"] / run.summary["wall_seconds"])


def torch_modules(*arguments: str) -> int:
    """How many modules of torch a Python command imports."""
    return len(re.findall(r"\| +torch\b", python("-X", "importtime", *arguments).stderr))


@contextmanager
def _alone(side: Callable[[], float], bench: Bench, exact: bool = False) -> Iterator[Sides]:
    yield Sides(side, exact=exact)


@contextmanager
def _growth(bench: Bench) -> Iterator[Sides]:
    def side() -> float:
        with Team([Place()]) as fresh:  # this process has freed memory, in which a leak could hide
            return fresh.call(bytes_per_step, round(20_000 * bench.seconds))[0]

    yield Sides(side)


@contextmanager
def _scaling(bench: Bench) -> Iterator[Sides]:
    def microseconds(workers: int) -> float:
        return 1e6 * coordinator_seconds(ECHOES["small"], workers, round(5000 * bench.seconds))

    yield Sides(partial(microseconds, MANY_WORKERS), partial(microseconds, WORKERS))


_cost = partial(Row, group="costs", kind="cost", judged="figure")
ROWS = (
    _cost(
        "worker-memory",
        title=f"a worker's memory (PSS), {MANY_WORKERS} workers",
        unit="MB",
        sides=partial(_alone, partial(worker_megabytes, MANY_WORKERS)),
        target=30,
    ),
    _cost(
        "task-memory",
        title="coordinator's memory, per unreleased task",
        unit="copies",
        sides=partial(_alone, partial(copies_per_task, ECHOES["large"])),
        target=2,
    ),
    # Keeping anything at all for each step takes a pointer, which is 8 bytes.
    _cost("step-memory", title="coordinator's memory, per step", unit="bytes", sides=_growth, target=8),
    _cost(
        "coordinator-time",
        title=f"coordinator's time per update, {MANY_WORKERS} workers",
        unit="µs",
        sides=_scaling,
        target=2,
        peer=f"lagrad, {WORKERS} workers",
        judged="ratio",
    ),
    _cost(
        "inline",
        title=f"inline, {MACHINES:,} machines, echo 112",
        unit="calls/s",
        sides=partial(_alone, partial(inline_calls, MACHINES)),
        target=10_000,
        kind="rate",
    ),
    _cost(
        "help",
        title="torch imported by lagrad --help",
        unit="modules",
        sides=partial(_alone, partial(torch_modules, "-m", "lagrad", "--help"), exact=True),
        target=0,
    ),
)
