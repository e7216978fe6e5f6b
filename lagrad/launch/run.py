"""`lagrad.run`."""

import inspect
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, ParamSpec, Protocol

from lagrad.algos import Algorithm
from lagrad.errors import BadInput, Diverged, Interrupted, RunFailed
from lagrad.launch import allreduce, backends, hosting, origins, torchrun
from lagrad.launch.backends import Backend
from lagrad.launch.checked import Launch
from lagrad.launch.finished import beyond_weights, compare_replay, is_finished, recorded_result
from lagrad.launch.options import Options
from lagrad.launch.prepare import prepare
from lagrad.launch.probing import with_probe
from lagrad.launch.process_state import borrowed
from lagrad.launch.result import Result, summarise
from lagrad.launch.sessions import Origin, new_session, supervised
from lagrad.problems import Problem
from lagrad.records import Record
from lagrad.runtime.journal import Folder, Journal, logger
from lagrad.runtime.session import Session
from lagrad.schedulers import Scheduler
from lagrad.workers.tree import pack, unpack

P = ParamSpec("P")


class _Run(Protocol[P]):
    def __call__(
        self,
        problem: Problem | str,
        algorithm: Algorithm | str,
        scheduler: Scheduler | str,
        *_: P.args,
        **options: P.kwargs,
    ) -> Result: ...


def _taking(options: Callable[P, object]) -> Callable[[Callable[..., Result]], _Run[P]]:
    """Show the keywords of `options` in place of `**options`, to type checkers, editors and `help`."""

    def declare(function: Callable[..., Result]) -> _Run[P]:
        signature = inspect.signature(function)
        *pieces, _ = signature.parameters.values()
        parameters = [*pieces, *inspect.signature(options).parameters.values()]
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return function

    return declare


@_taking(Options)
def run(
    problem: Problem | str, algorithm: Algorithm | str, scheduler: Scheduler | str, **options: Any
) -> Result:
    """Minimise `problem` with `algorithm`, on worker processes, under the graph of `scheduler`.

    Each of the three may be an object or a spec. `lagrad run --help` explains every option:

    - when to stop: `steps`, `max_calls`, `max_seconds`, `target_loss`, `target_accuracy`, `target_gap`,
      or a `callback` that sees the metrics every `eval_every` steps;
    - where: `workers`, `backend`, `device`, `threads`, and `listen` for workers on other hosts;
    - what else: `seed`, `inject`, `compress`, `out` for a run folder, `resume`, `progress`.

    An imposed schedule gives the same bits for any number of workers, any delay and any lost worker.
    Under torchrun every rank calls this and gets the result. It raises `BadInput` before any worker
    starts, `RunFailed` if the run cannot go on, and `Interrupted` after a signal.

    >>> result = run("echo:dim=2", "delayed-sgd:lr=0.1", "delay:tau=4", steps=100, backend="inline")
    >>> result.summary["depth"], result.summary["staleness"]["max"]
    (25, 3)
    """
    began = time.monotonic()
    Options.of(options).check_ending()
    return execute(prepare(problem, algorithm, scheduler, **options), began)


@torchrun.ending_with_agent()
def execute(launch: Launch, began: float, *, origin: Origin | None = None, goes_on: bool = False) -> Result:
    """Play this process's part in a run: a new one, one that starts from `origin`, or the rest of one.

    A run that has finished is returned as its folder has it, unless it has a new ending or `goes_on`.
    """
    options = launch.options
    if torchrun.is_follower() and options.backend == "inline":
        launch = replace(launch, options=replace(options, out=None, progress=False))
    elif torchrun.is_follower() or options.connect:
        packed = allreduce.follow(launch, origin) if launch.collective else hosting.follow(launch)
        return Result(**unpack(packed), folder=None, problem=launch.plan.problem)

    device, out = launch.coordinator_device, launch.options.out
    with borrowed(options.threads, device), ExitStack() as stack:
        journal, record = Journal(), None if out is None else origins.recorded_run(launch, Path(out))
        origin = Origin(origins.recorded_start(launch, record)) if record else origin or origins.fresh(launch)
        earlier = record or origin.replayed
        expected = (earlier.settings.probe, f"the run in {earlier.folder}") if earlier else ()
        launch = with_probe(launch, origin.start, *expected)
        if record and not goes_on and is_finished(launch, record):
            result = recorded_result(record, launch.plan.problem, launch.plan.probe.start.buffers)
            return _handed_out(launch, result, origin, stack)
        if out is not None:
            journal, origin = origins.open_folder(launch, Path(out), origin)
            stack.enter_context(closing(journal))
        try:
            with _backend(launch, journal, origin) as backend:
                session = new_session(launch, backend, journal, origin, device, stack)
                result = finish(launch, session, began, origin.replayed)
                _share(result, backend)
        except BadInput:
            journal.withdraw()
            raise
        except RunFailed as error:
            journal.event("failed", cause=str(error))
            raise
        except OSError as error:
            if not isinstance(journal, Folder):
                raise
            raise RunFailed(f"{error}{_how_to_go_on(launch)}") from error
        except Interrupted as error:
            raise Interrupted(error.signal, f"{error}{_how_to_go_on(launch)}") from None
        return result


