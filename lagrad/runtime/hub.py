"""The coordinator's socket, and who is at the other end: joining, refusal and loss."""

import itertools
import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Protocol

import zmq

from lagrad.errors import BadInput, RunFailed
from lagrad.runtime.addresses import bindable
from lagrad.runtime.clocks import ClockOffset
from lagrad.runtime.identity import difference
from lagrad.runtime.lanes import Lane
from lagrad.runtime.messages import (
    ClockProbe,
    Description,
    Evict,
    Failure,
    Finish,
    Hello,
    Message,
    Ping,
    Question,
    Reference,
    Refusal,
    Welcome,
)
from lagrad.runtime.security import Keys
from lagrad.runtime.sockets import Socket
from lagrad.runtime.transport import Arrival, Log
from lagrad.runtime.wire import Channel, Malformed, message_of
from lagrad.workers.pool import Pool
from lagrad.workers.task import Report, Tensors
from lagrad.workers.tree import Packed

PING_SECONDS = 0.5
PROBE_SECONDS = 2  # between two readings of a worker's clock
LAST_WORDS_SECONDS = 5  # for the news of a failure to reach the other hosts


class Crew(Protocol):
    """The worker processes that this host started. They are replaced when they die."""

    name: str
    size: int

    def kill(self, pid: int) -> None: ...

    def deaths(self) -> list[tuple[int, str]]:
        """The pid and cause of each since the last call. Raises `RunFailed` if they cannot be replaced."""


@dataclass(eq=False)
class Peer:
    address: bytes
    channel: Channel
    hello: Hello
    number: int
    machines: frozenset[int] | None
    clock: ClockOffset | None  # None where it reads the same clock as we do
    next_probe: float = math.inf  # of its clock; never while one is unanswered
    lane: Lane | None = None
    cause: str | None = None  # why it was lost
    joined: float = field(default_factory=time.monotonic)
    name: str = field(init=False)

    def __post_init__(self) -> None:
        self.name = f"worker {self.number} (pid {self.hello.pid} on {self.hello.hostname})"

    def arrival(self, report: Report, tensors: Tensors, now: float) -> Arrival:
        """The report, with its time of finishing on our clock."""
        if self.clock is None:
            return Arrival(report, tensors, self.number, report.finished)
        self.clock.inward(report.finished, now)
        return Arrival(report, tensors, self.number, report.finished + self.clock.seconds)

    def probe_returned(self, probe: ClockProbe, now: float) -> None:
        if self.clock:
            self.clock.outward(probe.sent, probe.answered)
            self.clock.inward(probe.answered, now)
            self.next_probe = now + PROBE_SECONDS


