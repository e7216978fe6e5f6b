"""What a sweep found, as tables."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lagrad.analysis import plots
from lagrad.analysis.graph import Floats

_CURVE_POINTS = 51
_CANDIDATE = ["arm", "settings"]
_SIZES = ("calls", "depth", "size", "seconds")
_BLOW_UP = 10


def loss_ceiling(first: float | None, optimum: float | None) -> float:
    """The loss above which a run has diverged, given the loss at the starting point.

    The rise is measured against the first gap or loss, but at least against 1, so that noise around a start
    near the optimum does not count.

    >>> loss_ceiling(2.5, None), loss_ceiling(-4, None), loss_ceiling(1002, 1000), loss_ceiling(0, 0)
    (27.5, 36, 1022, 10)
    """
    if first is None or not math.isfinite(first):
        return math.inf
    return first + _BLOW_UP * max(abs(first - (optimum or 0)), 1)


class Goal(NamedTuple):
    """What runs are compared on: `metric` against `axis` up to `budget`, and perhaps a `target` for it."""

    axis: str
    budget: float
    metric: str
    target: float | None
    ceiling: float = math.inf  # a run whose loss ends above it has diverged

    @property
    def sign(self) -> int:
        """Times this, a lower metric is a better one."""
        return -1 if self.metric == "accuracy" else 1

    @property
    def costs(self) -> dict[str, str]:
        """The columns for what it took to reach the target, each with its axis."""
        axes = () if self.target is None else ("calls", "seconds", self.axis)
        return {f"{axis}_to_target": axis for axis in axes}


class Outcome(NamedTuple):
    arm: str
    settings: str
    fields: Mapping[str, Any]
    seed: int
    diverged: bool
    reused: bool
    folder: Path | None
    evaluations: Mapping[str, Floats]


@dataclass(frozen=True)
class Sweep:
    """A sweep's results as DataFrames. Its folder holds each as a CSV file of the same name."""

    best: pd.DataFrame
    """A row for each arm: its best settings, with the mean and standard deviation over seeds."""

    settings: pd.DataFrame
    """The same for every point of every grid, each arm's best first."""

    runs: pd.DataFrame
    """A row for each run, with its folder."""

    curves: pd.DataFrame
    """The metric's mean, std, min and max over seeds, at common points of the budget."""

    goal: Goal

    @property
    def best_folders(self) -> list[Path]:
        """The run folder of each arm's best settings and first seed, for `lagrad report`."""
        runs = self.best[_CANDIDATE].merge(self.runs).drop_duplicates("arm")
        return [Path(folder) for folder in runs["folder"].dropna()]

    def save(self, folder: Path) -> None:
        for name in ("best", "settings", "runs", "curves"):
            table = getattr(self, name).map(_as_text)
            table.to_csv(folder / f"{name}.csv", index=False, lineterminator="\r\n")
        self.plot(folder / "curves.svg")

    def plot(self, path: str | Path) -> None:
        """Draw each arm's best curve, with the range over seeds shaded."""
        axis, metric, target = self.goal.axis, self.goal.metric, self.goal.target
        rows = self.best[_CANDIDATE].merge(self.curves)
        lines = rows.groupby(_CANDIDATE, sort=False)
        arms = {f"{arm} ({_rounded(settings)})": one for (arm, settings), one in lines}
        with plots.figure(path, size=(7.5, 4.2)) as [axes]:
            plots.curves(
                axes,
                {label: (one[axis], one["mean"]) for label, one in arms.items()},
                bands={label: (one["min"], one["max"]) for label, one in arms.items()},
                bounds=None if target is None else {"target": ([0, self.goal.budget], [target, target])},
                xlabel=axis,
                ylabel=metric,
                logy=metric != "accuracy" and bool(0 < rows["min"].min() < rows["max"].max() / 10),
            )


