"""Wait for a message without going to sleep, where that pays."""

import os
import select
import time

OWN_CORE_SECONDS = 0.005
SHARED_CORE_SECONDS = 0.0002  # about what it costs to lose the core to a worker and get it back
CROWDED_SECONDS = 0.001  # a longer gap between two looks means that something else wants this core
RETREAT = 20  # times such a gap, so that on a busy host staying awake costs a twentieth at most


class Waiter:
    """A core that sleeps takes 0.1 ms to wake. So stay awake while waits are under `awake_seconds`."""

    def __init__(self, poll: "select.poll", awake_seconds: float) -> None:
        self._poll = poll
        self._awake_seconds = awake_seconds
        self._short = True  # whether the last message came soon
        self._in_vain = False  # whether the last call ended without one
        self._crowded_until = 0.0

    def wait(self, milliseconds: int) -> list[tuple[int, int]]:
        began = now = time.monotonic()
        awake_until = began + min(self._awake_seconds, milliseconds / 1e3) * self._short
        while self._crowded_until < now < awake_until:
            if ready := self._poll.poll(0):
                return ready
            os.sched_yield()
            before, now = now, time.monotonic()
            if now - before > CROWDED_SECONDS:
                self._crowded_until = now + RETREAT * min(now - before, OWN_CORE_SECONDS)
        ready = self._poll.poll(max(int(milliseconds - (now - began) * 1e3), 0))
        self._short = bool(ready) and not self._in_vain and time.monotonic() - began < self._awake_seconds
        self._in_vain = not ready
        return ready
