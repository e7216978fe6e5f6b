"""A worker turned inside out: the user's loop calls it, between the steps that it takes itself."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lagrad.algos import LocalMethod
from lagrad.algos.base import Task
from lagrad.errors import BadInput, RunFailed
from lagrad.problems import flat, writes
from lagrad.problems.buffers import Buffers, ModuleBuffers
from lagrad.problems.probe.replica import Part
from lagrad.runtime.messages import Failure, Finish, Memory, Message, Recall, Reference, Wish
from lagrad.runtime.uplink import Disconnected, Uplink
from lagrad.workers.oracle import CountingOracle
from lagrad.workers.pool import CPU, Pool
from lagrad.workers.runner import Plan, Runner
from lagrad.workers.task import Job, Report, Tensors, take_buffers
from lagrad.workers.tree import Packed, pack, saved_part, unpack

LAST_WORDS_SECONDS = 2
FOUND = "found by lagrad: "
"""Begins the names of objects that are saved without the user naming them. A checkpoint may lack them."""


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass
class Round:
    """A task under way. `y` is where it began."""

    job: Job
    task: Task
    inputs: Tensors
    changed: set[str]  # the buffers that came with it
    oracle: CountingOracle
    y: Tensor
    began: float
    samples: float = 0.0


class Rank:
    """Keeps all of its own tensors on the CPU, so that it takes no memory on the model's device."""

    def __init__(
        self,
        plan: Plan,
        model: nn.Module,
        objects: Mapping[str, Stateful],
        uplink: Uplink,
        pool: Pool,
        number: int,
    ) -> None:
        assert isinstance(plan.algorithm, LocalMethod)
        self.number = number
        self.steps = 0
        self.rounds = 0
        self.round: Round | None = None  # None once the run is over
        self.recalled = False
        self._failure: BaseException | None = None
        self.point: tuple[Tensor, Buffers]  # the latest global one
        self._plan = plan
        self._algorithm = plan.algorithm
        self._model = model
        self._objects = objects
        self._uplink = uplink
        self._runner = Runner(plan, CPU, pool)
        self._parameters = list(flat.trainable(model).values())
        self._buffers = ModuleBuffers(model)
        self._start: Buffers = {}  # rank 0's at the beginning; only those that have changed since travel

    def next_round(self) -> None:
        """Wait for a task and set the model to its first point, or to the result if the run is over."""
        message, tensors = self._receive()
        if isinstance(message, Finish):
            self._conclude(message, tensors)
            return
        inputs = self._runner.inputs(tensors)
        changed = take_buffers(inputs)
        self.point = inputs["x"], self._start | changed
        oracle = self._runner.oracle(message, Part(self._plan.problem, []))
        task = Task(slot=message.slot, **message.values, **inputs)
        y = self._algorithm.begin(oracle, task)
        self._load(y, self.point[1])
        self.round = Round(message, task, inputs, set(changed), oracle, y, time.monotonic())

    def exchange(self) -> None:
        try:
            self._report()
            self.next_round()
        except BaseException as error:
            self._failure = error  # the loop may catch it, but half an exchange cannot be taken up again
            raise

    def answer_recall(self) -> None:
        memory = self._runner.memories.get(self.number)
        state = {"steps": self.steps, "rounds": self.rounds, "objects": self._objects}
        packed = pack(state | {"memory": saved_part(memory) if memory else {}})
        self._uplink.send(Memory(self.number, packed.skeleton), packed.tensors)
        self.recalled = False

    def wish(self, wish: Wish) -> None:
        self._uplink.send(wish)

    def leave(self) -> dict[str, Any]:
        """Hand in the steps so far, and wait for the others. Returns the summary, with the result loaded."""
        if self._failure:
            raise self._failure
        if self.round:
            self.wish(Wish("leave"))  # first, so that the report earns it no new task
            self._report()
            while isinstance((received := self._receive(leaving=True))[0], Job):
                self._decline(received[0])
            self._conclude(received[0], received[1])
        if self.recalled:
            self.answer_recall()
        self._load(*self.point)  # again: the loop's last pass may have moved the buffers
        self.wish(Wish("hang up"))
        message, _ = self._receive()
        assert isinstance(message, Finish)
        summary: dict[str, Any] = unpack(Packed(message.skeleton or "", {}))
        return summary

    def fail(self, error: BaseException) -> None:
        """Tell the coordinator why this rank is going, and give the news a moment to get there."""
        cause = f"it raised {type(error).__name__}: {' '.join(str(error).split())}"
        self._uplink.send(Failure(cause.removesuffix(": ")[:1000], bad_input=False))
        deadline = time.monotonic() + LAST_WORDS_SECONDS
        with suppress(Disconnected):
            while time.monotonic() < deadline:
                if (received := self._uplink.receive()) and isinstance(received[0], Finish):
                    return

    def _report(self) -> None:
        """Send what the round's steps have come to."""
        now, self.round = self.round, None
        assert now is not None
        if not now.oracle.calls:
            if not self.steps and not self._is_at(now.y):
                raise BadInput(
                    "the model changed, but the attached optimizer took no step: attach the one that does"
                )
            self._decline(now.job)
            return
        if set(flat.trainable(self._model).values()) != set(self._parameters):
            raise BadInput("the model's trainable parameters changed: freeze and unfreeze outside the block")
        for place, parameter in zip(self._plan.setting.layout, self._parameters, strict=True):
            place.view(now.y).copy_(parameter.detach())
        result = self._algorithm.finish(now.oracle, now.y, now.task)
        report, outputs = self._runner.finish(now.job, now.oracle, result, now.inputs, now.samples)
        report.finished = time.monotonic()
        report.seconds = report.finished - now.began
        buffers = {
            key: values
            for key, values in self._buffers.read().items()
            if key in now.changed or not writes.same_values(values.cpu(), self._start[key])
        }
        self._uplink.send(report, outputs | self._runner.sendable(report, buffers, self.point[1]))
        self.rounds += 1

    def _receive(self, leaving: bool = False) -> tuple[Job | Finish, Tensors]:
        while True:
            if leaving and self.recalled:
                self.answer_recall()
            message: Message | None
            try:
                message, tensors = self._uplink.receive() or (None, {})
            except Disconnected:
                raise RunFailed(f"rank {self.number} lost its connection to rank 0") from None
            if isinstance(message, Finish) and not message.skeleton:
                raise RunFailed(f"the coordinator ended the run: {message.error or 'it is over'}")
            if isinstance(message, Job | Finish):
                return message, tensors
            if isinstance(message, Reference):
                self._start = unpack(Packed(message.skeleton, tensors))["buffers"]
            if isinstance(message, Memory):
                self._restore(unpack(Packed(message.skeleton, tensors)))
            self.recalled |= isinstance(message, Recall)

    def _restore(self, saved: dict[str, Any]) -> None:
        theirs, ours = (
            sorted(n for n in of if not n.startswith(FOUND)) for of in (saved["objects"], self._objects)
        )
        if theirs != ours:
            raise BadInput(f"the checkpoint holds {theirs}, not {ours}")
        for name, state in saved["objects"].items():
            if name in self._objects:
                self._objects[name].load_state_dict(state)
        self.steps, self.rounds = saved["steps"], saved["rounds"]
        self._runner.remember(self.number, pack(saved["memory"]))

    def _decline(self, job: Job) -> None:
        self._uplink.send(Report.empty(job, time.monotonic()))

    def _conclude(self, finish: Finish, tensors: Tensors) -> None:
        result = unpack(Packed(finish.skeleton or "", tensors))
        self.point = result["x"], self._start | result["buffers"]
        self._load(*self.point)

    def _is_at(self, x: Tensor) -> bool:
        pairs = zip(self._plan.setting.layout, self._parameters, strict=True)
        return all(torch.equal(p.detach().cpu(), place.view(x).to(p.dtype)) for place, p in pairs)

    def _load(self, x: Tensor, buffers: Buffers) -> None:
        for place, parameter in zip(self._plan.setting.layout, self._parameters, strict=True):
            parameter.detach().copy_(place.view(x))
        self._buffers.write(buffers)
