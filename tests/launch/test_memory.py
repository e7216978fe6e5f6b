"""A run that cannot fit in memory is refused at once, and one that fits is not."""

import math
import resource
from dataclasses import dataclass

import pytest

import lagrad
from lagrad import algos
from lagrad.errors import BadInput
from lagrad.launch import memory, memory_limits
from lagrad.launch.prepare import prepare
from lagrad.workers.pool import Pool
from tests.algos.table import CASES

MIB = 2**20
MODEL = f"echo:dim={MIB // 4}"
HUGE_DELAY = "delay:tau=100000"


@pytest.fixture
def allow(monkeypatch):
    def allow(size):
        monkeypatch.setattr(memory, "room", lambda: memory_limits.Room(size, "the test"))

    allow(100 * MIB)
    return allow


@dataclass(frozen=True)
class Own(algos.Algorithm):
    def tell(self, state, result):
        state.x -= result.grad


@dataclass(frozen=True)
class Scalar(Own):
    def work(self, oracle, task):
        return algos.Result(grad=float(oracle.grad(task.x).mean()))


def test_a_model_that_cannot_fit_is_refused_before_it_is_made(allow, monkeypatch):
    monkeypatch.delattr("torch.ones")
    with pytest.raises(BadInput, match=r"2,000,000,000 parameters needs at least 22\.4 GiB.*the test leaves"):
        lagrad.run("echo:dim=2000000000", "delayed-sgd", "path", steps=1)


@pytest.mark.parametrize(
    ("algorithm", "schedule", "options"),
    [
        ("delayed-sgd", HUGE_DELAY, {"steps": 200_000}),
        ("delayed-sgd", "delay:tau=[1,1000]", {"max_calls": 2000}),
        ("delayed-sgd", "async:machines=1000", {"steps": 2000}),
        ("delayed-sgd", HUGE_DELAY, {"steps": 200, "backend": "inline"}),
        ("delayed-sgd", HUGE_DELAY, {"target_loss": 0.1, "backend": "inline"}),
        ("delayed-sgd", HUGE_DELAY, {"max_seconds": 60, "backend": "inline"}),
        ("wait-and-collect", HUGE_DELAY, {"steps": 200_000, "backend": "inline"}),
        ("minibatch-sgd", "layer:machines=200", {"steps": 1, "backend": "inline"}),
        (Own(), "delay:tau=1000", {"steps": 2000}),
    ],
)
def test_tasks_that_cannot_fit_are_refused(allow, algorithm, schedule, options):
    with pytest.raises(BadInput, match=r"unreleased tasks .* 1\.00 MiB each.*smaller tau"):
        prepare(MODEL, algorithm, schedule, **options)


@pytest.mark.parametrize(
    ("algorithm", "schedule", "options"),
    [
        ("delayed-sgd", HUGE_DELAY, {"steps": 50, "backend": "inline"}),
        ("delayed-sgd", HUGE_DELAY, {"max_calls": 50, "backend": "inline"}),
        ("delayed-sgd", HUGE_DELAY, {"steps": 10**9, "max_seconds": 0.001, "backend": "inline"}),
        ("delayed-sgd", HUGE_DELAY, {"callback": bool, "backend": "inline"}),
        ("delayed-sgd", "delay:tau=1000", {"steps": 1000}),
        ("delayed-sgd", "async:machines=1000,max_delay=10", {"steps": 10**6, "backend": "inline"}),
        ("minibatch-sgd", "layer:machines=1000", {"steps": 100}),
        ("minibatch-sgd", "intermittent:machines=1000,k=1,sample=10", {"steps": 100, "backend": "inline"}),
        ("one-machine-sgd", "intermittent:machines=1000,k=2", {"steps": 100, "backend": "inline"}),
        (Scalar(), "layer:machines=1000", {"steps": 100, "backend": "inline"}),
    ],
)
def test_tasks_that_fit_are_not_refused(allow, algorithm, schedule, options):
    assert prepare(MODEL, algorithm, schedule, **options).workers


def test_ten_thousand_machines_run_inline(allow):
    result = lagrad.run("echo", "minibatch-sgd", "layer:machines=10000", steps=1, backend="inline")
    assert result.summary["calls"]["f"] == 10_000


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_no_more_copies_are_counted_than_a_run_makes(case, monkeypatch):
    blocks, grow = [], Pool._grow
    monkeypatch.setattr(Pool, "_grow", lambda pool, size: blocks.append(size) or grow(pool, size))
    pieces, options = (
        (case.problem(), case.algorithm, case.scheduler),
        {"steps": case.steps, "backend": "inline"},
    )
    lagrad.run(*pieces, **options)
    assert max(memory._task_copies(prepare(*pieces, **options), size=16), default=0) <= len(blocks)


@pytest.mark.parametrize(
    ("group", "files", "addresses", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max"}, None, (1090, "machine")),
        ("0::/a/b", {"a/memory.max": 500, "a/b/memory.max": 700}, None, (590, "cgroup")),
        ("0::/", {"memory.max": 500, "memory.swap.max": 0}, None, (490, "cgroup")),
        ("5:cpu:/\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": 300}, None, (390, "cgroup")),
        ("0::/", {}, 250, (200, "ulimit")),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, group, files, addresses, expected):
    sizes = {name: size if size == "max" else str(size * 1024) for name, size in files.items()}
    status = {
        "meminfo": "MemTotal: 1000 kB\nSwapTotal: 100 kB",
        "self/status": "VmSize: 50 kB\nRssAnon: 10 kB",
    }
    for name, text in (sizes | status | {"self/cgroup": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory_limits, "PROC", tmp_path)
    monkeypatch.setattr(memory_limits, "CGROUPS", tmp_path)
    limit = addresses * 1024 if addresses else resource.RLIM_INFINITY
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limit, limit))
    found = memory_limits.room()
    assert found.size == expected[0] * 1024
    assert expected[1] in found.limit


def test_this_machine_has_a_limit():
    assert 0 < memory_limits.room().size < math.inf
