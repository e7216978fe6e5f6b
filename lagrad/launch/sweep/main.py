"""`lagrad.sweep`."""

import errno
import math
import re
import tempfile
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from lagrad.analysis.metrics import evaluations
from lagrad.errors import BadInput, RunFailed, check_count
from lagrad.launch import catalog
from lagrad.launch.crew import warm
from lagrad.launch.options import check_folder
from lagrad.launch.process_state import borrowed, usable_cores
from lagrad.launch.sweep import fingerprint
from lagrad.launch.sweep.plan import BUDGETS, TARGETS, Arm, Candidate, candidates, seed_list
from lagrad.launch.sweep.tables import Goal, Outcome, Sweep, loss_ceiling, tabulate
from lagrad.launch.sweep.trials import Trial, in_pool, in_turn
from lagrad.problems import Problem
from lagrad.problems.flags import TorchFlags
from lagrad.problems.probe.replica import Replica, Start
from lagrad.records import Record
from lagrad.runtime import storage
from lagrad.workers.pool import CPU


def sweep(
    problem: Problem | str,
    arms: Mapping[str, Arm],
    *,
    max_calls: int | None = None,
    max_seconds: float | None = None,
    target_loss: float | None = None,
    target_accuracy: float | None = None,
    target_gap: float | None = None,
    seeds: int | Sequence[int] = 3,
    jobs: int | None = None,
    out: str | Path | None = None,
    progress: bool = False,
    **options: Any,
) -> Sweep:
    """Run every point of every arm's grid with every seed, at one budget of steps, calls or seconds.

    Runs go on past the target, which is only measured. One that diverges is recorded as such. `options`
    go to `lagrad.run`, and the back end defaults to "process" under `max_seconds` and otherwise to
    "inline". Inline runs go `jobs` at a time, and all others alone, so that their timings hold.

    `out` keeps the runs and the tables. A finished run there is reused unless its settings, code or data
    have changed. Bad input is refused before the first run starts.
    """
    budget = _given(BUDGETS, max_calls, max_seconds)
    target = _given(TARGETS, target_loss, target_accuracy, target_gap)
    if not budget and options.get("steps") is None:
        raise BadInput("a sweep needs a budget: steps, max_calls or max_seconds")
    budget = budget or {"steps": options["steps"]}
    check_count("jobs", jobs)
    check_folder("out", out)
    seeds, problem = seed_list(seeds), catalog.problem(problem)
    options = {"backend": "inline" if max_seconds is None else "process", "checkpoint_seconds": 0, **options}
    methods = candidates(problem, arms, len(seeds), budget, options)
    with borrowed(1, CPU):
        first = Replica(problem, CPU, Start()).evaluate(problem.initial(), {})
    goal = _goal(problem, first, budget, target)

    with _folder(out) as folder:
        trials = list(_trials(problem, first, methods, seeds, folder))
        due = [trial for trial in trials if trial.ending is None]
        with closing(_run(problem, due, jobs or usable_cores())) as finishing:
            description = f"{len(due)} runs, {len(trials) - len(due)} reused"
            shown = track(finishing, description, len(due), console=Console(stderr=True))
            fresh = {trial.folder for trial in (shown if progress else finishing)}
        found = tabulate(
            [_outcome(trial, trial.folder not in fresh, out is not None) for trial in trials], goal
        )
        if out is not None:
            found.save(folder)
    return found


def _given(names: Collection[str], *values: float | None) -> dict[str, float]:
    given = {name: value for name, value in zip(names, values, strict=True) if value is not None}
    if len(given) > 1:
        raise BadInput(f"give only one of {' and '.join(given)}")
    return given


def _goal(
    problem: Problem, first: dict[str, Any], budget: Mapping[str, float], target: Mapping[str, float]
) -> Goal:
    [(limit, amount)] = budget.items()
    metric, level = "loss" if problem.constants.optimum is None else "gap", None
    for name, level in target.items():
        if isinstance(level, bool) or not isinstance(level, int | float) or not math.isfinite(level):
            raise BadInput(f"{name} must be a finite number, not {level!r}")
        metric = TARGETS[name]
    if metric == "accuracy" and not 0 <= (level or 0) <= 1:
        raise BadInput(f"target_accuracy is a fraction from 0 to 1, not {level}")
    metrics = dict(first)
    metrics["gap"] = None if problem.constants.optimum is None else metrics.get("loss")
    if metrics.get(metric) is None:
        raise BadInput(f"the sweep would compare runs by their {metric}, which this problem does not give")
    ceiling = loss_ceiling(metrics.get("loss"), problem.constants.optimum)
    return Goal(limit.removeprefix("max_"), amount, metric, level, ceiling)


@contextmanager
def _folder(out: str | Path | None) -> Iterator[Path]:
    place = "a temporary folder" if out is None else out
    with ExitStack() as stack:
        try:
            if out is None:
                out = stack.enter_context(tempfile.TemporaryDirectory(prefix="lagrad-sweep-"))
            Path(out).mkdir(parents=True, exist_ok=True)
            stack.enter_context(storage.locked(stack.enter_context(Path(out, ".lock").open("w"))))
        except BlockingIOError:
            raise BadInput(f"{out} is being written by another sweep") from None
        except OSError as error:
            raise BadInput(f"cannot write to {place}: {error.strerror}") from None
        try:
            yield Path(out)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise RunFailed(f"cannot write to {place}: {error.strerror}") from None


def _trials(
    problem: Problem, first: dict[str, Any], methods: Sequence[Candidate], seeds: Sequence[int], folder: Path
) -> Iterator[Trial]:
    # The metrics of the first point show a change in files that the problem opens only as it runs.
    shared = fingerprint.of_runtime(), fingerprint.fingerprint((problem, TorchFlags(), first))
    for method in methods:
        # The name holds the digest, so a run whose inputs have changed simply is not found.
        stem = re.sub(r"[^A-Za-z0-9]+", "-", method.arm)[:40].strip("-") or "arm"
        digest = fingerprint.fingerprint((shared, method))[:12]
        yield from (Trial(method, seed, folder / "runs" / f"{stem}-{digest}-seed{seed}") for seed in seeds)


def _run(problem: Problem, trials: Sequence[Trial], jobs: int) -> Generator[Trial, None, None]:
    simulated = [trial for trial in trials if trial.candidate.options["backend"] == "inline"]
    jobs = min(jobs, len(simulated))
    yield from in_pool(problem, simulated, jobs) if jobs > 1 else in_turn(problem, simulated)
    if len(simulated) < len(trials):
        with warm():
            yield from in_turn(problem, [t for t in trials if t.candidate.options["backend"] != "inline"])


def _outcome(trial: Trial, reused: bool, kept: bool) -> Outcome:
    method, folder = trial.candidate, trial.folder
    columns = evaluations(Record(folder))
    diverged = trial.ending != "done"
    return Outcome(
        method.arm,
        method.settings,
        method.fields,
        trial.seed,
        diverged,
        reused,
        folder if kept else None,
        columns,
    )
