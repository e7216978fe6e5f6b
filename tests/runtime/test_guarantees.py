"""Exact schedules, the same bits, measured counts and replay, on real processes."""

import os
import random
import time
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import lagrad
from lagrad import algos, problems
from lagrad.algos import Algorithm, Result
from lagrad.analysis.audit import audit
from lagrad.analysis.graph import Graph
from lagrad.schedulers import Async, Delay, Helpers, Intermittent, Layer, Path
from tests.support import Probe, events, noisy, probing

JITTER = ["exponential:ms=1", "slow:machine=1,ms=3"]


@pytest.mark.parametrize("workers", [1, 3, 8])
def test_workers_see_exactly_the_point_of_tau_nodes_ago(tmp_path, workers):
    def grad(x, rng):  # with a step of 1, x counts the updates
        if not probing():
            with open(tmp_path / f"{os.getpid()}.seen", "a") as file:
                print(int(x[0]), int(x[-1]), file=file)
        return -torch.ones_like(x)

    problem = problems.Function(
        torch.zeros(40_000), grad=grad
    )  # above the 64 KiB at which ZeroMQ stops copying
    lagrad.run(problem, algos.DelayedSGD(lr=1), Delay(8), steps=60, workers=workers, inject=JITTER)
    seen = [
        [tuple(map(int, line.split())) for line in path.read_text().splitlines()]
        for path in tmp_path.iterdir()
    ]
    expected = [
        [(max(t - 8, 0),) * 2 for t in range(1, 61) if (t - 1) % 8 % workers == w] for w in range(workers)
    ]
    assert sorted(seen) == sorted(expected)


def test_tau_calls_are_really_in_flight_at_once(tmp_path):
    def meet():  # returns only once eight processes are inside a call
        (tmp_path / str(os.getpid())).touch()
        while len(os.listdir(tmp_path)) < 8:
            time.sleep(0.005)

    result = lagrad.run(noisy(hook=meet), algos.DelayedSGD(lr=0.01), Delay(8), steps=16, workers=8)
    assert result.summary["staleness"]["max"] == 7


@pytest.mark.parametrize("backend", ["process", "inline"])
@pytest.mark.parametrize(
    ("scheduler", "depth", "size"),
    [
        (Path(), 21, 21),
        (Layer(3), 21, 63),
        (Delay(4), 6, 21),
        (Delay([1, 3]), 11, 21),
        (Intermittent(3, k=4), 84, 252),
        (Intermittent(3, k=[1, 5, 2]), 105, 168),
        (Intermittent(5, k=2, sample=2), 42, 84),
        (Intermittent(2, k=[1, 3], overlap=True), 63, 84),
        (Helpers(k=3, sample=2), 84, 147),
        (Async(3, k=2), None, 42),
        (Async(4, max_delay=2), None, 21),
    ],
    ids=str,
)
def test_the_probe_ends_at_exactly_the_depth(tmp_path, backend, scheduler, depth, size):
    problem = problems.Auxiliary(noisy(1), [noisy(1)] * 3)
    options = {
        "steps": 21,
        "workers": 2,
        "backend": backend,
        "inject": ["exponential:ms=0.3"],
        "out": tmp_path,
    }
    result = lagrad.run(problem, Probe(), scheduler, **options)
    graph = Graph.read(lagrad.Record(tmp_path))
    abandoned = graph.outcome == b"abandoned"  # by a free run; they are in its graph, and not in its output
    assert result.x.item() == graph.levels[~abandoned].max() == (depth or result.x.item())
    assert result.summary["depth"] == (depth or graph.levels.max())
    assert result.summary["size"] == size + graph.nodes[abandoned].sum()
    assert abandoned.sum() <= (scheduler.width - 1) * scheduler.free
    found = audit(tmp_path)
    assert (found.findings, found.depth, found.size) == ((), result.summary["depth"], result.summary["size"])


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.randn(7) + random.random() + np.random.rand(), index % 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("algorithm", "scheduler"),
    [(algos.DelayedSGD(lr=0.05), Delay(5)), (algos.LocalSGD(lr=0.05), Intermittent(5, k=[1, 2, 3, 1, 2]))],
    ids=["delay", "intermittent"],
)
def test_one_digest_for_any_workers_and_any_order_of_arrival(algorithm, scheduler, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 1001), nn.Dropout(0.3), nn.Linear(1001, 3)).to(dtype)

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0].to(dtype)), batch[1])

    def digest(**options):
        problem = problems.Supervised(model, loss, Augmented(), batch_size=1)
        return lagrad.run(problem, algorithm, scheduler, steps=12, **options).summary["digest"]

    expected = digest(backend="inline")
    assert digest(workers=1) == digest(workers=3, inject=JITTER) == expected
    assert (
        digest(workers=5, inject=["link:machine=0,ms=5"])
        == digest(backend="inline", inject=JITTER)
        == expected
    )
    assert digest(backend="inline", seed=1) != expected


