"""From arms and grids to a list of runs, each checked before any starts."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lagrad import specs
from lagrad.algos import Algorithm
from lagrad.errors import BadInput, check_choice, check_count, unknown, without_numpy
from lagrad.launch import catalog
from lagrad.launch.options import NAMES
from lagrad.launch.prepare import prepare
from lagrad.launch.sessions import steps_between_evaluations
from lagrad.problems import Problem
from lagrad.schedulers import Scheduler

T = TypeVar("T", Algorithm, Scheduler)

MOST_RUNS = 100_000
BUDGETS = ("max_calls", "max_seconds")
TARGETS = {"target_loss": "loss", "target_accuracy": "accuracy", "target_gap": "gap"}
_SET_BY_THE_SWEEP = {"seed", "out", "resume", "name", "progress", *BUDGETS, *TARGETS}
RUN_OPTIONS = [name for name in NAMES if name not in _SET_BY_THE_SWEEP]


@dataclass(frozen=True)
class Arm:
    """A method under a schedule, each a spec or an object, to be tried at every point of a grid.

    `grid` lists values for fields of the algorithm, and `schedule_grid` for fields of the schedule.
    `options` are arguments of `lagrad.run` for this arm alone.
    """

    algo: Algorithm | str
    schedule: Scheduler | str
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    schedule_grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Candidate:
    """One point of an arm's grid, to be run with every seed."""

    arm: str
    settings: str
    algorithm: Algorithm
    scheduler: Scheduler
    options: Mapping[str, Any]
    fields: Mapping[str, Any]  # the point, by the names of both grids


def seed_list(seeds: int | Sequence[int]) -> list[int]:
    seeds = () if seeds is None else without_numpy(seeds)
    if isinstance(seeds, str) or not isinstance(seeds, Sequence):
        check_count("seeds", seeds, most=MOST_RUNS)
        return list(range(seeds))
    if not 1 <= len(seeds) <= MOST_RUNS:
        raise BadInput(f"seeds must list from 1 to {MOST_RUNS:,} seeds")
    for seed in seeds:
        check_count("a seed", seed, least=0)
    if len(set(seeds)) < len(seeds):
        raise BadInput("seeds lists the same seed twice")
    return list(seeds)


def candidates(
    problem: Problem,
    arms: Mapping[str, Arm],
    seeds: int,
    budget: Mapping[str, Any],
    shared: Mapping[str, Any],
) -> list[Candidate]:
    if not isinstance(arms, Mapping) or not arms or not all(isinstance(arm, Arm) for arm in arms.values()):
        raise BadInput('a sweep needs arms by name, such as {"sgd": Arm("delayed-sgd", "delay:tau=4")}')
    for name in shared:
        check_choice("option", name, RUN_OPTIONS)
    found: list[Candidate] = []
    for name, arm in arms.items():
        try:
            if (len(found) + _size(arm.grid) * _size(arm.schedule_grid)) * seeds > MOST_RUNS:
                raise BadInput(f"its grid takes the sweep past the limit of {MOST_RUNS:,} runs")
            found += _of_arm(problem, str(name), arm, {**shared, **budget})
        except BadInput as error:
            raise BadInput(f"arm {name!r}: {error}") from None
    return found


def _of_arm(problem: Problem, name: str, arm: Arm, shared: Mapping[str, Any]) -> Iterator[Candidate]:
    for option in arm.options:
        check_choice("option", option, RUN_OPTIONS)
    labels = set()
    for fields, schedule_fields in itertools.product(_points(arm.grid), _points(arm.schedule_grid)):
        algorithm = catalog.algorithm(_with(arm.algo, fields))
        scheduler = catalog.scheduler(_with(arm.schedule, schedule_fields))
        options = {**shared, **arm.options}
        launch = prepare(problem, algorithm, scheduler, **options)
        # Left to itself, a run skips evaluations when they are slow, and the cost to a target would vary.
        # That is allowed only against a real clock, where they would eat into the budget.
        if options.get("eval_every") is None and (
            "max_seconds" not in options or launch.options.backend == "inline"
        ):
            options["eval_every"] = steps_between_evaluations(launch)
        label = " ".join(specs.with_fields("", point)[1:] for point in (fields, schedule_fields) if point)
        if label in labels:
            raise BadInput(f"its grid holds {label} twice")
        labels.add(label)
        yield Candidate(name, label or "as given", algorithm, scheduler, options, fields | schedule_fields)


def _size(grid: Mapping[str, Sequence[Any]]) -> int:
    if not isinstance(grid, Mapping):
        raise BadInput(f"a grid must give lists of values by field, not {grid!r}")
    for name, values in grid.items():
        if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or not len(values):
            raise BadInput(f"the grid needs a list of values for {name}, not {values!r}")
    return math.prod(map(len, grid.values()))


def _points(grid: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    lists = (values.tolist() if hasattr(values, "tolist") else values for values in grid.values())
    return (dict(zip(grid, values, strict=True)) for values in itertools.product(*lists))


def _with(base: T | str, fields: Mapping[str, Any]) -> T | str:
    if isinstance(base, str):
        return specs.with_fields(base, fields)
    if not fields or not isinstance(base, Algorithm | Scheduler):
        return base
    known = [field.name for field in dataclasses.fields(base)]
    for name in fields:
        if name not in known:
            raise unknown(f"field of {specs.name_of(type(base))}", name, known)
    return dataclasses.replace(base, **fields)
