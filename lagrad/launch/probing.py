"""Probe a run's problem at its first point, and hold it to the run's own readings there."""

from typing import Any

import msgspec

from lagrad.errors import BadInput
from lagrad.launch.checked import Launch
from lagrad.launch.process_state import borrowed
from lagrad.launch.torchrun import Ranks
from lagrad.problems.buffers import COUNTER
from lagrad.problems.probe.calls import Readings
from lagrad.problems.probe.replica import Address
from lagrad.problems.probe.trial import probed
from lagrad.schedulers import Helpers
from lagrad.workers.tree import Packed, pack, unpack

IF_MEANT = "If the change is meant, pass accept_changes=True (--accept-changes)"


def with_probe(
    launch: Launch, start: Packed, expected: dict[str, Any] | None = None, other: str = ""
) -> Launch:
    """The launch with the probe's findings in its plan.

    Raises `BadInput` if they differ from the `expected` readings, which are those of `other`.
    """
    plan, options, ranks = launch.plan, launch.options, Ranks.here()
    point, device = unpack(start, copy=False), launch.device(ranks.local_rank if ranks else 0)
    try:
        readings = None if options.accept_changes else msgspec.convert(expected, Readings | None)
    except msgspec.ValidationError as error:
        raise BadInput(f"the probe of {other} cannot be read: {error}") from None
    with borrowed(options.threads, device):
        probe, difference = probed(
            plan.problem,
            _shared_addresses(launch) if launch.has_target else [],
            device,
            point["x"],
            point["buffers"],
            options.seed,
            evaluates=launch.has_target,
            expected=readings,
        )
    if difference:
        raise BadInput(
            f"this problem has another model, loss or data than {other}: "
            f"at the run's first point {difference}. {IF_MEANT}"
        )
    return launch.with_probe(probe)


def reference(launch: Launch) -> Packed:
    """What the coordinator sends to a host that joins: the first point, and what the probe read there."""
    probe = launch.plan.probe
    buffers = {name: values for name, values in probe.start.buffers.items() if not name.endswith(COUNTER)}
    tree = {"x": probe.start.x, "buffers": buffers, "readings": msgspec.to_builtins(probe.readings)}
    return pack(tree, copy=lambda tensor: tensor)


def joining(launch: Launch, reference: Packed) -> Launch:
    """The launch of a host that joins, once its problem has been found to be the coordinator's."""
    return with_probe(launch, reference, unpack(reference, copy=False)["readings"], "the coordinator")


def _shared_addresses(launch: Launch) -> list[Address]:
    problem, scheduler = launch.plan.problem, launch.plan.setting.scheduler
    if isinstance(scheduler, Helpers):
        addresses = [(scheduler.target, "f"), *((helper, "h") for helper in range(scheduler.target))]
    else:
        addresses = [(machine, "f") for machine in range(scheduler.machine_count if problem.sharded else 1)]
    return [address for address in addresses if not problem.is_private(*address)]
