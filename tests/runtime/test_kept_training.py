"""Divergence, a failing evaluation or callback, and a full disk all leave the user the training."""

import errno
import math
import os
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import lagrad
from lagrad import algos, problems
from lagrad.analysis.audit import audit
from lagrad.runtime import journal, session
from tests.support import noisy

SGD = algos.DelayedSGD(lr=0.05)


def steep():
    return problems.Function(torch.ones(2), grad=lambda x, rng: x.clone())


def last_finite(releases, lr):
    """Plain gradient descent on `steep`. Each release is the number of the update whose point it read."""
    points = [torch.ones(2)]
    for version in releases:
        if not (point := torch.add(points[-1], points[version], alpha=-lr)).isfinite().all():
            return points[-1]
        points.append(point)
    raise AssertionError("it did not overflow")


@pytest.mark.parametrize(
    ("algorithm", "schedule", "backend"),
    [
        ("delayed-sgd", "delay:tau=4", "inline"),
        ("delayed-sgd", "delay:tau=4", "process"),
        ("delayed-sgd", "path", "inline"),
        ("delayed-sgd", "async:machines=3", "inline"),
        ("delayed-sgd", "async:machines=3", "process"),
        ("minibatch-sgd", "layer:machines=2", "process"),
        ("minibatch-sgd", "layer:machines=2", "gloo"),
    ],
)
def test_an_update_that_overflows_leaves_the_point_before_it(tmp_path, algorithm, schedule, backend):
    options = {"steps": 900, "workers": 2, "inject": ["exponential:ms=0.1"], "out": tmp_path}
    with pytest.raises(lagrad.Diverged) as caught:
        lagrad.run(steep(), f"{algorithm}:lr=1e6", schedule, backend=backend, **options)
    read = {entry.step: entry.version for entry in lagrad.Record(tmp_path).trace()}
    expected, result = last_finite(read.values(), 1e6), caught.value.result
    assert torch.equal(result.x, expected)
    assert torch.equal(load_file(tmp_path / "model.safetensors")["x"], expected)
    assert audit(tmp_path).findings == ()
    assert lagrad.replay(tmp_path, steep(), backend="inline").summary["digest"] == result.summary["digest"]


@pytest.mark.parametrize("folder", [False, True])
@pytest.mark.parametrize("schedule", ["delay:tau=3", "async:machines=3"])
def test_the_search_starts_at_the_last_checkpoint_which_is_finite(tmp_path, monkeypatch, folder, schedule):
    """The gradient stays finite at an infinite point, so no worker notices."""
    told = []

    @dataclass(frozen=True)
    class Doubling(algos.Algorithm):
        def tell(self, state, result):
            told.append(result.slot.step)
            state.x.mul_(2.0**10)

    monkeypatch.setattr(session, "CHECKPOINT_SHARE", math.inf)
    problem = problems.Function(torch.ones(1), grad=lambda x, rng: torch.zeros(1))
    options = {"checkpoint_seconds": 1e-9, "out": tmp_path if folder else None}
    with pytest.raises(lagrad.Diverged) as caught:
        lagrad.run(problem, Doubling(), schedule, steps=99, backend="inline", **options)
    assert caught.value.result.x.item() == 2.0**120
    assert len(told) == 13 + 1


class Swelling(nn.Linear):
    """Its statistic overflows in the fourth call, and would spoil the fifth."""

    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("mask", torch.tensor([-math.inf]))

    def forward(self, inputs):
        output = super().forward(inputs) + 0 * self.scale
        if self.training:
            self.scale.mul_(2.0**40)
        return output


def test_statistics_that_overflow_keep_their_last_finite_value():
    problem = problems.Supervised(Swelling(), nn.functional.mse_loss, (torch.ones(2, 1),) * 2, 2)
    result = lagrad.run(problem, SGD, "path", steps=50, backend="inline")
    assert result.summary["warnings"] == [
        "the buffers *scale float32 turned NaN or infinite in 47 tasks, and were left out of those"
    ]
    assert result.model.scale.item() == 2.0**120


