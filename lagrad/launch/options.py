"""The options of a run: the keywords of `lagrad.run`, the flags of `lagrad run` and the keys of its file."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from lagrad.errors import (
    MAX_COUNT,
    BadInput,
    check_choice,
    check_count,
    check_finite,
    check_number,
    check_type,
    shown,
    unwrap_numpy,
)
from lagrad.schedulers.base import MAX_MACHINES

BACKENDS = ("process", "inline", "gloo", "nccl")
MAX_WORKERS = 1024
MAX_THREADS = 4096


@dataclass(frozen=True, kw_only=True)
class Options:
    steps: int | None = None
    """T of the graph: nodes, layers, rounds or tasks, as the schedule counts them."""
    max_calls: int | None = None
    """Stop at the first step by which this many oracle calls have been granted."""
    max_seconds: float | None = None
    """Stop after this long. On the inline back end the clock is virtual."""
    target_loss: float | None = None
    """Stop at the first evaluation whose loss is at most this."""
    target_accuracy: float | None = None
    """Stop at the first evaluation whose test accuracy, a fraction, is at least this."""
    target_gap: float | None = None
    """Stop at the first evaluation whose gap to the optimum is at most this."""
    callback: Callable[[dict[str, Any]], object] | None = None
    """Sees each row of metrics, and stops the run by returning True."""
    eval_every: int | None = None
    """Steps between evaluations; 0 for none. By default about 50 a run, if anything uses them."""
    seed: int = 0
    """Fixes every sample, sampled machine and injected delay."""
    backend: str = "process"
    """process (ZeroMQ), inline (one process, virtual clock), gloo or nccl."""
    workers: int | None = None
    """Worker processes. By default one a core or GPU, if the graph keeps it busy. With listen: to expect."""
    threads: int = 1
    """Threads of each worker, and of the coordinator. Equal bits need an equal number."""
    device: str = "cpu"
    """cpu, cuda (the workers take the GPUs in turn) or cuda:N."""
    coordinator_device: str | None = None
    """Where the coordinator keeps the model. By default on the workers' kind of device."""
    inject: Sequence[Any] = ()
    """Delays and faults, such as slow:machine=0,ms=20."""
    compress: Any = None
    """bf16 or top-k:fraction=0.01, with error feedback."""
    out: str | Path | None = None
    """The run folder."""
    resume: bool = False
    """If the folder holds this run, go on from its last checkpoint."""
    accept_changes: bool = False
    """Resume, replay or join a run although the model's code, the loss or the data differ from the run's."""
    name: str | None = None
    """The run's name in reports. By default the folder's."""
    progress: bool = False
    """Draw a progress bar on stderr."""
    checkpoint_seconds: float = 60.0
    """Time between checkpoints; 0 for none at all."""
    listen: str | None = None
    """HOST:PORT at which workers on other hosts may join. Also LAGRAD_LISTEN."""
    connect: str | None = None
    """Lend this host's workers to the run that listens at HOST:PORT. Also LAGRAD_CONNECT."""
    local_workers: int | None = None
    """With listen, connect or torchrun: the workers that this process starts. Also LAGRAD_LOCAL_WORKERS."""
    machines: str | None = None
    """The machines whose data this host holds, such as 0-24,30. Also LAGRAD_MACHINES."""
    liveness_timeout: float = 20.0
    """Seconds after which a frozen or unreachable worker is given up. A busy one is only reported."""
    task_timeout: float = 3600.0
    """Seconds after which a worker that is still on one task is replaced."""
    wait_timeout: float = 300.0
    """Seconds to wait for workers, for a coordinator, or for the holder of some data."""
    on_lost_data: str = "fail"
    """When nobody holds a machine's data after wait_timeout: fail, or continue without it."""

    def __post_init__(self) -> None:
        unwrap_numpy(self)
        check_choice("backend", self.backend, BACKENDS)
        for name in ("steps", "max_calls"):
            check_count(name, getattr(self, name))
        check_count("threads", self.threads, most=MAX_THREADS)
        for name in ("eval_every", "seed"):
            check_count(name, getattr(self, name), least=0)
        check_count("workers", self.workers, most=MAX_COUNT if self.backend == "inline" else MAX_WORKERS)
        check_count("local_workers", self.local_workers, least=0, most=MAX_WORKERS)
        for name in ("max_seconds", "task_timeout", "wait_timeout"):
            check_number(name, getattr(self, name))
        check_number("liveness_timeout", self.liveness_timeout, most=86400)
        check_number("checkpoint_seconds", self.checkpoint_seconds, zero=True)
        check_number("target_gap", self.target_gap, zero=True)
        check_number("target_accuracy, a fraction,", self.target_accuracy, most=1)
        check_finite("target_loss", self.target_loss)
        check_folder("out", self.out)
        check_type("name", self.name, str, "text")
        for name in ("progress", "accept_changes"):
            check_type(name, getattr(self, name), bool, "true or false")
        for name in ("listen", "connect"):
            check_type(name, getattr(self, name), str, 'text such as "HOST:5555"')
        check_type("machines", self.machines, str | int, 'text such as "0-24,30"')
        for name in ("device", "coordinator_device"):
            if type(getattr(self, name)).__module__ == "torch":  # a torch.device, without importing torch
                object.__setattr__(self, name, str(getattr(self, name)))
            check_type(name, getattr(self, name), str, '"cpu", "cuda" or "cuda:N"')
        if not isinstance(self.resume, bool):
            raise BadInput(f"resume must be True or False, not {shown(self.resume)}: give the folder as out")
        check_choice("on_lost_data", self.on_lost_data, ("fail", "continue"))
        if self.callback is not None and not callable(self.callback):
            raise BadInput(f"callback must be a function of a row of metrics, not {shown(self.callback)}")
        if self.listen and self.connect:
            raise BadInput("a process either listens or connects, not both")
        if isinstance(self.inject, str) or not isinstance(self.inject, Sequence):
            object.__setattr__(self, "inject", (self.inject,))
        self.held_machines()

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Options":
        """None stands for the default."""
        for name in given:
            check_choice("option", name, NAMES)
        return Options(**{name: value for name, value in given.items() if value is not None})

    @property
    def targets(self) -> dict[str, float]:
        named = {"loss": self.target_loss, "accuracy": self.target_accuracy, "gap": self.target_gap}
        return {metric: target for metric, target in named.items() if target is not None}

    def check_ending(self) -> None:
        if self.steps or self.max_calls or self.max_seconds:
            return
        if not (self.targets or self.callback):
            raise BadInput("say when to stop: give steps, max_calls, max_seconds, a target or a callback")
        if self.eval_every == 0:
            goal = f"target_{next(iter(self.targets))}" if self.targets else "callback"
            raise BadInput(
                f"{goal} can end a run only at an evaluation, and eval_every=0 allows none: "
                "raise eval_every, or give steps, max_calls or max_seconds"
            )

    def held_machines(self) -> list[int] | None:
        """
        >>> Options(machines="0-2, 7").held_machines()
        [0, 1, 2, 7]
        """
        if self.machines is None:
            return None
        held: list[int] = []
        for part in str(self.machines).split(","):
            span = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part)
            if not span or not int(span[1]) <= int(span[2] or span[1]) < MAX_MACHINES:
                raise BadInput(
                    f"machines must be numbers and rising ranges such as 0-24,30, not {shown(self.machines)}"
                )
            held += range(int(span[1]), int(span[2] or span[1]) + 1)
        return held


def check_folder(name: str, path: object) -> None:
    if path is not None and (not isinstance(path, str | PathLike) or "\0" in str(path)):
        raise BadInput(f"{name} must be the path of a folder, not {shown(path)}")


NAMES = tuple(field.name for field in dataclasses.fields(Options))
