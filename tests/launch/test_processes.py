"""Whole programs as users start and stop them."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch

import lagrad
from lagrad import problems
from lagrad.launch import crew
from tests.cluster.rig import Rig
from tests.support import LAGRAD, events, is_gone, shell, wait_for

SCRIPT = """
import json, os, psutil, torch, lagrad
torch.set_num_threads(2)
torch.ones(600, 600) @ torch.ones(600, 600)  # a plain fork after this would hang

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(300, 300))
    def forward(self, x):
        return (x @ self.weight).mean() + self.weight.sum() * 0, torch.get_num_threads()

print("the script runs once")
data = torch.ones(64, 300), torch.zeros(64)
pieces = lagrad.problems.Supervised(Net(), lambda out, y: out[0] * out[1], data), "delayed-sgd:lr=300", "path"
steps = [-lagrad.run(*pieces, steps=1, threads=threads).x[0].item() for threads in (None, 2)]
print(json.dumps([steps, len(psutil.Process().children(recursive=True))]))
"""


def test_a_script_without_a_guard_that_has_already_used_threads(tmp_path):
    """Given on stdin, so that like a notebook's cells it has no file for workers to import."""
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    done = shell(sys.executable, "-", input=SCRIPT, env=environment | {"TMPDIR": str(tmp_path)})
    greeting, found = done.stdout.splitlines()
    assert greeting == "the script runs once"
    assert json.loads(found) == [pytest.approx([1, 2]), 0]  # the step is the worker's thread count
    assert not list(tmp_path.glob("lagrad*"))


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name
)
def test_nothing_outlives_a_signalled_launcher_and_the_run_resumes(tmp_path, tmp_path_factory, number):
    out, scratch = tmp_path / "run", tmp_path_factory.mktemp("t")
    pieces = ["spectrum:noise=1", "delayed-sgd:lr=0.1", "delay:tau=3"]
    flags = f"--problem {pieces[0]} --algo {pieces[1]} --schedule {pieces[2]} --steps 5000 --workers 3"
    command = [
        *LAGRAD,
        "run",
        *flags.split(),
        "--inject",
        "slow:ms=100",
        "--checkpoint-seconds",
        "0.2",
        "--out",
        out,
    ]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, start_new_session=True
    ) as launcher:
        try:
            wait_for(lambda: events(out, "checkpoint"))
            family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
            assert len(family) == 6  # with the fork server and the nursery
            assert not [connection for each in family for connection in each.net_connections("inet")]
            assert not [m for each in family for m in each.memory_maps() if m.path.startswith("/dev/shm")]
            [private] = [c.laddr for c in family[0].net_connections("unix") if c.laddr][:1]
            assert os.stat(os.path.dirname(private)).st_mode & 0o077 == 0
        finally:
            os.killpg(launcher.pid, number)  # as a terminal does
        complaint = launcher.stderr.read().decode()
    assert launcher.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert "Traceback" not in complaint
    wait_for(lambda: all(is_gone(each.pid) for each in family))
    assert not os.path.exists(os.path.dirname(private))
    resumed = lagrad.resume(out, backend="inline")
    assert events(out, "resumed")[0]["step"] > 0
    assert resumed.summary["digest"] == lagrad.run(*pieces, steps=5000, backend="inline").summary["digest"]


def test_a_run_larger_than_a_small_dev_shm():
    mount = "mount -t tmpfs -o size=64m none /dev/shm"
    if shell("unshare", "--mount", "sh", "-c", mount).returncode:
        pytest.skip("needs the privilege to mount")
    run = "lagrad.run('echo:dim=20000000', 'delayed-sgd', 'delay:tau=2', steps=4)"
    code = f"import lagrad; print({run}.summary['bytes'])"
    done = shell("unshare", "--mount", "sh", "-c", f'{mount} && exec "$0" -c "$1"', sys.executable, code)
    assert done.stdout.split() == [str(8 * 80_000_000)]


def test_a_data_set_in_memory_is_shared_by_the_workers(tmp_path):
    def measure(row):
        if row["step"] == 400:
            own.extend(
                psutil.Process(event["pid"]).memory_full_info().uss for event in events(tmp_path, "joined")
            )

    own, rows = [], torch.ones(4000, 10_000)  # 160 MB, as a list of views
    train = [(row, torch.zeros(1)) for row in rows]
    problem = problems.Supervised(
        torch.nn.Linear(10_000, 1), torch.nn.functional.mse_loss, train, batch_size=40
    )
    lagrad.run(
        problem,
        "delayed-sgd:lr=1e-7",
        "delay:tau=3",
        steps=401,
        workers=3,
        eval_every=400,
        callback=measure,
        out=tmp_path,
    )
    assert len(own) == 3
    assert max(own) < 50e6


