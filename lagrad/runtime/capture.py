"""The whole state of a run as one packed tree, and a coordinator made from it."""

from collections.abc import Callable
from typing import Any

import msgspec
import torch

from lagrad import algos
from lagrad.algos.base import State
from lagrad.records import Entry
from lagrad.runtime.ledger import Grant, Ledger
from lagrad.runtime.loop import Coordinator
from lagrad.runtime.step import Step
from lagrad.runtime.transport import Transport
from lagrad.workers.runner import Plan
from lagrad.workers.task import Tensors
from lagrad.workers.tree import Packed, pack, saved_part, unpack


def first(plan: Plan, start: Packed, device: torch.device) -> dict[str, Any]:
    """The tree of a run that is yet to begin at `start`: the point `x` and the `buffers`."""
    tree = unpack(start, device)
    state = State(x=tree["x"].to(device), setting=plan.setting)
    plan.algorithm.start(state)
    return {
        "state": vars(state),
        "buffers": tree["buffers"],
        "ledger": msgspec.structs.asdict(Ledger()),
        "unreleased": {},
        "ready": [],
        "memories": {},
    }


def capture(coordinator: Coordinator, notes: dict[str, Any]) -> Packed:
    """If any machine has state, every task must have arrived: a running one is changing that state."""
    memories = coordinator.transport.memories() if coordinator.ledger.remembers else {}
    return pack(
        {
            "state": saved_part(coordinator.state),
            "buffers": coordinator.buffers,
            "ledger": msgspec.structs.asdict(coordinator.ledger),
            "unreleased": {number: _step_tree(step) for number, step in coordinator.unreleased.items()},
            "ready": list(coordinator.ready),
            "memories": memories,
            **notes,
        }
    )


def revive(
    tree: dict[str, Any], plan: Plan, transport: Transport, trace: Callable[[Entry], None]
) -> Coordinator:
    """A coordinator that stands where `tree` was captured, with its running tasks under way again."""
    transport.restore({machine: Packed(*memory) for machine, memory in tree["memories"].items()})
    state = State(**{**tree["state"], "setting": plan.setting})
    coordinator = Coordinator(plan, transport, state, tree["buffers"], Ledger(**tree["ledger"]), trace)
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
                coordinator.submit(grant, tensors)
            # No time passes between the capture and now, but the clock restarts at the last release.
            coordinator.origin = min(coordinator.origin, transport.now() - grant.entry.arrived)
    return coordinator


def _step_tree(step: Step) -> dict[str, Any]:
    def grant_tree(grant: Grant) -> tuple[Any, Tensors | None]:
        return msgspec.to_builtins(msgspec.structs.replace(grant, tensors=None)), grant.tensors

    return {"folded": step.folded, "mean": vars(step.mean), "grants": list(map(grant_tree, step.grants))}
