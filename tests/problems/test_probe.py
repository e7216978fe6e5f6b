"""The probe refuses what would not train as the user's model does, and lets all the rest run."""

import itertools
import random
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lagrad
from lagrad import BadInput, problems
from lagrad.problems.probe.trial import probed
from tests.problems.awkward import tensors

CPU = torch.device("cpu")
DATA = torch.linspace(-30, 30, 192).sin().view(64, 3), torch.arange(64) % 2


def supervised(model=None, loss=F.cross_entropy, data=DATA, **more):
    torch.manual_seed(0)
    return problems.Supervised(nn.Linear(3, 2) if model is None else model, loss, data, 8, **more)


def run(problem, steps=12, schedule="delay:tau=2", **options):
    return lagrad.run(problem, "delayed-sgd:lr=0.1", schedule, steps=steps, **{"backend": "inline"} | options)


def with_forward(forward, **attributes):
    kind = type("Own", (nn.Linear,), {"forward": lambda self, x: forward(self, nn.Linear.forward(self, x))})
    model = kind(3, 2)
    vars(model).update(attributes)
    return model


def learned_temperature():
    temperature = torch.ones((), requires_grad=True)
    return supervised(loss=lambda output, target: F.cross_entropy(output / temperature, target))


def loss_with_weights():
    class Centres(nn.Linear):
        def forward(self, output, target):
            return F.cross_entropy(super().forward(output), target)

    return supervised(loss=Centres(2, 2))


def layers_in_a_plain_list():
    return supervised(with_forward(lambda self, h: self.rest[0](h), rest=[nn.Linear(2, 2)]))


def targets_with_a_graph():
    return supervised(loss=F.mse_loss, data=(DATA[0], nn.Linear(3, 2)(DATA[0])))


def tied_through_data():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight.data = model[0].weight.data
    return supervised(model)


def detached_view():
    model = with_forward(lambda self, h: h * self.scale)
    model.scale = model.bias.detach()
    return supervised(model)


def warm_up_in_a_closure():
    step = 0

    def loss(output, target):
        nonlocal step
        step += 1
        return F.cross_entropy(output, target) * min(1, step / 100)

    return supervised(loss=loss)


def carried_activations():
    def forward(self, h):
        self.previous, h = h.detach(), h + self.previous[: len(h)]
        return h

    return supervised(with_forward(forward, previous=torch.zeros(8, 2)))


def statistics_outside_buffers():
    def forward(self, h):
        if self.training:
            self.running_mean.lerp_(h.detach().mean(0), 0.5)
        return h - (h.mean(0) if self.training else self.running_mean)

    return supervised(with_forward(forward, running_mean=torch.zeros(2)))


def teacher_outside_the_model():
    student = nn.Linear(3, 2)
    teacher = nn.Linear(3, 2).requires_grad_(False)

    def loss(model, batch):
        teacher.weight.lerp_(model.weight.detach(), 0.1)
        return F.mse_loss(model(batch[0]), teacher(batch[0]))

    return supervised(student, loss)


def iterator_of_batches():
    batches = itertools.cycle(range(1, 6))
    return problems.Function([1.0], grad=lambda x, rng: x * next(batches))


def observers_without_a_size():
    model = nn.Sequential(torch.ao.quantization.QuantStub(), nn.Linear(3, 2))
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return supervised(torch.ao.quantization.prepare_qat(model))


