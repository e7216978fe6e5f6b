"""Models and losses composed by a seed from awkward parts, and the plain loop that lagrad must agree with."""

import copy
import random
import weakref
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from lagrad import problems
from lagrad.problems import Sample, generators

WIDTH = 6
CPU = torch.device("cpu")


class Block(nn.Module):
    """A residual layer. Subclasses make it awkward."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH)

    def forward(self, h):
        return h + self.branch(h).tanh()

    def branch(self, h):
        return self.inner(h)


class LambdaOverSelf(Block):
    def __init__(self):
        super().__init__()
        self.branch = lambda h: self.inner(h) / 2


class WrappedForward(Block):
    def __init__(self):
        super().__init__()
        self.inner.forward = torch.enable_grad()(self.inner.forward)


class MaskedGradient(Block):
    def __init__(self):
        super().__init__()
        self.inner.weight.register_hook(partial(torch.mul, torch.rand(WIDTH, WIDTH).round()))
        self.inner.bias.register_post_accumulate_grad_hook(
            lambda p: p.grad.clamp_(-0.01, 0.01) is None or None
        )


class ModuleHooks(Block):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self.inner.register_forward_hook(lambda layer, inputs, output: output * self.gain)
        self.inner.register_full_backward_pre_hook(lambda layer, slopes: (slopes[0] * 3,))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, h):
        return h.clone()

    @staticmethod
    def backward(context, slope):
        return -slope / 2


class Reversed(Block):
    def branch(self, h):
        return Reversal.apply(self.inner(h))


class Checkpointed(Block):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def branch(self, h):
        return checkpoint(self.inner, h, use_reentrant=self.reentrant) if self.training else self.inner(h)


def altered(change):
    def make():
        change((block := Block()).inner)
        return block

    return make


class Tied(Block):
    def __init__(self):
        super().__init__()
        self.again = nn.Linear(WIDTH, WIDTH)
        self.again.weight = self.inner.weight

    def branch(self, h):
        return self.again(self.inner(h).relu())


class SometimesUsed(Block):
    def __init__(self):
        super().__init__()
        self.never = nn.Linear(2, 2)

    def branch(self, h):
        return self.inner(h) if random.random() < 0.5 or not self.training else h


class Normalised(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH, momentum=None)
        self.register_buffer("mask", torch.ones(WIDTH, WIDTH).tril(), persistent=False)

    def branch(self, h):
        return self.norm(self.inner(h)) @ self.mask


class Centred(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))

    def branch(self, h):
        if self.training:
            self.centre = 0.5 * self.centre + 0.5 * h.detach().mean(0)
        return self.inner(h - self.centre)


class Taught(Block):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.inner).requires_grad_(False)

    def branch(self, h):
        for slow, fast in zip(self.teacher.parameters(), self.inner.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.3 * self.training)
        return self.inner(h) - self.teacher(h) / 2


class WarmedUp(Block):
    calls = 0

    def branch(self, h):
        self.calls += self.training
        return self.inner(h) * (0.5 if self.calls % 3 else min(1, self.calls / 5))


class Clamped(Block):
    def branch(self, h):
        if self.training and self.inner.weight.abs().max() > 0.3:
            self.inner.weight.data.clamp_(-0.3, 0.3)
        return self.inner(h)


class Renormalised(Block):
    def branch(self, h):
        if self.training:
            self.inner.weight.data = F.normalize(self.inner.weight.data)
        return self.inner(h)


class Wide(Block):
    def __init__(self):
        super().__init__()
        self.inner.double()

    def branch(self, h):
        return self.inner(h.double()).float()


class Stashing(Block):
    table = None

    def branch(self, h):
        if self.table is None:
            self.table = torch.linspace(0, 1, WIDTH)
        self.last = self.inner(h) + self.table
        return self.last


class FrozenInTraining(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def train(self, mode=True):
        super().train(mode)
        self.norm.eval().requires_grad_(False)
        return self

    def branch(self, h):
        return self.norm(self.inner(h))


class Dropped(Block):
    def branch(self, h):
        return F.dropout(self.inner(h), 0.3, self.training) * (1 + self.training * np.random.rand())


BLOCKS = {
    **{kind.__name__: kind for kind in Block.__subclasses__() if kind is not Checkpointed},
    "reentrant": partial(Checkpointed, True),
    "non-reentrant": partial(Checkpointed, False),
    "weight norm": altered(parametrizations.weight_norm),
    "spectral norm": altered(parametrizations.spectral_norm),
    "older spectral norm": altered(nn.utils.spectral_norm),
    "orthogonal": altered(parametrizations.orthogonal),
    "pruned": altered(partial(prune.l1_unstructured, name="weight", amount=0.5)),
    "frozen": altered(lambda layer: layer.requires_grad_(False)),
}


def with_a_penalty(model):
    return lambda output, target: (
        F.cross_entropy(output, target) + sum(p.square().sum() for p in model.parameters()) / 50
    )


def on_a_hidden_layer(model):
    hidden = None

    def keep(layer, inputs, output):
        nonlocal hidden
        hidden = output

    model[0].register_forward_hook(keep)
    return lambda output, target: F.cross_entropy(output, target) + hidden.abs().mean()


def on_collected_layers(model):
    collected = []
    model[1].register_forward_hook(lambda layer, inputs, output: collected.append(output))
    return lambda output, target: F.cross_entropy(output, target) + collected.pop().square().mean()


def by_a_table_of_decays(model):
    decays = {p: 1e-3 * place for place, p in enumerate(model.parameters())}
    return lambda output, target: (
        F.cross_entropy(output, target) + sum(d * p.sum() for p, d in decays.items())
    )


def through_a_weak_reference(model):
    first = weakref.proxy(model[0])
    return lambda output, target: F.cross_entropy(output, target) + first.weight.square().sum() / 9


class Proximal(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.pairs = [(p, p.detach().clone()) for p in model.parameters()]

    def forward(self, output, target):
        return F.cross_entropy(output, target) + sum((p - start).square().sum() for p, start in self.pairs)


class Noisy:
    def __init__(self, model):
        self.rng = np.random.default_rng(0)

    def __call__(self, output, target):
        return F.cross_entropy(output, target, label_smoothing=self.rng.uniform(0, 0.5))


LOSSES = {
    "table": by_a_table_of_decays,
    "weak": through_a_weak_reference,
    "plain": lambda model: nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0])),
    **{
        make.__name__: make
        for make in (with_a_penalty, on_a_hidden_layer, on_collected_layers, Proximal, Noisy)
    },
}
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.1),
    "sgd(momentum=0.5,weight_decay=0.1)": partial(torch.optim.SGD, lr=0.1, momentum=0.5, weight_decay=0.1),
    "adamw(eps=0.01,weight_decay=0.5)": partial(torch.optim.AdamW, lr=0.1, eps=0.01, weight_decay=0.5),
}


def recipe(seed):
    """Names of three blocks, a loss and an optimiser. Consecutive seeds go through every one of each."""
    rng, blocks = random.Random(seed), list(BLOCKS)
    chosen = [blocks[seed % len(blocks)], *rng.sample(blocks, 2)]
    return chosen, list(LOSSES)[seed % len(LOSSES)], rng.choice(list(OPTIMIZERS))


def composed(seed):
    blocks, loss, _ = recipe(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, WIDTH), *(BLOCKS[name]() for name in blocks), nn.Linear(WIDTH, 3))
    data = torch.randn(40, 4), torch.randint(3, (40,))
    return problems.Supervised(model, LOSSES[loss](model), data, 8)


def plain_loop(problem, optimizer, steps):
    """Trains the problem's own model, on the batches and random numbers of a run with seed 0."""
    model, optimizer = (
        problem.model.train(),
        optimizer([p for p in problem.model.parameters() if p.requires_grad]),
    )
    for step in range(steps):
        (sample := Sample(0, step)).seed_globals(CPU)
        generators.seed([problem.loss.rng] if hasattr(problem.loss, "rng") else [], sample)
        batch = problem.batch(sample)
        optimizer.zero_grad()
        loss = model(**batch).loss if problem.loss is None else problem.loss(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
    return model


def tensors(model):
    return {name: t.detach().clone() for name, t in (*model.named_parameters(), *model.named_buffers())}
