"""The throughput of the user's own problem, by schedule and number of workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from lagrad import algos
from lagrad.errors import BadInput, check_choice
from lagrad.launch import catalog
from lagrad.launch.bench.rows import LEAST_STEPS, Bench, Row, Sides, release_times
from lagrad.launch.bench.throughput import LR, K
from lagrad.launch.prepare import prepare
from lagrad.launch.torchrun import Ranks
from lagrad.schedulers import Async, Delay, Intermittent, Layer, Scheduler

SCHEDULES: dict[str, tuple[Callable[[int], Scheduler], algos.Algorithm]] = {
    "async": (Async, algos.DelayedSGD(LR)),
    "delay": (Delay, algos.DelayedSGD(LR)),
    "layer": (Layer, algos.MinibatchSGD(LR)),
    "intermittent": (partial(Intermittent, k=K), algos.LocalSGD(LR)),
}


def rows(spec: str, counts: Sequence[int], schedules: Sequence[str], **options: Any) -> list[Row]:
    """A row for each schedule and count. Whatever is wrong with any of them is refused here."""
    ranks, found = Ranks.here(), []
    for name in schedules:
        check_choice("schedule", name, SCHEDULES)
    problem = catalog.problem(spec)
    shards = problem.parts if problem.sharded else None
    for name in schedules or SCHEDULES:
        for count in counts or ([ranks.size] if ranks else [1, 2, 4]):
            if ranks and count % ranks.size:
                raise BadInput(f"workers must be multiples of torchrun's {ranks.size} processes, not {count}")
            graph, algorithm = SCHEDULES[name]
            pieces = problem, algorithm, graph(shards or count)
            placed: dict[str, Any] = options | {
                "workers": count,
                "local_workers": ranks and count // ranks.size,
            }
            prepare(*pieces, **placed)
            title = f"{name}, {count} worker{'s' * (count > 1)}"
            found.append(Row(f"{name}-{count}", name, title, "calls/s", partial(_sides, pieces, placed)))
    return found


@contextmanager
def _sides(pieces: tuple[Any, Any, Scheduler], options: dict[str, Any], bench: Bench) -> Iterator[Sides]:
    graph = pieces[2]
    least = LEAST_STEPS * graph.lag
    yield Sides(bench.rate(lambda steps: release_times(*pieces, steps=steps, **options), graph.batch, least))
