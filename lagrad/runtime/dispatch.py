"""The transport to worker processes: it queues jobs, and sees them through the loss of workers."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from lagrad.errors import BadInput, RunFailed
from lagrad.runtime.hub import PING_SECONDS, Hub, Peer
from lagrad.runtime.messages import Failure, Forget, Memory, Message, Recall
from lagrad.runtime.pacing import Pacer
from lagrad.runtime.placement import Placement
from lagrad.runtime.transport import Arrival, Log, MemoryLost, Patience, Transport, task_failed
from lagrad.workers.task import Job, Report, Tensors
from lagrad.workers.tree import Packed

TICK_SECONDS = 0.02
WINDOW = 4  # jobs sent to a worker at once: enough that it never waits, and a bound on bytes in flight
AWAY_SECONDS = 0.5  # after a longer pause here, a task that seems overdue may only be unread
STRIKES = 4  # workers that may die on one task
RESTART_SECONDS = 5  # how long a rollback waits for replacements, so that machines return to their places

Parcel = tuple[Job, Tensors]


@dataclass
class _Queue:
    """A worker's jobs. It answers them in order."""

    sent: deque[Parcel] = field(default_factory=deque)
    waiting: deque[Parcel] = field(default_factory=deque)
    stale: int = 0  # answers still to come for jobs from before a rollback
    since: float = 0.0  # when it took up the job that it is on
    reported: bool = False


