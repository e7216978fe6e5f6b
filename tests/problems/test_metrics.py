"""The reported metrics are those of the whole set, in evaluation mode, at any batch size."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lagrad
from lagrad import problems
from lagrad.problems.metrics import RESERVED

X = torch.linspace(-30, 30, 120).sin().view(40, 3)
Y = torch.arange(40) // 14
MASKED = torch.where((torch.arange(40) % 3 == 0) | (torch.arange(40) < 7), -100, Y)
WEIGHTS = torch.tensor([1.0, 9.0, 0.5])


def linear():
    torch.manual_seed(0)
    return nn.Linear(3, 3)


def run(problem, **options):
    return lagrad.run(problem, "delayed-sgd:lr=0.1", "path", **{"steps": 4, "backend": "inline"} | options)


@pytest.mark.parametrize("batch_size", [1, 7, 64])
@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (nn.CrossEntropyLoss(WEIGHTS), Y),
        (lambda output, target: F.cross_entropy(output, target, WEIGHTS).exp(), Y),
        (
            lambda output, target: (
                F.cross_entropy(output, target) if (target >= 0).any() else 0 * output.sum()
            ),
            MASKED,
        ),
        (nn.CrossEntropyLoss(label_smoothing=0.1), MASKED),
        (nn.CrossEntropyLoss(WEIGHTS, ignore_index=1), Y),
        (
            lambda output, target: (
                F.nll_loss(output.log_softmax(1), target, WEIGHTS) + output.square().mean()
            ),
            MASKED,
        ),
        (
            lambda output, target: (
                F.cross_entropy(output, target) + F.cross_entropy(-output, target, WEIGHTS)
            ),
            Y,
        ),
    ],
)
def test_the_loss_is_that_of_the_whole_set(loss, labels, batch_size):
    problem = problems.Supervised(model := linear(), loss, (X, labels), batch_size, test=(X, labels))
    whole = pytest.approx(loss(model(X), labels).item(), rel=1e-5)
    for _ in range(2):
        found = problem.evaluate(problem.initial())
        assert (found["loss"], found["test_loss"]) == (whole, whole)


def test_ignored_labels_count_in_no_metric():
    metrics = {"right": lambda output, target: (output.argmax(1) == target).float().mean()}
    problem = problems.Supervised(linear(), F.cross_entropy, (X, Y), 6, test=(X, MASKED), metrics=metrics)
    found, kept = problem.evaluate(problem.initial()), MASKED >= 0
    expected = (linear()(X).argmax(1) == Y)[kept].float().mean().item()
    assert found["accuracy"] == pytest.approx(expected) == found["right"]


def test_a_metric_with_class_weights_is_that_of_the_whole_set():
    weighted = nn.CrossEntropyLoss(WEIGHTS)
    problem = problems.Supervised(linear(), F.cross_entropy, (X, Y), 6, metrics={"weighted": weighted})
    assert problem.evaluate(problem.initial())["weighted"] == pytest.approx(weighted(linear()(X), Y).item())


def test_metrics_are_taken_in_evaluation_mode_whatever_mode_the_loss_leaves():
    def adversarial(model, batch):
        return F.cross_entropy(model.train()(batch[0]), batch[1])

    metrics = {"training": lambda model, batch: float(model.training)}
    assert run(problems.Supervised(linear(), adversarial, (X, Y), metrics=metrics)).summary["training"] == 0


def test_a_loss_that_takes_a_gradient_is_evaluated():
    def penalised(model, batch):
        [slope] = torch.autograd.grad(model(x := batch[0].requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean()

    result = run(problems.Supervised(linear(), penalised, (X,), 8))
    assert result.summary["loss"] == pytest.approx(result.model.weight.sum(0).square().mean().item())


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_what_evaluation_draws_is_the_same_every_time(backend):
    class Sampling(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.randn_like(x))

    problem = problems.Supervised(Sampling(3, 3), F.cross_entropy, (X, Y), 8)
    torch.manual_seed(1)
    often = run(problem, eval_every=1, backend=backend).summary
    torch.manual_seed(2)
    assert run(problem).summary["loss"] == often["loss"]


class Merging(nn.Module):
    """An adapter that joins its frozen weight in evaluation mode, and a cache that `train` clears."""

    def __init__(self):
        super().__init__()
        self.base, self.adapter = linear().requires_grad_(False), nn.Parameter(torch.ones(3, 3) / 9)
        self.cache = None

    def train(self, mode=True):
        if mode != self.training:
            self.base.weight.data.add_(self.adapter.data, alpha=-1 if mode else 1)
        self.cache = None
        return super().train(mode)

    def forward(self, x):
        if self.training:
            return self.base(x) + x @ self.adapter.T
        self.cache = self.base.weight.clone() if self.cache is None else self.cache
        return F.linear(x, self.cache, self.base.bias)


@pytest.mark.parametrize("training", [True, False])
def test_evaluation_goes_through_the_models_own_train(training):
    model, plain = Merging().train(training), Merging()
    result = run(problems.Supervised(model, F.cross_entropy, (X, Y), 40), eval_every=1)
    for row in result.metrics:
        plain.zero_grad()
        (loss := F.cross_entropy(plain(X), Y)).backward()
        assert row["loss"] == pytest.approx(loss.item(), rel=1e-5)
        plain.adapter.data.sub_(plain.adapter.grad, alpha=0.1)
    assert result.model.training == training
    assert F.cross_entropy(result.model(X), Y).item() == pytest.approx(result.summary["loss"], rel=1e-5)


def test_every_name_that_lagrad_reports_is_refused_for_a_metric():
    result = run(problems.Supervised(linear(), F.cross_entropy, (X, Y), test=(X, Y)))
    reported = {*result.summary, *result.metrics[0]} - {"accuracy"}
    assert reported - RESERVED == {"loss", "test_loss"}
    for name in reported:
        with pytest.raises(lagrad.BadInput, match=f"cannot be named '{name}'"):
            problems.Supervised(linear(), F.cross_entropy, (X, Y), metrics={name: F.cross_entropy})
