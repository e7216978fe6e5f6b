"""The whole state of a run as one packed tree, and a coordinator made from it."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import msgspec
import torch

from lagrad import algos
from lagrad.algos.base import State
from lagrad.records import Entry
from lagrad.runtime.ledger import Grant, Ledger
from lagrad.runtime.loop import Coordinator
from lagrad.runtime.step import Step
from lagrad.runtime.transport import Arrival, Simulation, Transport
from lagrad.workers.runner import Plan
from lagrad.workers.task import Tensors
from lagrad.workers.tree import Packed, for_any_device, pack, saved_part, unpack


def first(plan: Plan, start: Packed, device: torch.device) -> dict[str, Any]:
    """The tree of a run that is yet to begin at the point `x` of `start`."""
    state = State(x=unpack(start, copy=False)["x"].to(device, copy=True), setting=plan.setting)
    plan.algorithm.start(state)
    return {
        "state": vars(state),
        "buffers": {},  # workers have the first ones
        "ledger": {},
        "unreleased": {},
        "ready": [],
        "memories": {},
    }


def capture(coordinator: Coordinator, notes: dict[str, Any]) -> Packed:
    """If any real machine has state, every task must have arrived: a running one is changing that state."""
    transport = coordinator.transport
    simulation: Simulation = {}
    if transport.simulated:
        simulation = {**transport.simulation(), "origin": coordinator.origin}
    done = simulation.get("arrivals", ())
    return pack(
        {
            "state": saved_part(coordinator.state),
            "buffers": coordinator.buffers,
            "ledger": msgspec.to_builtins(coordinator.ledger),
            "unreleased": {number: _step_tree(step, done) for number, step in coordinator.unreleased.items()},
            "ready": list(coordinator.ready),
            "memories": transport.memories() if coordinator.ledger.remembers or simulation else {},
            "simulation": simulation,
            **notes,
        }
    )


def opened(checkpoint: Packed, device: torch.device) -> dict[str, Any]:
    """The tree of a checkpoint, for a coordinator on `device`, whichever device wrote it."""
    tree: dict[str, Any] = unpack(checkpoint, device)
    memories = {machine: Packed(*memory) for machine, memory in tree["memories"].items()}
    if unpack(outline(checkpoint), torch.device("meta"))["state"]["x"].is_cpu:
        memories = {machine: for_any_device(memory) for machine, memory in memories.items()}
        if device.type != "cpu":
            for holder, name in [(tree, "state"), *((step, "mean") for step in tree["unreleased"].values())]:
                holder[name] = unpack(for_any_device(pack(holder[name])), device)
    return tree | {"memories": memories}


def outline(checkpoint: Packed) -> Packed:
    """The same tree with empty tensors, which is cheap to unpack."""
    return Packed(checkpoint.skeleton, dict.fromkeys(checkpoint.tensors, torch.empty(0)))


def revive(
    tree: dict[str, Any], plan: Plan, transport: Transport, trace: Callable[[Entry], None], free: bool
) -> Coordinator:
    """A coordinator that stands where `tree` was captured, with its running tasks under way again."""
    transport.restore(tree["memories"])
    state = State(**{**tree["state"], "setting": plan.setting})
    ledger = msgspec.convert(tree["ledger"] | {"free": free}, Ledger)
    coordinator = Coordinator(plan, transport, state, tree["buffers"], ledger, trace)
    if type(plan.algorithm) in algos.BUILTIN:
        state._successor = coordinator.handouts.successor
    coordinator.ready.extend(tree["ready"])
    for number, saved in tree["unreleased"].items():
        step = coordinator.unreleased[number] = Step()
        step.folded = saved["folded"]
        vars(step.mean).update(saved["mean"])
        for fields, tensors in saved["grants"]:
            grant = msgspec.convert(fields, Grant)
            grant.tensors = tensors
            step.grants.append(grant)
            if grant.running:
                coordinator.running[grant.job.task] = grant
            # No time passes between the capture and now, but the clock restarts at the last release.
            coordinator.origin = min(coordinator.origin, transport.now() - grant.entry.arrived)
    _restart_tasks(coordinator, tree.get("simulation", {}))
    return coordinator


def _restart_tasks(coordinator: Coordinator, simulation: Simulation) -> None:
    """A simulated task that was done has changed its machine's state, so it must not run again."""
    transport = coordinator.transport
    done = {task: Arrival.from_state_dict(state) for task, state in simulation.get("arrivals", {}).items()}
    running = coordinator.running.items()
    unsent = {task: (grant.job, grant.tensors or {}) for task, grant in running if task not in done}
    if simulation and transport.take_up(simulation | {"arrivals": done}, unsent):
        coordinator.origin = simulation["origin"]
        return
    for task in sorted(done):
        coordinator.take_in(replace(done[task], finished=transport.now()))
    for job, tensors in unsent.values():
        transport.submit(job, tensors)


def _step_tree(step: Step, done: Container[int]) -> dict[str, Any]:
    def grant_tree(grant: Grant) -> tuple[Any, Tensors | None]:
        fields = msgspec.to_builtins(msgspec.structs.replace(grant, tensors=None))
        return fields, None if grant.job.task in done else grant.tensors

    return {"folded": step.folded, "mean": vars(step.mean), "grants": list(map(grant_tree, step.grants))}
