"""How many workers one coordinator can feed: simulated, from its costs as measured on this machine."""

import bisect
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial

from lagrad import algos, schedulers
from lagrad.launch.bench.costs import coordinator_seconds
from lagrad.launch.bench.rows import Bench, Row, Sides, release_times
from lagrad.launch.bench.table import number
from lagrad.launch.bench.throughput import ECHOES, LR, WORKERS
from lagrad.workers.inject import Hardware, transfer_seconds

CALL_MS = 100.0
FULL = 0.9  # of the coordinator's limit
SIZES = ECHOES | {"huge": 124_000_000}
_LINKS = ((None, "", ""), (1000, "-link", ", 1 Gbit/s"))
_COUNTS = sorted({round(2 ** (power / 4)) for power in range(53)})  # 1 to 8,192


@lru_cache(1)
def calibrated(bench: Bench) -> Hardware:
    """The line through the coordinator's time for an update of a tiny model and of a large one."""

    def seconds(dim: int, steps: int) -> float:
        steps = max(round(steps * bench.seconds), 10)
        return statistics.median(coordinator_seconds(dim, WORKERS, steps) for _ in range(bench.repeats))

    small, large = seconds(ECHOES["small"], 3000), seconds(ECHOES["large"], 30)
    there_and_back = 8 * (ECHOES["large"] - ECHOES["small"])
    return Hardware(CALL_MS, small * 1e3, there_and_back / (large - small) / 1e9)


def limit(hardware: Hardware, dim: int) -> float:
    """Updates a second that the coordinator, or its link, cannot pass."""
    handling = hardware.coordinator_ms / 1e3 + 8 * dim / (hardware.coordinator_gbps * 1e9)
    return 1 / max(handling, transfer_seconds(4 * dim, hardware.mbit))


def simulated_rate(hardware: Hardware, dim: int, workers: int) -> float:
    """A tiny model on hardware that is as much slower takes the same virtual time, and needs no memory."""
    scale = ECHOES["small"] / dim
    mbit = hardware.mbit and hardware.mbit * scale
    slowed = replace(hardware, coordinator_gbps=hardware.coordinator_gbps * scale, mbit=mbit)
    pieces = "echo", algos.DelayedSGD(LR), schedulers.Async(workers)
    stamps = release_times(*pieces, steps=4 * workers, backend="inline", inject=[slowed])
    return 2 * workers / (stamps[3 * workers - 1] - stamps[workers - 1])


def saturating_workers(hardware: Hardware, dim: int) -> int:
    """The fewest, to within a fifth, whose free run comes near the limit."""
    enough = FULL * limit(hardware, dim)
    place = bisect.bisect_left(_COUNTS[:-1], True, key=lambda n: simulated_rate(hardware, dim, n) >= enough)
    return int(_COUNTS[place])


@contextmanager
def _sides(dim: int, call_ms: Callable[[Bench], float], mbit: float | None, bench: Bench) -> Iterator[Sides]:
    hardware = replace(calibrated(bench), call_ms=call_ms(bench), mbit=mbit)
    costs = f"{number(hardware.coordinator_ms)} ms a task and {number(hardware.coordinator_gbps)} GB/s"
    most = f"at most {number(limit(hardware, dim))} updates/s"
    note = f"simulated with calls of {number(hardware.call_ms)} ms, {costs}; {most}"
    yield Sides(partial(saturating_workers, hardware, dim), note=note, exact=True)


def rows_for(size: str, dim: int, call_ms: Callable[[Bench], float] = lambda _: CALL_MS) -> list[Row]:
    return [
        Row(
            f"saturation-{size}{suffix}",
            "saturation",
            f"saturation, {4 * dim / 1e6:.3g} MB{where}",
            "workers",
            partial(_sides, dim, call_ms, mbit),
        )
        for mbit, suffix, where in _LINKS
    ]


ROWS = tuple(row for size, dim in SIZES.items() for row in rows_for(size, dim))
