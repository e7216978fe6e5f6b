"""`lagrad.resume` and `lagrad.replay`: a recorded run, continued or repeated."""

import functools
import os
import time
from pathlib import Path
from typing import Any

from lagrad.algos import Algorithm
from lagrad.errors import BadInput
from lagrad.launch import catalog, origins, torchrun
from lagrad.launch.checked import Launch
from lagrad.launch.finished import ENDINGS
from lagrad.launch.prepare import prepare
from lagrad.launch.result import Result
from lagrad.launch.run import execute
from lagrad.launch.sessions import Origin
from lagrad.problems import Problem
from lagrad.records import Record, Settings
from lagrad.runtime.replay import Recorded
from lagrad.schedulers import Scheduler


def resume(
    folder: str | Path,
    problem: Problem | str | None = None,
    algorithm: Algorithm | str | None = None,
    scheduler: Scheduler | str | None = None,
    **options: Any,
) -> Result:
    """Go on from the last whole checkpoint in `folder`. An imposed schedule ends with the same bits.

    A problem, algorithm or scheduler that was made in Python must be given again, and be the same.
    `options` replace the recorded ones: more `steps` extend a run, and `workers` or `backend` may change.
    A run that has finished is returned as it is, unless `options` give it another ending.
    """
    began, record = time.monotonic(), Record(folder)
    if "out" in options:
        raise BadInput("a resumed run goes on in its own folder: leave out `out`")
    changes = {"out": folder, "scheduler": scheduler, **options, "resume": True}
    launch = rebuild(record.settings, problem, algorithm, changes)
    launch.options.check_ending()
    # The folder does not hold the callback, so any ending that is named takes its place.
    by_callback = (record.summary or {}).get("stopped") == "callback"
    named = any(options.get(name) is not None for name in ("steps", "callback", *ENDINGS))
    return execute(launch, began, goes_on=by_callback and named)


def replay(
    folder: str | Path,
    problem: Problem | str | None = None,
    algorithm: Algorithm | str | None = None,
    scheduler: Scheduler | str | None = None,
    **options: Any,
) -> Result:
    """Repeat the grants and releases that `folder` recorded, to the same digest, on any number of workers.

    The recorded order stands in for the injected delays, so a replay does not wait for them. If the
    digest differs, a warning says so, and `summary["replay"]["distance"]` is that to the recorded model.
    """
    began, record = time.monotonic(), Record(folder)
    recorded, settings = Recorded(record), record.settings
    if changed := sorted({"steps", "callback", "resume", *ENDINGS} & options.keys()):
        raise BadInput(f"a replay ends where its run did: leave out {changed[0]}")
    alone = dict.fromkeys([*ENDINGS, "inject", "workers", "listen", "local_workers", "machines", "name"])
    changes = {**alone, "checkpoint_seconds": 0, "scheduler": scheduler, **options}
    launch = rebuild(settings, problem, algorithm, changes)
    origins.check_same(launch, record)
    program = functools.partial(recorded.program, launch.plan.setting.scheduler)
    origin = Origin(origins.recorded_start(launch, record), program=program, replayed=record)
    return execute(launch, began, origin=origin)


def rebuild(
    settings: Settings,
    problem: Problem | str | None,
    algorithm: Algorithm | str | None,
    changes: dict[str, Any],
) -> Launch:
    """The launch that `settings` record, with some options changed."""
    problem = problem or settings.problem_spec
    if problem is None:
        raise BadInput("the run's problem was made in Python: give it again, as an object or as FILE.py:NAME")
    if algorithm is None:
        try:
            algorithm = catalog.algorithm(settings.algorithm_spec or settings.algorithm)
        except BadInput as error:
            raise BadInput(f"the run's algorithm was made in Python, so give it again ({error})") from None
    names = ("name", "steps", "seed", "backend", "workers", "threads", "device", "inject", "compress")
    recorded = {name: getattr(settings, name) for name in names} | settings.options
    if changes.get("backend", settings.backend) != settings.backend:
        recorded |= dict.fromkeys(["workers", "listen", "local_workers", "machines"])
    if "connect" in changes or torchrun.Ranks.here() or {"LAGRAD_LISTEN", "LAGRAD_CONNECT"} & set(os.environ):
        recorded |= dict.fromkeys(["listen", "local_workers", "machines"])  # these were the first host's
    try:
        scheduler = changes.pop("scheduler", None) or catalog.scheduler(settings.schedule)
    except BadInput as error:
        raise BadInput(f"the run's scheduler was made in Python, so give it again ({error})") from None
    return prepare(problem, algorithm, scheduler, settings, **recorded | changes)
