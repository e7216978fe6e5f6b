"""What the tests of the runtime share."""

import json
import os
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass

import psutil
import torch

from lagrad import problems
from lagrad.algos import Algorithm, Result

LAGRAD = [sys.executable, "-m", "lagrad"]


def probing():
    """Whether this is one of the probe's uncounted calls, which the tests' faults and tallies leave alone."""
    return any(
        f"{os.sep}probe{os.sep}" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)
    )


def noisy(dim=33, dtype=torch.float32, hook=None):
    """A quadratic with noise from the sample's generator. `hook()` runs in every counted call."""

    def grad(x, rng):
        if hook and not probing():
            hook()
        return x - 1 + torch.randn(x.shape, generator=rng).to(x.dtype)

    return problems.Function(
        torch.zeros(dim, dtype=dtype), grad=grad, value=lambda x: (x - 1).square().sum() / 2
    )


@dataclass(frozen=True)
class Probe(Algorithm):
    """Each node returns 1 + the largest value that it can see, so the output is the graph's depth."""

    def work(self, oracle, task):
        value = max(float(task.x[0]), getattr(oracle.memory, "value", 0))
        for _ in range(task.slot.k):
            oracle.grad(task.x)
            value += 1
        oracle.memory.value = value
        # A barrier averages by name, so each machine reports under its own.
        return Result(**{f"seen_{task.slot.machine}": value})

    def tell(self, state, result):
        values = [value for name, value in vars(result).items() if name.startswith("seen_")]
        state.x.clamp_(min=max(values))


def once(flag):
    """True for exactly one caller, across processes."""
    try:
        os.close(os.open(flag, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def events(folder, kind):
    path = folder / "events.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def shell(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=200, **options)
