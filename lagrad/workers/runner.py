"""Run tasks. The same code serves a worker process, the inline back end and a collective's rank."""

import time
from dataclasses import dataclass, field
from functools import cached_property

import torch

from lagrad.algos.base import Algorithm, Result, Setting, State, Task
from lagrad.problems.base import Problem
from lagrad.problems.buffers import Buffers, spoilt
from lagrad.problems.probe.calls import Probe
from lagrad.problems.probe.replica import Address, Part, Replica
from lagrad.problems.probe.trial import probed
from lagrad.problems.probe.watch import Watch
from lagrad.problems.sample import key_of
from lagrad.schedulers import Slot
from lagrad.workers.compress import Codec
from lagrad.workers.guard import WRITTEN, PointGuard
from lagrad.workers.inject import Injector
from lagrad.workers.oracle import CountingOracle, Pace
from lagrad.workers.pool import CPU, Pool
from lagrad.workers.task import Job, Report, Tensors, marked, split, take_buffers
from lagrad.workers.tree import Packed, pack, saved_part, tensors_in, unpack


@dataclass(frozen=True)
class Plan:
    """All that a task's result depends on, beside the task."""

    problem: Problem
    algorithm: Algorithm
    setting: Setting
    injector: Injector
    codec: Codec | None
    threads: int
    probe: Probe = field(default_factory=Probe)

    def opened(self, tensors: Tensors, device: torch.device, pool: Pool) -> Tensors:
        """Tensors that have travelled, as an algorithm sees them."""
        if device != CPU:
            tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        return self.codec.decode(tensors, pool) if self.codec else dict(tensors)