@pytest.fixture
def rig(tmp_path):
    with closing(Rig(tmp_path)) as rig:
        yield rig
        assert not rig.leftovers(10)


RUN = "spectrum:noise=1", "delayed-sgd:lr=0.1", "delay:tau=2"


def digest(**options):
    return lagrad.run(*RUN, steps=40, **options).summary["digest"]


def odd_import_path():
    class Folder(str):
        def __repr__(self):
            return f"Folder({str(self)!r})"

    sys.path += [Path.cwd(), Folder("elsewhere")]


def many_open_files():
    """So many that the usual way to size the limit, by the number of workers, leaves none."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (1110, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    while os.open(os.devnull, os.O_RDONLY) < 1100:
        pass


def only_weights_may_be_loaded():
    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"


@pytest.mark.parametrize("prepare", [odd_import_path, many_open_files, only_weights_may_be_loaded])
def test_workers_start_from_a_process_in_an_unusual_state(rig, prepare):
    launcher = rig.python(lambda: (prepare(), print(digest(workers=2))))
    assert launcher.ends().out.strip() == digest(backend="inline")


def command_after(rig, prepare, *more):
    def launch():
        prepare()
        pieces = "--problem", "digits", "--algo", "minibatch-sgd", "--schedule", "layer:machines=60"
        sys.exit(lagrad.launch.cli.invoke(["run", *pieces, "--steps", "1", *more]))

    return rig.python(launch)


@pytest.mark.parametrize(("backend", "workers"), [("process", 12), ("gloo", 60)])
def test_too_low_a_limit_on_open_files_is_refused_in_one_line(rig, backend, workers):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    [line] = (
        command_after(rig, limit, f"--workers={workers}", f"--backend={backend}").ends(2).err.splitlines()
    )
    assert "the limit is 64: raise it with `ulimit -n`" in line
    command_after(rig, limit, "--workers=2", f"--backend={backend}").ends()


@pytest.mark.parametrize("room", ["size=64k", "nr_inodes=3"])
def test_a_full_temporary_directory_is_refused_in_one_line(rig, room):
    rig.hosts(1)  # the mount below is then seen only on the rig's own host

    def fill():
        subprocess.run(["mount", "-t", "tmpfs", "-o", room, "none", os.environ["TMPDIR"]], check=True)

    [line] = command_after(rig, fill, "--workers=1").ends(2).err.splitlines()
    assert line.endswith("No space left on device; free some space, or set TMPDIR to another place")


def freeze_ancestors(worker, which):
    nursery, server = psutil.Process(worker).parents()[:2]
    for process in {"nursery": [nursery], "server": [server], "both": [server, nursery]}[which]:
        process.suspend()


@pytest.mark.parametrize("which", ["nursery", "server", "both"])
def test_a_run_replaces_its_worker_and_ends_although_the_workers_parents_were_frozen(rig, which):
    def freeze(row):
        if row["step"] == 0:
            freeze_ancestors(worker := rig.events("joined")[0]["pid"], which)
            os.kill(worker, signal.SIGKILL)

    launcher = rig.python(lambda: print(digest(workers=1, eval_every=10, callback=freeze, out=rig.out)))
    assert launcher.ends(seconds=60).out.strip() == digest(backend="inline")
    assert len(rig.events("joined")) == 2


def test_a_nursery_that_is_stuck_for_good_is_killed(rig):
    class Stuck:
        def __reduce__(self):
            return time.sleep, (1000,)

    def launch():
        crew.EXIT_SECONDS = 1
        with closing(crew.Crew(1)) as workers:
            workers.start(Stuck(), restart=False)
            wait_for(lambda: workers.deaths() or workers._nursery)

    rig.python(launch).ends(seconds=60)


def test_a_frozen_nursery_does_not_outlive_a_killed_launcher(rig):
    launcher = rig.python(lambda: digest(workers=1, inject="slow:ms=100000", out=rig.out))
    freeze_ancestors(rig.sees("joined")[0]["pid"], "nursery")
    launcher.popen.kill()
    assert not rig.leftovers()
