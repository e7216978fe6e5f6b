import copy

import pytest
import torch

import lagrad
from lagrad import algos, specs
from lagrad.runtime.inline import Inline
from tests.algos.table import CASES


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


def run(case, **options):
    return lagrad.run(case.problem(), case.algorithm, case.scheduler, steps=case.steps, **options)


def test_the_table_has_every_built_in_algorithm():
    assert {type(case.algorithm) for case in CASES} == set(algos.BUILTIN)


@each(CASES)
def test_the_loss_falls(case):
    problem = case.problem()
    assert run(case, backend="inline").summary["loss"] < problem.evaluate(problem.initial())["loss"] / 3


@each([case for case in CASES if case.imposed])
def test_the_seed_alone_decides_the_bits(case):
    digest = run(case, backend="inline").summary["digest"]
    assert [run(case, workers=workers).summary["digest"] for workers in (1, 3)] == [digest, digest]
    assert run(case, backend="inline", seed=1).summary["digest"] != digest


@each([case for case in CASES if "schedule=" not in repr(case.algorithm)])
def test_its_spec_builds_it_again(case):
    spec = specs.describe(case.algorithm)
    assert specs.build("algorithm", spec, algos.BUILTIN, algos.Algorithm) == case.algorithm


@each(CASES)
def test_a_built_in_shares_its_points_and_still_equals_a_subclass_whose_tasks_get_copies(case, monkeypatch):
    submit, receive, out = Inline.submit, Inline.receive, {}

    def watched_submit(self, job, tensors):
        out[job.task] = [(tensor, tensor.clone()) for tensor in tensors.values()]
        submit(self, job, tensors)

    def watched_receive(self, until):
        arrival = receive(self, until)
        assert all(torch.equal(*pair) for pair in out.pop(arrival.report.task))
        return arrival

    monkeypatch.setattr(Inline, "submit", watched_submit)
    monkeypatch.setattr(Inline, "receive", watched_receive)
    subclassed = copy.copy(case.algorithm)
    object.__setattr__(subclassed, "__class__", type("Own", (type(case.algorithm),), {}))
    copied = run(case._replace(algorithm=subclassed), backend="inline")
    assert run(case, backend="inline").summary["digest"] == copied.summary["digest"]


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_a_lone_machine_gets_its_own_result_back_as_the_next_point(backend):
    algorithm, x = algos.LocalSGD(0.5, optimizer="sgd"), 0.75**6
    result = lagrad.run("echo:dim=1", algorithm, "intermittent:machines=1,k=2", steps=3, backend=backend)
    assert float(result.x) == pytest.approx(x)


def test_a_subclass_may_change_x_in_place_while_tasks_are_out():
    class Decaying(algos.DelayedSGD):
        def tell(self, state, result):
            x = state.x.mul_(0.5)
            super().tell(state, result)
            x.add_(1)

    points = [1.0]
    for t in range(12):
        points.append(points[-1] / 2 - 0.25 * points[max(t - 2, 0)] / 2 + 1)
    result = lagrad.run("echo:dim=1", Decaying(0.25), "delay:tau=3", steps=12, workers=1, inject="slow:ms=2")
    assert float(result.x) == pytest.approx(points[-1])