def tabulate(outcomes: Sequence[Outcome], goal: Goal) -> Sweep:
    runs = pd.DataFrame([_row(outcome, goal) for outcome in outcomes])
    points = pd.DataFrame([{**one.fields, "arm": one.arm, "settings": one.settings} for one in outcomes])
    points = points.drop_duplicates(_CANDIDATE)
    runs, settings = (
        table.merge(points, "left", _CANDIDATE, suffixes=("", "_setting"))
        for table in (runs, _over_seeds(runs, goal))
    )
    best = settings.drop_duplicates("arm").reset_index(drop=True)
    return Sweep(best, settings, runs, _curves(outcomes, goal), goal)


def _diverged(outcome: Outcome, goal: Goal) -> bool:
    """Whether the run met NaN or infinity, or ended with a loss that is finite but has blown up."""
    values, losses = outcome.evaluations[goal.metric], outcome.evaluations["loss"]
    if outcome.diverged or not len(values) or not np.isfinite(values[-1]):
        return True
    return goal.ceiling < math.inf and not losses[-1] <= goal.ceiling


def _row(outcome: Outcome, goal: Goal) -> dict[str, Any]:
    columns = outcome.evaluations
    values = columns[goal.metric]
    diverged = _diverged(outcome, goal)
    row = {"arm": outcome.arm, "settings": outcome.settings, "seed": outcome.seed, "diverged": diverged}
    row[goal.metric] = np.nan if diverged else values[-1]
    row |= {name: columns[name].max(initial=0) for name in _SIZES}
    if goal.target is not None:
        [hits] = np.nonzero(goal.sign * values <= goal.sign * goal.target)
        row |= {cost: columns[axis][hits[0]] if len(hits) else np.nan for cost, axis in goal.costs.items()}
    return {**row, "reused": outcome.reused, "folder": outcome.folder and str(outcome.folder)}


def _over_seeds(runs: pd.DataFrame, goal: Goal) -> pd.DataFrame:
    columns = {"seeds": ("seed", "size"), "diverged": ("diverged", "sum")}
    if goal.target is not None:
        columns["reached"] = ("calls_to_target", "count")
    for name in (goal.metric, *goal.costs):
        columns |= {name: (name, "mean"), f"{name}_std": (name, "std")}
    columns |= {name: (name, "mean") for name in ("calls", "depth")}
    table = runs.groupby(_CANDIDATE, sort=False).agg(**columns).reset_index()
    to_target = [] if goal.target is None else [table[f"{goal.axis}_to_target"], -table["reached"]]
    keys = [goal.sign * table[goal.metric], *to_target, table["diverged"], table["arm"].factorize()[0]]
    return table.iloc[np.lexsort(keys)].reset_index(drop=True)  # the last key counts most


def _curves(outcomes: Sequence[Outcome], goal: Goal) -> pd.DataFrame:
    points = np.linspace(0, goal.budget, _CURVE_POINTS)
    values = []
    for outcome in outcomes:
        x, y = outcome.evaluations[goal.axis], outcome.evaluations[goal.metric]
        if diverged := _diverged(outcome, goal):
            y = np.where(outcome.evaluations["loss"] > goal.ceiling, np.nan, y)
        # A point takes the last evaluation at or before it. The last step may overshoot the budget.
        held = np.append(np.nan, y)[np.searchsorted(np.minimum(x, goal.budget), points, side="right")]
        values.append(np.where(diverged & (points > x.max(initial=0)), np.nan, held))
    long = pd.DataFrame([outcome[:2] for outcome in outcomes], columns=_CANDIDATE)
    long = long.loc[long.index.repeat(len(points))]
    long = long.assign(**{goal.axis: np.tile(points, len(outcomes))}, value=np.concatenate(values))
    groups = long.groupby([*_CANDIDATE, goal.axis], sort=False)["value"]
    return groups.agg(mean="mean", std="std", min="min", max="max", seeds="count").reset_index()


def _rounded(settings: str) -> str:
    """
    >>> _rounded("lr=0.03162277660168379 tau=32")
    'lr=0.03162 tau=32'
    """
    return re.sub(r"\d+\.\d{6,}(e[+-]\d+)?", lambda number: f"{float(number[0]):.4g}", settings)


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula. A leading apostrophe keeps it text."""
    formula = isinstance(cell, str) and (cell.lstrip().startswith(tuple("=+-@")) or cell[:1] in ("\t", "\r"))
    return f"'{cell}" if formula else cell
