"""The coordinator loop. It serves every scheduler, algorithm and transport, and knows none of their types."""

import math
from array import array
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from lagrad.algos.base import State, move
from lagrad.errors import BadInput
from lagrad.records import Entry, Outcome
from lagrad.runtime import conduct
from lagrad.runtime.handouts import Handouts
from lagrad.runtime.ledger import Grant, Ledger
from lagrad.runtime.step import Step
from lagrad.runtime.supervisor import Course, Supervisor
from lagrad.runtime.transport import Arrival, Transport
from lagrad.schedulers import Program, Slot
from lagrad.schedulers.base import MAX_MACHINES
from lagrad.workers.guard import WRITTEN
from lagrad.workers.pool import Pool
from lagrad.workers.runner import Plan
from lagrad.workers.task import Tensors, marked, split, take_buffers


class Coordinator:
    """Grants and releases as a scheduler's program says, so `ask` sees exactly what has been told."""

    def __init__(
        self,
        plan: Plan,
        transport: Transport,
        state: State,
        buffers: Tensors,
        ledger: Ledger,
        trace: Callable[[Entry], None],
    ) -> None:
        self.plan = plan
        self.transport = transport
        self.state = state
        self.buffers = buffers
        self.ledger = ledger
        self.unreleased: dict[int, Step] = {}
        self.running: dict[int, Grant] = {}
        self.ready: deque[int] = deque()  # steps whose tasks have come back, in that order
        self.decided = array("q")  # the steps that arrival has chosen for release since the last checkpoint
        self.origin = transport.now() - ledger.seconds
        self._trace = trace
        self._device: torch.device = state.x.device
        self._pool = Pool()
        self.handouts = Handouts(plan, transport, self.running)

    def run(self, program: Program, supervisor: Supervisor) -> None:
        ledger, released, passed_over = self.ledger, None, 0
        course = supervisor.between_steps() if ledger.free else Course.GO
        while course is Course.GO or (course is Course.DRAIN and self.unreleased):
            try:
                event = program.send(released)  # type: ignore[arg-type]
            except StopIteration:
                return
            if isinstance(event, Slot):
                if course is Course.GO and event.step == ledger.begun and not ledger.free:
                    course = supervisor.between_steps()
                if course is Course.GO:
                    self._grant(event)
                elif (passed_over := passed_over + 1) > 2 * MAX_MACHINES:
                    raise BadInput(f"the scheduler never releases step {min(self.unreleased)}, but it must")
                continue
            free = event.step is None
            while (released := self._complete(event.step)) is None:
                if not self.collect(supervisor.deadline if free else math.inf) and (
                    supervisor.while_waiting(free) is Course.HALT
                ):
                    return
            if released in self.unreleased:
                if free:
                    self.decided.append(released)
                self._release(released)
                if ledger.free:
                    course = supervisor.between_steps()

    def outstanding(self) -> list[Slot]:
        """The slots that have been granted and not released."""
        return [grant.job.slot for step in self.unreleased.values() for grant in step.grants]

    def now(self) -> float:
        return self.transport.now() - self.origin

    def output(self) -> Tensor:
        return self.plan.algorithm.output(self.state)

    def collect(self, until: float) -> bool:
        """Take in one arrival, if one comes. It stays hidden from the algorithm until its release."""
        arrival = self.transport.receive(until + self.origin)
        if arrival is None:
            return False
        self.take_in(arrival)
        return True

    def take_in(self, arrival: Arrival) -> None:
        grant = self.running.pop(arrival.report.task)
        self.ledger.arrived(grant, arrival, self.now(), self.origin)
        self.ready.append(grant.entry.step)

    def _grant(self, slot: Slot) -> None:
        grant = self.ledger.grant(slot, self.now())
        self.ledger.begun = slot.step + 1
        if slot.step not in self.unreleased:
            self.unreleased[slot.step] = Step()
        self.unreleased[slot.step].grants.append(grant)
        task = conduct.ask(self.plan.algorithm, self.state, slot)
        if task is None:
            self.ready.append(slot.step)
            return
        grant.job.values, tensors = split(task)
        inputs = marked(self.buffers)  # never changed in place, so they need no snapshot
        for name, tensor in tensors.items():
            inputs.update(self.handouts.of(name, tensor))
        self.ledger.sent(grant, inputs)
        self.running[grant.job.task] = grant
        self.transport.submit(grant.job, inputs)
        grant.entry.coordinator = self.now() - grant.entry.granted

    def _complete(self, number: int | None) -> int | None:
        """`number`, or with None the first step to come back, once all its results are in its mean."""
        if number is None:
            if not self.ready:
                return None
            number = self.ready.popleft()
        else:
            self.ready.clear()
        step = self.unreleased.get(number)
        return number if step is None or step.fold(self._opened, self.now) else None

    def _opened(self, tensors: Tensors) -> Tensors:
        return self.plan.opened(tensors, self._device, self._pool)

    def _release(self, number: int) -> None:
        began, step, updates = self.now(), self.unreleased.pop(number), self.ledger.updates
        outcome: Outcome = "idle"
        if step.mean.tasks:
            self.handouts.forget()
            buffers = take_buffers(step.mean.tensors)
            written = buffers.pop(WRITTEN, None)
            # A task that was out during another's write has not seen it, and would only make it again.
            if written is not None and step.grants[0].job.task >= self.ledger.granted_at_write:
                move(self.state, written)
                self.ledger.granted_at_write = self.ledger.tasks
            self.state._unused = self.ledger.unused_in(step.grants)
            outcome = conduct.tell(self.plan.algorithm, self.state, step.result(updates), first=not updates)
            if buffers and outcome != "dropped":
                self.buffers = self.buffers | buffers
        now = self.now()
        step.grants[-1].entry.coordinator += now - began
        self.ledger.release(step.grants, outcome, now)
        for grant in step.grants:
            self._trace(grant.entry)