class Dispatch(Transport):
    now = staticmethod(time.monotonic)

    def __init__(self, hub: Hub, patience: Patience, log: Log, pacer: Pacer | None) -> None:
        self._pacer = pacer
        self._hub = hub
        self.pool = hub.pool
        self._patience = patience
        self._log = log
        self._placement = Placement(hub.workers)
        self._queues: dict[Peer, _Queue] = {}
        self._homeless: list[Parcel] = []
        self._unheld: dict[int, float] = {}  # since when nobody has held a machine's data
        self._given_up: set[int] = set()
        self._strikes: dict[int, list[float]] = {}  # when workers were lost on a task
        self._recalled: dict[int, Packed] = {}
        self._next_check = 0.0
        self._most_workers = 0

    def await_workers(self, enough: Callable[[int], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not enough(len(self._hub.workers)):
            if time.monotonic() > deadline:
                return False
            self._listen(TICK_SECONDS)
        return True

    def submit(self, job: Job, tensors: Tensors) -> None:
        machine = job.slot.machine
        peer = self._placement.assign(machine)
        if peer is None:
            self._homeless.append((job, tensors))
            self._unheld.setdefault(machine, time.monotonic())
            return
        if self._placement.stored and (memory := self._placement.stored.pop(machine, None)):
            self._hub.send(peer, Memory(machine, memory.skeleton), memory.tensors)
            self._placement.keepers[machine] = peer
        queue = self._queues.get(peer) or self._queues.setdefault(peer, _Queue())
        queue.waiting.append((job, tensors))
        self._feed(peer, queue)

    def receive(self, until: float) -> Arrival | None:
        arrival = self._listen(0 if self._can_skip() else min(until - time.monotonic(), TICK_SECONDS))
        return arrival or (self._without_data() if self._homeless else None)

    def memories(self) -> dict[int, Packed]:
        placement, self._recalled = self._placement, {}
        for machine, peer in list(placement.keepers.items()):
            self._hub.send(peer, Recall(machine), {})
        while len(self._recalled) < len(placement.keepers):
            self._listen(TICK_SECONDS)
        memories, self._recalled = {**placement.stored, **self._recalled}, {}
        for machine, peer in list(placement.keepers.items()):
            if placement.preferred(machine) is not peer:  # the moment to move it to a worker that has joined
                self._hub.send(placement.keepers.pop(machine), Forget(machine), {})
                placement.stored[machine] = memories[machine]
        return memories

    def restore(self, memories: dict[int, Packed]) -> None:
        self._placement.reset(memories)
        self._homeless.clear()
        for peer, queue in self._queues.items():
            self._queues[peer] = _Queue(stale=queue.stale + len(queue.sent), since=queue.since)
            self._hub.send(peer, Forget(None), {})
        self.await_workers(lambda count: count >= self._most_workers, RESTART_SECONDS)
        self._most_workers = len(self._hub.workers)

    def _feed(self, peer: Peer, queue: _Queue) -> None:
        while queue.waiting and len(queue.sent) < WINDOW:
            if self._pacer and not peer.channel.shares and not self._pacer.may_depart(time.monotonic()):
                return  # until a later tick
            if not queue.sent and not queue.stale:
                queue.since = time.monotonic()
            queue.sent.append(parcel := queue.waiting.popleft())
            self._hub.send(peer, *parcel)

    def _listen(self, seconds: float) -> Arrival | None:
        hub, now = self._hub, time.monotonic()
        if now >= self._next_check:
            hub.check(now)
            if now < self._next_check + AWAY_SECONDS:
                self._check_tasks(now)
            self._next_check = now + TICK_SECONDS
            held = [(queue.waiting[0][0].task, peer) for peer, queue in self._queues.items() if queue.waiting]
            for _, peer in sorted(held) if self._pacer else ():
                self._feed(peer, self._queues[peer])
        while hub.changes:
            self._on_change(*hub.changes.popleft())
        received = hub.receive(seconds)
        return self._on_message(*received) if received else None

    def _on_message(self, peer: Peer, message: Message, tensors: Tensors) -> Arrival | None:
        queue, now = self._queues.get(peer) or _Queue(), time.monotonic()
        if isinstance(message, Memory):
            if self._placement.keepers.get(message.machine) is peer and not queue.sent:
                self._recalled[message.machine] = Packed(message.skeleton, tensors)
        elif queue.stale and isinstance(message, Report | Failure):
            queue.stale, queue.since = queue.stale - 1, now
        elif isinstance(message, Report) and queue.sent and message.task == queue.sent[0][0].task:
            machine = queue.sent.popleft()[0].slot.machine
            arrival = peer.arrival(message, tensors, now)
            if self._pacer and not peer.channel.shares:
                self._pacer.delivered(queue.since, arrival.finished - message.seconds, len(self._hub.workers))
            queue.since, queue.reported = now, False
            self._placement.done(machine)
            if message.remembers:
                self._placement.keepers[machine] = peer
            self._feed(peer, queue)
            return arrival
        elif isinstance(message, Failure) and (queue.sent or peer in self._placement.keepers.values()):
            if message.bad_input:
                raise BadInput(f"{peer.name}: {message.message}")
            raise task_failed(peer.name, queue.sent[0][0] if queue.sent else None, message.message)
        else:
            self._hub.drop(peer, "it sent a message out of turn")
        return None

    def _on_change(self, peer: Peer, lost: bool) -> None:
        self._placement.workers_changed()
        self._most_workers = max(self._most_workers, len(self._hub.workers))
        parcels, self._homeless = self._homeless, []
        if not self._hub.workers:  # wait again, or the remaining steps would all be skipped
            self._given_up.clear()
            self._unheld.clear()
        if lost:
            parcels += self._on_loss(peer, self._queues.pop(peer, _Queue()))
        for machine in [machine for machine in self._unheld if self._placement.preferred(machine)]:
            del self._unheld[machine]
            self._given_up.discard(machine)
        for parcel in parcels:
            self.submit(*parcel)

    def _on_loss(self, peer: Peer, queue: _Queue) -> list[Parcel]:
        """The jobs to give to others."""
        machines = sorted(machine for machine, keeper in self._placement.keepers.items() if keeper is peer)
        repeated = 0 if machines else min(len(queue.sent), 1)  # a rollback counts its own
        self._log(
            "lost",
            f"lost {peer.name}: {peer.cause}",
            worker=peer.number,
            cause=peer.cause,
            repeated_tasks=repeated,
        )
        # An injected crash happens once. It may have taken the reports of earlier jobs with it.
        crashed = next((job for job, _ in queue.sent if job.crash), None)
        if queue.sent and not queue.stale and not crashed:
            self._strike(queue.sent[0][0], peer)
        if machines:
            raise MemoryLost(f"the state of machine {machines[0]} was lost with worker {peer.number}")
        parcels = [*queue.sent, *queue.waiting]
        for job, _ in parcels:
            self._placement.done(job.slot.machine)
        if crashed:
            crashed.crash = False
        return parcels

    def _strike(self, job: Job, peer: Peer) -> None:
        """Blame the job, unless this worker may have gone with the last one, as when a host is cut off."""
        strikes, now = self._strikes.setdefault(job.task, []), time.monotonic()
        noticed_within = 2 * self._patience.liveness_seconds + PING_SECONDS
        if not strikes or peer.joined > strikes[-1] or now > strikes[-1] + noticed_within:
            strikes.append(now)
        if len(strikes) == STRIKES:
            raise RunFailed(
                f"the task of step {job.slot.step} on machine {job.slot.machine} keeps killing its worker: "
                f"at least {STRIKES} were lost on it, the last being {peer.name}: {peer.cause}"
            )

    def _check_tasks(self, now: float) -> None:
        for peer, queue in self._queues.items():
            seconds = now - queue.since
            if seconds < min(self._patience.liveness_seconds, self._patience.task_seconds):
                continue
            if (queue.sent or queue.stale) and seconds > self._patience.task_seconds:
                self._hub.drop(
                    peer, f"one task took more than task_timeout ({self._patience.task_seconds:g} s)"
                )
            elif queue.sent and not queue.reported:
                queue.reported, step = True, queue.sent[0][0].slot.step
                warning = f"{peer.name} has been on its task of step {step} for {seconds:.0f} s"
                self._log("stalled", warning, worker=peer.number, step=step)

    def _without_data(self) -> Arrival | None:
        """Once the wait for a machine's data is over: an error, or an empty result if the user chose so."""
        patience, now = self._patience, time.monotonic()
        for machine, since in self._unheld.items():
            if now - since > patience.wait_seconds and machine not in self._given_up:
                if not self._hub.workers:
                    raise RunFailed(f"no worker is left, and none came within {patience.wait_seconds:g} s")
                message = f"no worker has held the data of machine {machine} for {patience.wait_seconds:g} s"
                self._log(
                    "data_lost",
                    f"{message}; going on without it" if patience.goes_on else None,
                    machine=machine,
                )
                if not patience.goes_on:
                    raise RunFailed(f'{message}; raise wait_timeout, or set on_lost_data="continue"')
                self._given_up.add(machine)
                # One task at once, since a free run may end before it has nothing else to wait for.
                for place, (job, _) in enumerate(self._homeless):
                    if job.slot.machine == machine:
                        return Arrival.lost(self._homeless.pop(place)[0], now)
        if not self._can_skip():
            return None
        return Arrival.lost(self._homeless.pop(0)[0], now)

    def _can_skip(self) -> bool:
        """Only when nothing else can arrive, or a free run would spend its steps on the missing machines."""
        if not self._homeless or self._homeless[0][0].slot.machine not in self._given_up:
            return False
        return not any(queue.sent or queue.waiting for queue in self._queues.values())
