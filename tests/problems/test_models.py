"""Modules of every awkward kind train as they would under torch.optim, and the caller's stay untouched."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import prune

import lagrad
from lagrad import algos, schedulers
from lagrad.errors import BadInput
from lagrad.launch import pickling
from lagrad.problems import Sample, Supervised

CPU = torch.device("cpu")
LR = 0.125


def numbers(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


class Odd(nn.Module):
    """Frozen, unused, sometimes-used and tied parameters."""

    def __init__(self):
        super().__init__()
        self.frozen, self.unused, self.sometimes, self.a, self.b = (nn.Linear(3, 3) for _ in range(5))
        self.frozen.requires_grad_(False)
        self.b.weight = self.a.weight
        self.register_buffer("calls", torch.tensor(2**53 + 1))
        self.register_buffer("odd", torch.tensor([False, True]), persistent=False)

    def forward(self, x):
        self.calls = self.calls + 1
        self.odd = ~self.odd
        return self.b(self.a(self.frozen(self.sometimes(x) if self.odd[0] else x)))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high = nn.Linear(3, 3).bfloat16(), nn.Linear(3, 3)

    def forward(self, x):
        return self.high(self.low(x.bfloat16()).float())


class Clipped(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def pruned():
    return prune.l1_unstructured(nn.Linear(3, 3), "weight", 0.5)


ROWS, TOKENS = numbers(8, 3), torch.tensor([0, 1, 1, 3, 0, 1, 3, 3])
MODELS = {
    "odd": (Odd, ROWS),
    "batch norm": (lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3)), ROWS + 5),
    "bf16": (lambda: nn.Linear(3, 3).bfloat16(), ROWS.bfloat16()),
    "fp16": (lambda: nn.Linear(3, 3).half(), ROWS.half()),
    "fp64": (lambda: nn.Linear(3, 3).double(), ROWS.double()),
    "mixed": (Mixed, ROWS),
    "channels last": (lambda: nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last), numbers(8, 3, 3, 3)),
    "sparse": (lambda: nn.Embedding(5, 3, sparse=True), TOKENS),
    "recurrent": (lambda: Recurrent(3, 3, batch_first=True), numbers(8, 2, 3)),
    "pruned": (pruned, ROWS),
}
SELF_WRITING = {
    "max norm": (lambda: nn.Embedding(5, 3, max_norm=0.1), TOKENS),
    "clipped": (lambda: Clipped(3, 3), ROWS),
    "frozen max norm": (
        lambda: nn.Sequential(nn.Embedding(5, 3, max_norm=0.1).requires_grad_(False), nn.Linear(3, 3)),
        TOKENS,
    ),
}


def loss(model, batch):
    return (model(batch[0]).float() - 1).square().mean()


def built(name):
    make, inputs = (MODELS | SELF_WRITING)[name]
    torch.manual_seed(0)
    return Supervised(make(), loss, (inputs,), batch_size=8)


def tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def by_torch(name, steps):
    problem = built(name)
    for _ in range(steps):
        problem.model.zero_grad()
        loss(problem.model, problem.train.tensors).backward()
        for p in problem.model.parameters():
            if p.grad is not None:
                p.data.add_(p.grad, alpha=-LR)
    return problem.model


def assert_alike(model, expected, name):
    tolerance = {"atol": 0.02, "rtol": 0} if name in ("bf16", "fp16", "mixed") else {"atol": 1e-5, "rtol": 0}
    torch.testing.assert_close(tensors(model), tensors(expected), check_stride=True, **tolerance)
    assert [b.tolist() for b in model.buffers() if not b.is_floating_point()] == [
        b.tolist() for b in expected.buffers() if not b.is_floating_point()
    ]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_steps_on_fresh_replicas_equal_plain_pytorch(name, fused):
    problem = built(name)
    x, buffers = problem.initial(), {}
    for step in range(3):
        replica, spare = problem.replica(CPU), torch.full_like(x, torch.nan)
        replica.buffers.set(buffers)
        if fused:
            replica.add_gradient(x, Sample(0, step), x, -LR, spare)
        else:
            replica.gradient(x, Sample(0, step), spare)
            x.add_(spare, alpha=-LR)
        buffers = replica.buffers.changed()
    assert_alike(problem.model_at(x, buffers), by_torch(name, 3), name)
    torch.testing.assert_close(tensors(problem.model), tensors(built(name).model), atol=0, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_run_equals_plain_pytorch_with_the_same_bits_on_processes(name):
    inline, process = (
        lagrad.run(built(name), algos.MinibatchSGD(lr=LR), schedulers.Layer(2), steps=3, backend=backend)
        for backend in ("inline", "process")
    )
    assert inline.summary["digest"] == process.summary["digest"]
    assert_alike(process.model, by_torch(name, 3), name)


@pytest.mark.parametrize("backend", ["inline", "process"])
@pytest.mark.parametrize("name", SELF_WRITING)
def test_what_a_module_writes_to_its_weights_stays_as_in_a_plain_loop(name, backend):
    problem = built(name)
    result = lagrad.run(problem, algos.DelayedSGD(lr=LR), "path", steps=3, backend=backend)
    assert_alike(result.model, by_torch(name, 3), name)
    torch.testing.assert_close(tensors(problem.model), tensors(built(name).model), atol=0, rtol=0)


@pytest.mark.parametrize("schedule", ["delay:tau=8", "async:machines=8"])
def test_stale_tasks_that_each_clamp_a_weight_do_not_overshoot(schedule):
    problem = built("clipped")
    result = lagrad.run(problem, algos.DelayedSGD(lr=1e-9), schedule, steps=200, backend="inline")
    torch.testing.assert_close(result.model.weight, problem.model.weight.clamp(-0.1, 0.1), atol=1e-6, rtol=0)


def test_a_call_on_the_users_own_problem_leaves_its_point_alone():
    built("clipped").gradient(x := torch.ones(12), Sample(0, 0), torch.empty(12))
    assert x.tolist() == [1] * 12


def test_the_flat_vector_holds_tied_parameters_once_and_frozen_ones_not_at_all():
    problem = built("odd")
    assert problem.initial().numel() == 3 * 12 + 3
    assert [built(name).initial().element_size() for name in ("bf16", "mixed", "fp64")] == [2, 4, 8]
    model = problem.model_at(x := problem.initial(), problem.read_buffers())
    assert model.a.weight is model.b.weight
    theirs = {t.untyped_storage().data_ptr() for t in [x, *tensors(problem.model).values()]}
    assert theirs.isdisjoint(t.untyped_storage().data_ptr() for t in tensors(model).values())


def test_a_replica_shares_large_data_and_frozen_weights_until_it_writes_to_them():
    model = nn.Sequential(nn.Linear(600, 600).requires_grad_(False), nn.Linear(600, 1))
    problem = Supervised(model, loss, (numbers(500, 600),))
    replica, before = problem.replica(CPU), model[0].weight.clone()
    assert replica.train.tensors[0].data_ptr() == problem.train.tensors[0].data_ptr()
    assert replica.model[0].weight.const_data_ptr() == model[0].weight.const_data_ptr()
    replica.model[0].weight.data.zero_()
    assert torch.equal(model[0].weight, before)
    assert list(replica.buffers.changed()) == ["0.weight float32 frozen"]


@pytest.mark.parametrize(("root", "expected"), [(True, [True, False]), (False, [True, True])])
def test_calls_train_but_respect_submodules_put_in_eval(root, expected):
    modes = []

    def spying(model, batch):
        modes.append([layer.training for layer in model])
        return loss(model, batch)

    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout()).train(root)
    model[1].eval()
    replica = Supervised(model, spying, (ROWS,)).replica(CPU)
    replica.evaluate(x := replica.initial())
    replica.gradient(x, Sample(0, 0), x.clone())
    assert modes == [[False, False], expected]
    assert model.training == root


def test_a_used_problem_survives_pickling():
    problem = built("odd")
    problem.gradient(x := problem.initial(), Sample(0, 0), before := torch.empty_like(x))
    loaded = pickling.loads(pickling.dumps(problem))
    loaded.replica(CPU).gradient(x, Sample(0, 0), after := torch.empty_like(x))
    assert torch.equal(before, after)


def test_a_buffer_that_grows_is_named():
    model = nn.Linear(3, 3)
    model.register_buffer("history", torch.zeros(1))
    model.register_forward_pre_hook(lambda self, x: setattr(self, "history", self.history.repeat(2)))
    replica = Supervised(model, loss, (ROWS,)).replica(CPU)
    replica.gradient(x := replica.initial(), Sample(0, 0), x.clone())
    with pytest.raises(BadInput, match="buffer history changed its size"):
        replica.buffers.changed()


@pytest.mark.parametrize(
    ("algorithm", "scheduler"),
    [
        (algos.DelayedSGD(lr=0.05), schedulers.Delay(2)),
        (algos.AcceleratedSGD(gamma=0.005), schedulers.Layer(2)),
        (algos.DiLoCo(lr=0.05, outer_momentum=0.5, optimizer=None), schedulers.Intermittent(2, k=2)),
    ],
)
def test_batch_norm_statistics_follow_the_data(algorithm, scheduler):
    x = numbers(64, 3) / 10 + 5
    torch.manual_seed(0)
    problem = Supervised(
        nn.Sequential(nn.BatchNorm1d(3, momentum=0.5), nn.Linear(3, 1)), mse_loss, (x, x[:, :1]), 64
    )
    model = lagrad.run(problem, algorithm, scheduler, steps=40, backend="inline").model
    torch.testing.assert_close(model[0].running_mean, x.mean(0), atol=1e-3, rtol=0)
    torch.testing.assert_close(model[0].running_var, x.var(0), atol=1e-3, rtol=0)
    torch.testing.assert_close(copy.deepcopy(model).train()(x), model.eval()(x), atol=0.05, rtol=0)


def test_frozen_parameters_do_not_decay():
    problem = built("odd")
    algorithm = algos.LocalSGD(lr=0.1, optimizer="sgd(weight_decay=0.5)")
    model = lagrad.run(problem, algorithm, schedulers.Path(), steps=2, backend="inline").model
    assert torch.equal(model.frozen.weight, problem.model.frozen.weight)
    assert not torch.equal(model.a.weight, problem.model.a.weight)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.tensor([random.choice([0.0, 2.0]) for _ in range(400)]),
        lambda: torch.tensor(np.random.choice([0.0, 2.0], 400), dtype=torch.float32),
        lambda: nn.functional.dropout(torch.ones(400)),
    ],
    ids=["random", "numpy", "dropout"],
)
def test_nodes_draw_apart_so_that_variance_falls_and_runs_repeat(draw):
    class Drawn(list):
        def __getitem__(self, row):
            return draw()

    model = nn.Linear(400, 1, bias=False)
    nn.init.zeros_(model.weight)
    problem = Supervised(model, lambda model, batch: model(batch).sum(), Drawn([0]))
    inline, process = (
        lagrad.run(problem, algos.MinibatchSGD(lr=1.0), schedulers.Layer(8), steps=1, backend=backend).x
        for backend in ("inline", "process")
    )
    assert torch.equal(inline, process)
    assert inline.var().item() == pytest.approx(1 / 8, rel=0.25)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", MODELS)
def test_a_replica_on_the_gpu_agrees(name):
    problem, cuda = built(name), torch.device("cuda", 0)
    replica, x = problem.replica(cuda), problem.initial().to(cuda)
    for step in range(3):
        replica.add_gradient(x, Sample(0, step), x, -LR, x.clone())
    assert_alike(problem.model_at(x, replica.buffers.changed()), by_torch(name, 3), "mixed")
