"""Which method wins on the intermittent graph, by calls K and machines M, beside the bounds' choice."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from lagrad.analysis import bounds
from lagrad.errors import BadInput
from lagrad.launch.reproduce.experiment import Experiment, Run
from lagrad.specs import describe

if TYPE_CHECKING:
    from pandas import DataFrame

_PROBLEM, _ROUNDS = "logistic:data=mushrooms,B=2", 8
_GUARANTEED = ("accelerated-sgd", "one-machine-sgd", "svrg")
_METHODS = (*_GUARANTEED, "local-sgd")
_TITLES = {
    "predicted": "best guarantee",
    "winner": "lowest gap, of the methods with a guarantee",
    "with local-sgd": "lowest gap, with local SGD too",
}


def _runs(seeds: int) -> Iterator[Run]:
    """Every method takes the step sizes of its theory."""
    from lagrad.launch import catalog
    from lagrad.launch.prepare import prepare

    problem = catalog.problem(_PROBLEM)
    problem.defaults = {}
    known = problem.constants
    assert known.L and known.B  # noqa: PT018
    kind = bounds.FunctionClass(known.L, known.H, known.B)
    for K, M, method in product((1, 4, 16, 64, 256), (1, 4, 16, 64), _METHODS):
        schedule = f"intermittent:machines={M},k={K}"
        try:
            algorithm = describe(prepare(problem, method, schedule, steps=_ROUNDS).plan.algorithm)
        except BadInput:
            if method != "svrg":
                raise
            continue  # the graph has no room for a stage
        facts = {"predicted": bounds.best(kind, bounds.Graph("intermittent", _ROUNDS, M, K)).method}
        for seed in range(seeds):
            yield Run(
                {"K": K, "M": M, "method": method},
                _PROBLEM,
                algorithm,
                schedule,
                _ROUNDS,
                seed=seed,
                facts=facts,
            )


def _winners(curves: DataFrame, labels: list[str] | None = None) -> DataFrame:
    ranked = curves.sort_values(["K", "M", "gap"])
    cells, guaranteed = (
        rows.groupby(["K", "M"]) for rows in (ranked, ranked[ranked["method"].isin(_GUARANTEED)])
    )
    found = cells[["predicted"]].first()
    found[["winner", "gap"]] = guaranteed[["method", "gap"]].first()
    found["with local-sgd"] = cells["method"].first()
    return found.reset_index()


def _draw(curves: DataFrame, file: Path) -> None:
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    from lagrad.analysis import plots

    winners, colors = _winners(curves), plots.COLORS[: len(_METHODS)]
    with plots.figure(file, len(_TITLES), size=(11, 3.5)) as panels:
        for axes, (column, title) in zip(panels, _TITLES.items(), strict=True):
            places = winners[column].map({method: place for place, method in enumerate(_METHODS)})
            grid = winners.assign(place=places).pivot(index="M", columns="K", values="place")
            axes.pcolor(grid, cmap=ListedColormap(colors), vmin=0, vmax=len(colors), edgecolors="white", lw=2)
            for axis, values in ((axes.xaxis, grid.columns), (axes.yaxis, grid.index)):
                axis.set_ticks([place + 0.5 for place in range(len(values))], map(str, values))
            axes.set(xlabel="calls a round, K", ylabel="machines, M", title=title)
            axes.grid(visible=False)
        patches = [Patch(color=color, label=method) for method, color in zip(_METHODS, colors, strict=True)]
        panels[0].figure.legend(handles=patches, loc="outside lower center", ncols=len(patches))


EXPERIMENTS = (
    Experiment(
        name="map",
        about="The winner over K and M in 8 rounds of logistic regression, beside the bounds' choice",
        unit="seeds",
        full=5,
        quick=1,
        quick_part={"M": ["1", "4", "16"]},
        runs=_runs,
        table=_winners,
        draw=_draw,
    ),
)
