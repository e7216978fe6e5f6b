"""One process and a virtual clock: the same bits as real workers, and a simulation of their timing."""

import heapq
import traceback

import torch
from torch import Tensor

from lagrad.errors import BadInput
from lagrad.runtime.transport import Arrival, Log, Simulation, Transport, task_failed
from lagrad.workers.inject import Hardware, transfer_seconds
from lagrad.workers.pool import Pool
from lagrad.workers.runner import Plan, Runner
from lagrad.workers.task import Job, Tensors, size_of
from lagrad.workers.tree import Packed


class Inline(Transport):
    """Runs each job at once, and holds its result back until the time at which it would arrive.

    The model: a worker runs one task at a time, and so do the coordinator and each direction of its link.
    """

    simulated = True

    def __init__(self, plan: Plan, device: torch.device, workers: int, log: Log) -> None:
        self.pool = self._pool = Pool()
        self._injector = plan.injector
        self._hardware = (plan.injector.of(Hardware) or [Hardware()])[-1]
        self._call_seconds = self._hardware.call_ms / 1e3
        self._runner = Runner(plan, device, self._pool, self._pace if plan.injector.slows else None)
        self._log = log
        self._clock = self._outward_free = self._inward_free = 0.0
        self._worker_free = [0.0] * workers
        self._finishing: list[tuple[float, int, Arrival]] = []

    def now(self) -> float:
        return self._clock

    def snapshot(self, tensor: Tensor) -> Tensor:
        return self._pool.copy(tensor)

    def submit(self, job: Job, tensors: Tensors) -> None:
        worker = job.slot.machine % len(self._worker_free)
        try:
            report, outputs = self._runner.run(job, tensors)
        except BadInput:
            raise
        except Exception:
            raise task_failed(f"worker {worker} (inline)", job, traceback.format_exc()) from None
        size = size_of(tensors)
        self._clock += self._handling(size)
        self._outward_free = max(self._outward_free, self._clock) + transfer_seconds(
            size, self._hardware.mbit
        )
        started = max(self._outward_free, self._worker_free[worker])
        if job.crash:
            started += self._hardware.restart_ms / 1e3
            self._log("lost", worker=worker, cause="an injected crash", repeated_tasks=1)
        report.seconds = report.calls * self._call_seconds + report.injected
        self._worker_free[worker] = finished = started + report.seconds
        heapq.heappush(self._finishing, (finished, job.task, Arrival(report, outputs, worker, finished)))

    def receive(self, until: float) -> Arrival | None:
        if self._finishing:
            finished, _, arrival = self._finishing[0]
            size = size_of(arrival.tensors)
            arrives = max(finished, self._inward_free) + transfer_seconds(size, self._hardware.mbit)
            if arrives <= until:
                heapq.heappop(self._finishing)
                self._inward_free = arrives
                self._clock = max(self._clock, arrives) + self._handling(size)
                return arrival
        self._clock = max(self._clock, until)
        return None

    def memories(self) -> dict[int, Packed]:
        return self._runner.recall_all()

    def restore(self, memories: dict[int, Packed]) -> None:
        self._finishing.clear()
        self._runner.reset(memories)

    def simulation(self) -> Simulation:
        return {
            "arrivals": {task: arrival for _, task, arrival in self._finishing},
            "times": (self._clock, self._outward_free, self._inward_free),
            "workers": self._worker_free,
        }

    def take_up(self, simulation: Simulation, unsent: dict[int, tuple[Job, Tensors]]) -> bool:
        if "links" in simulation or len(simulation["workers"]) != len(self._worker_free):
            return False
        self._clock, self._outward_free, self._inward_free = simulation["times"]
        self._worker_free = simulation["workers"]
        self._finishing = sorted((each.finished, task, each) for task, each in simulation["arrivals"].items())
        return True

    def _handling(self, size: int) -> float:
        return self._hardware.coordinator_ms / 2e3 + size / (self._hardware.coordinator_gbps * 1e9)

    def _pace(self, machine: int, call: int, began: float) -> float:
        return self._injector.duration(machine, call, self._call_seconds) - self._call_seconds
