"""Everything that is said over a socket, beside jobs and reports."""

from typing import Annotated, Any, Literal

import msgspec

from lagrad.workers.task import Amount, Count, Job, Report

Text = Annotated[str, msgspec.Meta(max_length=4096)]


class Share(msgspec.Struct, array_like=True):
    """How a process of the same user on the same host finds a pool's memory."""

    host: Text
    pid: Count
    descriptor: Count
    lane: tuple[Count, Count] | None = None  # the descriptors of a worker's pipes


class Question(msgspec.Struct, array_like=True, tag=2):
    """A host asks what the run is, so that it can build its own copy."""


class Description(msgspec.Struct, array_like=True, tag=3):
    settings: dict[str, Any]


class Hello(msgspec.Struct, array_like=True, tag=4):
    """From a worker, or from the host that started it, which then waits for the result."""

    is_worker: bool
    crew: Text  # the same for a host and its workers
    seat: Count | None  # the worker number that it would like
    pid: Count
    hostname: Text
    identity: dict[Text, Text]
    machines: list[Count] | None  # those whose data it holds; None is all
    share: Share | None
    clock: Amount
    needs_reference: bool = False


class Welcome(msgspec.Struct, array_like=True, tag=5):
    number: int
    share: Share | None


class Reference(msgspec.Struct, array_like=True, tag=21):
    """The run's first point and buffers and the probe's readings, as a packed tree."""

    skeleton: str


class Refusal(msgspec.Struct, array_like=True, tag=6):
    reason: str


class Failure(msgspec.Struct, array_like=True, tag=7):
    """A task raised, or a host found that its problem is not the coordinator's."""

    message: str
    bad_input: bool


class Recall(msgspec.Struct, array_like=True, tag=8):
    """Send this machine's state."""

    machine: Count


class Memory(msgspec.Struct, array_like=True, tag=9):
    """A machine's state, in either direction."""

    machine: Count
    skeleton: str


class Forget(msgspec.Struct, array_like=True, tag=10):
    """Drop the state of a machine, or of all."""

    machine: Count | None


class Ping(msgspec.Struct, array_like=True, tag=11):
    """Needs no answer: sending it fails if the connection is gone."""


class Evict(msgspec.Struct, array_like=True, tag=12):
    """Asks a host to replace one of its workers."""

    pid: Count


class Finish(msgspec.Struct, array_like=True, tag=13):
    """The run is over: its result as a packed tree, or what went wrong."""

    skeleton: str | None
    error: str | None = None


class ClockProbe(msgspec.Struct, array_like=True, tag=20):
    """Goes to a worker and straight back, with the time on each one's clock."""

    sent: Amount
    answered: Amount = 0.0


class Wish(msgspec.Struct, array_like=True, tag=30):
    """From a worker that runs the user's own loop, and so decides for itself when it has done."""

    kind: Literal["leave", "stop", "signal", "checkpoint", "log", "hang up"]
    metrics: dict[Text, float] = {}


Message = (
    Job
    | Report
    | Question
    | Description
    | Hello
    | Welcome
    | Reference
    | Refusal
    | Failure
    | Recall
    | Memory
    | Forget
    | Ping
    | Evict
    | Finish
    | ClockProbe
    | Wish
)
