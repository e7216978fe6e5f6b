"""The rules that a scheduler's program must keep, checked while it runs."""

from collections.abc import Sequence
from numbers import Integral

from lagrad.errors import BadInput, shown
from lagrad.schedulers.base import MAX_MACHINES, Program, Release, Scheduler, Slot

SLOTS_A_MACHINE = 100  # in one step; a program that goes beyond has forgotten to count its steps


def checked(program: Program, scheduler: Scheduler, start: int, unreleased: Sequence[Slot]) -> Program:
    """Yield the events of `program`, and raise `BadInput` at the first that breaks a rule."""
    name, machines = type(scheduler).__name__, scheduler.machine_count
    events, outstanding = iter(program), {slot.step for slot in unreleased}
    step, slots, empty_releases, answer = start - 1, int(start - 1 in outstanding), 0, None

    def require(kept: object, rule: str) -> None:
        if not kept:
            raise BadInput(f"the scheduler {name} yields {shown(event)} after step {step}, but {rule}")

    while True:
        try:
            event = next(events) if answer is None else program.send(answer)
        except StopIteration:
            return
        if isinstance(event, Slot):
            further = slots and event.step == step
            require(further or event.step == step + 1, "steps must count up from `start` one by one")
            require(
                scheduler.barrier or not further, "a step has one slot unless the class sets barrier = True"
            )
            require(0 <= event.machine < machines, f"its machines are 0 to {machines - 1} (machine_count)")
            require(isinstance(event.k, Integral) and event.k >= 1, "k must be a whole number from 1")
            slots, empty_releases = slots + 1 if further else 1, 0
            require(slots <= SLOTS_A_MACHINE * machines, "it must go on to the next step")
            outstanding.add(step := event.step)
            answer = None
            yield event
            continue
        require(isinstance(event, Release), "a program yields only Slot and Release")
        if event.step is None:
            require(not scheduler.barrier, "with barrier = True a release must name its step")
            require(outstanding, "no task is outstanding, so it would wait for ever")
        released = yield event
        answer = released if event.step is None else None  # `yield from` a list can take no answer
        empty_releases += released not in outstanding
        require(
            empty_releases <= MAX_MACHINES + (step + 1) * machines, "it must go on to grant the next step"
        )
        outstanding.discard(released)
