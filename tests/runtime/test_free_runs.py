"""A free run ends at a release, and a simulation owes nothing to the real clock."""

import math
import signal
import time

import pytest
import torch

import lagrad
from lagrad import problems
from lagrad.analysis.audit import audit
from lagrad.runtime import session
from tests.support import events, noisy

STRAGGLER = ["slow:ms=5", "slow:machine=1,ms=3600000"]
MOMENTUM = "fedbuff:lr=0.01,buffer=2,optimizer=sgd(momentum=0.5)"
UNEVEN = ["exponential:ms=10", "slow:machine=0,ms=400"]
LINKS = ["link:ms=3,mbit=1", "hardware:mbit=2", "crash:machine=1,step=4", "crash:machine=2,step=50"]


@pytest.mark.parametrize("backend", ["inline", "process"])
@pytest.mark.parametrize("ending", [{"steps": 20}, {"max_calls": 39}], ids=str)
def test_a_free_run_ends_at_its_last_release_and_abandons_the_rest(tmp_path, backend, ending):
    options = {"inject": STRAGGLER, "backend": backend, "out": tmp_path, "eval_every": 10}
    result = lagrad.run(noisy(), "averaged-sgd:lr=0.1", "async:machines=2,k=2", **ending, **options)
    summary = result.summary
    assert (summary["steps"], summary["updates"], summary["calls"]["f"]) == (20, 20, 40)
    assert summary["staleness"]["max"] == 0
    assert [(row["step"], row["updates"]) for row in result.metrics] == [(0, 0), (10, 10), (20, 20)]
    assert [entry.outcome for entry in lagrad.Record(tmp_path).trace() if entry.machine == 1] == ["abandoned"]
    assert audit(tmp_path).findings == ()
    assert lagrad.replay(tmp_path, noisy(), backend="inline").summary["digest"] == summary["digest"]
    if backend == "inline":
        assert summary["seconds"] == pytest.approx(20 * 2 * 0.005, rel=0.05)


@pytest.mark.parametrize("schedule", ["async:machines=9", "async:machines=4,max_delay=3"])
def test_no_release_comes_after_the_last(schedule):
    for steps in range(1, 12):
        options = {"steps": steps, "inject": UNEVEN, "backend": "inline"}
        assert lagrad.run(noisy(), "delayed-sgd:lr=0.1", schedule, **options).summary["updates"] == steps


def simulated(result):
    facts = ("digest", "seconds", "critical_seconds", "calls", "staleness", "depth", "size")
    return {fact: result.summary[fact] for fact in facts}, list(lagrad.Record(result.folder).trace())


SIMULATIONS = pytest.mark.parametrize(
    ("algorithm", "schedule", "more"),
    [
        (MOMENTUM, "async:machines=3", {"inject": UNEVEN}),
        (MOMENTUM, "async:machines=4,max_delay=3", {"inject": UNEVEN + LINKS, "workers": 2}),
        ("delayed-sgd:lr=0.01", "delay:tau=3", {"inject": UNEVEN + LINKS, "compress": "top-k:fraction=0.5"}),
        ("local-sgd:lr=0.01", "intermittent:machines=3,k=2,overlap=true", {"inject": UNEVEN}),
    ],
)


@SIMULATIONS
def test_checkpoints_change_nothing_in_a_simulation(tmp_path, monkeypatch, algorithm, schedule, more):
    def simulate(seconds):
        options = {"checkpoint_seconds": seconds, "out": tmp_path / str(seconds), "eval_every": 0}
        return lagrad.run(noisy(), algorithm, schedule, steps=12, backend="inline", **options, **more)

    monkeypatch.setattr(session, "CHECKPOINT_SHARE", math.inf)  # so that every step has one
    often = simulate(1e-9)
    assert len(events(often.folder, "checkpoint")) > 10
    assert simulated(often) == simulated(simulate(0))


@SIMULATIONS
def test_a_simulation_goes_on_from_a_signal_or_its_end_as_if_unbroken(tmp_path, algorithm, schedule, more):
    def interrupt(row):
        if row["step"] == 20:
            signal.raise_signal(signal.SIGTERM)

    def simulate(name, **options):
        return lagrad.run(
            noisy(), algorithm, schedule, backend="inline", out=tmp_path / name, **options, **more
        )

    with pytest.raises(lagrad.Interrupted):
        simulate("broken", steps=40, eval_every=10, callback=interrupt)
    lagrad.resume(tmp_path / "broken", noisy())
    assert simulated(lagrad.resume(tmp_path / "broken", noisy(), steps=60)) == simulated(
        simulate("whole", steps=60)
    )


def test_a_simulated_sweep_finds_one_time_to_its_target_however_slow_the_host(monkeypatch):
    def seconds_to_target(evaluation_seconds):
        def value(x):
            lost.append(evaluation_seconds)
            return x.square().sum()

        problem = problems.Function(torch.ones(1), grad=lambda x, rng: x.clone(), value=value)
        options = {"backend": "inline", "inject": ["slow:ms=10"], "seeds": 1, "jobs": 1}
        arms = {"a": lagrad.Arm("delayed-sgd:lr=0.01", "path")}
        return lagrad.sweep(problem, arms, max_seconds=4, target_loss=0.02, **options).best[
            "seconds_to_target"
        ][0]

    lost, clock = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(lost))
    assert seconds_to_target(10) == seconds_to_target(0) == pytest.approx(200 * 0.01, rel=0.03)


@pytest.mark.parametrize("costly", ["copy", "evaluation"])
def test_evaluations_that_only_fill_the_curves_take_at_most_a_tenth(tmp_path, monkeypatch, costly):
    """The clock is the test's own: an update takes a second, and a point of the curves three."""
    spent = {"training": 0, "copy": 0, "evaluation": 0}

    class Timed(lagrad.algos.DelayedSGD):
        def tell(self, state, result):
            spent["training"] += 1

        def output(self, state):
            spent["copy"] += 3 * (costly == "copy" and spent["training"] < 500)
            return state.x

    class Slow(problems.Function):
        def evaluate(self, x):
            spent["evaluation"] += 3 * (costly == "evaluation" and spent["training"] < 500)
            return {}

    monkeypatch.setattr(time, "monotonic", lambda: sum(spent.values()))
    options = {"steps": 500, "backend": "inline", "out": tmp_path, "checkpoint_seconds": 0}
    result = lagrad.run(Slow([0.0], grad=lambda x, rng: x), Timed(0.1), "path", **options)
    assert len(result.metrics) > 5
    assert spent[costly] <= 0.1 * spent["training"]


@pytest.mark.parametrize(("steps", "first_rows"), [(50, [50]), (500, [0])])
def test_even_the_first_evaluation_waits_until_the_run_can_afford_it(
    tmp_path, monkeypatch, steps, first_rows
):
    """The clock is the test's own: an update takes a second, and an evaluation ten."""
    updates, evaluated_after = [], []

    class Timed(lagrad.algos.DelayedSGD):
        def tell(self, state, result):
            updates.append(1)

    def value(x):
        evaluated_after.append(len(updates))
        return 1.0

    monkeypatch.setattr(time, "monotonic", lambda: len(updates) + 10 * len(evaluated_after))
    problem = problems.Function([0.0], grad=lambda x, rng: x, value=value)
    options = {"steps": steps, "backend": "inline", "out": tmp_path, "checkpoint_seconds": 0}
    result = lagrad.run(problem, Timed(0.1), "path", **options)
    assert [row["step"] for row in result.metrics[:1]] == first_rows
    assert min(evaluated_after) >= min(steps, 100)
