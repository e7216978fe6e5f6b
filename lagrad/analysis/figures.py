"""The figures of a report. None grows with the number of tasks."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from lagrad.analysis.graph import Floats, Graph
from lagrad.analysis.plots import COLORS, FAINT, MUTED, curves, figure, plain
from lagrad.analysis.timing import Spans, TimeSplit

Columns = Mapping[str, Floats]
"""A run's evaluations: "calls", "depth", "seconds", its metrics and "bound", with NaN for what is absent."""

AXES = ("calls", "depth", "seconds")
BLUE, ORANGE, GREEN, PINK, PURPLE, *_ = COLORS
GREY = "#b5bcc9"
WIDE, HALF = 11.0, 5.4

_PARTS = {"critical": BLUE, "compute": "#8fb2ea", "coordinator": ORANGE, "transfer": GREEN, "waiting": GREY}
_OUTCOMES = {"applied": BLUE, "held": PURPLE, "dropped": PINK, "lost": ORANGE, "abandoned": MUTED}
_MOST_BINS = 60
_MOST_LANES = 32
_FIRST_TASKS_A_LANE = 12
_GRAPH_MACHINES, _GRAPH_TASKS_A_MACHINE, _GRAPH_DOTS = 8, 6, 12


def progress(path: Path, metric: str, runs: Mapping[str, Columns]) -> None:
    """A metric against calls, depth and seconds. The gap comes with its bounds, on logarithmic axes."""
    values = np.concatenate([run[metric] for run in runs.values()])
    values = values[np.isfinite(values)]  # a run that diverged must not cost the others their scale
    positive = values[values > 0]
    is_gap = metric == "gap" and len(positive) > 0
    wide_range = metric == "loss" and 0 < values.min() < values.max() / 10
    bounded = {name: run for name, run in runs.items() if is_gap and np.isfinite(run["bound"]).any()}
    columns = 3 if max(map(len, runs)) <= 36 else 2
    with figure(path, 3, size=(WIDE, 3.3 + 0.2 * ((len(runs) + 1) // columns)), sharey=True) as panels:
        for axes, x in zip(panels, AXES, strict=True):
            logx = is_gap and any((run[x] > 0).any() for run in runs.values())
            lines = curves(
                axes,
                {name: (run[x], run[metric]) for name, run in runs.items()},
                bounds={name: (run[x], run["bound"]) for name, run in bounded.items()},
                xlabel=x,
                logx=logx,
                logy=is_gap or wide_range,
                legend=False,
            )
            if not logx and x != "seconds":
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        panels[0].set_ylabel(metric)
        handles, labels = [*lines.values()], [plain(name, 64) for name in lines]
        if bounded:
            handles += panels[0].plot([], [], "--", color=MUTED, linewidth=1.1)
            labels.append("lower bound")
        panels[0].figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def time_splits(path: Path, splits: Mapping[str, TimeSplit]) -> None:
    with figure(path, size=(WIDE, 1.1 + 0.34 * len(splits))) as [axes]:
        left, rows = np.zeros(len(splits)), np.arange(len(splits))
        for part, color in _PARTS.items():
            shares = np.array([asdict(split)[part] / split.seconds for split in splits.values()])
            label = "critical path" if part == "critical" else part
            bars = axes.barh(rows, shares, left=left, height=0.68, color=color, label=label)
            texts = [f"{share:.0%}" if share >= 0.04 else "" for share in shares]
            ink = {} if part in ("compute", "waiting") else {"color": "white"}
            axes.bar_label(bars, texts, label_type="center", **ink)
            left += shares
        axes.set_yticks(rows, [plain(name, 48) for name in splits])
        axes.set(xlim=(0, 1), ylim=(len(splits) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(False)
        axes.figure.legend(loc="outside lower center", ncols=len(_PARTS))


def staleness(path: Path, g: Graph) -> None:
    top = int(g.staleness[g.ran].max())
    width = top // _MOST_BINS + 1
    edges = np.arange(0, top + 1, width)
    with figure(path, size=(HALF, 2.9)) as [axes]:
        below = np.zeros(len(edges))
        for outcome, color in _OUTCOMES.items():
            counts = np.bincount(g.staleness[_ended(g, outcome) & g.ran] // width, minlength=len(edges))
            if counts.any():
                axes.bar(edges + (width - 1) / 2, counts, 0.86 * width, below, color=color, label=outcome)
                below += counts
        if below.max() > 200 * below[below > 0].min() and top > 2 * np.median(g.staleness[g.ran]) + 2:
            axes.set_yscale("log")  # a thin tail is what matters most
        else:
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.set(title="Staleness", xlabel="updates between grant and release", ylabel="tasks")
        axes.set_xlim(-0.4 * width - 0.4, max(top + width, 4))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(False, axis="x")
        if len(axes.containers) > 1:
            axes.legend()


def timeline(path: Path, spans: Spans) -> None:
    """The start of the run task by task, beside how busy each worker was over the whole of it."""
    workers, lane = np.unique(spans.worker, return_inverse=True)
    group = -(-len(workers) // _MOST_LANES)
    lanes = -(-len(workers) // group)
    with figure(path, 2, size=(WIDE, 1.6 + 0.16 * max(lanes, 4))) as [first, whole]:
        _first_tasks(first, spans, lane, _FIRST_TASKS_A_LANE * max(lanes, 3))
        _name_lanes(first, workers[:_MOST_LANES])

        edges = np.linspace(0, spans.end, 161)
        groups = _split(np.arange(len(lane)), lane // group)
        busy = [_busy(spans.started[mine], spans.finished[mine], edges) for mine in groups]
        members = np.bincount(np.arange(len(workers)) // group)
        image = whole.imshow(
            np.array(busy) / members[:, None],
            cmap=LinearSegmentedColormap.from_list("busy", ["#f2f4f7", BLUE]),
            extent=(0, edges[-1], lanes - 0.5, -0.5),
            aspect="auto",
            interpolation="none",
            vmin=0,
            vmax=1,
        )
        whole.hlines(np.arange(lanes - 1) + 0.5, 0, edges[-1], color="white", linewidth=1)
        whole.set_title("The whole run" + (f", {group} workers to a row" if group > 1 else ""))
        _name_lanes(whole, workers[::group])
        bar = whole.figure.colorbar(image, format=PercentFormatter(1), ticks=[0, 0.5, 1], pad=0.02, aspect=14)
        bar.set_label("computing")
        bar.ax.spines[:].set_visible(False)


def first_layers(path: Path, g: Graph) -> None:
    """The first tasks of the first machines, with the edges that no other path implies."""
    machines = list(dict.fromkeys(g.machine[g.by_grant[: 4 * _GRAPH_MACHINES]].tolist()))[:_GRAPH_MACHINES]
    machines.sort()
    rows = g.by_grant[np.isin(g.machine[g.by_grant], machines) & (g.nodes[g.by_grant] > 0)]
    rows = rows[: _GRAPH_TASKS_A_MACHINE * len(machines)]
    y, last = np.searchsorted(machines, g.machine[rows]), g.levels[rows]
    first = last - g.nodes[rows] + 1
    sees = (rows < g.seen[rows, None]) | np.tril(y == y[:, None], -1)
    edges = [[(last[a], y[a]), (first[b], y[b])] for b, a in np.argwhere(sees & ~(sees @ sees))]
    with figure(path, size=(HALF, 2.9)) as [axes]:
        axes.add_collection(LineCollection(edges, color=GREY, linewidth=0.6))
        for row, start, end, height in zip(rows, first, last, y, strict=True):
            color = GREEN if g.oracle[row] == b"h" else BLUE
            axes.plot([start, end], [height, height], color=color, linewidth=2, solid_capstyle="round")
            dots = np.arange(start, end + 1) if end - start < _GRAPH_DOTS else np.array([start, end])
            fill = [color if dot - start < g.calls[row] else "white" for dot in dots]
            axes.scatter(dots, [height] * len(dots), 20, fill, edgecolors=color, linewidths=0.9, zorder=3)
        total = len(np.unique(g.machine))
        cut = f", on {len(machines)} of {total:,} machines" if total > len(machines) else ""
        axes.set(title=f"First layers of the graph{cut}", xlabel="depth", ylabel="machine")
        axes.set_yticks(range(len(machines)), map(str, machines))
        axes.set_ylim(len(machines) - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(False)


def _first_tasks(axes: Axes, spans: Spans, lane: Any, most: int) -> None:
    """It ends where the first task that is left out begins, so that every gap is a worker's idle time."""
    rows = np.flatnonzero(lane < _MOST_LANES)
    rows = rows[np.argsort(spans.started[rows], kind="stable")]
    rows = rows[spans.finished[rows] > spans.started[rows]]
    until = spans.started[rows[most]] if len(rows) > most else spans.end
    rows, lane = rows[:most], lane[rows[:most]]
    colors = [_OUTCOMES[outcome.decode()] for outcome in spans.outcome[rows]]
    axes.hlines(lane, spans.granted[rows], spans.arrived[rows], color=GREY, linewidth=1, zorder=1)
    lengths = spans.finished[rows] - spans.started[rows]
    axes.barh(lane, lengths, 0.7, spans.started[rows], color=colors, edgecolor=FAINT, linewidth=0.4)
    axes.set(title="The first tasks", ylabel="worker", xlim=(0, until or spans.end))
    if set(colors) - {BLUE}:
        keys = [Patch(color=color, label=name) for name, color in _OUTCOMES.items() if color in colors]
        axes.legend(handles=keys, loc="lower right", bbox_to_anchor=(1, 1), ncols=4, borderaxespad=0)


def _name_lanes(axes: Axes, workers: Any) -> None:
    axes.set_yticks(range(len(workers)), map(str, workers))
    axes.set(ylim=(len(workers) - 0.5, -0.5), xlabel="seconds")
    axes.grid(False)


def _ended(g: Graph, outcome: str) -> Any:
    return g.outcome == outcome.encode()


def _split(rows: Any, lane: Any) -> list[Any]:
    return np.split(rows[np.argsort(lane, kind="stable")], np.cumsum(np.bincount(lane))[:-1])


def _busy(started: Floats, finished: Floats, edges: Floats) -> Floats:
    """The mean number of tasks under way between each pair of edges.

    >>> _busy(np.array([0.5, 2.0]), np.array([1.5, 3.0]), np.arange(5.0))
    array([0.5, 0.5, 1. , 0. ])
    """

    def elapsed(times: Floats) -> Floats:
        times = np.sort(times)
        passed = np.searchsorted(times, edges)
        return np.asarray(passed * edges - np.append(0, np.cumsum(times))[passed])

    return np.diff(elapsed(started) - elapsed(finished)) / np.diff(edges)
