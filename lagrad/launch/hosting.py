"""A host's share of a run on the process back end: its workers, and a follower's wait for the result."""

import os
import resource
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace

import msgspec
import torch

from lagrad.algos import LocalMethod
from lagrad.errors import BadInput, Interrupted, RunFailed
from lagrad.launch.checked import Launch
from lagrad.launch.crew import Crew, warm
from lagrad.launch.options import Options
from lagrad.launch.probing import joining
from lagrad.launch.process_state import allow_descriptors, signals_to
from lagrad.launch.torchrun import Ranks
from lagrad.problems.flags import TorchFlags
from lagrad.records import FORMAT, Settings
from lagrad.runtime.addresses import tcp_endpoint
from lagrad.runtime.journal import logger
from lagrad.runtime.messages import Description, Evict, Failure, Finish, Message, Question, Reference
from lagrad.runtime.security import Keys
from lagrad.runtime.serve import serve
from lagrad.runtime.session import SIGNAL_GRACE_SECONDS
from lagrad.runtime.storage import bytes_of
from lagrad.runtime.transport import Patience
from lagrad.runtime.uplink import Contact, Disconnected, Uplink
from lagrad.workers.pool import Pool
from lagrad.workers.runner import Plan
from lagrad.workers.task import Tensors
from lagrad.workers.tree import Packed

RUN_DESCRIPTORS = 24  # of the coordinator's sockets, pool and folder
WORKER_DESCRIPTORS = 7  # a socket, two pipes, and the file and maps of a worker's shared memory


@dataclass(frozen=True)
class Workers:
    """What each of a crew's processes does."""

    plan: Plan
    contact: Contact
    devices: list[torch.device]
    first_seat: int | None
    flags: TorchFlags = field(default_factory=TorchFlags)

    def __call__(self, place: int) -> bool:
        self.flags.apply()
        seat = None if self.first_seat is None else self.first_seat + place
        return serve(self.plan, self.contact, self.devices[place], seat)


