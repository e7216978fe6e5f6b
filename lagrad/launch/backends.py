"""Set up a run's transport, and take it down again."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

import msgspec

from lagrad.errors import BadInput, RunFailed
from lagrad.launch.checked import Launch
from lagrad.launch.hosting import (
    as_tensors,
    contact_of,
    new_crew,
    patience_of,
    reserve_descriptors,
    start_workers,
)
from lagrad.launch.probing import reference
from lagrad.launch.process_state import usable_cores
from lagrad.launch.torchrun import Ranks
from lagrad.runtime.addresses import tcp_endpoint
from lagrad.runtime.dispatch import Dispatch
from lagrad.runtime.hub import Hub
from lagrad.runtime.inline import Inline
from lagrad.runtime.journal import Journal, logger
from lagrad.runtime.messages import Finish
from lagrad.runtime.pacing import Pacer
from lagrad.runtime.security import Keys
from lagrad.runtime.transport import Transport
from lagrad.runtime.waiting import OWN_CORE_SECONDS, SHARED_CORE_SECONDS
from lagrad.schedulers import Async
from lagrad.workers.pool import Pool
from lagrad.workers.tree import Packed

ALWAYS_SLEEP = "LAGRAD_ALWAYS_SLEEP"
"""Set, it keeps processes from spending a spare core on short waits."""

LATECOMER_SECONDS = 10
"""A listening run starts without the workers that it expects once none has joined for this long."""


@dataclass
class Backend:
    transport: Transport
    oracle_here: bool  # whether this process makes oracle calls
    has_followers: bool = False
    result: Packed | None = None  # set by the coordinator, for the followers


@contextmanager
def inline(launch: Launch, journal: Journal) -> Iterator[Backend]:
    yield Backend(Inline(launch.plan, launch.device(), launch.workers, journal.event), oracle_here=True)


@contextmanager
def process(launch: Launch, journal: Journal) -> Iterator[Backend]:
    options, ranks = launch.options, Ranks.here()
    size, machines = _local_share(launch, ranks)
    keys = Keys.load() if options.listen or (ranks and ranks.size > 1) else None
    reserve_descriptors(max(launch.workers, size), size * (ranks.local_size if ranks else 1))
    with ExitStack() as stack:
        crew = stack.enter_context(closing(new_crew(launch, size))) if size else None
        identity = launch.host_identity if keys else {}
        pool = Pool(pinned=launch.coordinator_device.type == "cuda")
        hub_awake, workers_awake = (0, 0) if keys else _awake_seconds(launch, size)
        hub = Hub(pool, identity, options.liveness_timeout, journal.event, hub_awake)
        hub.reference = reference(launch) if keys else None
        pacer = Pacer() if isinstance(launch.plan.setting.scheduler, Async) else None
        dispatch = Dispatch(hub, patience_of(options), journal.event, pacer)
        backend = Backend(dispatch, oracle_here=False, has_followers=keys is not None)
        try:
            local = hub.bind(f"ipc://{crew.directory}/hub") if crew else ""
            check_ranks = listen(launch, hub, keys, ranks, journal) if keys else lambda: None
            if crew:
                hub.crew = crew
                contact = contact_of(launch, local, None, identity, machines)
                start_workers(launch, crew, replace(contact, awake_seconds=workers_awake), 0)
            _await_workers(launch, dispatch, hub, check_ranks)
            yield backend
        except BaseException as error:
            hub.close(Finish(None, (str(error) or type(error).__name__).splitlines()[-1]), {})
            raise
        hub.close(Finish(None), as_tensors(backend.result) if backend.result else {})


def _awake_seconds(launch: Launch, workers: int) -> tuple[float, float]:
    """How long the coordinator, and a worker, may poll before it sleeps."""
    spare_cores = usable_cores() // launch.options.threads - workers
    if spare_cores < 0 or os.environ.get(ALWAYS_SLEEP):
        return 0, 0
    if spare_cores > 0:
        return OWN_CORE_SECONDS, OWN_CORE_SECONDS
    # An imposed schedule waits for one certain worker, which may need this very core.
    free = isinstance(launch.plan.setting.scheduler, Async)
    return SHARED_CORE_SECONDS if free else 0, OWN_CORE_SECONDS


def _local_share(launch: Launch, ranks: Ranks | None) -> tuple[int, list[int] | None]:
    """How many workers the coordinator's own host starts, and whose data they hold."""
    options, held = launch.options, launch.options.held_machines()
    if not options.listen and not ranks:
        return launch.workers, None
    shared = launch.shared_machines
    private = len(shared) < launch.plan.setting.scheduler.machine_count
    if private and (held or options.listen):  # a target's data may exist only here
        held = sorted({*shared, *(held or ())})
    if ranks:
        return options.local_workers or 1, held
    return int(bool(held)) if options.local_workers is None else options.local_workers, held


def listen(launch: Launch, hub: Hub, keys: Keys, ranks: Ranks | None, journal: Journal) -> Callable[[], None]:
    """Open the port. The function returned raises if a rank has given up on joining."""
    hub.description = msgspec.to_builtins(launch.settings())
    if ranks is None:
        endpoint = hub.bind(tcp_endpoint(launch.options.listen or ""), keys)
        journal.event("listening", address=endpoint.removeprefix("tcp://"))
        logger.info("lagrad: listening at %s", endpoint.removeprefix("tcp://"))
        return lambda: None
    endpoint = hub.bind(f"tcp://{ranks.master if ranks.one_host else '*'}:0", keys)
    store, _ = ranks.meet(endpoint.rpartition(":")[2], launch.options.wait_timeout)

    def check_ranks() -> None:
        if store.check(["refused"]):
            raise BadInput(store.get("refused").decode())

    return check_ranks


def _await_workers(launch: Launch, dispatch: Dispatch, hub: Hub, check_ranks: Callable[[], None]) -> None:
    """Also for the holders of all data, or a free run would spend its steps on those that came first."""
    options, local = launch.options, hub.crew.size if hub.crew else 0
    most, last_joined = 0, time.monotonic()
    # A host that was given workers without being asked for them still waits for the others.
    expected = launch.workers + (local if options.listen and options.local_workers is None else 0)

    def unheld() -> int | None:
        holdings = [peer.machines for peer in hub.workers.values()]
        if None in holdings:
            return None
        machines = set(range(launch.plan.setting.scheduler.machine_count))
        return min(machines.difference(*filter(None, holdings)), default=None)

    def enough(count: int) -> bool:
        nonlocal most, last_joined
        check_ranks()
        if count > most:
            most, last_joined = count, time.monotonic()
        impatient = bool(options.listen and count) and time.monotonic() > last_joined + LATECOMER_SECONDS
        return (count >= expected or impatient) and unheld() is None

    if dispatch.await_workers(enough, options.wait_timeout):
        return
    in_time = f"within wait_timeout ({options.wait_timeout:g} s)"
    if not hub.workers or unheld() is None:
        raise RunFailed(f"{most} of {expected} workers joined {in_time}")
    if options.on_lost_data == "fail":
        raise RunFailed(f"no worker with the data of machine {unheld()} joined {in_time}")
