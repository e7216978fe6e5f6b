"""From a run's options to the session that carries them out."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

from lagrad import specs
from lagrad.errors import BadInput, printable
from lagrad.launch.backends import Backend
from lagrad.launch.checked import Launch
from lagrad.launch.options import Options
from lagrad.launch.process_state import signals_to
from lagrad.records import Record
from lagrad.runtime.evaluation import Evaluator, Snapshot
from lagrad.runtime.journal import Journal
from lagrad.runtime.ledger import Ledger
from lagrad.runtime.links import Injected
from lagrad.runtime.loop import Coordinator
from lagrad.runtime.monitor import Goal, Monitor
from lagrad.runtime.session import Limits, Session
from lagrad.schedulers import Program, Slot
from lagrad.workers.tree import Packed, unpack

EVALUATIONS = 50  # in a run of known length, by default
CALLS_BETWEEN_EVALUATIONS = 100  # otherwise


class Origin(NamedTuple):
    start: Packed  # the point `x` and the `buffers`
    checkpoint: Packed | None = None
    program: Callable[[int, int, Sequence[Slot]], Program] | None = None  # in place of the scheduler's
    replayed: Record | None = None  # the run whose output this one should have


def new_session(
    launch: Launch, backend: Backend, journal: Journal, origin: Origin, device: torch.device, stack: ExitStack
) -> Session:
    options, plan = launch.options, launch.plan
    evaluator = Evaluator(plan, device, threaded=not backend.oracle_here)
    stack.callback(evaluator.close)
    goal, every = _goal(options), options.eval_every
    if every is None:
        every = steps_between_evaluations(launch) if goal or journal.folder else 0
    if every and options.targets:  # a refusal must come before the first release changes the folder
        first = evaluator.evaluate(Snapshot(unpack(origin.start)["x"], {}, {}))
        if not first.error:
            _meets_target(options, first.row)
    monitor = Monitor(evaluator, journal, every, goal, optional=options.eval_every is None and goal is None)
    return Session(
        plan,
        Injected.around(backend.transport, plan.injector),
        journal,
        monitor,
        limits_of(options),
        device,
        origin.start,
        origin.program or plan.setting.scheduler.program,
        progress=_progress_bar(launch, monitor, stack) if options.progress else None,
        fallback=origin.checkpoint,
    )


def steps_between_evaluations(launch: Launch) -> int:
    """The default of `eval_every`."""
    options, batch = launch.options, launch.plan.setting.scheduler.batch
    steps = options.steps or (options.max_calls or EVALUATIONS * CALLS_BETWEEN_EVALUATIONS) // batch
    return max(steps // EVALUATIONS, 1)


def limits_of(options: Options) -> Limits:
    return Limits(
        options.steps or math.inf,
        options.max_calls or math.inf,
        options.max_seconds or math.inf,
        options.checkpoint_seconds or math.inf,
        keeps=bool(options.out and options.checkpoint_seconds),
    )


def supervised(session: Session) -> Coordinator:
    """Run the session, so that a signal leaves a checkpoint."""
    with signals_to(lambda number: setattr(session, "signal", number)):
        return session.run()


def _goal(options: Options) -> Goal | None:
    def goal(row: dict[str, Any]) -> str | None:
        stop = options.callback(row) if options.callback else None
        return "target" if _meets_target(options, row) else "callback" if _is_true(stop) else None

    return goal if options.targets or options.callback else None


def _meets_target(options: Options, row: dict[str, Any]) -> bool:
    """Raises `BadInput` for a target whose metric the row lacks."""
    for metric in options.targets:
        if row[metric] is None:
            raise BadInput(f"target_{metric} cannot be met: this problem reports no {metric}")
    targets = options.targets.items()
    return any(row[name] >= level if name == "accuracy" else row[name] <= level for name, level in targets)


def _is_true(answer: Any) -> bool:
    """Only a truth value stops a run, not the count that a logging call happens to return."""
    return (answer.item() if isinstance(answer, np.bool_ | torch.Tensor) else answer) is True


def _progress_bar(launch: Launch, monitor: Monitor, stack: ExitStack) -> Callable[[Ledger], None]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    name, note = TextColumn("{task.description:<18}", markup=False), TextColumn("{task.fields[note]}")
    columns = (name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), note)
    bar = stack.enter_context(
        Progress(*columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False)
    )
    title = launch.options.name or specs.name_of(type(launch.plan.algorithm))
    task = bar.add_task(printable(title), total=launch.options.steps, note="")

    def show(ledger: Ledger) -> None:
        row = monitor.rows[-1] if monitor.rows else {}
        known = [
            f"{metric} {row[metric]:.4g}" for metric in ("loss", "accuracy") if row.get(metric) is not None
        ]
        bar.update(task, completed=ledger.steps, note="  ".join(known), refresh=True)

    return show
