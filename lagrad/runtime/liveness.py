"""Close the connections of a ZeroMQ socket whose peer is frozen or cut off.

libzmq's own thread sends heartbeats while Python is busy, and stops when the process is frozen. So a live
peer is always sending something: a heartbeat, or the data that it waits behind. libzmq's timeout cannot
judge that over TCP. It starts only once our own heartbeat has left, which on a dead link with data queued is
never, and only a whole frame stops it, which on a slow link takes too long. So we read the kernel's counts.
"""

import fcntl
import functools
import socket
import struct
import termios
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import zmq
from zmq.utils.monitor import parse_monitor_message

# Fractions of the liveness timeout.
CHECK = 0.025
HEARTBEAT = 0.125
SILENT = 0.8  # the rest is left for acting on the loss
LONGEST_GAP = 0.25  # that counts between two checks: the peer may have been suspended along with us

LONGEST_HEARTBEAT_SECONDS = 1  # so that a peer with a shorter timeout than ours hears us too
BACKLOG_BYTES = 1400  # more than heartbeats alone leave unacknowledged

HANDSHAKE_FAILED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_OPENED = zmq.EVENT_ACCEPTED | zmq.EVENT_CONNECTED
_REPORTED = (
    HANDSHAKE_FAILED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_DISCONNECTED
)
# Of Linux's struct tcp_info: max_pacing_rate, bytes_received, data_segs_in and delivered.
_TCP_INFO = struct.Struct("=112xQ8xQ16xI36xI")
_DISCARD_UNSENT = struct.pack("ii", 1, 0)  # SO_LINGER, for no time


class Traffic(NamedTuple):
    """The kernel's counts for one TCP connection."""

    received: int = 0  # bytes, in order
    heard: int = 0  # segments with data, also repeated ones and those behind a gap
    delivered: int = 0  # segments of ours that the peer's kernel has acknowledged
    backlog: int = 0  # bytes of ours that it has not

    @staticmethod
    def of(connection: socket.socket) -> "Traffic":
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        backlog = fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4))
        return Traffic(*_TCP_INFO.unpack(info)[1:], *struct.unpack("i", backlog))


@dataclass
class Silence:
    """For how long a connection has given no sign of life. It takes two kinds of sign to be alive."""

    traffic: Traffic = field(default_factory=Traffic)
    of_peer: float = 0.0  # a frozen process sends nothing, though its kernel acknowledges heartbeats
    of_link: float = 0.0  # a link that is cut one way brings only repeats

    def update(self, now: Traffic, seconds: float) -> float:
        before, self.traffic = self.traffic, now
        delivers = now.delivered != before.delivered
        # While our tensor fills a slow link, the peer's heartbeats wait for acknowledgements behind it.
        speaks = now.heard != before.heard or (delivers and before.backlog > BACKLOG_BYTES)
        self.of_peer = 0.0 if speaks else self.of_peer + seconds
        self.of_link = 0.0 if delivers or now.received != before.received else self.of_link + seconds
        return max(self.of_peer, self.of_link)


class Watchdog:
    """Follows the connections of one socket, and closes those that have fallen silent."""

    def __init__(self, raw: "zmq.Socket[Any]", liveness_seconds: float) -> None:
        self._raw = raw
        self._liveness_seconds = liveness_seconds
        self._connections: dict[int, Silence] = {}  # by descriptor
        self._events: list[int] = []
        self._checked = time.monotonic()
        raw.heartbeat_ivl = max(int(1e3 * min(HEARTBEAT * liveness_seconds, LONGEST_HEARTBEAT_SECONDS)), 1)
        raw.monitor("inproc://monitor", _OPENED | _REPORTED)
        self._monitor = raw.context.socket(zmq.PAIR)
        self._monitor.rcvhwm = 0  # a full queue of events would block libzmq's thread
        self._monitor.connect("inproc://monitor")

    def cover(self, endpoint: str) -> None:
        """Leave the timeout to libzmq where nothing is counted. Call it before binding or connecting."""
        milliseconds = max(int(1e3 * SILENT * self._liveness_seconds), 1)
        self._raw.heartbeat_timeout = 0 if _is_counted(endpoint) else milliseconds

    def events(self, seconds: float = 0) -> list[int]:
        """ZeroMQ's events of handshakes and disconnections since the last call. Waits `seconds` for one."""
        self._follow(0 if self._events else seconds)
        events, self._events = self._events, []
        return events

    def close_silent(self) -> bool:
        """Whether any connection was closed. libzmq then reports it as it does any broken one."""
        now, liveness, closed = time.monotonic(), self._liveness_seconds, False
        if (seconds := min(now - self._checked, LONGEST_GAP * liveness)) < CHECK * liveness:
            return False
        self._checked = now
        for connection, silence, traffic in self._inspect():
            if silence.update(traffic, seconds) > SILENT * liveness:
                closed |= self._abort(connection, silence)
        return closed

    def has_undelivered(self) -> bool:
        """Whether some peer has yet to acknowledge bytes that were sent to it."""
        if self._connections:
            time.sleep(0.01)  # for libzmq's thread to hand the last message to the kernel
        return any(traffic.backlog for _, _, traffic in self._inspect())

    def close(self) -> None:
        self._raw.disable_monitor()  # or an event for the closed monitor would block the context
        self._monitor.close(linger=0)

    def _follow(self, seconds: float = 0) -> None:
        while self._monitor.poll(int(seconds * 1e3)):
            seconds, news = 0, parse_monitor_message(self._monitor.recv_multipart())
            event, descriptor = int(news["event"]), int(news["value"])
            if event == zmq.EVENT_DISCONNECTED:
                self._connections.pop(descriptor, None)
            if event & _REPORTED:
                self._events.append(event)
            elif _is_counted(news["endpoint"].decode(errors="replace")):
                self._connections[descriptor] = Silence()

    def _inspect(self) -> Iterator[tuple[socket.socket, Silence, Traffic]]:
        self._follow()
        for descriptor, silence in list(self._connections.items()):
            with (
                suppress(OSError),  # libzmq has just closed it
                socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection,
            ):
                yield connection, silence, Traffic.of(connection)

    def _abort(self, connection: socket.socket, silence: Silence) -> bool:
        # libzmq reports a descriptor before it closes it. Without a report, the number has no new owner.
        self._follow()
        if not any(known is silence for known in self._connections.values()):
            return False
        with suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _DISCARD_UNSENT)
            connection.shutdown(socket.SHUT_RDWR)
        return True


def _is_counted(endpoint: str) -> bool:
    return endpoint.startswith("tcp://") and _kernel_counts()


@functools.cache
def _kernel_counts() -> bool:
    """Linux does from 4.18 on. A sandbox that imitates it may answer with zeros, which look like silence."""
    with suppress(AttributeError, OSError, struct.error), socket.socket() as fresh:
        return bool(
            _TCP_INFO.unpack(fresh.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))[0]
        )
    return False
