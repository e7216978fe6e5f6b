"""The all-reduce back end agrees with the others to rounding."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import lagrad
from lagrad import problems
from lagrad.analysis.audit import audit
from lagrad.runtime import group
from lagrad.runtime.transport import Patience
from lagrad.workers.tree import pack, unpack
from tests.algos.table import CASES
from tests.cluster.rig import PROBLEMS, alone, flags
from tests.support import wait_for

RUN = "bowl", "minibatch-sgd:lr=0.05", "layer:machines=2", 300
FITTING = [
    case
    for case in CASES
    if isinstance(case.scheduler, lagrad.schedulers.Layer | lagrad.schedulers.Intermittent)
    and case.scheduler.lag == 1
]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def graph_of(folder):
    timeless = "task step machine node nodes seen version calls order updates outcome bytes"
    return [[getattr(entry, name) for name in timeless.split()] for entry in lagrad.Record(folder).trace()]


@pytest.mark.parametrize("case", FITTING, ids=lambda case: case.id)
def test_every_algorithm_with_barriers_gives_the_same_result_and_record(tmp_path, case):
    def run(backend):
        pieces = case.problem(), case.algorithm, case.scheduler
        return lagrad.run(*pieces, steps=case.steps, backend=backend, workers=2, out=tmp_path / backend)

    found, expected = run("gloo"), run("inline")
    assert_close(found.weights(), expected.weights())
    assert graph_of(found.folder) == graph_of(expected.folder)
    assert audit(found.folder).passed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_other_dtypes_are_averaged(dtype):
    def towards(centre):
        return problems.Function(torch.zeros(3, dtype=dtype), grad=lambda x, rng: x - centre)

    shards = problems.Sharded([towards(2), towards(6)])
    result = lagrad.run(shards, "minibatch-sgd:lr=1", "layer:machines=2", steps=2, backend="gloo", workers=2)
    assert result.x.tolist() == [4, 4, 4]


def test_state_crosses_in_messages_of_a_bounded_size(monkeypatch):
    monkeypatch.setattr(group, "MESSAGE_BYTES", 1000)
    sizes, start = [], group._start_broadcast
    monkeypatch.setattr(
        group, "_start_broadcast", lambda *given: sizes.append(given[1].nbytes) or start(*given)
    )
    rng, store = torch.Generator().manual_seed(0), dist.HashStore()
    tree = {
        "flag": torch.tensor(True),
        "large": torch.randn(50, 101, generator=rng, dtype=torch.float64),
        "small": [torch.randn(3, generator=rng).bfloat16(), torch.arange(5), torch.empty(0, 2)],
        "step": 7,
    }

    def rank(number):
        member = group.Group(store, number, 3, torch.device("cpu"), "127.0.0.1", Patience(60, 60, 60, False))
        if number == 1:
            return member, member.send(pack(tree)), member.send(None)
        return member, member.receive(1, keep=number == 0), member.receive(1)

    with ThreadPoolExecutor(3) as threads:
        (_, kept, nothing), _, (_, passed, _) = threads.map(rank, range(3))
    torch.testing.assert_close(unpack(kept), tree, rtol=0, atol=0)
    assert (nothing, passed, max(sizes)) == (None, None, 1000)


def test_the_state_of_every_rank_is_saved_and_given_back(tmp_path):
    pieces = "digits", "diloco", "intermittent:machines=4,k=2"
    lagrad.run(*pieces, steps=2, backend="gloo", workers=3, out=tmp_path, eval_every=0)
    resumed = lagrad.resume(tmp_path, steps=4, workers=2)
    assert_close(resumed.x, lagrad.run(*pieces, steps=4, backend="inline").x)


@pytest.mark.parametrize("slow", [0, 1])
def test_the_trace_times_the_tasks_of_every_rank(tmp_path, slow):
    """A sleep sets the least time of a task, whatever the load."""
    inject = ["slow:ms=10", f"slow:machine={slow},ms=60"]
    options = {"backend": "gloo", "workers": 2, "inject": inject, "eval_every": 0, "out": tmp_path}
    lagrad.run("echo", "minibatch-sgd", "layer:machines=2", steps=5, **options)
    entries = list(lagrad.Record(tmp_path).trace())
    for machine in (0, 1):
        longest = max(entry.finished - entry.started for entry in entries if entry.machine == machine)
        assert longest >= (0.03 if machine == slow else 0.005)
    assert entries[1].granted < entries[0].finished
    assert audit(tmp_path).passed


def test_three_hosts_with_batch_statistics_and_sampled_machines(rig):
    run = "regression", "local-sgd:lr=0.01", "intermittent:machines=5,k=2,sample=2", 8
    script = rig.script(
        "import os, lagrad, safetensors.torch\n"
        "rank = os.environ['RANK']\n"
        "for out in (None, 'run' if rank == '0' else None):\n"
        f"    result = lagrad.run('{PROBLEMS}:regression', *{run[1:3]}, steps=8, backend='gloo', out=out)\n"
        "safetensors.torch.save_file(result.weights(), f'rank{rank}')"
    )
    for node in rig.torchrun_on(rig.hosts(3), script):
        assert node.ends().out == ""
    expected = alone(*run).weights()
    assert expected["1.running_mean"].abs().sum() > 0.5
    for rank in range(3):
        assert_close(load_file(rig.folder / f"rank{rank}"), expected)
    assert {entry.worker for entry in lagrad.Record(rig.out).trace()} == {0, 1, 2}
    assert audit(rig.out).passed


def test_machine_state_survives_a_kill_and_a_resume_on_other_ranks(rig):
    run = "two_shards", "scaffold:lr=0.05", "intermittent:machines=2,k=2", 100
    rig.hold()
    job = rig.lagrad(*flags(*run, "--backend", "gloo", "--workers", 2, "--checkpoint-seconds", 0.05))
    rig.sees("checkpoint", 2)
    job.popen.kill()
    job.ends(-signal.SIGKILL)
    rig.release()
    result = lagrad.resume(rig.out, workers=3)
    assert rig.events("resumed")[0]["step"] > 0
    assert_close(result.x, alone(*run).x)
    assert audit(rig.out).passed


def test_a_run_that_time_ended_replays_under_torchrun(rig):
    words = flags(*RUN[:3], 10**9, "--backend", "gloo", "--max-seconds", 0.05)
    first = rig.torchrun("-m", "lagrad", *words).summary()
    assert first["stopped"] == "seconds"
    assert rig.torchrun("-m", "lagrad", "replay", "run", "--json").summary()["digest"] == first["digest"]


def test_a_raising_rank_shows_its_traceback_once(rig):
    (rig.folder / "mishap").write_text("raise")
    first, second = rig.torchrun_on(rig.hosts(2), "-m", "lagrad", *flags(*RUN, "--backend", "gloo"))
    assert first.ends(1).err.count("in _suffer") == 1
    assert "failed in step 0" in first.err
    assert "lagrad: ArithmeticError: a mishap" in second.ends(1).err
    assert "in _suffer" not in second.err


@pytest.mark.parametrize(
    ("fault", "message"), [(signal.SIGKILL, "was lost, killed by SIGKILL"), (signal.SIGSTOP, "Timed out")]
)
def test_a_dead_or_frozen_rank_ends_the_run_with_the_cause(rig, fault, message):
    rig.hold()
    patience = 3 if fault == signal.SIGSTOP else 600
    job = rig.lagrad(*flags(*RUN, "--backend", "gloo", "--workers", 2, "--task-timeout", patience))
    rig.sees_work(2)
    [rank] = [child for child in psutil.Process(job.pid).children(recursive=True) if not child.children()]
    os.kill(rank.pid, fault)
    assert message in job.ends(1).err.splitlines()[-1]


def test_a_stuck_rank_is_reported_and_a_second_ctrl_c_ends_the_wait(rig):
    stuck = "--inject", "pause:machine=1,call=3,ms=1000000", "--liveness-timeout", 0.5
    job = rig.lagrad(*flags(*RUN, "--backend", "gloo", "--workers", 2, *stuck))
    rig.sees("stalled")
    wait_for(lambda: job.popen.send_signal(signal.SIGINT) or time.sleep(0.5) or job.popen.poll())
    assert "rank 0 has been waiting for the others" in job.ends(128 + signal.SIGINT).err


def test_ranks_that_differ_are_refused(rig):
    script = rig.script(
        "import os, lagrad\n"
        "steps = 5 + int(os.environ['RANK'])\n"
        "lagrad.run('echo', 'minibatch-sgd', 'layer:machines=2', steps=steps, backend='gloo')"
    )
    assert "steps differs: rank 0 has 5, rank 1 has 6" in rig.torchrun(script).ends(1).err


@pytest.mark.parametrize(
    ("pieces", "options", "named"),
    [
        (("echo", "delayed-sgd", "delay:tau=2"), {}, "the delay schedule"),
        (("echo", "delayed-sgd", "async"), {}, "the async schedule"),
        (("toy", "naive", "helpers:k=2"), {}, "the helpers schedule"),
        (("echo", "local-sgd", "intermittent:machines=2,k=2,overlap=true"), {}, "overlap"),
        (("echo", "minibatch-sgd", "layer:machines=2"), {"compress": "bf16"}, "compression"),
        (("echo", "minibatch-sgd", "layer:machines=2"), {"inject": "crash:step=1"}, "an injected"),
    ],
)
def test_what_all_reduce_cannot_run_is_refused_by_name(pieces, options, named):
    with pytest.raises(lagrad.BadInput, match=f"the gloo back end cannot run {named}"):
        lagrad.run(*pieces, steps=2, backend="gloo", **options)
