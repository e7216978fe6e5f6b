"""`lagrad demo`."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import lagrad
from lagrad.errors import printable
from lagrad.launch.folders import new_folder

_WORKERS = 4
_RUNS = {
    "delayed SGD": ("delayed-sgd", "delay:tau=8", 4000),
    "wait-and-collect": ("wait-and-collect", "delay:tau=8", 4000),
    "local SGD": ("local-sgd", "intermittent:machines=4,k=8", 125),
    "AuxMOM": ("auxmom", "helpers:k=8", 400),
}


def demo(*, out: Path | None = None) -> None:
    """Train on handwritten digits with four methods on real workers, then show a table and save a plot.

    Args:
        out: The folder for the runs and the plot. By default a new one under runs/.
    """
    from rich.console import Console
    from rich.table import Column, Table

    with nullcontext(out) if out else new_folder("demo-") as folder, lagrad.warm():
        problem = lagrad.problems.digits()
        results = {
            name: lagrad.run(
                problem,
                algorithm,
                schedule,
                steps=steps,
                eval_every=steps // 40,
                workers=_WORKERS,
                out=folder / algorithm,
                name=name,
                progress=True,
            )
            for name, (algorithm, schedule, steps) in _RUNS.items()
        }
        _plot(results, folder / "demo.png")

    numbers = (Column(name, justify="right") for name in ("accuracy", "calls", "depth", "seconds"))
    table = Table("method", "schedule", *numbers, box=None, pad_edge=False)
    for name, result in results.items():
        summary = result.summary
        calls = "+".join(
            f"{count:,}{oracle * bool(summary['calls']['h'])}"
            for oracle, count in summary["calls"].items()
            if count
        )
        cells = f"{summary['accuracy']:.1%}", calls, f"{summary['depth']:,}", f"{summary['seconds']:.2f}"
        table.add_row(name, _RUNS[name][1], *cells)
    Console(width=100).print("", table, "")
    print(f"plot: {printable(folder / 'demo.png')}\nnext: lagrad report {printable(folder)}/*/")


def _plot(results: dict[str, "lagrad.Result"], file: Path) -> None:
    from lagrad.analysis.plots import curves, figure

    axes_of: dict[str, Callable[[dict[str, Any]], float]] = {
        "calls of the target": lambda row: row["calls"]["f"],
        "depth of the graph": lambda row: row["depth"],
        "seconds": lambda row: row["seconds"],
    }
    with figure(file, columns=3, size=(12, 3.7)) as panels:
        for panel, (label, position) in zip(panels, axes_of.items(), strict=True):
            series = {
                name: ([position(row) for row in result.metrics], [row["loss"] for row in result.metrics])
                for name, result in results.items()
            }
            first = panel is panels[0]
            curves(
                panel,
                series,
                xlabel=label,
                ylabel="training loss" * first,
                logy=True,
                legend=panel is panels[-1],
            )