def test_a_point_that_is_not_finite_meets_no_goal():
    def stop_at_overflow(row):
        return row["step"] >= 7

    options = {"steps": 50, "backend": "inline", "eval_every": 1, "callback": stop_at_overflow}
    with pytest.raises(lagrad.Diverged) as caught:
        lagrad.run(steep(), "delayed-sgd:lr=1e6", "path", **options)
    assert torch.equal(caught.value.result.x, last_finite(range(50), 1e6))


def test_an_attached_loop_keeps_its_last_finite_model():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def train():
        with lagrad.attach(model, optimizer, "local-sgd:outer_lr=1e6", "intermittent:machines=1,k=1"):
            for _ in range(20):
                optimizer.zero_grad()
                (model.weight.square().sum() / 2).backward()
                optimizer.step()

    with pytest.raises(lagrad.Diverged) as caught:
        train()
    assert caught.value.result.x[0] == pytest.approx(last_finite(range(20), 1e6)[0])


class Fragile(problems.Function):
    def evaluate(self, x):
        if x[0] > 0.5:
            raise MemoryError("the test set does not fit")
        return {}


def log_until_step_20(row):
    if row["step"] >= 20:
        raise ConnectionError("no route")


def drift(kind=problems.Function):
    return kind([0.0], grad=lambda x, rng: -torch.ones(1) / 2)


@pytest.mark.parametrize("folder", [False, True])
@pytest.mark.parametrize("backend", ["inline", "process"])
@pytest.mark.parametrize(
    ("problem", "options", "cause"),
    [
        (drift(Fragile), {"eval_every": 10}, MemoryError),
        (drift(Fragile), {"eval_every": 0}, MemoryError),
        (drift(), {"eval_every": 10, "callback": log_until_step_20}, ConnectionError),
    ],
    ids=["evaluation", "last evaluation", "callback"],
)
def test_a_failure_beside_the_training_keeps_it(tmp_path, problem, options, cause, backend, folder):
    with pytest.raises(lagrad.RunFailed, match=f"failed at step .*{cause.__name__}") as caught:
        lagrad.run(
            problem, SGD, "path", steps=60, backend=backend, out=tmp_path if folder else None, **options
        )
    result = caught.value.result
    assert isinstance(caught.value.__cause__, cause)
    assert "(test_kept_training.py, line " in str(caught.value)
    assert result.summary["stopped"] == "failed"
    assert result.summary["updates"] >= 20
    assert result.x.item() == pytest.approx(result.summary["updates"] * 0.025)
    if folder:
        assert torch.equal(load_file(tmp_path / "model.safetensors")["x"], result.x)
        assert lagrad.resume(tmp_path, drift(), backend="inline").x.item() == pytest.approx(60 * 0.025)
        assert audit(tmp_path).findings == ()


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("log", ["trace.jsonl", "metrics.jsonl", "events.jsonl", "the model"])
def test_a_disk_that_fills_up_ends_the_run_with_its_result_and_its_checkpoints(tmp_path, monkeypatch, log):
    def fill_up(row):
        if row["step"] == 40 and log == "the model":
            patch.setattr(journal, "save_file", no_space)
        elif row["step"] == 40:
            descriptors = (int(name) for name in os.listdir("/proc/self/fd"))
            [own] = [n for n in descriptors if os.path.realpath(f"/proc/self/fd/{n}") == str(tmp_path / log)]
            with open("/dev/full", "wb") as full:
                os.dup2(full.fileno(), own)

    pieces, options = (noisy(), SGD, "delay:tau=3"), {"backend": "inline", "eval_every": 10}
    lagrad.run(*pieces, steps=20, out=tmp_path, **options)
    with monkeypatch.context() as patch, pytest.raises(lagrad.RunFailed, match="No space left") as caught:
        lagrad.resume(tmp_path, noisy(), steps=200, callback=fill_up)
    assert "\n" not in str(caught.value)
    assert caught.value.result.summary["updates"] > 35
    whole = lagrad.run(*pieces, steps=200, **options)
    assert lagrad.resume(tmp_path, noisy()).summary["digest"] == whole.summary["digest"]
    assert audit(tmp_path).findings == ()
