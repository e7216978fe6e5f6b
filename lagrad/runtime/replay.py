"""A recorded run as a program."""

from array import array
from collections.abc import Sequence

import numpy as np

from lagrad.errors import BadInput
from lagrad.records import Record
from lagrad.schedulers import Program, Release, Scheduler, Slot


class Recorded:
    """Repeats the grants and releases that led to a run's output."""

    def __init__(self, record: Record) -> None:
        summary = record.summary
        if summary is None:
            raise BadInput(f"{record.folder} has not finished: resume it first")
        if summary["faults"]["lost_tasks"]:
            raise BadInput(
                f"{record.folder} went on without some machines' data, which a replay cannot repeat"
            )
        output = summary["output"]
        self._steps, released = output.get("begun", output["step"]), output["released"]
        self._releases = array("q")
        self._grants = np.full((self._steps, 3), -1)
        self._one_slot_a_step = True
        for entry in record.trace():
            if 0 <= entry.step < self._steps:
                self._one_slot_a_step &= entry.task == entry.step
                self._grants[entry.step] = entry.machine, entry.nodes, entry.seen
            if entry.order is not None and entry.order < released:
                self._releases.append(entry.step)
        if len(self._releases) != released or (self._grants < 0).any():
            raise BadInput(f"the trace of {record.folder} is incomplete")

    def program(self, scheduler: Scheduler, seed: int, start: int, unreleased: Sequence[Slot]) -> Program:
        """A release of a step that is long done, as after a rollback, is passed over by the loop."""
        released = 0
        if scheduler.barrier:  # nothing is left to chance, but for where it ends
            for event in scheduler.program(seed, start, unreleased):
                if isinstance(event, Slot) and event.step >= self._steps:
                    break
                yield event
        elif not self._one_slot_a_step:
            raise BadInput("the run has steps of several slots, so its scheduler must set barrier = True")
        else:
            for step in range(start, self._steps):
                machine, k, seen = self._grants[step].tolist()
                yield from (Release(earlier) for earlier in self._releases[released:seen])
                yield Slot(step, machine, k)
                released = seen
        yield from (Release(earlier) for earlier in self._releases[released:])
