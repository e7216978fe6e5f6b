"""Buffers travel by name, only once they have changed, and never while they are not finite."""

from functools import partial

import pytest
import torch
from torch import nn

import lagrad
from lagrad import problems
from tests.launch.loops import batch, events, network, sgd, step, together

ROUNDS = "local-sgd", "intermittent:machines=2,k=2"


def masked(seed=0):
    model = network(seed, norm=True)
    model.register_buffer("mask", torch.full((300, 300), -torch.inf).triu(seed + 1))
    return model


@pytest.mark.parametrize("backend", ["inline", "process", "gloo"])
def test_a_constant_buffer_adds_no_bytes(backend):
    def result(model):
        problem = problems.Supervised(model, nn.functional.mse_loss, batch(0, 0, 64), 8)
        return lagrad.run(problem, "local-sgd:lr=0.01", ROUNDS[1], steps=3, backend=backend)

    found, plain = result(masked()), result(network(norm=True))
    assert (found.summary["bytes"], found.summary["warnings"]) == (plain.summary["bytes"], [])
    torch.testing.assert_close(found.model.state_dict(), plain.model.state_dict() | {"mask": masked().mask})


def attached(make, before_step=lambda model, rank, number: None, **options):
    model = make(options.get("rank", 0))
    optimizer = sgd(model)
    with lagrad.attach(model, optimizer, *ROUNDS, **options) as job:
        for number in range(6):
            before_step(model, job.rank, number)
            step(model, optimizer, job.rank, number)
    return model, job.summary


def test_ranks_get_the_first_ranks_constant_buffer_once(tmp_path):
    for model, summary in together(tmp_path, *[partial(attached, masked)] * 2):
        assert torch.equal(model.mask, masked().mask)
        assert summary["bytes"] < model.mask.nbytes / 10


def test_ranks_that_register_their_buffers_in_another_order_keep_them_apart(tmp_path):
    def make(rank):
        model = network()
        for name, value in [("low", 1.0), ("high", 50.0)][:: -1 if rank else 1]:
            model.register_buffer(name, torch.tensor([value]))
        return model

    def count(model, rank, number):
        model.low += 1

    for model, _ in together(tmp_path, *[partial(attached, make, count)] * 2):
        assert (model.low.item(), model.high.item()) == (7, 50)


def test_statistics_that_overflow_on_one_rank_are_left_out(tmp_path):
    def overflow(model, rank, number):
        if (rank, number) == (1, 3):
            model[1].running_var[2] = torch.nan

    for model, summary in together(tmp_path, *[partial(attached, masked, overflow)] * 2):
        assert model[1].running_var.isfinite().all()
        assert "running_var" in summary["warnings"][0]
    assert "NaN or infinite in 1 tasks" in events(tmp_path, "warning")[0]["message"]