class Runner:
    """Turns jobs into reports, and holds the state of the machines that it has served."""

    def __init__(self, plan: Plan, device: torch.device, pool: Pool, pace: Pace | None = None) -> None:
        self.memories: dict[int, State] = {}
        self._plan = plan
        self._device = device
        self._pool = pool
        self._pace = pace or (self._sleep if plan.injector.slows else None)
        self._parts: dict[Address, tuple[Part, Watch]] = {}
        self._guard = PointGuard()
        self._sharded = plan.problem.sharded

    def prepare(self) -> None:
        """Pay for a GPU's start and for the probe now, and not in the first task."""
        if self._device.type == "cuda":
            torch.ones(1, 1, device=self._device).mm(torch.ones(1, 1, device=self._device)).item()
        _ = self._shared

    def run(self, job: Job, tensors: Tensors) -> tuple[Report, Tensors]:
        """The tensors returned are the receiver's own: nothing here refers to them any more."""
        started = time.monotonic()
        plan, slot = self._plan, job.slot
        part, watch = self._parts.get((slot.machine, slot.oracle)) or self._open(slot)
        problem, inputs = part.problem, self.inputs(tensors)
        changed = take_buffers(inputs)
        if buffers := problem.buffers:
            buffers.set(changed)
        versions = [tensor._version for tensor in inputs.values()]
        guard = (
            self._guard.over(inputs.values(), problem.module is not None) if problem.runs_user_code else None
        )
        oracle = self.oracle(job, part, guard)
        result = plan.algorithm.work(oracle, Task(slot=slot, **job.values, **inputs))
        if versions != [tensor._version for tensor in inputs.values()]:
            raise RuntimeError(
                "`work` changed a tensor of its task, which other tasks share: use oracle.copy"
            )
        report, outputs = self.finish(job, oracle, result, inputs, problem.weight)
        written = guard.close() if guard else None
        if buffers and slot.oracle == "f":
            outputs |= self.sendable(report, buffers.changed(), changed)
            outputs |= marked({} if written is None else {WRITTEN: written})
        watch.count(oracle.calls)
        report.finished = time.monotonic()
        report.seconds = report.finished - started
        return report, outputs

    def inputs(self, tensors: Tensors) -> Tensors:
        """A job's tensors as `work` sees them."""
        return self._plan.opened(tensors, self._device, self._pool)

    def oracle(self, job: Job, part: Part, guard: PointGuard | None = None) -> CountingOracle:
        slot = job.slot
        if self._sharded or slot.oracle == "h":
            first_key = key_of(slot.machine + 1, job.turn)
        else:
            first_key = key_of(0, job.turn if slot.open else job.node)
        return CountingOracle(
            job, part, guard, first_key, self._plan.setting, self.memories, self._pool, self._pace
        )

    def finish(
        self, job: Job, oracle: CountingOracle, result: Result, inputs: Tensors, weight: float | None
    ) -> tuple[Report, Tensors]:
        """Check, detach and compress what `work` returned."""
        if not isinstance(result, Result):
            raise TypeError(f"`work` must return a Result, not {type(result).__name__}")
        values, outputs = split(result)
        weight = float(values.pop("weight", max(oracle.calls, 1) if weight is None else weight))
        not_finite = oracle.not_finite(list(outputs.values()))
        self._disown(outputs, inputs, self.memories.get(job.slot.machine))
        if self._plan.codec and not not_finite:
            updates = self._plan.algorithm.updates
            outputs = self._plan.codec.encode_result(outputs, updates, oracle.memory, self._pool)
        memory = self.memories.get(job.slot.machine)
        report = Report(job.task, job.version, oracle.calls, weight, values, oracle.loss)
        report.injected, report.not_finite = oracle.injected, not_finite
        report.unused = sorted(oracle.unused)
        report.remembers = memory is not None and bool(saved_part(memory))
        return report, outputs

    def sendable(self, report: Report, now: Buffers, received: Buffers) -> Tensors:
        """The buffers for a result. One that has overflowed is left out, lest it spoil the others'."""
        report.spoilt = spoilt(now, self._plan.probe.start.buffers | received) if now else []
        return marked({key: values for key, values in now.items() if key not in report.spoilt})

    def recall(self, machine: int) -> Packed:
        return pack(saved_part(self.memories[machine]), self._pool.stage)

    def recall_all(self) -> dict[int, Packed]:
        return {
            machine: self.recall(machine) for machine, state in self.memories.items() if saved_part(state)
        }

    def remember(self, machine: int, memory: Packed) -> None:
        self.memories[machine] = State(**unpack(memory, self._device))

    def reset(self, memories: dict[int, Packed]) -> None:
        self.memories.clear()
        for machine, memory in memories.items():
            self.remember(machine, memory)

    @cached_property
    def _shared(self) -> tuple[Replica, Watch]:
        """The copy of the problem that serves every machine but those with private data."""
        replica = Replica(self._plan.problem, self._device, self._plan.probe.start)
        return replica, Watch(replica, self._plan.probe)

    def _open(self, slot: Slot) -> tuple[Part, Watch]:
        plan, address = self._plan, (slot.machine, slot.oracle)
        if plan.problem.is_private(*address):  # only its holder can probe it
            problem, (x, buffers, _) = plan.problem.part(*address), plan.probe.start
            x = problem.initial() if x is None else x
            probe, _ = probed(problem, [address], self._device, x, buffers, plan.probe.seed, evaluates=False)
            replica = Replica(problem, self._device, probe.start)
            watch = Watch(replica, probe)
        else:
            replica, watch = self._shared
        self._parts[address] = replica.part(*address), watch
        return self._parts[address]

    def _disown(self, outputs: Tensors, inputs: Tensors, memory: State | None) -> None:
        """Copy the outputs that something else can still read or write."""
        kept = [*inputs.values(), *tensors_in(vars(memory))] if memory else inputs.values()
        taken = {tensor.untyped_storage().data_ptr() for tensor in kept}
        for name, tensor in outputs.items():
            address = tensor.data_ptr()
            if address in taken or self._pool.mapping.offset_of(tensor) is None:
                outputs[name] = self._pool.copy(tensor)
            taken.add(address)

    def _sleep(self, machine: int, call: int, began: float) -> float:
        ended = time.monotonic()
        due = began + self._plan.injector.duration(machine, call, ended - began)
        if due <= ended:
            return 0.0
        time.sleep(max(due - time.monotonic(), 0))
        return time.monotonic() - ended
