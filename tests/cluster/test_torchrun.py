"""The process back end under torchrun, and jobs that are started again."""

import os
import signal
import textwrap

import psutil
import pytest

import lagrad
from lagrad.analysis.audit import audit
from tests.cluster.rig import alone, digest, flags
from tests.support import events, wait_for

RUN = "bowl", "delayed-sgd:lr=0.05", "delay:tau=3", 500
STATEFUL = "two_shards", "scaffold:lr=0.05", "intermittent:machines=2,k=1", 200

SCRIPT = """
import os, lagrad
from tests.cluster.problems import regression

for seed, out in enumerate(["first", "run"]):
    pieces = regression(), "local-sgd:lr=0.01", "intermittent:machines=3,k=2"
    result = lagrad.run(*pieces, steps=5, seed=seed, out=out)
    with open(f"rank{os.environ['RANK']}", "a") as file:
        print(result.summary["digest"], result.model[1].num_batches_tracked.item(), result.folder, file=file)
"""


def check_script(rig, ranks):
    run = "regression", "local-sgd:lr=0.01", "intermittent:machines=3,k=2", 5
    first, second = digest(*run), digest(*run, seed=1)
    assert (rig.folder / "rank0").read_text() == f"{first} 10 first\n{second} 10 run\n"
    for rank in range(1, ranks):
        assert (rig.folder / f"rank{rank}").read_text() == f"{first} 10 None\n{second} 10 None\n"
    assert {entry.worker for entry in lagrad.Record(rig.out).trace()} == set(range(ranks))
    assert audit(rig.out).passed


def rank_of(agent, number):
    """torchrun starts its ranks in order."""
    children = wait_for(lambda: len(found := psutil.Process(agent.pid).children()) > number and found)
    return sorted(children, key=lambda child: (child.create_time(), child.pid))[number]


def test_a_script_with_two_runs_on_one_node_in_new_interpreters(rig):
    script = rig.script(f"import lagrad\nwith lagrad.warm():{textwrap.indent(SCRIPT, '    ')}")
    assert rig.torchrun(script, forked=False).ends().out == ""
    check_script(rig, 2)
    assert [event["shared_memory"] for event in rig.events("joined")] == [True, True]


@pytest.mark.parametrize("shared_store", [True, False])
def test_a_script_may_have_a_process_group_of_its_own(rig, shared_store):
    own = "import torch.distributed as dist\ndist.init_process_group('gloo')\n"
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": int(not shared_store), "GLOO_SOCKET_IFNAME": "lo"}
    meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint={rig.address}", "--local-addr=127.0.0.1"
    rig.torchrun(*meeting, rig.script(f"{own}{SCRIPT}dist.barrier()"), env=env).ends()
    check_script(rig, 2)


def test_a_script_with_two_runs_on_three_hosts(rig):
    for node in rig.torchrun_on(rig.hosts(3), rig.script(SCRIPT)):
        assert node.ends().out == ""
    check_script(rig, 3)
    shared = {event["host"]: event["shared_memory"] for event in rig.events("joined")}
    assert shared == {"host0": True, "host1": False, "host2": False}


@pytest.mark.parametrize("nodes", [1, 3])
def test_only_rank_0_of_the_command_prints_and_writes(rig, nodes):
    run = *RUN[:3], 20
    words = "-m", "lagrad", *flags(*run)[:-3], "--json"
    first, *others = rig.torchrun_on(rig.hosts(3), *words) if nodes > 1 else [rig.torchrun(*words, ranks=3)]
    summary = first.summary()
    assert [other.ends().out for other in others] == [""] * len(others)
    assert (summary["digest"], summary["workers"]) == (digest(*run), 3)
    assert [str(path.relative_to(rig.folder)) for path in rig.folder.glob("runs/*")] == [summary["folder"]]


def test_ranks_hold_private_data(rig):
    run = "two_helpers", "auxmom:lr=0.05,a=0.5", "helpers:k=2", 5
    (opened := rig.folder / "opened").mkdir()
    script = rig.script(
        "import os, lagrad, tests.cluster.problems as p\n"
        f"os.environ['OPENED'] = {str(opened)!r}\n"
        "held = str(1 - int(os.environ['RANK']))\n"
        f"lagrad.run(p.two_helpers(), *{run[1:3]}, steps=5, out='run', machines=held)"
    )
    for node in rig.torchrun_on(rig.hosts(2), script):
        node.ends()
    assert lagrad.Record(rig.out).summary["digest"] == digest(*run)
    assert {path.name for path in opened.iterdir()} == {"0 host1", "1 host0"}


