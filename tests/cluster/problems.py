"""The problems that the processes of a rig build. They look for their cues in the working directory."""

import os
import signal
import socket
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import nn

from lagrad import problems
from tests.support import probing


def pace(*_):
    if probing():
        return
    with suppress(FileNotFoundError):
        time.sleep(0.01 + max(time.time() - os.stat("hold").st_mtime, 0) / 15)


def mishap():
    """What the file `mishap` asks of the worker that takes it, or `curse` of every worker."""
    if probing():
        return
    with suppress(FileNotFoundError):
        os.rename("mishap", "mishap.taken")
        _suffer(Path("mishap.taken").read_text())
    with suppress(FileNotFoundError):
        _suffer(Path("curse").read_text())


def _suffer(what):
    if what == "raise":
        raise ArithmeticError("a mishap")
    if what == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(float(what))


def bowl(centre=1.0, dim=33):
    def grad(x, rng):
        pace()
        mishap()
        return x - centre + torch.randn(x.shape, generator=rng)

    return problems.Function(torch.zeros(dim), grad=grad, value=lambda x: (x - centre).square().sum() / 2)


def wide():
    """A point takes several frames."""
    return bowl(dim=600_000)


def other():
    return bowl(dim=34)


def regression(seed=0, width=6):
    """With batch statistics and dropout."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.1), nn.Linear(width, 1)
        )
        torch.manual_seed(seed)
        inputs = 5 + torch.randn(32, 3)
    model.register_forward_hook(lambda module, *_: pace() if module.training else None)
    return problems.Supervised(model, nn.functional.mse_loss, (inputs, inputs.mean(1, keepdim=True)), 8)


def _private(make, index):
    if folder := os.environ.get("OPENED"):
        Path(folder, f"{index} {socket.gethostname()}").touch()
    return make(index + 1)


def hundred_helpers():
    """Each host has other data for the target, and only the coordinator's counts."""
    target = regression(int(os.environ.get("TARGET_SEED", "0")))
    return problems.Auxiliary(target, [partial(_private, regression, index) for index in range(100)])


def two_helpers():
    return problems.Auxiliary(bowl(), [partial(_private, bowl, index) for index in range(2)])


def two_shards():
    return problems.Sharded([partial(_private, bowl, index) for index in range(2)], bowl())
