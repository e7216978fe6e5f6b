import copy
import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import lr_scheduler
from torch.utils._pytree import tree_map_only

import lagrad
from lagrad import algos, problems, specs
from lagrad.algos import DelayedSGD, DiLoCo, LocalSGD, MinibatchSGD, Optimizer, State
from lagrad.errors import BadInput
from lagrad.problems.base import Parameter
from lagrad.records import Record
from lagrad.schedulers import Delay, Intermittent, Layer, Path
from tests.algos.bowls import START, assert_same, bowl, gradient, run


def warm_then_decay(optimizer):
    stages = [
        lr_scheduler.LinearLR(optimizer, total_iters=2),
        lr_scheduler.MultiStepLR(optimizer, [1, 4], 0.5),
    ]
    return lr_scheduler.SequentialLR(optimizer, stages, milestones=[2])


RECIPE = Optimizer(
    torch.optim.AdamW,
    weight_decay=0.3,
    groups={"*.bias": {"weight_decay": 0.0, "lr": 0.02}},
    schedule=warm_then_decay,
    clip=0.4,
)


class ByHand:
    """What RECIPE says at lr = 0.05, in plain PyTorch."""

    def __init__(self, model):
        self.model = model = copy.deepcopy(model)
        biases = {"params": [model[0].bias, model[2].bias], "weight_decay": 0.0, "lr": 0.02}
        weights = {"params": [model[0].weight, model[2].weight]}
        self.optimizer = torch.optim.AdamW([biases, weights], lr=0.05, weight_decay=0.3)
        self.schedule = warm_then_decay(self.optimizer)

    def step(self, batches):
        self.optimizer.zero_grad()
        (sum(mse_loss(self.model(x), y) for x, y in batches) / len(batches)).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.4)
        self.optimizer.step()
        self.schedule.step()


