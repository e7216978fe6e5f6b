"""The gloo and NCCL back ends: torchrun's ranks, or on one host a crew, all running the loop."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import torch.distributed as dist

from lagrad.errors import BadInput, RunFailed
from lagrad.launch.backends import Backend
from lagrad.launch.checked import Launch
from lagrad.launch.crew import Crew
from lagrad.launch.hosting import new_crew, patience_of
from lagrad.launch.probing import with_probe
from lagrad.launch.process_state import borrowed
from lagrad.launch.sessions import Origin, new_session, supervised
from lagrad.launch.torchrun import Ranks
from lagrad.problems.flags import TorchFlags
from lagrad.runtime.collective import Collective
from lagrad.runtime.group import Group
from lagrad.runtime.identity import difference
from lagrad.runtime.journal import Journal
from lagrad.runtime.nccl import NcclGroup
from lagrad.schedulers import Program
from lagrad.workers.tree import Packed, pack, unpack

_GROUPS = {"gloo": Group, "nccl": NcclGroup}


@contextmanager
def lead(launch: Launch, journal: Journal, origin: Origin) -> Iterator[Backend]:
    """Rank 0."""
    ranks = Ranks.here()
    with ExitStack() as stack:
        crew, last = None, stack.enter_context(ExitStack())
        if ranks:
            group = _torchrun_group(launch, ranks)
        else:
            crew = (
                stack.enter_context(closing(new_crew(launch, launch.workers - 1)))
                if launch.workers > 1
                else None
            )
            group = _local_group(launch, 0, _start_ranks(launch, crew) if crew else dist.HashStore())
        last.callback(group.close)  # it waits for an all-reduce under way, which the crew's end breaks off
        group.log = journal.event
        try:
            _compare(launch, group)
            group.send(pack(_folder_options(launch)))
            group.send(origin.start)
            if ranks:
                _compare_probes(launch, group, origin.start)
            _send_checkpoint(group, origin.checkpoint)
            for rank in range(group.size):
                journal.event("joined", worker=rank)
            backend = Backend(
                Collective(launch.plan, group), oracle_here=True, has_followers=ranks is not None
            )
            yield backend
        except RunFailed as error:
            raise _with_deaths(error, crew) from None
        if backend.result:
            group.send(backend.result)


def follow(launch: Launch, origin: Origin | None) -> Packed:
    """Another of torchrun's ranks."""
    ranks = Ranks.here()
    assert ranks is not None
    with closing(_torchrun_group(launch, ranks)) as group:
        try:
            _keep_step(launch, group, origin.program if origin else None)
        except RunFailed as error:  # rank 0 shows the whole traceback
            raise type(error)(str(error).splitlines()[-1]) from None
        result = group.receive(0)
        assert result is not None
        return result


@dataclass(frozen=True)
class _LocalRank:
    launch: Launch
    store_file: str
    flags: TorchFlags = field(default_factory=TorchFlags)

    def __call__(self, place: int) -> bool:
        self.flags.apply()
        store = dist.FileStore(self.store_file, -1)
        store.set(f"ready/{place}", "")
        with suppress(RunFailed, BadInput, KeyboardInterrupt):  # rank 0 has the same error, and shows it
            group = _local_group(self.launch, place + 1, store)
            _keep_step(self.launch, group)
            group.receive(0)  # nothing comes: it stays until it is ended, so that nobody takes it for lost
        return True


def _folder_options(launch: Launch) -> dict[str, Any]:
    """All ranks take part in a checkpoint, also where a script gives `out` to rank 0 alone."""
    options = launch.options
    return {"out": options.out and str(options.out), "checkpoint_seconds": options.checkpoint_seconds}


def _keep_step(launch: Launch, group: Group, program: Callable[..., Program] | None = None) -> None:
    _compare(launch, group)
    folder, start = group.receive(0), group.receive(0)
    assert folder is not None
    assert start is not None
    if Ranks.here():
        launch = _compare_probes(launch, group, start)
    origin = Origin(start, _receive_checkpoint(group), program)
    quiet = replace(launch, options=replace(launch.options, eval_every=0, progress=False, **unpack(folder)))
    with borrowed(launch.options.threads, group.device), ExitStack() as stack:
        backend = Backend(Collective(launch.plan, group), oracle_here=True)
        supervised(new_session(quiet, backend, Journal(), origin, group.device, stack))