@pytest.mark.parametrize("draw", [lambda: torch.randn(()), lambda: random.gauss(), lambda: np.random.randn()])
def test_nodes_draw_independently_so_variance_falls_as_one_over_m(draw):
    problem = problems.Function(
        torch.zeros(600), grad=lambda x, rng: torch.tensor([float(draw()) for _ in x])
    )
    for machines in (1, 16):
        result = lagrad.run(problem, algos.MinibatchSGD(lr=1), Layer(machines), steps=1, workers=2)
        assert result.x.var() * machines == pytest.approx(1, rel=0.2)


def test_calls_are_counted_where_they_are_made(tmp_path):
    @dataclass(frozen=True)
    class Thrifty(Algorithm):
        def work(self, oracle, task):
            for _ in range(task.slot.machine):
                oracle.grad(task.x)
            return Result()

        def tell(self, state, result):
            pass

    def tally():
        with open(tmp_path / "calls", "a") as file:
            file.write(".")

    summary = lagrad.run(noisy(hook=tally), Thrifty(), Intermittent(4, k=5), steps=3, workers=2).summary
    assert summary["calls"] == {"f": (0 + 1 + 2 + 3) * 3, "h": 0}
    assert (tmp_path / "calls").stat().st_size == 18
    assert summary["size"] == 60


@pytest.mark.parametrize("backend", ["process", "inline"])
@pytest.mark.parametrize(
    ("cheat", "message"),
    [
        (lambda oracle, x: oracle.grad(x) + oracle.grad(x), "more oracle calls than the 1"),
        (lambda oracle, x: x.sub_(oracle.grad(x)), "changed a tensor of its task"),
    ],
)
def test_work_that_oversteps_its_slot_is_stopped(backend, cheat, message):
    @dataclass(frozen=True)
    class Cheat(algos.DelayedSGD):
        def work(self, oracle, task):
            return Result(grad=cheat(oracle, task.x))

    with pytest.raises(lagrad.RunFailed, match=message):
        lagrad.run(noisy(), Cheat(lr=0.1), Delay(2), steps=3, backend=backend, workers=1)


@pytest.mark.parametrize("backend", ["process", "inline"])
def test_tensors_that_an_algorithm_keeps_are_never_overwritten(backend):
    @dataclass(frozen=True)
    class Hoarder(Algorithm):
        def start(self, state):
            state.kept = []

        def work(self, oracle, task):
            vars(oracle.memory).setdefault("first", task.x)
            total = vars(oracle.memory).setdefault("total", oracle.copy(task.x)).add_(1)
            return Result(point=task.x, first=oracle.memory.first, total=total)

        def tell(self, state, result):
            state.kept.append((result.point, result.total))
            assert not result.first.any()
            assert [(int(point[0]), int(total[0])) for point, total in state.kept] == [
                (t, t + 1) for t in range(len(state.kept))
            ]
            state.x += 1

    assert lagrad.run(noisy(), Hoarder(), Path(), steps=20, backend=backend).x[0] == 20


def test_a_free_run_with_heavy_tails_and_a_crash_replays_on_any_workers(tmp_path):
    inject = ["pareto:ms=2,alpha=1.3", "crash:machine=3,step=20"]
    problem = noisy()
    first = lagrad.run(
        problem, algos.DelayAdaptiveSGD(lr=0.05), Async(), steps=300, workers=8, inject=inject, out=tmp_path
    )
    assert [event["cause"] for event in events(tmp_path, "lost")] == ["killed by SIGKILL"]
    assert first.summary["faults"]["repeated_tasks"] == 1
    order = [entry.task for entry in lagrad.Record(tmp_path).trace()]
    assert order != sorted(order)
    for options in ({"workers": 1}, {"workers": 3}, {"backend": "inline"}):
        again = lagrad.replay(tmp_path, problem, **options).summary
        assert [again[key] for key in ("digest", "depth", "staleness")] == [
            first.summary[key] for key in ("digest", "depth", "staleness")
        ]


@pytest.mark.parametrize("ending", [{"max_seconds": 0.2}, {"target_loss": 3.0, "eval_every": 7}], ids=str)
@pytest.mark.parametrize(
    ("algorithm", "schedule"),
    [
        ("delayed-sgd", "async:machines=3"),
        ("delayed-sgd", "delay:tau=3"),
        ("local-sgd", "intermittent:machines=2,k=2,overlap=true"),
    ],
)
def test_a_run_that_stopped_early_replays(tmp_path, algorithm, schedule, ending):
    first = lagrad.run(
        noisy(), f"{algorithm}:lr=0.03", schedule, workers=2, inject=JITTER, out=tmp_path, **ending
    )
    assert first.summary["stopped"] in ("seconds", "target")
    assert audit(tmp_path).findings == ()
    assert lagrad.replay(tmp_path, noisy(), backend="inline").summary["digest"] == first.summary["digest"]