def _handed_out(launch: Launch, result: Result, origin: Origin, stack: ExitStack) -> Result:
    """Give a recorded result to the run's other hosts too, which are waiting to take part."""
    logger.info("lagrad: %s has finished, and stays as it is", result.folder)
    if launch.options.backend != "inline" and (torchrun.Ranks.here() or launch.options.listen):
        journal = Journal()
        with _backend(launch, journal, origin) as backend:
            if launch.collective:  # its ranks are in the loop, and leave it only together
                quiet = replace(launch, options=replace(launch.options, eval_every=0, progress=False))
                session = new_session(quiet, backend, journal, origin, launch.coordinator_device, stack)
                session.deadline = 0
                supervised(session)
            _share(result, backend)
    return result


def _share(result: Result, backend: Backend) -> None:
    if backend.has_followers:
        backend.result = pack({name: vars(result)[name] for name in ("x", "summary", "metrics", "buffers")})


def _how_to_go_on(launch: Launch) -> str:
    if launch.options.out is None:
        return ""
    command = (
        f"`lagrad resume {launch.options.out}`"
        if launch.plan.problem.spec
        else "the same call with resume=True"
    )
    return f"; {command} goes on from the last checkpoint"


def _backend(launch: Launch, journal: Journal, origin: Origin) -> AbstractContextManager[Backend]:
    if launch.collective:
        return allreduce.lead(launch, journal, origin)
    return (backends.inline if launch.options.backend == "inline" else backends.process)(launch, journal)


def finish(launch: Launch, session: Session, began: float, replayed: Record | None = None) -> Result:
    """Run the session, and keep its output in the folder and in the result, or in the error's `result`."""
    startup_seconds, journal = time.monotonic() - began, session.journal
    failure: RunFailed | None = None
    try:
        supervised(session)
    except Diverged as error:
        failure = error
    coordinator, monitor = session.coordinator, session.monitor
    for step in coordinator.unreleased.values():
        for grant in step.grants:
            journal.trace(coordinator.ledger.abandon(grant))
    output = monitor.final(coordinator, session.last_finite)
    if monitor.reached:
        failure = None  # whatever came after the output does not count against it
    if session.progress:
        session.progress(coordinator.ledger)

    stopped = "diverged" if failure else "failed" if session.failure else monitor.reason or session.stopped
    summary = summarise(launch, session, output, stopped or "steps", startup_seconds)
    if output.begun not in (None, output.row["step"]):
        summary["output"]["begun"] = output.begun
    buffers = {
        name: buffer.cpu().clone()
        for name, buffer in (launch.plan.probe.start.buffers | output.buffers).items()
    }
    result = Result(output.x.cpu(), summary, monitor.rows, journal.folder, buffers, launch.plan.problem)
    if replayed:
        compare_replay(replayed, result)
    summary["wall_seconds"] = time.monotonic() - began
    for warning in summary["warnings"]:
        journal.event("warning", warning)
    if journal.folder:
        weights = result.weights()
        journal.conclude(summary, weights, beyond_weights(result, weights, output.buffers))
    if session.signal:  # it came too late to stop the loop
        raise session.interruption(session.signal)
    if failure := failure or session.failure:
        failure.result = result
        raise failure
    return result