REFUSED = {
    learned_temperature: r"loss\.temperature gets a gradient.*freeze it",
    loss_with_weights: r"loss\.weight gets a gradient",
    layers_in_a_plain_list: r"model\.rest\.0\.weight gets a gradient",
    targets_with_a_graph: r"train\.tensors\.1 was computed with gradients.*detach",
    tied_through_data: r"model\.0\.weight shares its memory with model\.2\.weight",
    detached_view: r"model\.scale shares its memory with model\.bias",
    warm_up_in_a_closure: r"Calls change loss\.step.*register_buffer",
    carried_activations: r"Calls change model\.previous",
    statistics_outside_buffers: r"what evaluation gives.*Calls change model\.running_mean",
    teacher_outside_the_model: "another result when it is repeated",
    iterator_of_batches: "another result when it is repeated",
    (lambda: problems.Function([1.0], grad=lambda x, rng: x + np.random.default_rng().normal())): "unseeded",
    (lambda: supervised(test=(DATA[0].double(), DATA[1]))): "cannot be evaluated.*dtype",
    observers_without_a_size: "changed its size",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", REFUSED)
def test_it_is_refused_with_its_cause_before_anything_is_written(make, tmp_path):
    problem = make()
    before = tensors(problem.module or nn.Module())
    with pytest.raises(BadInput, match=REFUSED[make]):
        run(problem, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    torch.testing.assert_close(tensors(problem.module or nn.Module()), before, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_quantisation_aware_training_runs_once_its_observers_have_their_size():
    problem = observers_without_a_size()
    problem.model(DATA[0])
    assert run(problem).summary["digest"] == run(problem, backend="process").summary["digest"]


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_model_is_refused():
    with pytest.raises(BadInput, match="the module from before"):
        supervised(torch.jit.script(nn.Linear(3, 2)))


def test_a_layer_that_forward_unfreezes_ends_the_run_by_name():
    def forward(self, h):
        self.steps += self.training
        self.late.requires_grad_(self.steps > 5)
        return self.late(h)

    model = with_forward(forward, steps=0)
    model.late = nn.Linear(2, 2).requires_grad_(False)
    with pytest.raises(BadInput, match=r"model\.late\.weight gets a gradient"):
        run(supervised(model), schedule="path")


def test_state_in_an_array_is_seen_and_stays_out_of_the_callers_model():
    def forward(self, h):
        self.seen[0] += self.training
        return h * (1 if self.seen[0] < 20 else 2)

    problem = supervised(with_forward(forward, seen=np.zeros(1)))
    with pytest.raises(BadInput, match=r"Calls change .*seen"):
        run(problem, steps=50)
    assert problem.model.seen == 0


def test_state_that_matters_only_later_ends_the_run_by_name():
    calls = [0]

    def loss(output, target):
        calls[0] += 1
        return F.cross_entropy(output, target) * (1 if calls[0] < 40 else 2)

    with pytest.raises(BadInput, match=r"after \d\d calls.*Calls change loss\.calls"):
        run(supervised(loss=loss), steps=100)


def test_a_generator_that_is_made_late_ends_the_run_by_name():
    made = {}

    def grad(x, rng):
        return x + (made.setdefault("rng", random.Random(0)).random() if x < 0.5 else 0)

    with pytest.raises(BadInput, match=r"generator grad\.made\.rng was made during the run"):
        run(problems.Function([1.0], grad=grad), steps=50)


def test_a_patch_that_does_not_reach_the_workers_is_refused(monkeypatch):
    monkeypatch.setattr(F, "relu", lambda x, inplace=False: x.tanh())
    problem = supervised(nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)))
    with pytest.raises(BadInput, match=r"a worker would train something other.*gradient of \d\.\w+ differs"):
        run(problem, backend="process")


def test_a_function_that_writes_to_its_point_only_later_is_stopped():
    def grad(x, rng):
        if x < 0.5:
            x.numpy()[0] = 0.5
        return x.clone()

    with pytest.raises(BadInput, match="changed x in place"):
        run(problems.Function([1.0], grad=grad), steps=50)


def test_a_private_shard_is_probed_by_its_holder_alone():
    problem = problems.Sharded([supervised, warm_up_in_a_closure], supervised())
    assert run(problems.Sharded([supervised, supervised], supervised())).summary["calls"]["f"] == 12
    with pytest.raises(BadInput, match=r"worker \d.*Calls change loss\.step"):
        run(problem, backend="process")


class Held:
    def __init__(self, generators):
        self.generators = generators

    def __len__(self):
        return 64

    def __getitem__(self, row):
        self.generators = self.generators or [np.random.default_rng(1)]
        return DATA[0][row] + list(self.generators)[-1].random(), DATA[1][row]


@pytest.mark.parametrize("generators", [None, {random.Random(0)}, [random.Random(n) for n in range(150)]])
def test_generators_made_lazily_or_held_anywhere_follow_the_seed(generators):
    problem = supervised(data=Held(generators))
    digests = [
        run(problem, **o).summary["digest"] for o in ({}, {"backend": "process", "workers": 2}, {"seed": 1})
    ]
    assert digests[0] == digests[1] != digests[2]
    assert problem.train.generators is generators


def test_state_that_changes_nothing_is_no_alarm():
    log = []

    def loss(output, target):
        log.append(output.detach())
        return F.cross_entropy(output, target)

    assert (
        run(supervised(loss=loss), steps=100).summary["digest"]
        == run(supervised(), steps=100).summary["digest"]
    )


def deep(dtype=torch.float32, activation=nn.GELU, dropout=0.1):
    torch.manual_seed(0)
    layers = [
        m
        for _ in range(8)
        for m in (nn.Linear(33, 33), nn.BatchNorm1d(33), activation(), nn.Dropout(dropout))
    ]
    model = nn.Sequential(nn.Linear(3, 33), *layers, nn.Linear(33, 2)).to(dtype)
    return supervised(model, data=(DATA[0].to(dtype), DATA[1]))


def difference(problem, recorded, change=lambda readings: readings):
    x, buffers = recorded.initial(), recorded.read_buffers()
    readings = probed(recorded, [(0, "f")], CPU, x, buffers, 0)[0].readings
    return probed(problem, [(0, "f")], CPU, x, buffers, 0, expected=change(readings))[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_other_rounding_is_no_difference(dtype):
    """Each layer's product is rounded once more, as another processor's kernel might round it."""
    problem = deep(dtype)
    for layer in (m for m in problem.model if isinstance(m, nn.Linear)):
        layer.register_forward_hook(lambda layer, inputs, output: output * 1.1 / 1.1)
    assert difference(problem, deep(dtype)) is None


def test_another_activation_shows_behind_a_layer_that_starts_at_zero():
    def zeroed(activation):
        problem = deep(activation=activation)
        nn.init.zeros_(problem.model[-1].weight)
        return problem

    assert "differs" in difference(zeroed(nn.SiLU), zeroed(nn.GELU))


def test_unlike_devices_are_compared_in_evaluation_mode():
    def on_a_gpu(readings):
        """Its dropout drew other numbers."""
        other = probed(deep(dropout=0.5), [(0, "f")], CPU, deep().initial(), {}, 0)[0].readings
        return msgspec.structs.replace(readings, device="cuda A100, torch 2", parts=other.parts)

    assert difference(deep(), deep(), on_a_gpu) is None
    smoothed = replace(deep(), loss=lambda output, target: 2 * F.cross_entropy(output, target))
    assert "the loss is" in difference(smoothed, deep(), on_a_gpu)


def test_the_probe_costs_a_few_calls_however_many_shards(tmp_path):
    def loss(output, target):
        with (tmp_path / "calls").open("a") as file:
            file.write("x" * torch.is_grad_enabled())
        return F.cross_entropy(output, target)

    run(problems.Sharded(problems.split(supervised(loss=loss), 32)), steps=1, schedule="async")
    assert 1 < len((tmp_path / "calls").read_text()) <= 32 + 5


def test_a_counter_that_the_model_holds_counts_the_runs_calls():
    def forward(self, h):
        self.seen += len(h) * self.training
        return h

    problem = supervised(with_forward(forward, seen=0))
    assert (run(problem, schedule="path", backend="process").model.seen, problem.model.seen) == (96, 0)
