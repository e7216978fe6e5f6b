"""`lagrad bench`."""

import signal
import sys
from contextlib import nullcontext
from typing import Annotated

import msgspec
from cyclopts import Group, Parameter

import lagrad
from lagrad.errors import BadInput, Interrupted, check_choice, check_count, printable
from lagrad.launch import torchrun
from lagrad.launch.commands.runs import stdout_to_stderr

REPEATS = 5
SECONDS, QUICK_SECONDS = 1.0, 0.2

_Own = Annotated[str | None, Parameter(group=Group("Your own problem"))]


def bench(
    *rows: str,
    json: bool = False,
    repeats: int | None = None,
    quick: bool = False,
    full: bool = False,
    problem: _Own = None,
    workers: _Own = None,
    schedules: _Own = None,
    listen: _Own = None,
    device: _Own = None,
    backend: _Own = None,
) -> int:
    """Time lagrad beside PyTorch's own tools, or on your own problem. All rows take about 15 minutes.

    Args:
        rows: Rows, or the groups async, layer, rounds, start, accuracy, links, costs, algorithms, simulator
            and saturation. With --problem only saturation.
        json: Print one JSON object on stdout, and the table on stderr.
        repeats: Measurements of each side. By default 5.
        quick: One short measurement of each side: a check that all works, not a result.
        full: Run the peer of the slow-link row from end to end, which takes several minutes more.
        problem: Measure the throughput of this problem instead: a built-in, or FILE.py:NAME.
        workers: Numbers of workers. By default 1,2,4, or under torchrun its processes.
        schedules: By default async,delay,layer,intermittent.
        listen: HOST:PORT at which other hosts run `lagrad worker` in a loop, once for each run.
        device: cpu, cuda or cuda:N.
        backend: process, gloo or nccl.
    """
    check_count("repeats", repeats, most=1000)
    if problem and (full or rows not in ((), ("saturation",))):
        raise BadInput(
            "--problem takes neither rows nor --full: choose as in --schedules async --workers 1,2"
        )
    if problem and rows and (workers or schedules or listen or backend or torchrun.Ranks.here()):
        raise BadInput("saturation is simulated on one host, and takes only --problem and --device")
    check_choice("backend", backend or "process", ("process", "gloo", "nccl"))
    if not problem and (workers or schedules or listen or device or backend or torchrun.Ranks.here()):
        raise BadInput("--workers, --schedules, --listen, --device, --backend and torchrun need --problem")
    if not all(count.isdecimal() and int(count) for count in _words(workers)):
        raise BadInput(f"workers must be positive numbers such as 1,2,4, not {workers!r}")

    def show(text: str, aside: bool = json) -> None:
        if not torchrun.is_follower():
            print(printable(text, keep="\n"), file=sys.stderr if aside else sys.stdout, flush=True)

    with lagrad.warm(), stdout_to_stderr() if json else nullcontext():
        from lagrad.launch.bench import own, suite, table
        from lagrad.launch.bench.rows import Bench, measure

        counts = [int(count) for count in _words(workers)]
        options = {"listen": listen, "device": device, "backend": backend or "process"}
        if not problem:
            chosen = suite.chosen(rows)
        elif rows:
            chosen = own.saturation_rows(problem, **options)
        else:
            chosen = own.rows(problem, counts, _words(schedules), **options)
        shared = Bench(repeats or (1 if quick else REPEATS), QUICK_SECONDS if quick else SECONDS, full)
        machine, results, stopped_by = suite.machine(), [], 0
        show(table.heading(machine, shared.repeats, compared=not problem))
        try:
            with shared.stack:
                for row in chosen:
                    results.append(measure(row, shared))
                    show(table.line(results[-1], compared=not problem))
                    if problem and results[-1].failed:
                        break  # the others would fail alike
        except KeyboardInterrupt as error:
            stopped_by = getattr(error, "signal", signal.SIGINT)
        show(table.notes(results))
    if json:
        asked = {"problem": problem, **options, "repeats": shared.repeats, "quick": quick}
        show(msgspec.json.encode({"machine": machine, **asked, "rows": results}).decode(), aside=False)
    if stopped_by:
        raise Interrupted.by(stopped_by, f" after {len(results)} of {len(chosen)} rows")
    return int(any(row.failed for row in results))


def _words(listed: str | None) -> list[str]:
    return [word.strip() for word in listed.split(",")] if listed else []
