"""A generator of the user's own follows the run's seed, and never the worker."""

import random
import weakref
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch

import lagrad
from lagrad import problems

GLOBAL = np.random.RandomState(0)


def from_closure():
    own = np.random.default_rng(0)
    return problems.Function([0.0], grad=lambda x, rng: own.normal(size=1))


def from_global():
    return problems.Function([0.0], grad=lambda x, rng: [GLOBAL.normal() for _ in x])


def from_bound_method():
    draw = np.random.default_rng(0).normal
    return problems.Function([0.0], grad=lambda x, rng: [draw()])


def from_partial():
    return problems.Function([0.0], grad=partial(lambda own, x, rng: [own.gauss(0, 1)], random.Random(0)))


class Noise(torch.utils.data.Dataset):
    def __init__(self):
        self.own = torch.Generator()

    def __len__(self):
        return 9

    def __getitem__(self, row):
        return torch.randn(1, generator=self.own), 0


def from_data_set():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return problems.Supervised(model, lambda output, target: output.mean(), Noise(), 1)


@dataclass(slots=True)
class Slotted:
    own: object
    gone: object

    def __call__(self, x, rng):
        return self.own.normal(size=1)

    def __reduce__(self):
        return Slotted, (self.own, None)


def from_slots():
    own, gone = np.random.RandomState(np.random.PCG64(0)), weakref.proxy(Noise())
    return problems.Function([0.0], grad=Slotted(own, gone))


def from_aliases():
    gauss, normal = random.gauss, np.random.normal
    return problems.Function(
        [0.0], grad=lambda x, rng: [(gauss() + random.gauss() + normal() + np.random.randn()) / 2]
    )


def test_data_that_a_first_call_draws_comes_from_the_users_own_seed():
    own, kept = np.random.default_rng(7), []

    def grad(x, rng):
        kept[:] = kept or [own.normal()]
        return kept

    result = lagrad.run(
        problems.Function([0.0], grad=grad), "delayed-sgd:lr=1", "delay:tau=2", steps=8, workers=2
    )
    assert float(result.x) == pytest.approx(-8 * np.random.default_rng(7).normal())


@pytest.mark.parametrize(
    "make",
    [from_closure, from_global, from_bound_method, from_partial, from_data_set, from_slots, from_aliases],
)
def test_every_call_draws_anew_whatever_the_workers(make):
    def end(**options):
        """Less the sum of 400 standard normal draws."""
        return float(lagrad.run(make(), "delayed-sgd:lr=1", "delay:tau=4", steps=400, **options).x)

    alone = end(backend="inline")
    assert end(workers=1) == end(workers=3) == alone != end(backend="inline", seed=1)
    assert abs(alone) < 4 * 400**0.5
