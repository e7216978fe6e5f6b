"""A barrier's mean is rounded once, however many results go into it."""

from dataclasses import dataclass

import pytest
import torch

import lagrad
from lagrad import algos, problems, schedulers
from lagrad.runtime.mean import Mean
from lagrad.workers.tree import pack, unpack

HALVES = [torch.bfloat16, torch.float16]


@dataclass(frozen=True)
class Votes(algos.Algorithm):
    """The first quarter of the machines send 3 and the others 7, so the mean is 6."""

    def work(self, oracle, task):
        early = task.slot.machine < oracle.setting.scheduler.machines // 4
        return algos.Result(vote=torch.full_like(task.x, 3 if early else 7))

    def tell(self, state, result):
        state.x = result.vote


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("backend", ["inline", "process", "gloo"])
def test_many_half_precision_results_have_their_true_mean_in_their_own_dtype(backend, dtype):
    problem = problems.Function(torch.zeros(3, dtype=dtype), grad=lambda x, rng: x)
    result = lagrad.run(problem, Votes(), schedulers.Layer(1200), steps=1, backend=backend, workers=2)
    assert (result.x.tolist(), result.x.dtype) == ([6] * 3, dtype)


def test_the_all_reduce_of_one_result_a_rank_rounds_once():
    """Thirds of bfloat16 numbers, each rounded, would not add up to the rounded mean."""
    sent = torch.randn(3, 200, generator=torch.Generator().manual_seed(0)).add(4).bfloat16()
    start = torch.zeros(200, dtype=torch.bfloat16)
    shards = problems.Sharded([problems.Function(start, grad=lambda x, rng, row=row: -row) for row in sent])
    result = lagrad.run(shards, "minibatch-sgd:lr=1", "layer:machines=3", steps=1, backend="gloo", workers=3)
    half_a_step = 2.0 ** (sent.double().mean(0).log2().floor() - 8)
    assert ((result.x.double() - sent.double().mean(0)).abs() <= half_a_step).all()


@pytest.mark.parametrize("name", ["grad", "@bfloat16"])
@pytest.mark.parametrize("older", [False, True])
def test_a_mean_goes_on_from_a_checkpoint_taken_part_way(name, older):
    def add(mean, value, count):
        for _ in range(count):
            mean.add({}, {name: torch.full((2,), value, dtype=torch.bfloat16)}, 1)

    add(before := Mean(), 3, 300)
    saved = unpack(pack(vars(before)))
    if older:  # format 1 also allows a partial mean in the results' own dtype
        del saved["sent_as"]
        saved["tensors"][name] = saved["tensors"][name].bfloat16()
    vars(after := Mean()).update(saved)
    add(after, 7, 900)
    after.finish()
    assert (after.tensors[name].tolist(), after.tensors[name].dtype) == ([6, 6], torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wider_results_are_averaged_in_place_in_their_own_dtype(dtype):
    first, second = torch.randn(2, 50, dtype=dtype, generator=torch.Generator().manual_seed(0))
    expected, mean = first.lerp(second, 2 / 3), Mean()
    mean.add({}, {"grad": first}, 1)
    mean.add({}, {"grad": second}, 2)
    mean.finish()
    assert mean.tensors["grad"] is first
    assert torch.equal(first, expected)