@pytest.fixture
def regression():
    """A model, two batches, and a problem in which machine i always gets batch i."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    batches = [(torch.randn(5, 3).double(), torch.randn(5, 2).double()) for _ in range(2)]
    return model, batches, problems.Sharded([problems.Supervised(model, mse_loss, b, 5) for b in batches])


def test_adamw_under_layer_is_a_plain_loop_on_the_mean_gradient(regression):
    model, batches, problem = regression
    plain = ByHand(model)
    for _ in range(9):
        plain.step(batches)
    result = run(problem, MinibatchSGD(0.05, optimizer=RECIPE), Layer(2), 9)
    assert_same(result.model.state_dict(), plain.model.state_dict())


def test_each_machine_keeps_its_own_optimiser_and_schedule_across_rounds(regression):
    model, batches, problem = regression
    machines = [ByHand(model), ByHand(model)]
    for _ in range(3):
        for machine, batch in zip(machines, batches, strict=True):
            for _ in range(3):
                machine.step([batch])
        first, second = (machine.model.state_dict() for machine in machines)
        mean = {name: (first[name] + second[name]) / 2 for name in first}
        for machine in machines:
            machine.model.load_state_dict(mean)
    result = run(problem, LocalSGD(0.05, optimizer=RECIPE), Intermittent(2, 3), 3)
    assert_same(dict(result.model.state_dict()), mean)


def test_delayed_momentum_steps_on_stale_gradients():
    points, velocity = [START] * 3, 0
    for _ in range(12):
        velocity = 0.5 * velocity + gradient(0, points[-3])
        points.append(points[-1] - 0.05 * velocity)
    assert_same(run(bowl(), DelayedSGD(0.05, optimizer="sgd(momentum=0.5)"), Delay(3), 12).x, points[-1])


@pytest.mark.parametrize(
    "recipe", [RECIPE, Optimizer("sgd", momentum=0.9), Optimizer("nadam"), Optimizer("adafactor")], ids=repr
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_optimiser_rebuilt_from_its_saved_state_gives_the_same_bits(recipe, dtype):
    channels_last = Parameter("conv.weight", 0, (7, 5, 3, 3), (45, 1, 15, 5))
    layout = [channels_last, Parameter("conv.bias", 315, (7,), (1,))]
    setting = algos.Setting(Path(), None, 0, problems.Constants(), tuple(layout), frozenset())
    gradients = torch.randn(9, 322, generator=torch.Generator().manual_seed(0)).to(dtype)

    def final(reload):
        x, holder = torch.ones(322, dtype=dtype), State()
        for grad in gradients:
            recipe.step(holder, setting, x, grad.clone(), 0.05)
            if reload:
                saved = copy.deepcopy(holder.optimizer.state_dict())
                x, holder = (
                    x.clone(),
                    State(optimizer=tree_map_only(torch.Tensor, torch.Tensor.contiguous, saved)),
                )
        return x

    assert torch.equal(final(reload=True), final(reload=False))


@pytest.mark.parametrize("algorithm", [MinibatchSGD(0.05, optimizer=RECIPE), DiLoCo(0.05, optimizer=RECIPE)])
def test_a_run_resumed_in_the_middle_of_a_schedule_gives_the_same_bits(algorithm, regression, tmp_path):
    problem, scheduler = regression[2], Intermittent(2, 2, overlap=True)
    run(
        problem,
        algorithm,
        scheduler,
        7,
        out=tmp_path / "run",
        eval_every=1,
        callback=lambda row: row["step"] >= 2,
    )
    stopped = Record(tmp_path / "run").summary["digest"]
    resumed = lagrad.resume(tmp_path / "run", problem=problem, algorithm=algorithm, steps=7).summary["digest"]
    assert stopped != resumed == run(problem, algorithm, scheduler, 7).summary["digest"]


@pytest.mark.parametrize(
    "spec",
    [
        "minibatch-sgd:lr=0.001,optimizer=adamw",
        "delayed-sgd:lr=0.1,optimizer=adam(amsgrad=true,betas=[0.9,0.95],clip=1.0)",
        "local-sgd:lr=0.1,outer_lr=0.5,outer=sgd(momentum=0.9,nesterov=true)",
    ],
)
def test_a_spec_describes_itself(spec):
    assert specs.describe(specs.build("algorithm", spec, algos.BUILTIN, algos.Algorithm)) == spec


def test_the_text_of_a_recipe_shows_all_of_it_and_no_address():
    groups = 'groups=["*.bias(weight_decay=0.0,lr=0.02)"]'
    assert repr(RECIPE) == f"adamw(weight_decay=0.3,{groups},schedule=warm_then_decay,clip=0.4)"
    assert "0x" not in repr(
        Optimizer("sgd", schedule=partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1))
    )


def test_an_adaptive_optimiser_does_not_inherit_a_step_meant_for_sgd():
    assert MinibatchSGD(optimizer="adamw").lr == DiLoCo().lr == 0.001
    assert MinibatchSGD(optimizer=Optimizer("adamw", lr=0.02)).lr == 0.02
    assert MinibatchSGD(optimizer="sgd(momentum=0.9)").lr is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "adamm", "unknown optimizer 'adamm'; did you mean 'adam'"),
        (lambda: "adam(beta=1)", "unexpected keyword argument 'beta'"),
        (lambda: "adam(betas=[2.0,0.9])", "Invalid beta"),
        (lambda: "adam(lr=0.5)", "lr is 0.1, but the optimizer says lr=0.5"),
        (lambda: "adam(clip=0)", "clip must be above 0"),
        (lambda: "adam(schedule=cosine)", "a spec cannot hold one"),
        (lambda: Optimizer("sgd", groups={"x": 0.1}), "groups must map"),
        (lambda: "lbfgs", "closure"),
        (lambda: torch.optim.SGD([torch.ones(1)]), "is a class, such as"),
        (lambda: Optimizer("sgd", groups=[{"lr": 1}]), "groups must map"),
        (lambda: Optimizer("sgd", groups={"*.bias": {}}), r"'\*.bias' matches no parameter"),
        (lambda: Optimizer("sgd", groups={"x": {"momentun": 0.5}}), "did you mean 'momentum'"),
        (lambda: Optimizer("sgd", schedule=lr_scheduler.ReduceLROnPlateau), "metrics"),
        (lambda: Optimizer("sgd", schedule=lambda optimizer: 0.5), "schedule must"),
    ],
)
@pytest.mark.parametrize("method", [MinibatchSGD, LocalSGD])
def test_a_bad_recipe_is_refused_in_one_line(method, make, message):
    with pytest.raises(BadInput, match=message) as refusal:
        run(bowl(), method(0.1, optimizer=make()), Path(), 1)
    assert "\n" not in str(refusal.value)


def test_plain_sgd_does_not_pay_for_importing_the_optimisers_machinery():
    script = """
import sys, lagrad
from lagrad import algos, problems, schedulers
for algorithm in algos.MinibatchSGD(0.1), algos.LocalSGD(0.1):
    lagrad.run(problems.toy(), algorithm, schedulers.Layer(2), steps=2, backend="inline")
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_resume_refuses_another_step_size_schedule_and_takes_the_same_one(tmp_path):
    def go(steps, period, out=tmp_path):
        recipe = Optimizer(
            "sgd", schedule=lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, period)
        )
        algorithm = DelayedSGD(0.1, optimizer=recipe)
        return lagrad.run("echo", algorithm, "path", steps=steps, backend="inline", out=out, resume=bool(out))

    go(10, period=20)
    with pytest.raises(BadInput, match=r"step-size schedule differs.*'T_max': 20.*'T_max': 40"):
        go(20, period=np.int64(40))
    settings = json.loads((tmp_path / "run.json").read_text())
    del settings["identity"]["step-size schedule"]  # which format 1 does not require
    (tmp_path / "run.json").write_text(json.dumps(settings))
    assert torch.equal(go(20, period=20).x, go(20, period=20, out=None).x)
    assert [event["step"] for event in Record(tmp_path).events() if event["event"] == "resumed"] == [10]
