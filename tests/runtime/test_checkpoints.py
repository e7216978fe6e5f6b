"""A run that is stopped anywhere and resumed ends with the unbroken run's bits."""

import errno
import gc
import math
import os
import signal
from dataclasses import dataclass

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import lagrad
from lagrad import algos, problems
from lagrad.analysis.audit import audit
from lagrad.runtime import session
from lagrad.schedulers import Delay, Intermittent
from lagrad.workers.tree import pack, unpack
from tests.algos.table import CASES
from tests.support import events, noisy, once

SGD = algos.DelayedSGD(lr=0.05)
COUNTS = ("digest", "calls", "depth", "size", "updates", "staleness", "bytes")


def interrupt_at(step):
    def callback(row):
        if row["step"] == step:
            signal.raise_signal(signal.SIGTERM)

    return callback


def counts(result):
    return {key: result.summary[key] for key in COUNTS}


def broken_run(folder, step=30, **options):
    with pytest.raises(lagrad.Interrupted):
        lagrad.run(
            noisy(),
            SGD,
            Delay(4),
            steps=60,
            backend="inline",
            eval_every=1,
            callback=interrupt_at(step),
            out=folder,
            **options,
        )


@pytest.fixture(scope="module")
def unbroken():
    return counts(lagrad.run(noisy(), SGD, Delay(4), steps=60, backend="inline"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_every_algorithm_resumes_on_other_workers(tmp_path, case):
    pieces, inject = (case.problem(), case.algorithm, case.scheduler), ["exponential:ms=0.05"]
    stop = {"eval_every": 1, "callback": interrupt_at(case.steps // 2 + 1), "inject": inject}
    with pytest.raises(lagrad.Interrupted, match="SIGTERM"):
        lagrad.run(*pieces, steps=case.steps, backend="inline", out=tmp_path, **stop)
    resumed = lagrad.resume(tmp_path, *pieces[:2], backend="process", workers=2, eval_every=0)
    assert events(tmp_path, "resumed")[0]["step"] > case.steps // 2
    assert audit(tmp_path).findings == ()
    assert torch.equal(lagrad.resume(tmp_path, *pieces[:2]).x, resumed.x)
    if case.imposed:
        assert counts(resumed) == counts(lagrad.run(*pieces, steps=case.steps, backend="inline"))
    else:
        assert counts(resumed) == counts(lagrad.replay(tmp_path, *pieces[:2], backend="inline"))


@pytest.mark.parametrize(
    ("algorithm", "schedule"),
    [("local-sgd:lr=0.1", "intermittent:machines=3,k=2"), ("naive:lr=0.1", "helpers:k=2")],
)
@pytest.mark.parametrize("stuck", [0, 2, 3])
def test_a_signal_in_the_middle_of_a_barrier_leaves_a_checkpoint(tmp_path, algorithm, schedule, stuck):
    class Stuck(problems.Function):
        def gradient(self, x, sample, out):
            if x.any() and once(tmp_path / "stuck"):
                os.kill(launcher, signal.SIGTERM)
                signal.pause()
            return super().gradient(x, sample, out)

        add_gradient = problems.Problem.add_gradient

    def part(machine):
        return (Stuck if machine == stuck % (3 + ("helpers" in schedule)) else problems.Function)(
            [0.0] * 3, grad=lambda x, rng: x - torch.rand(3, generator=rng)
        )

    launcher, parts = os.getpid(), [part(machine) for machine in range(4)]
    problem = (
        problems.Auxiliary(parts[3], parts[:3]) if "helpers" in schedule else problems.Sharded(parts[:3])
    )
    with pytest.raises(lagrad.Interrupted):
        lagrad.run(problem, algorithm, schedule, steps=6, workers=4, out=tmp_path / "run")
    resumed = lagrad.resume(tmp_path / "run", problem)
    assert 0 < events(tmp_path / "run", "resumed")[0]["step"] < 6
    assert counts(resumed) == counts(lagrad.run(problem, algorithm, schedule, steps=6, backend="inline"))


@pytest.mark.parametrize("checkpoint_seconds", [1e-9, 0])
def test_lost_machine_state_rolls_the_run_back(tmp_path, checkpoint_seconds, monkeypatch):
    monkeypatch.setattr(session, "CHECKPOINT_SHARE", math.inf)  # so that every step can have one
    pieces = noisy(), algos.Scaffold(lr=0.05), Intermittent(4, k=2)
    options = {"inject": ["crash:machine=1,step=30"], "checkpoint_seconds": checkpoint_seconds}
    result = lagrad.run(*pieces, steps=40, workers=2, out=tmp_path, **options)
    faults = result.summary["faults"]
    assert (faults["lost_workers"], faults["rollbacks"]) == (1, 1)
    assert faults["repeated_tasks"] == (4 if checkpoint_seconds else 31 * 4)
    assert counts(result) == counts(lagrad.run(*pieces, steps=40, backend="inline"))
    assert audit(tmp_path).findings == ()


def test_a_finished_run_extends_to_the_longer_runs_bits(tmp_path, unbroken):
    short = lagrad.run(noisy(), SGD, Delay(4), steps=25, workers=2, out=tmp_path)
    assert counts(lagrad.resume(tmp_path, noisy())) == counts(short)
    assert counts(lagrad.resume(tmp_path, noisy(), steps=60)) == unbroken
    assert audit(tmp_path).findings == ()
    with pytest.raises(lagrad.BadInput, match="already made 60 steps"):
        lagrad.resume(tmp_path, noisy(), steps=30)
    assert lagrad.Record(tmp_path).summary["digest"] == unbroken["digest"]


def test_step_sizes_that_depend_on_the_length_forbid_an_extension(tmp_path):
    lagrad.run("coin", "averaged-sgd", "path", steps=20, backend="inline", out=tmp_path)
    with pytest.raises(lagrad.BadInput, match="cannot be extended"):
        lagrad.resume(tmp_path, steps=40)


def test_resume_checks_that_the_run_is_the_same(tmp_path):
    broken_run(tmp_path)
    for arguments, options, message in [
        ((), {}, "made in Python"),
        ((noisy(34),), {}, "parameters differs"),
        ((noisy(), algos.DelayedSGD(lr=0.1)), {}, "algorithm differs"),
        ((noisy(),), {"seed": 5}, "seed differs"),
    ]:
        with pytest.raises(lagrad.BadInput, match=message):
            lagrad.resume(tmp_path, *arguments, **options)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-1] + b"\x55", lambda data: b""]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, unbroken, damage, caplog):
    broken_run(tmp_path, step=20)
    with pytest.raises(lagrad.Interrupted):
        lagrad.resume(tmp_path, noisy(), callback=interrupt_at(40))
    _, newest = sorted((tmp_path / "checkpoints").iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    resumed = lagrad.resume(tmp_path, noisy())
    assert counts(resumed) == unbroken
    assert "is damaged" in caplog.text
    assert [event["step"] for event in events(tmp_path, "resumed")] == [20, 20]
    assert [row["step"] for row in lagrad.Record(tmp_path).metrics()] == list(range(61))


def test_a_full_disk_loses_no_earlier_checkpoint(tmp_path, unbroken, monkeypatch, caplog):
    def half_written(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    broken_run(tmp_path, step=20)
    before = {path: path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()}
    with monkeypatch.context() as patch, pytest.raises(lagrad.Interrupted):
        patch.setattr(safetensors.torch, "save_file", half_written) or lagrad.resume(
            tmp_path, noisy(), callback=interrupt_at(40)
        )
    assert "No space left" in caplog.text
    assert {path: path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()} == before
    assert counts(lagrad.resume(tmp_path, noisy())) == unbroken


def test_a_run_that_is_to_resume_needs_a_folder():
    with pytest.raises(lagrad.BadInput, match="resume=True needs out"):
        lagrad.run(noisy(), SGD, Delay(2), steps=5, resume=True)


def test_a_folder_is_written_by_one_run_and_never_overwritten(tmp_path):
    def intrude(row):
        with pytest.raises(lagrad.BadInput, match="being written by another run"):
            lagrad.resume(tmp_path / "a", noisy(), steps=9)
        return True

    assert (
        lagrad.run(noisy(), SGD, Delay(2), backend="inline", callback=intrude, out=tmp_path / "a").summary[
            "stopped"
        ]
        == "callback"
    )
    (tmp_path / "model.safetensors").write_text("the user's own")
    for folder, message in [(tmp_path / "a", "holds another run"), (tmp_path, "would overwrite")]:
        with pytest.raises(lagrad.BadInput, match=message):
            lagrad.run(noisy(), SGD, Delay(2), steps=1, out=folder)


def test_state_that_cannot_be_saved_is_refused_before_the_work_is_done(tmp_path):
    @dataclass(frozen=True)
    class Odd(algos.DelayedSGD):
        def start(self, state):
            state.things = {"handle": object()}

    with pytest.raises(lagrad.BadInput, match=r"cannot save state\.things\.handle"):
        lagrad.run(noisy(hook=lambda: 1 / 0), Odd(lr=1), Delay(1), steps=5, backend="inline", out=tmp_path)


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4)


@given(
    st.recursive(
        PLAIN,
        lambda inner: (
            st.lists(inner)
            | st.tuples(inner, inner)
            | st.dictionaries(st.integers() | st.text(max_size=6), inner)
        ),
        max_leaves=6,
    )
)
def test_any_plain_tree_survives_packing(tree):
    shared = torch.arange(6).view(2, 3).T
    again = unpack(pack([tree, shared, shared]), torch.device("cpu"))
    assert again[0] == tree
    assert again[1] is again[2]
    assert torch.equal(again[1], shared)


def test_resume_tells_problems_of_one_size_apart_by_their_constants(tmp_path):
    lagrad.run("spectrum:noise=1", SGD, Delay(2), steps=5, backend="inline", out=tmp_path)
    with pytest.raises(lagrad.BadInput, match=r"differs.*=1\b.*=2\b"):
        lagrad.resume(tmp_path, "spectrum:noise=2", steps=9)


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_no_copy_of_the_model_waits_for_the_garbage_collector(tmp_path, backend):
    def copies():
        return sum(type(thing) is torch.Tensor and thing.numel() == 4321 for thing in gc.get_objects())

    pieces = "echo:dim=4321", "scaffold", "intermittent:machines=2,k=2"
    gc.collect()
    gc.disable()
    try:
        lagrad.run(*pieces, steps=4, out=tmp_path, backend=backend, checkpoint_seconds=1e-6)
        result = lagrad.resume(tmp_path, steps=8)
        assert copies() == 1
        del result
        assert copies() == 0
    finally:
        gc.enable()
