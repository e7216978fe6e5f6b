import threading

import numpy as np
import pytest
import torch

import lagrad
from lagrad import algos, problems
from lagrad.schedulers import Async, Delay, Intermittent
from tests.support import noisy

SGD = algos.DelayedSGD(lr=0.01)


def test_the_output_is_the_first_point_that_met_the_target_on_any_back_end():
    results = [
        lagrad.run(noisy(), SGD, Delay(4), target_loss=2.0, eval_every=10, backend=backend)
        for backend in ("inline", "process")
    ]
    for result in results:
        losses = [row["loss"] for row in result.metrics]
        assert losses[-1] == result.summary["loss"] == pytest.approx(float((result.x - 1).square().sum() / 2))
        assert losses[-1] <= 2 < min(losses[:-1])
        assert result.summary["reached"]["step"] == 10 * (len(losses) - 1)
    assert results[0].summary["digest"] == results[1].summary["digest"]


def test_evaluation_holds_up_neither_the_loop_nor_its_checkpoint(tmp_path):
    finished = threading.Event()

    class SlowToEvaluate(problems.Function):
        def evaluate(self, x):
            return {"loop_had_ended": waiters[0].wait(60)}

        def __reduce__(self):  # workers get a plain problem, and evaluation this one
            kind = (
                SlowToEvaluate if threading.current_thread().name.startswith("lagrad") else problems.Function
            )
            return kind, ([0.0], None, self._grad)

    class Telling(algos.DelayedSGD):
        def tell(self, state, result):
            if result.slot.step == 49:
                waiters[0].set()

        def __reduce__(self):
            return algos.DelayedSGD, (0.1,)

    waiters = [finished]
    problem = SlowToEvaluate([0.0], grad=lambda x, rng: x)
    first = lagrad.run(problem, Telling(0.1), Delay(2), steps=50, eval_every=10, out=tmp_path)
    longer = lagrad.resume(tmp_path, problem, Telling(0.1), steps=70)
    for result, steps in [(first, 50), (longer, 70)]:
        rows = [(row["step"], row["loop_had_ended"]) for row in result.metrics]
        assert rows == [(step, True) for step in range(0, steps + 1, 10)]


def test_an_imposed_schedule_out_of_time_equals_a_shorter_run():
    timed = lagrad.run(noisy(), SGD, Delay(4), max_seconds=1, inject=["slow:ms=30"], backend="inline").summary
    assert 1 <= timed["seconds"] < 1.07
    assert (
        timed["digest"]
        == lagrad.run(noisy(), SGD, Delay(4), steps=timed["steps"], workers=2).summary["digest"]
    )


@pytest.mark.parametrize("backend", ["process", "inline"])
def test_a_free_run_out_of_time_does_not_wait_for_a_straggler(tmp_path, backend):
    inject = ["slow:machine=0,ms=3600000"]
    summary = lagrad.run(
        noisy(), SGD, Async(2), max_seconds=0.1, inject=inject, backend=backend, out=tmp_path
    ).summary
    assert summary["stopped"] == "seconds"
    assert [entry.outcome for entry in lagrad.Record(tmp_path).trace() if entry.machine == 0] == ["abandoned"]


def test_a_budget_of_calls_ends_with_the_step_that_reaches_it():
    summary = lagrad.run(
        noisy(), algos.LocalSGD(lr=0.1), Intermittent(3, k=4), max_calls=50, backend="inline"
    ).summary
    assert (summary["calls"]["f"], summary["stopped"]) == (60, "calls")


def test_a_target_that_the_problem_cannot_measure_is_refused():
    with pytest.raises(lagrad.BadInput, match="reports no accuracy"):
        lagrad.run(noisy(), SGD, Delay(2), target_accuracy=0.9)


def test_a_run_that_ends_far_above_its_best_says_so():
    options = {"steps": 100, "eval_every": 5, "backend": "inline"}
    problem = problems.Function([1.0], grad=lambda x, rng: x, value=lambda x: x.square().sum())
    assert lagrad.run(problem, algos.DelayedSGD(lr=0.1), Delay(8), **options).summary["warnings"] == []
    [warning] = lagrad.run(problem, algos.DelayedSGD(lr=0.3), Delay(8), **options).summary["warnings"]
    assert "far above its best" in warning


@pytest.mark.parametrize(
    ("answer", "stopped"),
    [
        (True, "callback"),
        (np.True_, "callback"),
        (torch.tensor(True), "callback"),
        (7, "steps"),
        (None, "steps"),
    ],
)
def test_only_a_truth_value_from_the_callback_stops_the_run(answer, stopped):
    result = lagrad.run(noisy(), SGD, Delay(2), steps=9, callback=lambda row: answer, backend="inline")
    assert result.summary["stopped"] == stopped
