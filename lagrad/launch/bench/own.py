"""The throughput of the user's own problem by schedule and number of workers, and where it would saturate."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import lagrad
from lagrad import algos, specs
from lagrad.errors import BadInput, RunFailed, check_choice
from lagrad.launch import catalog
from lagrad.launch.bench import saturation
from lagrad.launch.bench.rows import Bench, Row, Sides, recorded, release_times, stamps_of
from lagrad.launch.bench.throughput import LR, K
from lagrad.launch.prepare import prepare
from lagrad.launch.torchrun import Ranks
from lagrad.problems import Problem
from lagrad.schedulers import Async, Delay, Intermittent, Layer, Scheduler

SCHEDULES: dict[str, tuple[Callable[[int], Scheduler], algos.Algorithm]] = {
    "async": (Async, algos.DelayedSGD(LR)),
    "delay": (Delay, algos.DelayedSGD(LR)),
    "layer": (Layer, algos.MinibatchSGD(LR)),
    "intermittent": (partial(Intermittent, k=K), algos.LocalSGD(LR)),
}
BARRIERS = ("layer", "intermittent")


def rows(spec: str, counts: Sequence[int], schedules: Sequence[str], **options: Any) -> list[Row]:
    """A row for each schedule and count. Whatever is wrong with any of them is refused here."""
    ranks, found = Ranks.here(), []
    for name in schedules:
        check_choice("schedule", name, SCHEDULES)
    problem, collective = catalog.problem(spec), options["backend"] in ("gloo", "nccl")
    for name in schedules or (BARRIERS if collective else SCHEDULES):
        for count in counts or ([ranks.size] if ranks else [1, 2, 4]):
            if ranks and count % ranks.size:
                raise BadInput(f"workers must be multiples of torchrun's {ranks.size} processes, not {count}")
            graph, algorithm = SCHEDULES[name]
            pieces = problem, algorithm, graph(_machines(problem, count))
            each = count // ranks.size if ranks and count > ranks.size else None
            placed: dict[str, Any] = options | {"workers": count, "local_workers": each}
            prepare(*pieces, **placed)
            title = f"{specs.describe(pieces[2])}, {count} worker{'s' * (count > 1)}"
            found.append(Row(f"{name}-{count}", name, title, "calls/s", partial(_sides, pieces, placed)))
    return found


def saturation_rows(spec: str, **options: Any) -> list[Row]:
    """With the problem's own size, and its calls timed on one worker."""
    problem = catalog.problem(spec)
    pieces = problem, algos.DelayedSGD(LR), Async(_machines(problem, 1), max_delay=1)
    prepare(*pieces, **options)

    @cache
    def call_ms(bench: Bench) -> float:
        return 1e3 / bench.rate(lambda steps: release_times(*pieces, steps=steps, workers=1, **options))()

    return saturation.rows_for("own", max(problem.initial().nbytes // 4, 1), call_ms)


def _machines(problem: Problem, workers: int) -> int:
    return problem.parts if problem.sharded and problem.parts else workers


@contextmanager
def _sides(pieces: tuple[Any, Any, Scheduler], options: dict[str, Any], bench: Bench) -> Iterator[Sides]:
    graph, where = pieces[2], [""]

    def stamps(steps: int) -> list[float]:
        with recorded(*pieces, steps=steps, **options) as result:
            if result.folder and options["backend"] == "process":
                where[0] = _whereabouts(lagrad.Record(result.folder), options["workers"])
            return stamps_of(result)

    side = bench.rate(stamps, graph.batch, turn=graph.lag)
    yield Sides(side, note=where[0])


def _whereabouts(record: lagrad.Record, asked: int) -> str:
    """Nothing for the plain case, in which this process starts all the workers."""
    joined = {event["worker"]: event for event in record.events() if event["event"] == "joined"}
    if len(joined) < asked:
        raise RunFailed(f"only {len(joined)} of {asked} workers joined")
    if not Ranks.here() and not record.settings.options["listen"]:
        return ""
    remote = sum(not event["shared_memory"] for event in joined.values())
    return f"{remote} over TCP and {len(joined) - remote} by shared memory"