def reserve_descriptors(workers: int, sharing: int = 0) -> None:
    """Raise the limit on open files, or refuse the run: libzmq aborts or spins when it meets the limit.

    Each of the `workers` takes a socket, and the `sharing` ones among them take shared memory too.
    """
    taken = len(os.listdir("/dev/fd")) + RUN_DESCRIPTORS
    allow_descriptors(taken + 2 * WORKER_DESCRIPTORS * workers)
    needed = taken + workers + (WORKER_DESCRIPTORS - 1) * sharing
    if 0 <= (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < needed:
        raise BadInput(
            f"this run needs {needed} open files, and the limit is {limit}: "
            "raise it with `ulimit -n`, or use fewer workers"
        )


def new_crew(launch: Launch, size: int) -> Crew:
    if launch.collective:
        reserve_descriptors(size)
    algorithm = launch.plan.algorithm
    optimises = isinstance(algorithm, LocalMethod) and getattr(algorithm, "optimizer", None)
    return Crew(size, ["torch._dynamo"] if optimises else [])  # torch.optim imports it, in over a second


def patience_of(options: Options) -> Patience:
    goes_on = options.on_lost_data == "continue"
    return Patience(options.liveness_timeout, options.task_timeout, options.wait_timeout, goes_on)


def contact_of(
    launch: Launch, endpoint: str, keys: Keys | None, identity: dict[str, str], machines: list[int] | None
) -> Contact:
    options = launch.options
    return Contact(endpoint, keys, options.liveness_timeout, options.wait_timeout, "", identity, machines)


def start_workers(launch: Launch, crew: Crew, contact: Contact, first_seat: int | None) -> None:
    ranks = Ranks.here()
    first_place = ranks.local_rank * crew.size if ranks else 0
    devices = [launch.device(first_place + place) for place in range(crew.size)]
    crew.start(Workers(launch.plan, replace(contact, crew=crew.name), devices, first_seat), restart=True)


def follow(launch: Launch) -> Packed:
    """Lend workers to a coordinator elsewhere until its run ends, and return its packed result."""
    options, ranks = launch.options, Ranks.here()
    size = options.local_workers or 1
    held, identity = options.held_machines(), launch.comparable(launch.host_identity)
    with warm(), coordinator_endpoint(launch, ranks) as endpoint:
        contact = contact_of(launch, endpoint, Keys.load(), identity, held)
        # A coordinator that was cut off or killed may come back. It then gets new workers, since the old
        # ones may be frozen or busy with tasks that it has given up.
        while True:
            with (
                closing(new_crew(launch, size)) as crew,
                closing(Uplink(replace(contact, crew=crew.name), Pool())) as uplink,
                suppress(Disconnected),
            ):
                start_workers(_joined(launch, uplink), crew, contact, ranks.rank * size if ranks else None)
                if not ranks:
                    logger.info("lagrad: joined the run at %s", endpoint)
                return _await_finish(uplink, crew, SIGNAL_GRACE_SECONDS + 2 if ranks else 0)
            logger.info("lagrad: lost the coordinator; dialling again for %g s", options.wait_timeout)


def _joined(launch: Launch, uplink: Uplink) -> Launch:
    """Join as a host, and probe its problem at the coordinator's first point."""
    message: Message | None = uplink.join(is_worker=False, needs_reference=True)
    tensors: Tensors = {}
    while not isinstance(message, Reference | Finish):
        message, tensors = uplink.receive() or (None, {})
    if isinstance(message, Finish):
        raise RunFailed(f"the coordinator ended the run: {message.error or 'it is over'}")
    try:
        return joining(launch, Packed(message.skeleton, tensors))
    except BadInput as error:
        uplink.send(Failure(f"on {socket.gethostname()}, {error}", bad_input=True))
        with suppress(Disconnected):
            uplink.receive()  # a moment for the news to leave
        raise


def as_tensors(result: Packed) -> Tensors:
    """For `follow`. The metrics of a long run would not fit in a message's header."""
    skeleton = torch.frombuffer(bytearray(result.skeleton, "utf-8"), dtype=torch.uint8)
    return {**result.tensors, "skeleton": skeleton}


def ask_settings(address: str, wait_seconds: float) -> Settings:
    """What the run that listens at `address` is. It names code and data, and holds neither."""
    contact = Contact(tcp_endpoint(address), Keys.load(), Options.liveness_timeout, wait_seconds)
    with closing(Uplink(contact, Pool())) as uplink:
        answer = uplink.call(Question())
    if not isinstance(answer, Description) or answer.settings.get("format") != FORMAT:
        raise BadInput(f"the coordinator at {address} runs another version of lagrad")
    return msgspec.convert(answer.settings, Settings)


@contextmanager
def coordinator_endpoint(launch: Launch, ranks: Ranks | None) -> Iterator[str]:
    if ranks is None:
        yield tcp_endpoint(launch.options.connect or "")
        return
    store, port = ranks.meet("", launch.options.wait_timeout)
    try:
        yield f"tcp://[{ranks.master}]:{port}" if ":" in ranks.master else f"tcp://{ranks.master}:{port}"
    except (BadInput, RunFailed) as error:
        with suppress(RuntimeError):  # so that rank 0 does not wait for this one
            store.set("refused", f"rank {ranks.rank}: {error}")
        raise


def _await_finish(uplink: Uplink, crew: Crew, grace_seconds: float) -> Packed:
    """After a signal the workers stay for `grace_seconds`, since the last checkpoint may need them."""
    caught: list[tuple[int, float]] = []
    with signals_to(lambda number: caught.append((number, time.monotonic()))):
        while not caught or time.monotonic() < caught[0][1] + grace_seconds:
            try:
                message, tensors = uplink.receive() or (None, {})
            except Disconnected:
                if caught:
                    break
                raise
            if isinstance(message, Evict):
                crew.kill(message.pid)
            elif isinstance(message, Finish) and tensors:
                return Packed(str(bytes_of(tensors.pop("skeleton")), "utf-8"), tensors)
            elif isinstance(message, Finish) and caught:
                break
            elif isinstance(message, Finish):
                raise RunFailed(f"the coordinator ended the run: {message.error}")
            crew.deaths()
    raise Interrupted.by(caught[0][0])
