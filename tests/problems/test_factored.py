"""Factored gradients equal autograd's, however a model uses its weights."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torch.nn.utils import parameters_to_vector
from torch.utils.checkpoint import checkpoint

from lagrad.problems import Sample, Supervised, factored

WIDTH, ROWS = 256, 4


class Pair(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, WIDTH, bias), nn.Linear(WIDTH, WIDTH, bias)


def clipped(tensor):
    tensor.register_hook(lambda slope: slope.clamp(-1e-4, 1e-4))
    return tensor


def penalised(m, x):
    out = m.b(m.a(x := x.clone().requires_grad_()).tanh())
    return out + torch.autograd.grad(out.sum(), x, create_graph=True)[0]


def halved(m, x):
    with torch.autocast("cpu"):
        return m.b(m.a(x.float()))


def hooked_weight(m, x):
    if not m.a.weight._backward_hooks:
        clipped(m.a.weight)
    return m.b(m.a(x))


def hooked_transpose(m, x):
    return m.a(x) @ clipped(m.b.weight.t())


def hooked_node(m, x):
    hidden = m.a(x)
    hidden.grad_fn.register_prehook(lambda slopes: (slopes[0] / 2,))
    return m.b(hidden)


def changed_in_place(m, x):
    hidden = m.a(x)
    hidden.register_hook(lambda slope: slope.mul_(0.1))
    return hidden + m.b(x)


# Each with the number of weights that it leaves factored, with biases and without.
USES = {
    "plain": (lambda m, x: m.b(m.a(x).relu_()), 2, 1),
    "sequences": (lambda m, x: m.b(m.a(x.view(2, -1, WIDTH))), 2, 1),
    "a skip": (lambda m, x: m.b(hidden := m.a(x)) + hidden, 2, 1),
    "hooks on outputs": (lambda m, x: clipped(m.b(clipped(m.a(x)))), 2, 1),
    "a hook on a node": (hooked_node, 2, 1),
    "a hook that writes": (changed_in_place, 2, 0),
    "a parameter as input": (lambda m, x: m.b(m.a.weight[:ROWS]) + x, 1, 1),
    "one unused": (lambda m, x: m.a(x), 1, 0),
    "one used twice": (lambda m, x: m.b(m.a(m.a(x))), 1, 1),
    "weight decay": (lambda m, x: m.b(m.a(x)) + m.a.weight.square().sum(), 1, 1),
    "on the left": (lambda m, x: m.b((m.a.weight.t() @ x.t()).t()), 1, 1),
    "scaled": (lambda m, x: torch.addmm(x, m.a(x), m.b.weight.t(), alpha=3), 1, 0),
    "sparse inputs": (lambda m, x: m.b(linear(x.to_sparse(), m.a.weight)), 1, 1),
    "a hook on a weight": (hooked_weight, 1, 1),
    "a hook on its transpose": (hooked_transpose, 1, 0),
    "recomputed": (lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=False)), 1, 1),
    "inputs with a gradient": (lambda m, x: m.b(m.a(x.clone().requires_grad_())), 0, 0),
    "a gradient penalty": (penalised, 0, 0),
    "autocast": (halved, 0, 0),
    "a large batch": (lambda m, x: m.b(m.a(x.repeat(WIDTH // ROWS, 1))), 0, 0),
}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", USES)
def test_writing_and_stepping_in_place_equal_autograd(name, bias, monkeypatch):
    use, expected_count = USES[name][0], USES[name][1 if bias else 2]
    torch.manual_seed(0)
    model, inputs = Pair(bias), torch.randn(1, WIDTH).repeat(ROWS, 1) * torch.arange(ROWS)[:, None]

    def loss(model, batch):
        return use(model, inputs).float().square().mean()

    twin = copy.deepcopy(model)
    parts = torch.autograd.grad(loss(twin, None), list(twin.parameters()), materialize_grads=True)
    expected = parameters_to_vector([part.contiguous() for part in parts])

    counts, products = [], factored._products
    monkeypatch.setattr(factored, "_products", lambda *a: counts.append(len(found := products(*a))) or found)
    replica = Supervised(model, loss, (inputs,)).replica(torch.device("cpu"))
    start = replica.initial()
    written, stepped = torch.full_like(start, torch.nan), start.clone()
    replica.gradient(start, Sample(0, 0), written)
    replica.add_gradient(stepped, Sample(0, 0), stepped, -100.0, written.clone())

    assert counts == [expected_count] * 2
    tolerance = {"atol": 1e-5 * float(expected.abs().max()), "rtol": 0}
    torch.testing.assert_close(written, expected, **tolerance)
    torch.testing.assert_close((start - stepped) / 100, expected, **tolerance)