@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ("options = {'seed': rank}", "seed differs: the coordinator has 0, the worker on host1 has 1"),
        ("options = {'local_workers': 2 - rank}", "local_workers differs"),
        ("options, os.environ['LAGRAD_SECRET'] = {}, f'secret {rank}'", "wrong secret"),
    ],
)
def test_a_rank_that_differs_ends_the_job_at_once(rig, difference, named):
    script = rig.script(
        f"import os, lagrad\nrank = int(os.environ['RANK'])\n{difference}\n"
        "lagrad.run('echo', 'delayed-sgd', 'path', steps=5, **options)"
    )
    for node in rig.torchrun_on(rig.hosts(2), script):
        assert named in node.ends(1, 60).err


def test_a_raising_worker_shows_its_traceback_once(rig):
    (rig.folder / "mishap").write_text("raise")
    first, second = rig.torchrun_on(rig.hosts(2), "-m", "lagrad", *flags(*RUN))
    assert first.ends(1).err.count("in _suffer") == 1
    assert "in _suffer" not in second.ends(1).err
    assert "the coordinator ended the run: ArithmeticError: a mishap" in second.err


def test_killed_frozen_and_cut_off_workers_do_not_end_the_job(rig):
    hosts = rig.hosts(3)
    rig.hold()
    first, *others = rig.torchrun_on(hosts, "-m", "lagrad", *flags(*RUN, "--liveness-timeout", 1))

    def pid_of(worker):
        return [event["pid"] for event in rig.events("joined") if event["worker"] == worker][-1]

    for worker, fault in enumerate([signal.SIGKILL, signal.SIGSTOP]):
        rig.sees_work(3)
        os.kill(victim := pid_of(worker), fault)
        wait_for(lambda: pid_of(worker) != victim)  # noqa: B023
    victim = pid_of(2)
    hosts[2].cut()
    wait_for(lambda: 2 in {event["worker"] for event in rig.events("lost")})
    hosts[2].mend()
    wait_for(lambda: pid_of(2) != victim)
    rig.release()

    assert first.summary()["digest"] == digest(*RUN)
    assert {event["worker"] for event in rig.events("lost")} == {0, 1, 2}
    for other in others:
        other.ends()


@pytest.mark.parametrize(
    ("number", "backend"), [(signal.SIGTERM, "process"), (signal.SIGINT, "process"), (signal.SIGTERM, "gloo")]
)
def test_a_signal_to_torchrun_leaves_a_checkpoint_with_the_state_on_other_ranks(rig, number, backend):
    rig.hold()
    job = rig.torchrun("-m", "lagrad", *flags(*STATEFUL, "--backend", backend))
    rig.sees_work(2)
    job.popen.send_signal(number)
    assert "`lagrad resume run` goes on" in job.ends(1).err
    [stop], [checkpoint] = rig.events("interrupted"), rig.events("checkpoint")
    assert (stop["signal"], stop["step"]) == (number, checkpoint["step"])
    assert not rig.events("lost")

    rig.release()
    resumed = rig.torchrun("-m", "lagrad", "resume", "run", "--json").summary()
    assert rig.events("resumed")[0]["step"] == checkpoint["step"] > 0
    assert resumed["loss"] == pytest.approx(alone(*STATEFUL).summary["loss"], rel=1e-4)
    assert backend == "gloo" or resumed["digest"] == digest(*STATEFUL)
    assert audit(rig.out).passed


def test_nothing_outlives_a_killed_torchrun(rig):
    rig.hold()
    job = rig.torchrun("-m", "lagrad", *flags(*RUN))
    rig.sees_work(2)
    job.popen.kill()
    assert not rig.leftovers(60)
    assert rig.events("interrupted")
    assert rig.events("checkpoint")


@pytest.mark.parametrize("victim", [0, 1])
def test_torchrun_restarts_a_killed_rank_and_the_run_resumes(rig, victim):
    rig.hold()
    words = *flags(*STATEFUL)[:-3], "--json", "--checkpoint-seconds", 0.05
    job = rig.torchrun("--max-restarts=1", "-m", "lagrad", *words)
    [rig.out] = wait_for(lambda: list(rig.folder.glob("runs/*")))
    rig.sees("checkpoint", 2)
    rank_of(job, victim).kill()
    [resumed] = rig.sees("resumed")
    rig.release()
    assert job.summary()["digest"] == digest(*STATEFUL)
    assert resumed["step"] > 0
    assert list(rig.folder.glob("runs/*")) == [rig.out]


