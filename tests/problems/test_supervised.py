"""Batches, losses and metrics."""

import random
from collections import UserDict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import ChainDataset, DataLoader, Subset, TensorDataset, default_collate

from lagrad.errors import BadInput
from lagrad.problems import Sample, Supervised
from lagrad.problems.batches import moved
from lagrad.problems.sample import key_of

CPU = torch.device("cpu")
X = torch.randn(10, 3, generator=torch.Generator().manual_seed(0))
Y = torch.arange(10) % 4
DICTS = [{"features": x, "labels": y} for x, y in zip(X, Y, strict=True)]


class Classifier(nn.Linear):
    """It answers as Hugging Face models do."""

    def __init__(self):
        super().__init__(3, 4)
        self.weight.data, self.bias.data = torch.linspace(-1, 1, 12).sin().view(4, 3), torch.zeros(4)

    def forward(self, features, labels=None):
        logits = super().forward(features)
        return SimpleNamespace(logits=logits, loss=None if labels is None else cross_entropy(logits, labels))


class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, row):
        return X[row] + random.random() + np.random.rand() + torch.rand(()), Y[row]


def gradient(problem):
    x = problem.initial()
    out = torch.full_like(x, torch.nan)
    return problem.replica(CPU).gradient(x, Sample(0, 0), out), out


def numbered(size, batch_size, **options):
    return Supervised(nn.Linear(1, 1), mse_loss, (torch.arange(size),), batch_size, **options)


@pytest.mark.parametrize(
    ("loss", "train", "collate"),
    [
        (cross_entropy, (X, Y), None),
        (cross_entropy, (X.numpy(), Y.numpy()), None),
        (nn.CrossEntropyLoss(), list(zip(X, Y, strict=True)), None),
        (cross_entropy, Subset(Subset(TensorDataset(X.flip(0), Y.flip(0)), range(10)), range(-10, 0)), None),
        (cross_entropy, DICTS, None),
        (cross_entropy, range(10), lambda rows: (X[rows], Y[rows])),
        (None, {"features": X, "labels": Y}, None),
        (None, DICTS, lambda rows: UserDict(default_collate(rows))),
        (None, (X, Y), None),
        (lambda model, b: model(*b).loss, (X, Y), None),
        (lambda net, batch: net(**batch).loss, DICTS, None),
    ],
)
def test_every_form_of_loss_and_data_gives_the_softmax_gradient(loss, train, collate):
    model = Classifier()
    error = ((X @ model.weight.data.T).softmax(1) - torch.eye(4)[Y]) / 10
    value, found = gradient(Supervised(model, loss, train, batch_size=64, collate_fn=collate))
    torch.testing.assert_close(found, torch.cat([(error.T @ X).flatten(), error.sum(0)]))
    assert value == pytest.approx(model(X, Y).loss.item())


@settings(derandomize=True, deadline=None, max_examples=25)
@given(size=st.integers(1, 20), batch_size=st.integers(1, 20), stream=st.integers(0, 3))
def test_each_epoch_shows_every_example_once_in_whatever_order_it_is_asked(size, batch_size, stream):
    samples = [Sample(7, key_of(stream, index)) for index in range(size)]
    problem = numbered(size, batch_size)
    forwards = [problem.batch(sample)[0] for sample in samples]
    backwards = [problem.batch(sample)[0] for sample in reversed(samples)]
    assert {len(rows) for rows in forwards} == {min(size, batch_size)}
    assert torch.equal(torch.cat(forwards), torch.cat(backwards[::-1]))
    assert (torch.cat(forwards).view(-1, size).sort().values == torch.arange(size)).all()


@pytest.mark.parametrize("order", ["epochs", "independent"])
def test_seeds_streams_and_epochs_shuffle_differently(order):
    problem = numbered(50, 50, order=order)
    samples = [Sample(0, 0), Sample(1, 0), Sample(0, 1), Sample(0, key_of(1, 0)), Sample(0, 0)]
    batches = [tuple(problem.batch(sample)[0].tolist()) for sample in samples]
    assert len(set(batches)) == 4
    assert (len(set(batches[0])) == 50) == (order == "epochs")


def test_a_data_set_is_read_in_the_way_that_it_defines():
    class Doubled(TensorDataset):
        def __getitem__(self, row):
            return (2 * self.tensors[0][row],)

    class InBulk(list):
        def __getitems__(self, rows):
            return [(torch.tensor(len(rows)),)] * len(rows)

    problem = numbered(3, 3)
    assert sorted(replace(problem, train=Doubled(torch.arange(3))).batch(Sample(0, 0))[0]) == [0, 2, 4]
    assert replace(problem, train=Subset(InBulk([0] * 5), [1, 4])).batch(Sample(0, 0))[0].tolist() == [2, 2]


