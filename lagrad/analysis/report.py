"""One self-contained page about one or more runs."""

import base64
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import msgspec
import numpy as np

from lagrad.analysis import figures
from lagrad.analysis.audit import Audit, audit_graph
from lagrad.analysis.bounds import of_same_kind
from lagrad.analysis.graph import Floats, Graph
from lagrad.analysis.metrics import METRICS, evaluations
from lagrad.analysis.timing import TimeSplit, time_split, worker_spans
from lagrad.errors import BadInput
from lagrad.records import Record

MOST_RUNS = 200
DETAILED_RUNS = 12
"""Later runs appear in the comparisons and tables, but get no figures of their own."""

_MOST_EVENTS = 100
_MOST_CHARACTERS = 400
_OUR_FIGURE = re.compile(rf"({'|'.join(METRICS)}|time|run-\d+-(timeline|staleness|graph))\.svg")


@dataclass
class _Run:
    """What the page needs of a run. Its trace is dropped before the next one is read."""

    name: str
    record: Record
    summary: dict[str, Any]
    events: list[dict[str, Any]]
    audit: Audit
    columns: dict[str, Floats]
    split: TimeSplit | None = None
    figures: dict[str, Path] = field(default_factory=dict)


def report(*folders: str | Path, out: str | Path | None = None) -> Path:
    """Write a page about the runs in `folders`, with its figures in a folder beside it. Return its path.

    `out` is an HTML file, or a folder for `report.html`: by default the run's own, or for several runs
    the current one.
    """
    if not 1 <= len(folders) <= MOST_RUNS:
        raise BadInput(f"a report takes from 1 to {MOST_RUNS} run folders, not {len(folders)}")
    records = [Record(folder) for folder in folders]
    page = Path(out if out is not None else folders[0] if len(folders) == 1 else ".")
    if page.suffix.lower() in (".pdf", ".png", ".svg") and not page.is_dir():
        raise BadInput(f"a report is an HTML page with SVG figures beside it: name it {page.stem}.html")
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        page /= "report.html"
    gallery = page.with_name(f"{page.stem}-figures")
    try:
        gallery.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot write the report in {page.parent}: {error.strerror}") from None
    for old in gallery.iterdir():
        if _OUR_FIGURE.fullmatch(old.name):
            old.unlink()

    runs = [
        _study(record, name, gallery / f"run-{number}" if number <= DETAILED_RUNS else None)
        for number, (record, name) in enumerate(zip(records, _names(records), strict=True), 1)
    ]
    progress = {}
    for metric in METRICS:
        having = {run.name: run.columns for run in runs if np.isfinite(run.columns[metric]).any()}
        # Where every run has a gap, the loss is the same curve, shifted.
        if having and not (metric == "loss" and all(np.isfinite(c["gap"]).any() for c in having.values())):
            progress[metric] = gallery / f"{metric}.svg"
            figures.progress(progress[metric], metric, having)
    if splits := {run.name: run.split for run in runs if run.split and run.split.seconds}:
        figures.time_splits(gallery / "time.svg", splits)
    time = gallery / "time.svg" if splits else None
    page.write_text(_render(runs=runs, progress=progress, time=time), encoding="utf-8")
    return page


def _names(records: Sequence[Record]) -> list[str]:
    counts = Counter(record.settings.name for record in records)
    return [
        name if counts[name := record.settings.name] == 1 else f"{name} ({number})"
        for number, record in enumerate(records, 1)
    ]


def _study(record: Record, name: str, stem: Path | None) -> _Run:
    summary, graph = record.summary, Graph.read(record)
    columns = evaluations(record)
    columns["bound"] = _bounds(record, summary or {}, columns)
    verdict = audit_graph(graph, record.settings.graph, summary)
    run = _Run(name, record, summary or {}, record.events(), verdict, columns)
    if verdict.depth is None:
        return run
    run.split = time_split(graph)
    done = graph.done
    if stem and done.ran.any() and done.staleness.min() >= 0:
        for kind, draw in {"staleness": figures.staleness, "graph": figures.first_layers}.items():
            run.figures[kind] = stem.with_name(f"{stem.name}-{kind}.svg")
            draw(run.figures[kind], done)
        if (spans := worker_spans(graph, record.settings.workers)).end:
            run.figures["timeline"] = stem.with_name(f"{stem.name}-timeline.svg")
            figures.timeline(run.figures["timeline"], spans)
    return run


def _bounds(record: Record, summary: Mapping[str, Any], columns: Mapping[str, Floats]) -> Floats:
    """The run's own kind of bound, for the graph as it stood at each evaluation."""
    bound, depths, sizes = summary.get("bound") or {}, columns["depth"], columns["size"]
    values = np.full(len(depths), np.nan)
    for row in np.flatnonzero(sizes >= depths) if bound else ():
        if found := of_same_kind(bound, record.settings.constants, int(depths[row]), int(sizes[row])):
            values[row] = found["value"]
    return values


def _render(**values: Any) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"shown": _shown, "embedded": _embedded, "fields": msgspec.structs.asdict}
    environment.filters["clock"] = _clock
    template = environment.from_string((files(__package__) / "report.html").read_text(encoding="utf-8"))
    return template.render(most_events=_MOST_EVENTS, **values)


def _embedded(image: Path) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(image.read_bytes()).decode()}"


def _clock(time: object) -> str:
    """A Unix time as a date and time in UTC.

    >>> _clock(1799000000.25)
    '2027-01-03 18:13:20.250'
    """
    if not isinstance(time, int | float) or not 0 <= time < 1e11:
        return _shown(time)
    return datetime.fromtimestamp(time, UTC).replace(tzinfo=None).isoformat(" ", "milliseconds")


def _shown(value: object) -> str:
    match value:
        case None | jinja2.Undefined() | [] | "":
            return "\N{EN DASH}"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
        case list():
            text = ", ".join(map(_shown, value[:_MOST_CHARACTERS]))
        case dict():
            text = ", ".join(
                f"{key}: {item if key == 'pid' else _shown(item)}" for key, item in value.items()
            )
        case _:
            text = str(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
