"""`lagrad run`, `lagrad resume` and `lagrad replay`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

import msgspec
from cyclopts import Parameter

import lagrad
from lagrad.errors import BadInput, RunFailed, check_choice, printable
from lagrad.launch import torchrun
from lagrad.launch.folders import new_folder
from lagrad.launch.options import NAMES, Options
from lagrad.launch.toml import read_toml

_PIECES = ("problem", "algo", "schedule")


@Parameter(name="*", group="Options")
@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    callback: Annotated[None, Parameter(parse=False)] = None
    inject: tuple[str, ...] = ()
    """A delay or fault, such as slow:machine=0,ms=20. It may be repeated."""
    compress: str | None = None
    """bf16 or top-k:fraction=0.01, with error feedback."""
    out: Path | None = None
    """The run folder. A new run gets one under runs/ by default."""
    progress: Annotated[bool, Parameter(negative="--no-progress", show_default=False)] = False
    """Draw a progress bar on stderr. By default, if that is a terminal."""

    def __new__(cls, **given: Any) -> Any:
        return given  # only the flags that were typed, so that they alone override a file or a record


def run(
    file: Path | None = None,
    /,
    *,
    problem: str | None = None,
    algo: Annotated[str | None, Parameter(alias="--algorithm")] = None,
    schedule: str | None = None,
    json: bool = False,
    flags: Flags | None = None,
) -> None:
    """Run an algorithm on a problem under a schedule.

    For example: `lagrad run --problem digits --algo delayed-sgd:lr=0.05 --schedule delay:tau=8 --steps 2000`.
    `lagrad list` shows the choices.

    Args:
        file: A TOML file with these same settings. Flags override it.
        problem: A built-in such as digits, or your own as FILE.py:NAME.
        algo: A built-in such as delayed-sgd:lr=0.05, or your own as FILE.py:NAME.
        schedule: The graph, such as delay:tau=8.
        json: Print the summary as one JSON object, and nothing else on stdout.
    """
    settings = {name.replace("-", "_"): value for name, value in (read_toml(file) if file else {}).items()}
    for name in settings:
        check_choice(f"key in {file}", name, [*_PIECES, *(name for name in NAMES if name != "callback")])
    settings |= _typed(flags, problem=problem, algo=algo, schedule=schedule)
    pieces: list[Any] = [settings.pop(name, None) for name in _PIECES]
    if None in pieces:
        raise BadInput(f"--{_PIECES[pieces.index(None)]} is missing; `lagrad list` shows the choices")
    Options.of(settings)

    def start(**more: Any) -> "lagrad.Result":
        with nullcontext(settings["out"]) if "out" in settings else new_folder() as out:
            options: dict[str, Any] = more | settings | {"out": out}
            return lagrad.run(*pieces, **options)

    _carry_out(start, json, settings.get("backend"))


def resume(
    folder: Path,
    /,
    *,
    problem: str | None = None,
    algo: str | None = None,
    schedule: str | None = None,
    json: bool = False,
    flags: Flags | None = None,
) -> None:
    """Go on from a run's last checkpoint. Options replace the recorded ones: more --steps extend the run.

    Args:
        folder: The run's folder.
        problem: The problem as FILE.py:NAME, if it was made in Python.
        algo: Likewise the algorithm.
        schedule: Likewise the scheduler.
        json: Print the summary as one JSON object, and nothing else on stdout.
    """
    _again("resume", folder, _typed(flags, problem=problem, algorithm=algo, scheduler=schedule), json)


def replay(
    folder: Path,
    /,
    *,
    problem: str | None = None,
    algo: str | None = None,
    schedule: str | None = None,
    json: bool = False,
    flags: Flags | None = None,
) -> None:
    """Repeat a run bit for bit, a free one too, on any number of workers.

    If the digest differs from the recorded one, it gives the distance between the models, and exits with 1.

    Args:
        folder: The run's folder.
        problem: The problem as FILE.py:NAME, if it was made in Python.
        algo: Likewise the algorithm.
        schedule: Likewise the scheduler.
        json: Print the summary as one JSON object, and nothing else on stdout.
    """
    summary = _again(
        "replay", folder, _typed(flags, problem=problem, algorithm=algo, scheduler=schedule), json
    )
    if summary["digest"] != summary["replay"]["recorded_digest"]:
        distance = summary["replay"]["distance"]
        how_far = "" if distance is None else f", at distance {distance:.3g}"
        raise RunFailed(f"the replay failed: the digest differs from the recorded one{how_far}")
    if not json and not torchrun.is_follower():
        print("the digest equals the recorded one")


def _again(action: str, folder: Path, given: dict[str, Any], json: bool) -> dict[str, Any]:
    backend = given.get("backend", lagrad.Record(folder).settings.backend)
    return _carry_out(lambda **more: getattr(lagrad, action)(folder, **more | given), json, backend)


def _typed(flags: Flags | None, **pieces: str | None) -> dict[str, Any]:
    return {name: piece for name, piece in pieces.items() if piece} | cast(dict[str, Any], flags or {})


def _carry_out(start: Callable[..., "lagrad.Result"], json: bool, backend: str | None) -> dict[str, Any]:
    # The fork server imports torch while this process does.
    with (
        nullcontext() if backend == "inline" else lagrad.warm(),
        stdout_to_stderr() if json else nullcontext(),
    ):
        result = start(progress=sys.stderr.isatty())
    summary = result.summary | {"folder": str(result.folder) if result.folder else None}
    if not torchrun.is_follower():
        print(
            msgspec.json.encode(summary, enc_hook=lambda value: value.tolist()).decode()
            if json
            else _described(summary, simulated=backend == "inline")
        )
    return result.summary


def _described(summary: dict[str, Any], simulated: bool) -> str:
    start = f"after {summary['startup_seconds']:.3g} to start"
    calls, staleness, bound = summary["calls"], summary["staleness"], summary["bound"]
    lines = {
        name: f"{summary[name]:.6g}" for name in ("loss", "accuracy", "gap") if summary[name] is not None
    }
    lines |= {
        "lower bound": bound and f"{bound['value']:.6g} ({bound['source']})",
        "calls": f"{calls['f']:,} of f" + (f", {calls['h']:,} of h" if calls["h"] else ""),
        "graph": f"depth {summary['depth']:,}, size {summary['size']:,}, {summary['steps']:,} steps",
        "updates": f"{summary['updates']:,}",
        "staleness": f"{staleness['mean']:.3g} on average, {staleness['max']} at most",
        "dropped": summary["dropped"],
        "seconds": f"{summary['seconds']:.3g}, {'simulated' if simulated else start}",
        "stopped by": summary["stopped"],
        "lost workers": summary["faults"]["lost_workers"],
        "digest": summary["digest"],
        "folder": summary["folder"],
    }
    return "\n".join(f"{name:<13}{printable(text)}" for name, text in lines.items() if text)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """For the user's own prints, here and in workers."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