@pytest.mark.parametrize("loss", [cross_entropy, None])
def test_evaluation_weighs_a_short_last_batch_by_its_size(loss):
    model = Classifier()
    metrics = {
        "top": lambda output, target: output.max(1).values.mean(),
        "first": lambda model, batch: batch["features"][:, 0].mean(),
    }
    problem = Supervised(model, loss, DICTS[:7], 4, test=DICTS[3:], metrics=metrics)
    logits = model(X).logits.detach()
    assert problem.replica(CPU).evaluate(problem.initial()) == pytest.approx(
        {
            "loss": cross_entropy(logits[:7], Y[:7]).item(),
            "test_loss": cross_entropy(logits[3:], Y[3:]).item(),
            "accuracy": (logits[3:].argmax(1) == Y[3:]).sum().item() / 7,
            "top": logits[3:].max(1).values.mean().item(),
            "first": X[3:, 0].mean().item(),
        },
        rel=1e-5,
    )


def test_regression_has_no_accuracy_and_evaluation_draws_nothing():
    problem = Supervised(nn.Sequential(nn.Linear(3, 3), nn.Dropout()), mse_loss, (X, X), test=(X, X))
    before = torch.get_rng_state()
    assert problem.replica(CPU).evaluate(problem.initial()).keys() == {"loss", "test_loss"}
    assert torch.equal(torch.get_rng_state(), before)


def test_the_training_loss_is_taken_on_a_fixed_random_sample():
    seen = []

    def loss(model, batch):
        seen.append(batch[0])
        return model.bias

    problem = replace(numbered(30_000, 4000), loss=loss)
    problem.evaluate(problem.initial())
    problem.evaluate(problem.initial())
    first, second = torch.cat(seen).chunk(2)
    assert torch.equal(first, second)
    assert len(first.unique()) == 10_000
    assert (first % 3).bincount().min() > 3100  # evenly spaced rows would all have one remainder
    assert max(map(len, seen)) == 4000


def test_identity_tells_changes_apart_but_not_the_starting_point():
    def made(train=(X, Y), batch_size=4, frozen=0.0, start=0.0, width=4):
        model = nn.Linear(3, width)
        nn.init.constant_(model.weight, start)
        nn.init.constant_(model.bias.requires_grad_(False), frozen)
        return Supervised(model, cross_entropy, train, batch_size).identity()

    assert made() == made(start=1.0)
    others = [made(train=(X + 1, Y)), made(train=(X[:9], Y[:9])), made(batch_size=5), made(frozen=1.0)]
    assert len({str(identity) for identity in [made(), made(width=5), *others]}) == 6


def test_identity_of_augmented_data_is_fixed_and_leaves_the_generators_alone():
    problem = Supervised(Classifier(), cross_entropy, Noisy())

    def seeded(seed, between):
        Sample(seed, 0).seed_globals(CPU)
        return between(), Noisy()[0][0].tolist()

    assert seeded(0, problem.identity)[0] == seeded(1, problem.identity)[0]
    assert seeded(0, problem.identity)[1] == seeded(0, dict)[1]


def test_nested_batches_move_to_the_device():
    batch = moved({"pair": [X, (Y, "text")]}, torch.device("meta"))
    assert batch["pair"][0].is_meta
    assert batch["pair"][1][0].is_meta
    assert batch["pair"][1][1] == "text"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": []}, "train is empty"),
        ({"train": None}, "train needs __len__"),
        ({"test": (X[:0], Y[:0])}, "test is empty"),
        ({"train": (X, Y[:9])}, r"differ in length: \[10, 9\]"),
        ({"train": ChainDataset([])}, "not indexable"),
        ({"train": DataLoader(DICTS)}, "pass its .dataset"),
        ({"train": {"features": X, "y": Y}}, "dict with 'labels'"),
        ({"train": (X,), "loss": None}, "returned no loss"),
        ({"model": Classifier().requires_grad_(False)}, "no trainable parameters"),
        ({"model": nn.LazyLinear(2)}, "no values yet"),
        ({"model": Classifier}, "must be a torch.nn.Module"),
        ({"loss": nn.CrossEntropyLoss}, "an instance"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, r"one number, not of shape \(10,\)"),
        ({"loss": lambda output, target: 1.0}, "not a float"),
        ({"batch_size": 0}, "at least 1"),
        ({"order": "epoch"}, "did you mean 'epochs'"),
        ({"metrics": {"loss": cross_entropy}}, "cannot be named 'loss'"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(BadInput, match=message):
        gradient(replace(Supervised(Classifier(), cross_entropy, (X, Y)), **changes))


def test_a_loss_that_wanted_the_model_is_told_how_to_get_it():
    with pytest.raises(TypeError, match="name its first parameter `model`"):
        gradient(Supervised(Classifier(), lambda m, b: m(b), (X, Y)))
