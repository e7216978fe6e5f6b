"""The connection from a worker, or its host, to the coordinator. It only ever dials out."""

import os
import socket
import time
from dataclasses import dataclass

import zmq

from lagrad.errors import BadInput, RunFailed
from lagrad.runtime.addresses import greets, needs_ipv6
from lagrad.runtime.lanes import Lane
from lagrad.runtime.liveness import HANDSHAKE_FAILED
from lagrad.runtime.messages import ClockProbe, Hello, Message, Ping, Refusal, Welcome
from lagrad.runtime.security import Keys
from lagrad.runtime.sockets import Socket
from lagrad.runtime.wire import Channel, Malformed
from lagrad.workers.pool import Pool
from lagrad.workers.task import Tensors

POLL_SECONDS = 0.2
REJECTIONS = 4  # one failed handshake may be a coordinator that is just ending

_HOUSEKEEPING = Ping, ClockProbe


class Disconnected(Exception):
    """The connection broke. What was on its way is lost, and the coordinator has given up on this peer."""


@dataclass(frozen=True)
class Contact:
    """Where the coordinator is, and who is calling."""

    endpoint: str
    keys: Keys | None
    liveness_seconds: float
    wait_seconds: float
    crew: str = ""
    identity: dict[str, str] | None = None
    machines: list[int] | None = None
    awake_seconds: float = 0  # see `Waiter`


class Uplink:
    def __init__(self, contact: Contact, pool: Pool) -> None:
        self.channel = Channel(pool)
        self._contact = contact
        self._lane: Lane | None = None
        self._socket = Socket(zmq.DEALER, contact.liveness_seconds, contact.awake_seconds)
        self._watchdog, raw = self._socket.watchdog, self._socket.raw
        self._watchdog.cover(contact.endpoint)
        self._broken = False
        raw.reconnect_ivl = 50
        raw.reconnect_ivl_max = 500
        # Over a link that was cut, the kernel's own retries come ever more rarely.
        raw.connect_timeout = int(max(contact.liveness_seconds, 1) * 1e3)
        raw.handshake_ivl = 0  # the watchdog ends a silent handshake, and lets a slow one finish
        if contact.keys:
            contact.keys.present(raw)

    def call(self, opening: Message) -> Message:
        """Send the first message once the coordinator is there, and return its answer."""
        contact, rejections, connected = self._contact, 0, False
        deadline = time.monotonic() + contact.wait_seconds
        self._dial(deadline)
        while time.monotonic() < deadline:
            if connected and (frames := self._socket.receive(POLL_SECONDS)):
                try:
                    answer = self.channel.unpack(frames)[0]
                except Malformed:
                    raise BadInput(f"{contact.endpoint} runs another version of lagrad") from None
                if isinstance(answer, Refusal):
                    raise BadInput(f"refused by the coordinator: {answer.reason}")
                return answer
            if self._watchdog.close_silent():
                rejections = 0  # silence says nothing about the secret
            for event in self._watchdog.events(0 if connected else POLL_SECONDS):
                if connected := event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    rejections = 0
                    if isinstance(opening, Hello):
                        opening.clock = time.monotonic()
                    self.send(opening)
                if event & HANDSHAKE_FAILED and contact.keys:
                    rejections = rejections + 1 if greets(contact.endpoint) else 0
                if rejections == REJECTIONS or event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                    raise BadInput(
                        f"{contact.endpoint} rejected the handshake: wrong secret; "
                        "give every host the same LAGRAD_SECRET or ~/.lagrad/secret"
                    )
        raise RunFailed(f"no coordinator answered at {contact.endpoint} within {contact.wait_seconds:g} s")

    def join(self, *, is_worker: bool, seat: int | None = None, needs_reference: bool = False) -> Message:
        """Returns the `Welcome`, or the `Finish` of a run that is over."""
        contact = self._contact
        share = self.channel.offer() if is_worker else None
        lane = Lane.new() if share else None
        if share and lane:
            share.lane = lane.inward, lane.outward
        identity, host = contact.identity or {}, socket.gethostname()
        answer = self.call(
            Hello(
                is_worker,
                contact.crew,
                seat,
                os.getpid(),
                host,
                identity,
                contact.machines,
                share,
                time.monotonic(),
                needs_reference,
            )
        )
        if isinstance(answer, Welcome):
            self.channel.accept(answer.share)
            if answer.share and not self.channel.shares:
                raise RunFailed("this worker may not open the memory of the coordinator on its host")
        if lane and self.channel.shares:
            self._lane = lane
            self._socket.add_lane(lane, [])
        elif lane:
            lane.close()
        return answer

    def send(self, message: Message, tensors: Tensors | None = None) -> None:
        self._socket.send(self.channel.pack(message, tensors or {}), self._lane)

    def receive(self, seconds: float = POLL_SECONDS) -> tuple[Message, Tensors] | None:
        """The next message. None after `seconds` of silence, or sooner."""
        frames = self._socket.receive(seconds)
        if frames is None and self._is_broken():
            frames = self._socket.receive(0)  # the last words may have come just before the end
            if frames is None:
                raise Disconnected
        received = frames and self.channel.unpack(frames)
        if not received or not isinstance(received[0], _HOUSEKEEPING):
            return received or None
        if isinstance(received[0], ClockProbe):
            self.send(ClockProbe(received[0].sent, time.monotonic()))
        return None

    def close(self, linger_seconds: float = 0) -> None:
        self._socket.close(linger_seconds)

    def _dial(self, deadline: float) -> None:
        """A host's name may become known only once that host is up."""
        endpoint, raw = self._contact.endpoint, self._socket.raw
        while True:
            try:
                raw.ipv6 = needs_ipv6(endpoint)
                raw.connect(endpoint)
                return
            except zmq.ZMQError as error:
                raise BadInput(f"cannot connect to {endpoint}: {error.strerror}") from None
            except OSError as error:
                if time.monotonic() > deadline:
                    raise RunFailed(f"no coordinator answered at {endpoint}: {error.strerror}") from None
            time.sleep(POLL_SECONDS)

    def _is_broken(self) -> bool:
        self._watchdog.close_silent()
        self._broken |= bool(self._watchdog.events())
        return self._broken
