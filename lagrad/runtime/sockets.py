"""ZeroMQ sockets as lagrad needs them: unbounded queues, heartbeats, and quick sends and receives."""

import math
import select
import time
from collections import deque
from typing import Any

import zmq

from lagrad.runtime.lanes import Lane
from lagrad.runtime.liveness import Watchdog
from lagrad.runtime.waiting import Waiter
from lagrad.runtime.wire import HEADER_BYTES, Frames

# Plain integers: arithmetic on pyzmq's enumerations costs as much as the send.
_MORE, _RECEIVE_MORE = int(zmq.SNDMORE), int(zmq.RCVMORE)
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_send, _receive, _get = zmq.backend.Socket.send, zmq.backend.Socket.recv, zmq.backend.Socket.get


class Socket:
    """A socket with a context of its own, so that closing it leaves no thread behind."""

    def __init__(self, kind: int, liveness_seconds: float, awake_seconds: float) -> None:
        self.context: zmq.Context[Any] = zmq.Context()
        self.raw = raw = self.context.socket(kind)
        # The protocol bounds what is in flight. A full queue would block, or with heartbeats abort.
        raw.sndhwm = raw.rcvhwm = 0
        raw.maxmsgsize = HEADER_BYTES + 1024
        self.watchdog = Watchdog(raw, liveness_seconds)
        self._signal = int(raw.getsockopt(zmq.FD))
        self._stirred = True  # the signal fires only on a change, and any use of the socket may swallow it
        self._poll = select.poll()
        self._poll.register(self._signal, select.POLLIN)
        self._inbox: deque[list[Any]] = deque()
        self._lanes: dict[int, tuple[Lane, list[bytes]]] = {}
        self._clogged: set[Lane] = set()
        self._waiter = Waiter(self._poll, awake_seconds)

    def add_lane(self, lane: Lane, envelope: list[bytes]) -> None:
        """What comes down `lane` is received as if it had come over the socket, behind `envelope`."""
        self._lanes[lane.inward] = lane, envelope
        self._poll.register(lane.inward, select.POLLIN)

    def remove_lane(self, lane: Lane) -> None:
        del self._lanes[lane.inward]
        self._clogged.discard(lane)
        self._poll.unregister(lane.inward)
        lane.close()

    def send(self, frames: Frames, lane: Lane | None = None) -> None:
        """By a lane only the last frame goes, since a header is all that a peer with shared memory needs."""
        if lane:
            if not lane.send(frames[-1]):
                self._clogged.add(lane)
            return
        self._stirred = True
        for frame in frames[:-1]:
            _send(self.raw, frame, _MORE, type(frame) is bytes)
        _send(self.raw, frames[-1], 0, type(frames[-1]) is bytes)

    def receive(self, seconds: float) -> list[Any] | None:
        """Waits for the whole milliseconds of `seconds` at most, and may give up sooner."""
        inbox = self._inbox
        if not inbox:
            if self._clogged:
                self._clogged = {lane for lane in self._clogged if not lane.flush()}
            if self._stirred:
                self._take()
            timeout = 0 if inbox else math.floor(min(seconds * 1e3, 1 if self._clogged else math.inf))
            for descriptor, _ in self._waiter.wait(timeout) if timeout > 0 else self._poll.poll(0):
                if descriptor != self._signal:
                    lane, envelope = self._lanes[descriptor]
                    inbox.extend([[*envelope, header] for header in lane.receive()])
                elif not self._stirred:
                    self._take()
        return inbox.popleft() if inbox else None

    def has_more(self) -> bool:
        """Whether `receive` has something at once, lanes aside."""
        if not self._inbox:
            self._take()
        return bool(self._inbox)

    def _take(self) -> None:
        raw = self.raw
        self._stirred = bool(int(_get(raw, _EVENTS)) & _READABLE)
        if self._stirred:
            frames: list[Any] = [_receive(raw, 0, True)]
            while _get(raw, _RECEIVE_MORE):
                frames.append(_receive(raw, 0, len(frames) < 2))  # tensors are not copied yet
            self._inbox.append(frames)

    def close(self, linger_seconds: float = 0) -> None:
        deadline = time.monotonic() + linger_seconds
        while self._clogged and time.monotonic() < deadline:
            self.receive(0.001)
        for lane, _ in self._lanes.values():
            lane.close()
        self.watchdog.close()
        self.raw.close(linger=int(linger_seconds * 1e3))
        self.context.term()
