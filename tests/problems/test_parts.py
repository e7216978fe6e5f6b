import os
from dataclasses import replace

import cloudpickle
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import lagrad
from lagrad import algos, schedulers
from lagrad.errors import BadInput
from lagrad.problems import Auxiliary, Constants, Function, Masked, Sample, Sharded, Supervised

CPU = torch.device("cpu")


def centred(centre, size=1):
    """(w - centre)^2 on `size` examples, from w = 0."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return Supervised(model, mse_loss, (torch.ones(size, 1), torch.full((size, 1), float(centre))), 2)


@pytest.mark.parametrize(
    ("weights", "mean"), [("size", (6 * 1 + 20 * 14) / 26), ("equal", 7.5), ([3, 1], 17 / 4)]
)
@pytest.mark.parametrize("backend", ["inline", "process"])
def test_a_barrier_weighs_the_shards(weights, mean, backend):
    problem = Sharded([centred(1, size=6), centred(14, size=20)], weights=weights)
    result = lagrad.run(
        problem, algos.LocalSGD(lr=0.5), schedulers.Intermittent(2, k=3), steps=1, backend=backend
    )
    assert result.x.item() == pytest.approx(mean)
    assert result.summary["calls"]["f"] == 6


def test_metrics_by_shard_and_their_weighted_mean():
    problem = Sharded([centred(1, size=6), centred(3, size=2)])
    assert problem.replica(CPU).evaluate(torch.zeros(1)) == {"loss": 3, "loss_by_shard": [1, 9]}


def test_shards_are_evaluated_with_the_buffers_of_the_run():
    shard = replace(centred(0, size=2), model=nn.BatchNorm1d(1, eps=1e-12))
    replica = Sharded([shard, shard]).replica(CPU)
    replica.buffers.set({"*running_mean float32": torch.tensor([-2.0])})
    assert replica.evaluate(shard.initial())["loss_by_shard"] == pytest.approx([9, 9])


def test_a_factory_is_called_once_and_only_for_its_own_part():
    calls = []
    target = replace(centred(0), train=None, test=centred(2).train)
    problem = Sharded([centred(1), lambda: calls.append(1) or centred(3, size=5)], target)
    assert problem.identity()["shards"] == "2, weights size"
    assert problem.replica(CPU).evaluate(problem.initial()) == {"test_loss": 4, "loss_by_shard": [1, None]}
    assert [problem.is_private(machine, "f") for machine in (0, 1)] == [False, True]
    assert problem.part(0, "f").weight == 1
    assert not calls
    assert problem.part(1, "f").weight == problem.part(1, "f").replica(CPU).weight == 5
    assert calls == [1]


def test_what_a_factory_made_is_never_pickled():
    problem = Auxiliary(centred(0), lambda: centred(1, size=100_000))
    problem.part(0, "h")
    assert len(cloudpickle.dumps(problem)) < 50_000


def test_private_helpers_are_built_on_workers_only(tmp_path):
    def factory():
        (tmp_path / str(os.getpid())).touch()
        return centred(9)

    problem = Auxiliary(centred(2), [factory, factory])
    result = lagrad.run(problem, algos.AuxMOM(lr=0.1, a=0.5), schedulers.Helpers(k=4), steps=20, workers=2)
    assert result.x.item() == pytest.approx(2, abs=1e-3)
    assert {file.name for file in tmp_path.iterdir()} - {str(os.getpid())}
    assert not (tmp_path / str(os.getpid())).exists()


def test_auxiliary_offers_constants_and_weights():
    target = Function([0.0], grad=lambda x, rng: x, constants=Constants(H=2))
    problem = Auxiliary(target, target, correlated=True, delta=0, sigma_d=1.5)
    assert problem.offers == {"repeat", "helpers", "correlated"}
    assert problem.constants == Constants(H=2, delta=0, sigma_d=1.5)
    assert problem.part(5, "f") is target
    helpers = [centred(0, size=3), centred(0, size=7)]
    assert [Auxiliary(centred(0), helpers).part(i, "h").weight for i in (0, 1)] == [1, 1]
    assert [Auxiliary(centred(0), helpers, weights="size").part(i, "h").weight for i in (0, 1)] == [3, 7]


def test_other_schedulers_call_only_the_target():
    problem = Auxiliary(centred(2), lambda: pytest.fail("the helper was built"))
    result = lagrad.run(problem, algos.MinibatchSGD(lr=0.5), schedulers.Layer(3), steps=1, backend="inline")
    assert result.x.item() == pytest.approx(2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: Sharded([centred(0), lambda: centred(0, size=0)], centred(0)).part(1, "f"),
            "shard 1: train is empty",
        ),
        (lambda: Sharded([centred(0), lambda: centred(0)]), "need target="),
        (lambda: Sharded([centred(0)]).part(1, "f"), "machine 1 has no shard"),
        (lambda: Sharded([]), "number of shards must be at least 1"),
        (lambda: Sharded([centred(0)], weights=[1, 2]), "2 numbers for 1 shards"),
        (lambda: Sharded([centred(0)], weights=[-1]), "weight of shard 0 must be above 0"),
        (lambda: Auxiliary(centred(0), [centred(0).train]), "helper 0 must be a Problem or a factory"),
        (lambda: Auxiliary(centred(0), lambda: 3).part(0, "h"), "factory of helper 0 returned a int"),
        (lambda: Auxiliary(Sharded([centred(0)]), centred(0)), "whole problem"),
        (lambda: Auxiliary(centred(0), centred(0), delta=-1), "delta must be at least 0"),
        (
            lambda: Auxiliary(centred(0), replace(centred(0), model=nn.Linear(1, 1))),
            "helper 0 has bias of shape .* where the target has no parameter",
        ),
        (lambda: Masked(centred(0), {"wieght": 0}), "did you mean 'weight'"),
        (lambda: Masked(centred(0), {"weight": torch.ones(2)}), r"shape \(2,\), not \(1, 1\)"),
        (lambda: Masked(centred(0), 1.5), "at most 1"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(BadInput, match=message):
        make()


@pytest.mark.parametrize(("gradient_only", "expected"), [(False, [4, 0, 4]), (True, [6, 0, 6])])
def test_a_fixed_mask(gradient_only, expected):
    whole = Function([1.0, 2, 3], loss=lambda x, rng: x.sum() ** 2 / 2)
    masked = Masked(whole, {"x": torch.tensor([1, 0, 1])}, gradient_only=gradient_only).replica(CPU)
    masked.add_gradient(whole.initial(), Sample(0, 0), out := torch.zeros(3), 1.0, torch.empty(3))
    assert out.tolist() == expected


def test_a_random_mask_belongs_to_the_sample():
    masked = Masked(Function(torch.ones(2000), grad=lambda x, rng: x), 0.25)
    outs = torch.empty(3, 2000)
    for key, out in zip((0, 1, 0), outs, strict=True):
        masked.gradient(masked.initial(), Sample(0, key), out)
    assert outs.mean().item() == pytest.approx(0.25, abs=0.03)
    assert torch.equal(outs[0], outs[2])
    assert not torch.equal(outs[0], outs[1])