class Hub:
    """Delivers the messages of admitted workers. Anything else is answered or dropped here."""

    def __init__(
        self,
        pool: Pool,
        identity: dict[str, str],
        liveness_seconds: float,
        log: Log,
        awake_seconds: float = 0,
    ) -> None:
        self.pool = pool
        self.workers: dict[int, Peer] = {}
        self.changes: deque[tuple[Peer, bool]] = deque()  # workers that joined, or (True) were lost
        self.crew: Crew | None = None
        self.description: dict[str, Any] = {}
        self.reference: Packed | None = None
        self._identity = identity
        self._log = log
        self._socket = Socket(zmq.ROUTER, liveness_seconds, awake_seconds)
        self._socket.raw.router_mandatory = True
        self._socket.raw.sndtimeo = 0  # queues have no bound, so only a closing connection could block
        self._peers: dict[bytes, Peer] = {}
        self._next_ping = 0.0

    def bind(self, endpoint: str, keys: Keys | None = None) -> str:
        """Returns the endpoint with its port filled in. Bind ipc first: keys hold for all later binds."""
        raw = self._socket.raw
        if keys:
            keys.guard(raw)
        self._socket.watchdog.cover(endpoint)
        try:
            resolved = bindable(endpoint)
            raw.ipv6 = "[" in resolved or "*" in resolved  # with it, * stands for both families
            raw.bind(resolved)
        except (zmq.ZMQError, OSError) as error:
            cause = str(error.strerror).partition(" (addr=")[0]
            raise BadInput(f"cannot listen on {endpoint}: {cause}") from None
        bound = raw.get_string(zmq.LAST_ENDPOINT)
        return bound.replace("[::]", "0.0.0.0") if "*" in resolved else bound  # not every host can dial IPv6

    def send(self, peer: Peer, message: Message, tensors: Tensors) -> None:
        """A worker that cannot be reached shows up in `changes`."""
        if not peer.cause and not self._send(peer.address, peer.channel.pack(message, tensors), peer.lane):
            self._drop_unreachable(peer)

    def receive(self, seconds: float) -> tuple[Peer, Message, Tensors] | None:
        frames = self._socket.receive(seconds)
        if frames is None:
            return None
        peer = self._peers.get(frames[0])
        try:
            message, tensors = peer.channel.unpack(frames[1:]) if peer else (message_of(frames[1:]), {})
        except Malformed as error:
            self._log("malformed", cause=str(error)[:200])
            if peer:
                self.drop(peer, "it sent a malformed message")
            else:
                self._tell(frames[0], Refusal("its message cannot be read: is its lagrad version another?"))
            return None
        if type(message) is ClockProbe:
            if peer:
                peer.probe_returned(message, time.monotonic())
            return None
        if peer and not peer.hello.is_worker and isinstance(message, Failure):
            self._log("refused", f"refused a worker: {message.message[:1000]}", host=peer.hello.hostname)
            self.drop(peer, "it was refused")
        if peer:
            return (peer, message, tensors) if peer.hello.is_worker else None
        if isinstance(message, Hello):
            self._admit(frames[0], message)
        elif isinstance(message, Question):
            self._tell(frames[0], Description(self.description))
        else:
            self._log("late")  # from a worker that was given up, whose tasks have gone to another
        return None

    def check(self, now: float) -> None:
        """Find out who has gone."""
        self._bury()
        if now >= self._next_ping:
            self._next_ping = now + PING_SECONDS
            for peer in list(self._peers.values()):
                if not peer.cause and not self._ping(peer, probe=now >= peer.next_probe):
                    self._drop_unreachable(peer)
        self._socket.watchdog.close_silent()
        if zmq.EVENT_DISCONNECTED in self._socket.watchdog.events():
            self._next_ping = now  # the next check finds out whose connection it was

    def drop(self, peer: Peer, cause: str) -> None:
        """Give up on a peer for good, and have its process replaced in case it is only frozen."""
        if peer.cause:
            return
        peer.cause = cause
        del self._peers[peer.address]
        if peer.lane:
            self._socket.remove_lane(peer.lane)
        if not peer.hello.is_worker:
            return
        del self.workers[peer.number]
        self.changes.append((peer, True))
        if self.crew and peer.hello.crew == self.crew.name:
            self.crew.kill(peer.hello.pid)
        for host in list(self._peers.values()):
            if not host.hello.is_worker and host.hello.crew == peer.hello.crew:
                self.send(host, Evict(peer.hello.pid), {})

    def close(self, finish: Finish, tensors: Tensors) -> None:
        """Tell everyone how the run ended. Hosts get the result, and hang up once they have it."""
        self.crew = None  # its troubles no longer matter
        while self._socket.has_more():
            self.receive(0)  # a host that has just called should hear the end too
        for peer in list(self._peers.values()):
            if peer.hello.is_worker:
                self.send(peer, Finish(None, finish.error), {})
            else:
                self.send(peer, finish, tensors)
        # A result takes as long as its link needs. Only silence ends that wait.
        deadline = time.monotonic() + (LAST_WORDS_SECONDS if finish.error else math.inf)
        try:
            while time.monotonic() < deadline and (
                not all(peer.hello.is_worker for peer in self._peers.values())
                or (not finish.error and self._socket.watchdog.has_undelivered())
            ):
                self._socket.receive(0.01)
                self.check(time.monotonic())
        finally:
            self._socket.close(linger_seconds=0.2)

    def _admit(self, address: bytes, hello: Hello) -> None:
        worker = f"the worker on {hello.hostname}"
        if reason := difference(self._identity, hello.identity, "the coordinator", worker):
            self._log("refused", f"refused a worker: {reason}", host=hello.hostname)
            self._tell(address, Refusal(reason))
            return
        channel = Channel(self.pool)
        channel.accept(hello.share)
        try:
            share = hello.share if channel.shares else None
            lane = Lane.of_peer(share.pid, *share.lane) if share and share.lane else None
        except OSError as error:
            self._tell(address, Refusal(f"its pipes cannot be opened: {error}"))
            return
        clock = None if channel.shares else ClockOffset(hello.clock, time.monotonic())
        machines = None if hello.machines is None else frozenset(hello.machines)
        peer = Peer(address, channel, hello, self._seat(hello) if hello.is_worker else -1, machines, clock)
        self._peers[address] = peer
        if hello.is_worker:
            self.workers[peer.number] = peer
            self.changes.append((peer, False))
            self._log(
                "joined", worker=peer.number, pid=hello.pid, host=hello.hostname, shared_memory=channel.shares
            )
        self.send(peer, Welcome(peer.number, channel.offer() if channel.shares else None), {})
        if clock and hello.is_worker:
            self._ping(peer, probe=True)  # ahead of its first task, while its link is clear
        if lane and peer.cause:
            lane.close()
        elif lane:  # only now: the welcome tells the worker to listen there
            peer.lane = lane
            self._socket.add_lane(lane, [address])
        if hello.needs_reference and self.reference:
            self.send(peer, Reference(self.reference.skeleton), self.reference.tensors)

    def _seat(self, hello: Hello) -> int:
        self._next_ping = 0.0
        self.check(time.monotonic())  # so that a replacement finds its predecessor's seat free
        if hello.seat is None:
            return next(
                n for n in itertools.count(self.crew.size if self.crew else 0) if n not in self.workers
            )
        if hello.seat in self.workers:
            self.drop(self.workers[hello.seat], "its host replaced it")
        return hello.seat

    def _bury(self) -> None:
        for pid, cause in self.crew.deaths() if self.crew else ():
            for peer in list(self.workers.values()):
                if peer.hello.pid == pid and self.crew and peer.hello.crew == self.crew.name:
                    self.drop(peer, cause)

    def _drop_unreachable(self, peer: Peer) -> None:
        if self.crew and peer.hello.crew == self.crew.name:
            time.sleep(0.02)  # its exit status, a better cause, is a moment behind the broken connection
            self._bury()
        self.drop(peer, "its connection closed or fell silent")

    def _ping(self, peer: Peer, probe: bool) -> bool:
        if probe:
            peer.next_probe = math.inf
        return self._tell(peer.address, ClockProbe(time.monotonic()) if probe else Ping())

    def _tell(self, address: bytes, message: Message) -> bool:
        return self._send(address, Channel(self.pool).pack(message, {}))

    def _send(self, address: bytes, frames: list[Any], lane: Lane | None = None) -> bool:
        try:
            self._socket.send([address, *frames], lane)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise RunFailed(f"cannot send: {error}") from None
            return False
        return True
