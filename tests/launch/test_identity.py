"""Another problem never passes for the run's own: on a resume, in a replay, or on a host that joins."""

import os
import sys
from dataclasses import dataclass, replace

import numpy
import pandas
import pytest
import torch
from torch import nn

import lagrad
from lagrad import BadInput, Record, problems
from tests.support import shell


class Rows(torch.utils.data.Dataset):
    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs.numpy(), labels.tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return self.inputs[row], self.labels[row]


def make(activation=nn.ReLU, smoothing=0.0, flipped=None, start=0, own_class=False, shards=None):
    """Its weights and its constant buffer differ with `start`, as on hosts that set no seed."""
    inputs = (torch.arange(1800) * 37 % 101).view(300, 6) / 32 - 1.5
    labels = (inputs[:, 0] > 0).long()
    if flipped:
        labels[flipped] ^= 1
    torch.manual_seed(start)
    model = nn.Sequential(
        nn.Linear(6, 24), nn.BatchNorm1d(24), activation(), nn.Dropout(0.1), nn.Linear(24, 2)
    )
    model.register_buffer("offset", torch.rand(2))
    model.register_forward_hook(lambda module, inputs, output: output + module.offset)
    data = Rows(inputs, labels) if own_class else (inputs, labels)
    problem = problems.Supervised(model, nn.CrossEntropyLoss(label_smoothing=smoothing), data, 16)
    return problems.Sharded(problems.split(problem, shards)) if shards else problem


def run(problem, steps, **options):
    options = {"backend": "inline"} | options
    return lagrad.run(problem, "minibatch-sgd:lr=0.1", "layer:machines=6", steps=steps, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("common", "change", "message"),
    [
        ({}, {"activation": nn.LeakyReLU}, "another model, loss or data.*gradient of"),
        ({}, {"smoothing": 0.01}, "another model, loss or data"),
        ({}, {"flipped": 5}, "data in memory differs"),
        ({"own_class": True}, {"flipped": 5}, "data in memory differs"),
        ({"shards": 6}, {"flipped": 5}, "data in memory differs"),
    ],
)
def test_a_resume_of_another_problem_is_refused_unless_it_is_meant(common, change, message, tmp_path):
    run(make(**common), 3, out=tmp_path)
    before, changed = contents(tmp_path), make(**common, **change)
    for steps in (3, 6):
        with pytest.raises(BadInput, match=f"{message}.*accept_changes=True"):
            run(changed, steps, out=tmp_path, resume=True)
    with pytest.raises(BadInput, match=message):
        lagrad.replay(tmp_path, changed)
    assert contents(tmp_path) == before
    assert run(changed, 6, out=tmp_path, resume=True, accept_changes=True).summary["steps"] == 6
    assert "changes_accepted" in [event["event"] for event in Record(tmp_path).events()]
    assert lagrad.resume(tmp_path, changed, steps=8).summary["steps"] == 8


@dataclass
class Row:
    label: int


class Wrapping:
    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return 200

    def __getitem__(self, row):
        return torch.zeros(6), 0


def reading_a_closure(labels):
    kept = torch.tensor(labels)
    return type("Closed", (Wrapping,), {"label": lambda self, row: kept[row]})(None)


@pytest.mark.parametrize(
    "held",
    [
        lambda labels: Wrapping(pandas.DataFrame({"label": labels, "text": "a"})),
        lambda labels: Wrapping(numpy.array(labels).astype(str)),
        lambda labels: Wrapping(list(map(Row, labels))),
        reading_a_closure,
    ],
)
def test_one_changed_label_shows_however_it_is_held(held):
    def facts(changed):
        return replace(make(), train=held([int(row == changed) for row in range(200)])).identity()

    assert facts(3) == facts(3) != facts(4)


def test_another_loss_on_one_shard_is_refused(tmp_path):
    def sharded(smoothing):
        shards = problems.split(make(), 6)
        shards[4] = replace(shards[4], loss=nn.CrossEntropyLoss(label_smoothing=smoothing))
        return problems.Sharded(shards)

    run(sharded(0.0), 3, out=tmp_path)
    with pytest.raises(BadInput, match="another model, loss or data"):
        run(sharded(0.2), 6, out=tmp_path, resume=True)


def test_a_finished_run_is_returned_with_what_its_state_dict_lacks(tmp_path):
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += self.training
            self.total += self.training
            return super().forward(x)

        def state_dict(self):
            return {"bias": self.bias.detach().clone()}

    model = Counting(6, 2)
    model.calls = 0
    model.register_buffer("total", torch.zeros(1), persistent=False)
    first, again = (run(replace(make(), model=model), 3, out=tmp_path, resume=True) for _ in range(2))
    assert (again.model.calls, again.model.total.item()) == (3, 3)
    assert torch.equal(again.x, first.x)


def test_accepting_changes_does_not_accept_another_shape(tmp_path):
    run(make(), 3, out=tmp_path)
    with pytest.raises(BadInput, match="parameters differs"):
        run(replace(make(), model=nn.Linear(6, 2)), 6, out=tmp_path, resume=True, accept_changes=True)


def test_another_function_is_refused(tmp_path):
    run(problems.Function([1.0, 2.0], grad=lambda x, rng: x.clone()), 3, out=tmp_path)
    with pytest.raises(BadInput, match="gradient of x differs"):
        run(problems.Function([1.0, 2.0], grad=lambda x, rng: 1.01 * x), 6, out=tmp_path, resume=True)


def test_other_starting_values_are_no_change_and_do_not_count(tmp_path):
    run(make(), 3, out=tmp_path)
    resumed, unbroken = run(make(start=1), 6, out=tmp_path, resume=True, backend="process"), run(make(), 6)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_a_processor_with_other_instructions_may_resume(tmp_path):
    run(make(nn.GELU), 3, out=tmp_path)
    older = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "ONEDNN_MAX_CPU_ISA": "SSE41"}
    code = "from tests.launch.test_identity import *; run(make(nn.GELU), 6, out=sys.argv[1], resume=True)"
    done = shell(sys.executable, "-c", code, tmp_path, env=os.environ | older)
    assert done.returncode == 0, done.stderr
    assert Record(tmp_path).summary["steps"] == 6
