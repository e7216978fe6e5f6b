"""The transport to ranks. Machine i is rank i for good, since no other has its data or its optimizer."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace

from lagrad.errors import RunFailed
from lagrad.launch.options import Options
from lagrad.runtime.dispatch import TICK_SECONDS
from lagrad.runtime.hub import Hub, Peer
from lagrad.runtime.messages import Failure, Finish, Memory, Message, Recall, Wish
from lagrad.runtime.transport import Arrival, Log, Transport
from lagrad.workers.task import Job, Report, Tensors
from lagrad.workers.tree import Packed

Memories = dict[int, Packed]


class Roster(Transport):
    """The tasks of a lost rank are neither repeated nor rolled back: they arrive empty."""

    now = staticmethod(time.monotonic)

    def __init__(self, hub: Hub, size: int, options: Options, log: Log) -> None:
        self.absent = set(range(size))  # yet to join, gone of their own accord, or lost
        self.wishes: set[str] = set()
        self.on_metrics: Callable[[dict[str, float]], None] = lambda metrics: None
        self.on_loss: Callable[[int], None] = lambda rank: None
        self._hub = hub
        self.pool = hub.pool
        self._size = size
        self._options = options
        self._log = log
        self._started = self._ended = False
        self._sent: defaultdict[int, deque[Job]] = defaultdict(deque)
        self._since: dict[int, float] = {}  # when each rank that owes an answer began to owe it
        self._arrivals: deque[Arrival] = deque()
        self._memories: Memories = {}
        self._recalled: set[int] = set()
        self._on_recalled: Callable[[Memories], None] | None = None

    @property
    def deserted(self) -> bool:
        return len(self.absent) == self._size

    def muster(self, ranks: set[int], check: Callable[[], None] = lambda: None) -> None:
        deadline = time.monotonic() + self._options.wait_timeout
        while missing := sorted(ranks & self.absent):
            check()
            if time.monotonic() > deadline:
                seconds = self._options.wait_timeout
                raise RunFailed(f"rank {missing[0]} did not join within wait_timeout ({seconds:g} s)")
            self._listen()

    def submit(self, job: Job, tensors: Tensors) -> None:
        rank = job.slot.machine
        self._sent[rank].append(job)
        self._since.setdefault(rank, time.monotonic())
        self._send(rank, job, tensors)

    def receive(self, until: float) -> Arrival | None:
        if not self._arrivals:
            self._listen()
        return self._arrivals.popleft() if self._arrivals else None

    def memories(self) -> Memories:
        """None yet: a rank that waits for a task is in the middle of `optimizer.step()`. See `recall`."""
        return {}

    def recall(self, then: Callable[[Memories], None]) -> None:
        """Call `then` once each rank has sent its state, as it stands just before its next step."""
        self._recalled, self._on_recalled = set(self._hub.workers), then
        for rank in self._recalled:
            self._send(rank, Recall(rank), {})

    def restore(self, memories: Memories) -> None:
        self._started, self._memories = True, memories
        for rank in range(self._size) if memories else ():
            self._remind(rank)
            if rank not in memories:
                news = f"rank {rank} was lost before any checkpoint, so it begins again at its first step"
                self._log("begins_again", news, worker=rank)

    def farewell(self, result: Packed) -> None:
        """Hand every rank the result, and stay until each has left its block."""
        self._ended = True
        self._sent.clear()
        self._since = dict.fromkeys(self._hub.workers, time.monotonic())
        for rank in list(self._since):
            self._send(rank, Finish(result.skeleton), result.tensors)
        while self._since:
            self._listen()

    def _send(self, rank: int, message: Message, tensors: Tensors) -> None:
        if peer := self._hub.workers.get(rank):  # or else its loss is waiting in `changes`
            self._hub.send(peer, message, tensors)

    def _remind(self, rank: int) -> None:
        if memory := self._memories.get(rank):
            self._send(rank, Memory(rank, memory.skeleton), memory.tensors)

    def _listen(self) -> None:
        hub, limit = self._hub, self._options.task_timeout
        if received := hub.receive(TICK_SECONDS):
            self._on_message(*received)
        hub.check(now := time.monotonic())
        for rank, since in self._since.items():
            if now - since > limit and rank in hub.workers:
                self._dismiss(hub.workers[rank], f"one round took more than task_timeout ({limit:g} s)")
        while hub.changes:
            peer, lost = hub.changes.popleft()
            if peer.number < self._size:
                (self._on_loss if lost else self._on_join)(peer)
            elif not lost:
                self._dismiss(peer, f"the run already has its {self._size} ranks")
        if self._on_recalled and not self._recalled:
            then, self._on_recalled = self._on_recalled, None
            then(self._memories)

    def _on_message(self, peer: Peer, message: Message, tensors: Tensors) -> None:
        rank, now = peer.number, time.monotonic()
        sent = self._sent[rank]
        if isinstance(message, Report):
            if not sent or sent[0].task != message.task:
                return  # the end of the run overtook it
            sent.popleft()
            self._since[rank] = now
            if not sent:
                del self._since[rank]
            self._arrivals.append(replace(peer.arrival(message, tensors, now), declined=not message.calls))
        elif isinstance(message, Memory):
            self._memories[rank] = Packed(message.skeleton, tensors)
            self._recalled.discard(rank)
        elif isinstance(message, Wish):
            self._on_wish(rank, message)
        else:
            self._dismiss(peer, message.message if isinstance(message, Failure) else "it spoke out of turn")

    def _on_wish(self, rank: int, wish: Wish) -> None:
        if wish.kind == "leave":
            self.absent.add(rank)
            self._log("left", worker=rank)
        elif wish.kind == "hang up":
            self._since.pop(rank, None)
        elif wish.kind == "log":
            self.on_metrics({**wish.metrics, "rank": rank})
        else:
            self.wishes.add(wish.kind)

    def _on_join(self, peer: Peer) -> None:
        if self._ended:
            self._dismiss(peer, "it joined after the last round")
        else:
            self.absent.discard(peer.number)
            self._remind(peer.number)

    def _on_loss(self, peer: Peer) -> None:
        rank = peer.number
        if not self._started and rank in self._hub.workers:
            raise RunFailed(f"two processes claim rank {rank}: give each its own")
        news = f"lost rank {rank} (pid {peer.hello.pid} on {peer.hello.hostname}): {peer.cause}"
        fatal = self._options.on_lost_data == "fail" and rank not in self.absent
        if fatal or rank == 0 or not self._started:
            raise RunFailed(news)
        self._log("lost", f"{news}; going on without it", worker=rank, cause=peer.cause)
        if rank not in self.absent:
            self.on_loss(rank)
        self.absent.add(rank)
        self._recalled.discard(rank)
        self._since.pop(rank, None)
        self._arrivals.extend(Arrival.lost(job, self.now()) for job in self._sent.pop(rank, ()))

    def _dismiss(self, peer: Peer, cause: str) -> None:
        self._hub.send(peer, Finish(None, f"it gave up on this rank: {cause}"), {})
        self._hub.drop(peer, cause)
