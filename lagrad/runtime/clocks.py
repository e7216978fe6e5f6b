"""How far the clock of another host is from ours."""

import math


class ClockOffset:
    """Estimates what to add to a peer's times to get ours, as NTP does.

    No message arrives before it was sent, so each one bounds the offset from one side. The estimate is the
    middle between the tightest bounds, which come from small messages. Where the clocks drift until the
    bounds cross, the newer one holds.

    >>> offset = ClockOffset(sent=100.0, received=7.5)
    >>> offset.outward(sent=8.0, received=101.5)
    >>> offset.seconds
    -93.0
    """

    def __init__(self, sent: float, received: float) -> None:
        """Starts from a first message of the peer's."""
        self.seconds = self._most = received - sent
        self._least = -math.inf

    def inward(self, sent: float, received: float) -> None:
        """A message left at `sent` on the peer's clock, and was read at `received` on ours."""
        if received - sent < self._most:
            self._narrow(min(self._least, received - sent), received - sent)

    def outward(self, sent: float, received: float) -> None:
        """A message left at `sent` on our clock, and was read at `received` on the peer's."""
        if sent - received > self._least:
            self._narrow(sent - received, max(self._most, sent - received))

    def _narrow(self, least: float, most: float) -> None:
        self._least, self._most = least, most
        self.seconds = (least + most) / 2 if math.isfinite(least) else most
