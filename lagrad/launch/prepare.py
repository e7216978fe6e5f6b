"""Check that the pieces of a run fit, and fill in what was left out. No process starts here."""

import os
from dataclasses import replace
from typing import Any

import torch

from lagrad import specs
from lagrad.algos import Algorithm, Setting
from lagrad.errors import BadInput
from lagrad.launch import catalog, defaults, torchrun
from lagrad.launch.checked import Launch, device_of
from lagrad.launch.memory import check_memory
from lagrad.launch.options import Options
from lagrad.launch.process_state import usable_cores
from lagrad.problems import Problem
from lagrad.problems.base import check_constants
from lagrad.records import Settings
from lagrad.runtime.addresses import tcp_endpoint
from lagrad.schedulers import Helpers, Scheduler
from lagrad.workers.inject import Injector
from lagrad.workers.runner import Plan

SLEEPING_WORKERS = 64
"""Workers that mostly sleep out injected delays need no core each, so this many may start by default."""
SLEEPING_WORKERS_A_GPU = 8
"""Each process takes a context of some hundred megabytes on its GPU, however little it computes."""

_NEEDS = {
    "prox": "a prox oracle",
    "repeat": "samples that can be used again",
    "helpers": "helpers: wrap it in problems.Auxiliary",
}


def prepare(
    problem: Problem | str,
    algorithm: Algorithm | str,
    scheduler: Scheduler | str,
    recorded: Settings | None = None,
    /,
    **given: Any,
) -> Launch:
    """Raises `BadInput` for whatever can be known to be wrong before the first call."""
    options = _with_environment(Options.of(given))
    if options.resume and options.out is None and not options.connect:
        raise BadInput("resume=True needs out, the folder that holds the checkpoints")
    algorithm, scheduler = catalog.algorithm(algorithm), catalog.scheduler(scheduler)
    injections = [catalog.injection(injection) for injection in options.inject]
    codec = None if options.compress is None else catalog.codec(options.compress)
    _check_schedule(algorithm, scheduler)
    problem = catalog.problem(problem)
    check_constants(problem.constants)
    _check_needs(problem, algorithm, scheduler)

    ranks = torchrun.Ranks.here()
    workers = options.workers or (1 if options.listen or options.connect else None)
    if ranks and options.backend != "inline":
        workers = ranks.size * (options.local_workers or 1)
    busy, sleeping = _default_workers(options)
    scheduler = scheduler.fitted(
        problem.parts if problem.sharded or isinstance(scheduler, Helpers) else None, workers or busy
    )
    _check_machines(problem, scheduler, options)
    injector = Injector(injections, options.seed, scheduler.machine_count)
    if options.backend == "inline":
        workers = min(workers or scheduler.machine_count, scheduler.machine_count)
    workers = workers or min(scheduler.width, sleeping if injector.slows else busy)

    layout = tuple(problem.layout())
    setting = Setting(scheduler, options.steps, options.seed, problem.constants, layout, problem.offers)
    fitted = defaults.fitted(algorithm, problem, setting, recorded or defaults.resumed_run(options))
    launch = Launch(
        Plan(problem, fitted, setting, injector, codec, options.threads), options, workers, algorithm
    )
    _check_backend(launch, ranks)
    check_memory(launch)
    return launch


def _default_workers(options: Options) -> tuple[int, int]:
    """How many workers this host has room for: if they compute, and if they mostly sleep."""
    cores = max(usable_cores() // options.threads, 1)
    if device_of(options.device, 0).type == "cpu":
        return cores, max(cores, SLEEPING_WORKERS)
    gpus = torch.cuda.device_count() if options.device == "cuda" else 1
    if options.backend == "nccl":
        return gpus, gpus
    return min(cores, gpus), min(gpus * SLEEPING_WORKERS_A_GPU, SLEEPING_WORKERS)


def _with_environment(options: Options) -> Options:
    found: dict[str, Any] = {"device": str(options.device)}
    if options.backend == "nccl" and found["device"].partition(":")[0] == "cpu":
        found["device"] = "cuda"
    if options.coordinator_device is not None:
        found["coordinator_device"] = str(options.coordinator_device)
    if options.backend == "process":
        names = [
            "machines",
            "local_workers",
            *([] if options.listen or options.connect else ["listen", "connect"]),
        ]
        for name in names:
            if getattr(options, name) is None and (text := os.environ.get(f"LAGRAD_{name.upper()}")):
                found[name] = int(text) if name == "local_workers" and text.isdigit() else text
    return replace(options, **found)


def _check_schedule(algorithm: Algorithm, scheduler: Scheduler) -> None:
    if not isinstance(scheduler, algorithm.schedules):
        fitting = " or ".join(map(specs.name_of, algorithm.schedules))
        name, schedule = specs.name_of(type(algorithm)), specs.name_of(type(scheduler))
        raise BadInput(f"{name} cannot run under the {schedule} schedule: use {fitting}")


def _check_needs(problem: Problem, algorithm: Algorithm, scheduler: Scheduler) -> None:
    needs = {*algorithm.needs, *(["helpers"] if isinstance(scheduler, Helpers) else [])}
    if missing := sorted(needs - problem.offers):
        raise BadInput(
            f"{specs.name_of(type(algorithm))} needs a problem with {_NEEDS.get(missing[0], missing[0])}"
        )


def _check_machines(problem: Problem, scheduler: Scheduler, options: Options) -> None:
    machines = scheduler.machine_count
    if problem.sharded and machines != problem.parts:
        raise BadInput(
            f"the problem has {problem.parts} shards, so the schedule needs as many machines, not {machines}"
        )
    if isinstance(scheduler, Helpers) and scheduler.helpers != problem.parts:
        raise BadInput(f"the problem has {problem.parts} helpers, not {scheduler.helpers}")
    if (last := max(options.held_machines() or [0])) >= machines:
        raise BadInput(f"this host cannot hold machine {last}: the machines are 0 to {machines - 1}")
    if options.target_gap is not None and problem.constants.optimum is None:
        raise BadInput("target_gap needs a problem whose optimum is known: use target_loss")


def _check_backend(launch: Launch, ranks: torchrun.Ranks | None) -> None:
    options, plan, scheduler = launch.options, launch.plan, launch.plan.setting.scheduler
    backend, address = options.backend, options.listen or options.connect
    device_of(options.coordinator_device or "cpu", 0)
    if address:
        tcp_endpoint(address)
        if backend != "process" or ranks:
            raise BadInput("listen and connect belong to the process back end, launched without torchrun")
    if backend == "inline" and options.coordinator_device not in (None, options.device):
        raise BadInput("the inline back end has one device: leave out coordinator_device")
    if not launch.collective:
        return
    refused = {
        f"the {specs.name_of(type(scheduler))} schedule": not scheduler.barrier
        or isinstance(scheduler, Helpers),
        "overlap": scheduler.lag > 1,
        "compression": plan.codec,
        "an injected link or crash": plan.injector.touches_messages,
        "coordinator_device": options.coordinator_device,
        "local_workers or machines": options.local_workers or options.machines,
    }
    for what, present in refused.items():
        if present:
            raise BadInput(f"the {backend} back end cannot run {what}: use the process back end")
    # torchrun's ranks may each name or see other GPUs, so they compare theirs when they meet.
    if backend == "nccl" and not ranks and launch.workers > _default_workers(options)[0]:
        raise BadInput(
            f"nccl needs a GPU for each of the {launch.workers} workers: use gloo where they share one"
        )
