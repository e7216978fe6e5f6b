"""Evaluation of snapshots, beside the loop."""

import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lagrad.problems.buffers import Buffers
from lagrad.problems.flags import TorchFlags
from lagrad.problems.probe.replica import Replica
from lagrad.workers.runner import Plan

QUEUE_BYTES = 256 << 20
QUEUE_LENGTH = 64


class Snapshot(NamedTuple):
    x: Tensor
    buffers: Buffers  # those that differ from the run's first
    row: dict[str, Any]  # where the run stood, and once evaluated the metrics too
    begun: int | None = None  # the scheduler's steps, which in a free run are ahead of the row's
    error: Exception | None = None  # why it could not be evaluated


class Evaluator:
    """Evaluates in a thread, or at once where the oracle runs in this process and shares its generators."""

    def __init__(self, plan: Plan, device: torch.device, threaded: bool) -> None:
        self.seconds = 0.0
        self.expected_seconds = plan.probe.evaluation_seconds
        self._plan = plan
        self._device = device
        self._thread = (
            ThreadPoolExecutor(1, "lagrad-evaluation", TorchFlags().apply_to_thread) if threaded else None
        )
        self._queue: deque[tuple[Snapshot, Future[Snapshot]]] = deque()
        self._room = QUEUE_LENGTH

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    @property
    def waiting(self) -> list[Snapshot]:
        """Those submitted that `finished` has not yet given back."""
        return [snapshot for snapshot, _ in self._queue]

    def evaluate(self, snapshot: Snapshot) -> Snapshot:
        """Add the metrics to the row. A failure is returned as `error`, so that it costs no training."""
        began, row = time.monotonic(), {**snapshot.row, "loss": None, "accuracy": None, "gap": None}
        try:
            return snapshot._replace(row=row | self._metrics(snapshot))
        except Exception as error:
            return snapshot._replace(row=row, error=error)
        finally:
            self.seconds += time.monotonic() - began

    def submit(self, snapshot: Snapshot) -> None:
        self._room = min(QUEUE_LENGTH, math.ceil(QUEUE_BYTES / max(snapshot.x.nbytes, 1)))
        if self._thread:
            future = self._thread.submit(self.evaluate, snapshot)
        else:
            future = Future()
            future.set_result(self.evaluate(snapshot))
        self._queue.append((snapshot, future))

    def finished(self, wait: bool = False) -> Iterator[Snapshot]:
        """Evaluated snapshots, in order. It waits unasked only when too many are queued."""
        while self._queue and (wait or len(self._queue) > self._room or self._queue[0][1].done()):
            yield self._queue.popleft()[1].result()

    def discard(self) -> None:
        started = [future for _, future in self._queue if not future.cancel()]
        self._queue.clear()
        for future in started:
            future.exception()  # the replica is free again once this returns

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(cancel_futures=True)

    def _metrics(self, snapshot: Snapshot) -> dict[str, Any]:
        metrics = self._replica.evaluate(snapshot.x, snapshot.buffers)
        loss, optimum = metrics.get("loss"), self._plan.problem.constants.optimum
        return {"gap": None if loss is None or optimum is None else loss - optimum, **metrics}

    @cached_property
    def _replica(self) -> Replica:
        return Replica(self._plan.problem, self._device, self._plan.probe.start)
