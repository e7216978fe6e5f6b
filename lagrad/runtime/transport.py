"""What the coordinator needs from whatever carries its tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from torch import Tensor

from lagrad.errors import RunFailed
from lagrad.workers.pool import Pool
from lagrad.workers.task import Job, Report, Tensors
from lagrad.workers.tree import Packed

Log = Callable[..., None]
"""Records an event: `log("joined", worker=0)`."""


@dataclass(slots=True)
class Arrival:
    """A finished task. With no worker, its machine's data was lost and the run goes on without it."""

    report: Report
    tensors: Tensors
    worker: int | None
    finished: float  # on the transport's clock
    size: int | None = None  # the bytes of its own result, where `tensors` are a mean or absent
    declined: bool = False  # its worker had nothing left to do, so its nodes stay idle

    @staticmethod
    def lost(job: Job, now: float) -> "Arrival":
        return Arrival(Report.empty(job), {}, None, now)

    def state_dict(self) -> dict[str, Any]:
        report = msgspec.to_builtins(self.report)
        return {"report": report, "tensors": self.tensors, "worker": self.worker, "finished": self.finished}

    @staticmethod
    def from_state_dict(state: dict[str, Any]) -> "Arrival":
        report = msgspec.convert(state["report"], Report)
        return Arrival(report, state["tensors"], state["worker"], state["finished"])


Simulation = dict[str, Any]
"""The state of a virtual clock. Under "arrivals" it has, by task, the results that are still on their way."""


@dataclass(frozen=True)
class Patience:
    liveness_seconds: float
    task_seconds: float
    wait_seconds: float
    goes_on: bool  # without the machines whose data nobody holds


class MemoryLost(Exception):
    """A worker was lost with the state of some machines, so the run must go back to a checkpoint."""


class Transport:
    """Runs each job that it is given, and returns its arrival exactly once.

    A machine's jobs run in the order of submission. Arrivals of different machines come in any order.
    """

    pool: Pool | None = None
    """Memory that workers read as it is. None where a job is over before anything can change."""

    simulated = False
    """Whether its clock is virtual. A job is then done at once, and only its arrival waits."""

    def now(self) -> float:
        raise NotImplementedError

    def snapshot(self, tensor: Tensor) -> Tensor:
        """A copy that is cheap to submit, to any number of machines."""
        return self.pool.stage(tensor) if self.pool else tensor

    def submit(self, job: Job, tensors: Tensors) -> None:
        """Nobody may change `tensors` until the job has arrived."""
        raise NotImplementedError

    def receive(self, until: float) -> Arrival | None:
        """The next arrival. Returns None at `until`, and now and then before, so that signals are seen."""
        raise NotImplementedError

    def memories(self) -> dict[int, Packed]:
        """The state of each machine that has any. Every job must have arrived, unless it is `simulated`."""
        raise NotImplementedError

    def restore(self, memories: dict[int, Packed]) -> None:
        """Forget all jobs, and give the machines this state."""
        raise NotImplementedError

    def simulation(self) -> Simulation:
        """The state of a `simulated` transport, taken without moving its clock."""
        raise NotImplementedError

    def take_up(self, simulation: Simulation, unsent: dict[int, tuple[Job, Tensors]]) -> bool:
        """Go on from `simulation` and its `unsent` jobs. Returns False if it is of another layout."""
        return False

    def agree(self, wishes: int) -> int:
        """The flags to act on now, which must be the same wherever this loop is running."""
        return wishes


def task_failed(worker: str, job: Job | None, traceback: str) -> RunFailed:
    where = f" in step {job.slot.step} on machine {job.slot.machine}" if job else ""
    return RunFailed(f"{worker} failed{where}:\n{traceback.rstrip()}")