def test_a_restart_that_another_node_caused_resumes_too(rig):
    """Rank 0's own count of restarts stays at 0 then."""
    rig.hold()
    hosts = rig.hosts(2)
    meeting = "--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=host0:5555"
    words = "-m", "torch.distributed.run", *meeting, "-m", "lagrad", *flags(*RUN)
    first, second = (rig.python(*words, host=host) for host in hosts)
    rig.sees_work(2)
    rank_of(second, 0).kill()
    [resumed] = rig.sees("resumed")
    rig.release()
    assert first.summary()["digest"] == digest(*RUN)
    assert resumed["step"] > 0
    second.ends()


def test_a_requeued_slurm_job_finds_the_run_of_each_of_its_commands(rig):
    short, long = ((*flags(*run)[:-3], "--json") for run in ((*RUN[:3], 5), RUN))
    done = rig.lagrad(*short, env={"SLURM_JOB_ID": 7}).summary()
    rig.hold()
    job = rig.lagrad(*long, env={"SLURM_JOB_ID": 7})
    [rig.out] = wait_for(lambda: set(rig.folder.glob("runs/job-7-*")) - {rig.folder / done["folder"]})
    rig.sees_work()
    job.popen.terminate()
    job.ends(128 + signal.SIGTERM)
    rig.release()

    requeued = {"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1}
    assert rig.lagrad(*short, env=requeued).summary()["digest"] == done["digest"]
    assert rig.lagrad(*long, env=requeued).summary()["digest"] == digest(*RUN)
    assert events(rig.out, "resumed")[0]["step"] > 0
    assert len(list(rig.folder.glob("runs/*"))) == 2


def test_a_new_job_does_not_take_up_an_earlier_one(rig):
    words = "-m", "lagrad", *flags(*RUN[:3], 5)
    rig.torchrun(*words).ends()
    assert "run holds another run" in rig.torchrun(*words).ends(1).err


NCCL_SCRIPT = """
import os, pytest, torch, lagrad
from lagrad.launch import checked
from tests.cluster.problems import regression
from tests.runtime.gpu_stand_ins import Gpus

rank, patch, chosen = int(os.environ["LOCAL_RANK"]), pytest.MonkeyPatch(), []
visible, device = {visible}, {device}
Gpus(patch, len(visible), lambda _: visible[chosen[-1].index])
on_gpu = checked.Launch.device
patch.setattr(checked.Launch, "device", lambda *given: chosen.append(on_gpu(*given)) or torch.device("cpu"))
patch.setattr(checked.Launch, "coordinator_device", torch.device("cpu"))
pieces = regression(), "local-sgd:lr=0.01", "intermittent:machines=2,k=2"
lagrad.run(*pieces, steps=3, backend="nccl", device=device, out="run")
"""


@pytest.mark.parametrize(("visible", "device"), [("'ab'", "f'cuda:{rank}'"), ("'ab'[rank]", "'cuda'")])
def test_nccl_ranks_may_each_name_or_see_their_own_gpu(rig, visible, device):
    rig.torchrun(rig.script(NCCL_SCRIPT.format(visible=visible, device=device))).ends()
    record, expected = (
        lagrad.Record(rig.out),
        alone("regression", "local-sgd:lr=0.01", "intermittent:machines=2,k=2", 3),
    )
    assert record.summary["loss"] == pytest.approx(expected.summary["loss"], rel=1e-4)
    assert record.settings.device == "cuda"  # so that a resume does not put both ranks on GPU 0


def test_nccl_ranks_on_one_gpu_are_refused(rig):
    job = rig.torchrun(rig.script(NCCL_SCRIPT.format(visible="'ab'", device="'cuda:1'")))
    assert "ranks 0 and 1 share one" in job.ends(1).err


def test_an_nccl_rank_that_dies_inside_a_collective_fails_the_run_with_the_cause(rig):
    dies = (
        "import itertools, os\nfrom tests.runtime.gpu_stand_ins import Nccl\n"
        "calls, usual = itertools.count(), Nccl.allreduce\n"
        "if os.environ['RANK'] == '1':\n"
        "    Nccl.allreduce = lambda *given: os.kill(os.getpid(), 9) if next(calls) == 2 else usual(*given)\n"
    )
    rig.torchrun(rig.script(dies + NCCL_SCRIPT.format(visible="'ab'", device="'cuda'"))).ends(1)
    [failure] = rig.events("failed")
    assert "rank 0 lost contact with another rank of the nccl group" in failure["cause"]
