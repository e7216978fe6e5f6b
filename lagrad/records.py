"""The format of a run folder, and its reader. docs/formats.md describes it for users."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from lagrad.errors import BadInput

T = TypeVar("T")

FORMAT = 2

SETTINGS = "run.json"
TRACE = "trace.jsonl"
METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
SUMMARY = "summary.json"
MODEL = "model.safetensors"
OUTPUT = "output.safetensors"
INITIAL = "initial.safetensors"
CHECKPOINTS = "checkpoints"

Outcome = Literal["applied", "held", "dropped", "idle", "lost", "abandoned"]


class Entry(msgspec.Struct, gc=False):
    """A line of the trace: one grant. Lines stand in the order of release, abandoned tasks last.

    A task's ancestors are the first `seen` tasks released, and the earlier tasks of its own machine.
    Times are seconds on the coordinator's clock since the first grant.
    """

    task: int  # place in the order of grants, from 0
    step: int  # the scheduler's step, from 0
    machine: int
    node: int  # the first of its nodes, from 1
    nodes: int  # length of its chain, idle nodes included
    seen: int  # tasks released before it was granted
    version: int  # updates in the point that the worker says it read (idle: at the grant)
    oracle: str = "f"  # "f", or "h" on a helper
    calls: int = 0  # oracle calls, as the worker counted them
    order: int | None = None  # place in the order of release, from 0; None if abandoned
    updates: int = 0  # updates made once its release was over; a barrier's tasks share one release
    staleness: int = 0  # updates between its grant and its release
    outcome: Outcome = "idle"
    loss: float | None = None  # mean over its calls
    worker: int | None = None
    bytes: int = 0  # tensor bytes, there and back
    granted: float = 0.0
    started: float = 0.0  # the worker began, after any wait behind other tasks
    finished: float = 0.0  # the worker ended; finished - started includes `injected`
    arrived: float = 0.0
    released: float = 0.0  # the algorithm had taken it in
    injected: float = 0.0  # seconds of injected compute delay, as measured
    coordinator: float = 0.0  # seconds that the coordinator spent granting and releasing it


class Settings(msgspec.Struct, kw_only=True):
    """`run.json`: what was run. Problem, algorithm and the rest are specs, with defaults filled in."""

    format: int = FORMAT
    name: str
    problem: str
    algorithm: str
    schedule: str
    graph: dict[str, Any]  # the scheduler's name as "kind", and all of its fields
    steps: int | None
    seed: int
    backend: str
    workers: int
    threads: int
    device: str
    inject: list[str]
    compress: str | None
    options: dict[str, Any]  # the other arguments of `run` that are plain values
    constants: dict[str, Any]  # the problem's known constants; an infinite one is left out
    identity: dict[str, str]  # what a worker, a resume or a replay must agree on
    versions: dict[str, str]
    problem_spec: str | None = None  # builds the problem again; None if it was made in Python
    algorithm_spec: str | None = None  # the algorithm as given, without the defaults
    probe: dict[str, Any] | None = None  # what the probe read at the first point; None if there was no need


class Record:
    """A run folder, opened for reading. A run that is under way or was killed can be read too."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        try:
            is_run = (self.folder / SETTINGS).is_file()
        except OSError as error:
            raise BadInput(f"cannot read {self.folder}: {error.strerror}") from None
        if not is_run:
            inner = next(chain(*(self.folder.glob(f"{at}/{SETTINGS}") for at in ("*", "runs/*"))), None)
            hint = f"; runs lie inside it, such as {inner.parent}" if inner else ""
            raise BadInput(f"{self.folder} is not a run folder: it has no {SETTINGS}{hint}")
        found = self._file(SETTINGS, dict[str, Any]).get("format")
        if found not in range(1, FORMAT + 1):
            raise BadInput(f"{self.folder} has format {found}, and this lagrad reads 1 to {FORMAT}")
        self.settings = self._file(SETTINGS, Settings)

    @property
    def summary(self) -> dict[str, Any] | None:
        """None until the run has ended."""
        return self._file(SUMMARY, dict[str, Any]) if (self.folder / SUMMARY).exists() else None

    def trace(self) -> Iterator[Entry]:
        return self._lines(TRACE, Entry)

    def metrics(self, most: int | None = None) -> list[dict[str, Any]]:
        """A row an evaluation: step, updates, calls (by oracle), depth, size, seconds, and the metrics."""
        return list(islice(self._lines(METRICS, dict[str, Any]), most))

    def events(self) -> list[dict[str, Any]]:
        return list(self._lines(EVENTS, dict[str, Any]))

    def _file(self, name: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode((self.folder / name).read_bytes(), type=kind)
        except OSError as error:
            raise BadInput(f"cannot read {self.folder / name}: {error.strerror}") from None
        except msgspec.DecodeError as error:
            raise BadInput(f"{self.folder / name} is damaged: {error}") from None

    def _lines(self, name: str, kind: type[T]) -> Iterator[T]:
        path, decode = self.folder / name, msgspec.json.Decoder(kind).decode
        if not path.is_file():
            raise BadInput(f"{path} is missing")
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    yield decode(line)
                except msgspec.DecodeError as error:
                    # An unfinished last line is a write in progress, not damage.
                    if line.endswith(b"\n") and line.strip():
                        raise BadInput(f"{path}, line {number} is damaged: {error}") from None
