"""Refuse a run whose model and unreleased tasks cannot fit in memory, before any of it is taken.

Only what the run is sure to hold at once is counted, so that one which fits is never refused.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import torch

from lagrad import algos, specs
from lagrad.errors import BadInput
from lagrad.launch import torchrun
from lagrad.launch.checked import Launch
from lagrad.launch.memory_limits import room
from lagrad.problems.base import Parameter
from lagrad.problems.echo import Echo
from lagrad.schedulers import Async, Delay, Release, Slot
from lagrad.schedulers.base import MAX_MACHINES
from lagrad.workers import compress
from lagrad.workers.inject import Hardware

OWN_COPIES = 3  # the starting point, the algorithm's point and the output
_WIDEST_NUMBER = 16  # bytes
_MOST_EVENTS = 8 * MAX_MACHINES


def check_memory(launch: Launch) -> None:
    """Raise `BadInput` if the run needs more memory than this process may have."""
    plan, (free, limit) = launch.plan, room()
    scheduler, parameters = plan.setting.scheduler, sum(math.prod(each.shape) for each in plan.setting.layout)
    most_tasks = scheduler.machine_count * (scheduler.lag if scheduler.barrier else 1)
    if (OWN_COPIES + 2 * most_tasks) * parameters * _WIDEST_NUMBER <= free:
        return  # as for nearly every run
    dtype = plan.problem.dtype if isinstance(plan.problem, Echo) else plan.problem.initial().dtype
    size, follows = parameters * dtype.itemsize, launch.options.connect or torchrun.is_follower()
    if follows or launch.coordinator_device.type != "cpu":
        own, counts = size, iter([0])
    else:
        own, counts = size * OWN_COPIES, chain([0], _task_copies(launch, size))
    share = 1 if plan.codec is None else 0.5 if type(plan.codec) in compress.BUILTIN else 0
    copies = next((count for count in counts if own + count * share * size > free), None)
    if copies is None:
        return
    if copies <= 1:
        raise BadInput(
            f"a run on {parameters:,} parameters needs at least {_spelled(own + copies * share * size)} of "
            f"memory, and {limit} leaves {_spelled(free)}: use a smaller model, or allow more memory"
        )
    raise BadInput(
        f"the unreleased tasks of {specs.describe(scheduler)[:60]} need {copies:,} or more copies of the "
        f"model at {_spelled(share * size)} each, and {limit} leaves {_spelled(free)} of memory: "
        "use a smaller tau, fewer machines or a smaller model"
    )


def _task_copies(launch: Launch, size: int) -> Iterator[int]:
    """Yield after each grant how many vectors the unreleased tasks are sure to hold.

    The inline back end runs a task at once, so each holds its result. Workers take theirs in turn, and
    until then all the tasks between two updates share one point.
    """
    algorithm, scheduler, options = launch.plan.algorithm, launch.plan.setting.scheduler, launch.options
    built_in, asks_always = type(algorithm) in algos.BUILTIN, type(algorithm).ask is algos.Algorithm.ask
    if not (built_in or (asks_always and type(algorithm).work.__module__.startswith(algos.__name__))):
        return  # it may leave any slot idle, and its results may be of any size
    is_busy = None if asks_always else _rehearsal(launch)
    # Other built-ins may hold or drop a result and keep their point. A user's own gets a new snapshot.
    moves = not built_in or type(algorithm) in (algos.DelayedSGD, algos.DelayAdaptiveSGD)
    # Where simulated tasks arrive in the order of their release, each keeps its point until then too.
    steady = isinstance(scheduler, Async) or (isinstance(scheduler, Delay) and len(scheduler.delays) == 1)
    in_order = (
        steady and not (options.inject or options.compress) and launch.workers == scheduler.machine_count
    )

    unreleased: dict[int, list[int]] = {}  # by step, the number of each task's point
    readers: Counter[int] = Counter()
    point = tasks = 0
    for event in _sure_events(launch, size):
        if isinstance(event, Slot):
            if is_busy is None or is_busy(event):
                unreleased.setdefault(event.step, []).append(point)
                readers[point] += 1
                tasks += 1
                yield tasks + in_order * (len(readers) - 1) if options.backend == "inline" else len(readers)
        elif is_busy or options.targets:
            return  # what follows depends on the results
        else:
            for read in unreleased.pop(event):
                readers[read] -= 1
                if not readers[read]:
                    del readers[read]
                tasks -= 1
            point += moves


def _sure_events(launch: Launch, size: int) -> Iterator[Slot | int]:
    """Yield the grants, and the numbers of the released steps, until the run may end or repeats itself."""
    setting, options = launch.plan.setting, launch.options
    steps = min(options.steps or math.inf, _steps_in_time(launch, size), 2 * setting.scheduler.lag)
    if options.callback or not (options.steps or options.max_calls or options.max_seconds or options.targets):
        steps = 1
    program, calls, released = setting.scheduler.program(setting.seed, 0, ()), 0, None
    unreleased: OrderedDict[int, None] = OrderedDict()
    for _ in range(_MOST_EVENTS):
        try:
            event = program.send(released)  # type: ignore[arg-type]
        except StopIteration:
            return
        if isinstance(event, Release):
            released = next(iter(unreleased), 0) if event.step is None else event.step
            if released in unreleased:
                del unreleased[released]
                yield released
        elif event.step in unreleased or (event.step < steps and calls < (options.max_calls or math.inf)):
            unreleased[event.step] = None
            calls += event.k
            yield event
        else:
            return


def _steps_in_time(launch: Launch, size: int) -> float:
    """Return how many steps are sure to be granted within `max_seconds`."""
    scheduler, seconds = launch.plan.setting.scheduler, launch.options.max_seconds
    if seconds is None:
        return math.inf
    if launch.options.backend != "inline" or not isinstance(scheduler, Async | Delay):
        return 1
    # Until the simulator first waits for a result, its clock moves only by the coordinator's own time.
    hardware = (launch.plan.injector.of(Hardware) or [Hardware()])[-1]
    grant = hardware.coordinator_ms / 1e3 + 2 * size / (hardware.coordinator_gbps * 1e9)
    unhindered = min(scheduler.delays) if isinstance(scheduler, Delay) else scheduler.width
    return max(min(seconds / grant, unhindered), 1)


def _rehearsal(launch: Launch) -> Callable[[Slot], bool]:
    """Start a built-in algorithm on a single number, to ask it which of the first slots it would use."""
    algorithm, setting = launch.plan.algorithm, launch.plan.setting
    state = algos.State(x=torch.zeros(1), setting=replace(setting, layout=(Parameter("x", 0, (1,), (1,)),)))
    algorithm.start(state)
    return lambda slot: algorithm.ask(state, slot) is not None


def _spelled(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{max(size, 0) / 2**20:,.2f} MiB"
