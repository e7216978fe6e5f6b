"""Default step sizes against a small grid around them, and across a resume."""

import numpy as np
import pytest
import torch

import lagrad
from lagrad import algos, problems
from lagrad.errors import BadInput
from lagrad.launch.prepare import prepare
from lagrad.schedulers import Async, Intermittent
from tests.algos.bowls import bowl, run
from tests.algos.default_steps import default_and_tuned, error


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Sparse binary features and noisy labels, like the census data of LIBSVM."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("data") / "rows.npz"
    x = (rng.random((500, 30)) < 0.3).astype(float)
    np.savez(path, x=x, y=(x @ rng.normal(size=30) + rng.logistic(size=500) > 0).astype(int))
    return str(path)


@pytest.mark.parametrize(
    ("name", "schedule", "steps"),
    [
        ("rennala-sgd", "async:machines=4", 600),
        ("rennala-sgd", "async:machines=32", 1000),
        ("fedbuff", "async:machines=32", 600),
        ("fedbuff", "async:machines=256", 1000),
        ("delayed-sgd", "async:machines=32", 600),
        ("minibatch-sgd", "layer:machines=32", 20),
        ("accelerated-sgd", "layer:machines=32", 20),
        ("local-sgd", "intermittent:machines=4,k=16", 20),
        ("svrg", "intermittent:machines=4,k=40", 20),
    ],
)
def test_on_a_linear_model_a_default_is_within_three_times_the_tuned_gap(file, name, schedule, steps):
    default, tuned = default_and_tuned(problems.logistic(file, B=5), name, schedule, steps)
    assert default.error < 3 * tuned.error


@pytest.mark.parametrize(
    ("name", "tuned", "schedule", "steps"),
    [
        ("fedbuff", "lr=0.4", "async:machines=32", 1500),
        ("fedbuff", "lr=0.24", "async:machines=256", 2000),
        ("delayed-sgd", "lr=0.025", "async:machines=32", 1500),
        ("accelerated-sgd", "gamma=0.064", "layer:machines=4", 100),
        ("one-machine-accelerated-sgd", "gamma=0.03", "intermittent:machines=4,k=8", 20),
        ("svrg", "lr=0.8", "intermittent:machines=4,k=8", 30),
    ],
)
def test_on_digits_a_default_is_within_five_points_of_a_tuned_step(name, tuned, schedule, steps):
    digits = problems.digits()
    assert error(digits, name, schedule, steps) < min(
        error(digits, f"{name}:{tuned}", schedule, steps) + 0.05, 0.25
    )


def test_a_linear_models_default_follows_the_scale_of_its_features(file, tmp_path):
    with np.load(file) as rows:
        np.savez(tmp_path / "large.npz", x=100 * rows["x"], y=rows["y"])
    plain, large = (
        prepare(problems.logistic(data, B=B), "minibatch-sgd", "layer:machines=4", steps=99).plan.algorithm.lr
        for data, B in [(file, 5), (str(tmp_path / "large.npz"), 0.05)]
    )
    assert large == pytest.approx(plain / 100**2)


def test_fedbuffs_step_from_the_constants_is_stable_on_a_thousand_machines():
    problem = problems.Function(
        [1.0], grad=lambda x, rng: x.clone(), constants=problems.Constants(H=1, sigma=0)
    )
    assert abs(run(problem, algos.FedBuff(), Async(1000), 6000).x.item()) < 0.2


def test_with_a_step_svrg_shares_five_stages_between_its_two_halves():
    found = prepare(bowl(), algos.SVRG(0.1), Intermittent(4, k=10), steps=40).plan.algorithm
    assert found == algos.SVRG(0.1, samples=4 * 40, inner=4 * 10 // 2, lam=0, keep="last", stages=5)


def test_a_recorded_run_keeps_its_default_when_the_rule_changes(tmp_path):
    def with_default(lr):
        problem = bowl()
        problem.defaults = {"delayed-sgd": {"lr": lr}}
        return problem

    def unbroken(steps):
        return run(bowl(), "delayed-sgd:lr=0.1", "path", steps).x

    run(with_default(0.1), "delayed-sgd", "path", 5, out=tmp_path)
    assert torch.equal(lagrad.replay(tmp_path, with_default(0.2)).x, unbroken(5))
    assert torch.equal(lagrad.resume(tmp_path, with_default(0.2), steps=7).x, unbroken(7))
    assert torch.equal(
        run(with_default(0.2), "delayed-sgd", "path", 9, out=tmp_path, resume=True).x, unbroken(9)
    )
    with pytest.raises(BadInput, match="algorithm differs"):
        run(bowl(), "delayed-sgd:lr=0.2", "path", 11, out=tmp_path, resume=True)


def test_a_network_keeps_a_default_that_depends_on_the_length_when_it_is_extended(tmp_path):
    lagrad.run("digits", "accelerated-sgd", "path", steps=20, backend="inline", out=tmp_path)
    algorithm = lagrad.Record(tmp_path).settings.algorithm
    unbroken = lagrad.run("digits", algorithm, "path", steps=60, backend="inline")
    assert lagrad.resume(tmp_path, steps=60).summary["digest"] == unbroken.summary["digest"]
