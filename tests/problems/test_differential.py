"""Every back end trains a seeded mix of awkward parts as a plain loop does. LAGRAD_MIXES=500 tries more."""

import os

import pytest
import torch

import lagrad
from lagrad import algos
from tests.problems import awkward

STEPS = 6
PLACES = {
    "inline": ("path", STEPS, {"backend": "inline"}),
    "process": ("path", STEPS, {"backend": "process"}),
    "gloo": ("layer:machines=1", STEPS, {"backend": "gloo"}),
    "local steps": ("intermittent:machines=1,k=3", STEPS // 3, {"backend": "process"}),
}


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("seed", range(int(os.environ.get("LAGRAD_MIXES", len(awkward.BLOCKS)))))
def test_every_back_end_equals_a_plain_loop(seed):
    recipe = *_, optimizer = awkward.recipe(seed)
    expected = awkward.tensors(
        awkward.plain_loop(awkward.composed(seed), awkward.OPTIMIZERS[optimizer], STEPS)
    )
    problem = awkward.composed(seed)
    before = awkward.tensors(problem.model)
    for place, (schedule, steps, options) in PLACES.items():
        rule = algos.LocalSGD if place == "local steps" else algos.MinibatchSGD
        algorithm = rule(lr=0.1, optimizer=None if optimizer == "sgd" else optimizer)
        found = awkward.tensors(lagrad.run(problem, algorithm, schedule, steps=steps, **options).model)
        print(place, recipe)
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)
    torch.testing.assert_close(awkward.tensors(problem.model), before, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("seed", range(0, len(awkward.BLOCKS), 2))
def test_the_bits_do_not_depend_on_the_workers(seed):
    def digest(**options):
        return lagrad.run(
            awkward.composed(seed), "delayed-sgd:lr=0.05", "delay:tau=3", steps=24, **options
        ).summary["digest"]

    assert digest(backend="inline") == digest(workers=2)