def _send_checkpoint(group: Group, checkpoint: Packed | None) -> None:
    """Each rank gets the state of its own machines only, since that of all may not fit in its memory."""
    if checkpoint is None or group.size == 1:
        group.send(None)
        return
    tree = unpack(checkpoint, group.device)
    memories = {machine: Packed(*memory) for machine, memory in tree.pop("memories").items()}
    group.send(pack(tree))
    for rank in range(1, group.size):
        group.send(pack({m: memory for m, memory in memories.items() if group.rank_of(m) == rank}))


def _receive_checkpoint(group: Group) -> Packed | None:
    if (common := group.receive(0)) is None:
        return None
    [own] = filter(None, [group.receive(0, keep=rank == group.rank) for rank in range(1, group.size)])
    memories = {machine: Packed(*memory) for machine, memory in unpack(own).items()}
    return pack(unpack(common, group.device) | {"memories": memories})


def _start_ranks(launch: Launch, crew: Crew) -> dist.Store:
    file = str(crew.directory / "store")
    store = dist.FileStore(file, -1)
    # A callback stays here. The other ranks need only know that the run has an end.
    crew.start(
        _LocalRank(replace(launch, options=replace(launch.options, callback=None)), file), restart=False
    )
    while not store.check([f"ready/{place}" for place in range(crew.size)]):
        if deaths := crew.deaths():
            raise RunFailed(f"a worker (pid {deaths[0][0]}) did not start: {deaths[0][1]}")
        time.sleep(0.005)
    return store


def _local_group(launch: Launch, rank: int, store: dist.Store) -> Group:
    kind, patience = _GROUPS[launch.options.backend], patience_of(launch.options)
    return kind(store, rank, launch.workers, launch.device(rank), "127.0.0.1", patience)


def _torchrun_group(launch: Launch, ranks: Ranks) -> Group:
    options = launch.options
    store, _ = ranks.meet("", options.wait_timeout)
    device, address = launch.device(ranks.local_rank), ranks.own_address(store)
    return _GROUPS[options.backend](store, ranks.rank, ranks.size, device, address, patience_of(options))


def _compare(launch: Launch, group: Group) -> None:
    if Ranks.here() is None:
        return
    limits = {"steps": str(launch.options.steps), "max_calls": str(launch.options.max_calls)}
    facts = launch.host_identity
    shares = group.gather(msgspec.json.encode(limits | (launch.comparable(facts) if group.rank else facts)))
    first, *others = (msgspec.json.decode(share, type=dict[str, str]) for share in shares)
    for rank, other in enumerate(others, 1):
        if reason := difference(first, other, "rank 0", f"rank {rank}"):
            raise BadInput(reason)


def _compare_probes(launch: Launch, group: Group, start: Packed) -> Launch:
    """Hold every rank's problem to rank 0's. All refuse if one does."""
    readings = group.gather(msgspec.json.encode(launch.plan.probe.readings))[0]
    refusal = None
    try:
        if group.rank:
            launch = with_probe(launch, start, msgspec.json.decode(readings), "rank 0")
    except BadInput as error:
        refusal = f"rank {group.rank}: {error}"
    if refusals := list(filter(None, map(msgspec.json.decode, group.gather(msgspec.json.encode(refusal))))):
        raise BadInput(refusals[0])
    return launch


def _with_deaths(error: RunFailed, crew: Crew | None) -> RunFailed:
    if crew and "lost contact" in str(error):
        time.sleep(0.1)  # its exit status is a moment behind the broken connection
        if deaths := crew.deaths():
            return RunFailed(
                f"a worker (pid {deaths[0][0]}) was lost, {deaths[0][1]}: only the process back end recovers"
            )
    return error
