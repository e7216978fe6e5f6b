"""Sums of bfloat16 and float16 vectors. Each input here stalls or overflows a sum in its own dtype."""

import pytest
import torch

import lagrad
from lagrad import algos, problems
from lagrad.algos import Result, State
from lagrad.runtime import storage
from lagrad.runtime.inline import Inline
from lagrad.schedulers import Delay, Helpers, Intermittent, Path, Slot
from lagrad.workers.tree import Packed
from tests.algos.bowls import run
from tests.algos.table import CASES

BF16, FP16 = torch.bfloat16, torch.float16


def slope(dtype, gradient=1.0, start=0.0, **constants):
    return problems.Function(
        torch.full((2,), start, dtype=dtype),
        grad=lambda x, rng: torch.full_like(x, gradient),
        prox=lambda x, beta, rng: x - gradient / beta,
        constants=problems.Constants(**constants),
    )


def bowl(dtype, centre=0.0, start=1.0):
    return problems.Function(torch.full((2,), start, dtype=dtype), grad=lambda x, rng: x - centre)


def assert_near(result, dtype, value, rel=0.02):
    assert result.x.dtype == dtype
    assert result.x.tolist() == pytest.approx([value] * 2, rel=rel)


@pytest.mark.parametrize(("dtype", "gradient"), [(BF16, 1.0), (FP16, 500.0)])
@pytest.mark.parametrize(
    ("algorithm", "scheduler", "steps"),
    [
        (algos.MinibatchSGD(1), Intermittent(1, 600), 1),
        (algos.RennalaSGD(1, batch=600), Path(), 600),
        (algos.FedBuff(1, buffer=600), Path(), 600),
        (algos.AcceleratedSGD(1, batch=600), Path(), 600),
        (algos.SmoothedSGD(1, beta=1), Intermittent(1, 600), 1),
        (algos.SVRG(1, samples=600, inner=1), Intermittent(1, 600), 2),
        (algos.SVRG(1, samples=600, inner=1), Path(), 602),
    ],
    ids=str,
)
def test_a_step_on_the_mean_of_many_equal_gradients(algorithm, scheduler, steps, dtype, gradient):
    assert_near(run(slope(dtype, gradient), algorithm, scheduler, steps), dtype, -gradient, rel=0.005)


@pytest.mark.parametrize(
    ("algorithm", "scheduler", "steps"),
    [
        (algos.AveragedSGD(0.5), Path(), 400),
        (algos.OneMachineSGD(0.5), Intermittent(1, 400), 1),
        (algos.OneMachineSGD(0.5), Intermittent(1, 1), 400),
        (algos.AcceleratedSGD(1e-4), Path(), 400),
        (algos.WaitAndCollect(1e-4, batch=1, idle=False), Delay(2), 600),
        (algos.OneMachineAcceleratedSGD(1e-4), Intermittent(1, 400), 1),
        (algos.OneMachineAcceleratedSGD(1e-4), Intermittent(1, 1), 400),
    ],
    ids=str,
)
def test_an_averaged_point_keeps_moving(algorithm, scheduler, steps):
    exact, half = (run(bowl(dtype, 100, 96), algorithm, scheduler, steps) for dtype in (torch.float64, BF16))
    assert exact.x[0] > 98
    assert_near(half, BF16, float(exact.x[0]), rel=0.006)


@pytest.mark.parametrize(
    "algorithm",
    [
        algos.DiLoCo(1, optimizer=None, outer_momentum=1),
        algos.LocalSGD(1, outer="sgd(momentum=1)"),
        algos.DelayedSGD(1, optimizer="sgd(momentum=1)"),
    ],
    ids=str,
)
def test_a_momentum_takes_in_terms_far_smaller_than_itself(algorithm):
    setting = algos.Setting(Path(), None, 0, problems.Constants(), tuple(slope(BF16).layout()), frozenset())
    state = State(setting=setting)
    for term in [256] + [0.5] * 100 + [0]:
        state.x, one = torch.zeros(2, dtype=BF16), torch.ones(2, dtype=BF16)
        algorithm.tell(state, Result(grad=term * one, delta=-term * one))
    rate = getattr(algorithm, "outer_lr", None) or 1
    assert state.x.tolist() == pytest.approx([-306 * rate] * 2, rel=0.005)


def test_adam_trains_a_float16_point_whose_squared_gradient_underflows():
    assert_near(run(slope(FP16, 1e-4), algos.DelayedSGD(0.125, optimizer="adam"), Path(), 8), FP16, -1)


@pytest.mark.parametrize("method", [algos.AuxMOM, algos.AuxMOMV0, algos.AuxMVR])
def test_a_helper_methods_momentum_takes_in_a_small_share(method, monkeypatch):
    moves, tell = [], algos.LocalMethod.tell

    def tell_and_stay(self, state, result):
        moves.append(float(result.delta[0]))
        result.delta.zero_()
        return tell(self, state, result)

    monkeypatch.setattr(algos.LocalMethod, "tell", tell_and_stay)
    run(problems.Auxiliary(slope(BF16), slope(BF16, 0.0)), method(1.0, 0.01, warmup=0), Helpers(1), 300)
    assert moves[-1] == pytest.approx(-(1 - 0.99**300), rel=0.005)


def test_scaffolds_control_takes_in_one_machine_of_many():
    setting = algos.Setting(Intermittent(1000, 1, sample=1), None, 0, problems.Constants(), (), frozenset())
    scaffold, state = algos.Scaffold(1), State(x=torch.zeros(2, dtype=BF16), setting=setting)
    scaffold.start(state)
    for machine in range(1000):
        scaffold.ask(state, Slot(machine, machine))
        scaffold.tell(state, Result(delta=0 * state.x, change=torch.ones_like(state.x), new=1.0, weight=1.0))
    assert scaffold.ask(state, Slot(1000, 0)).c.tolist() == [1, 1]


def test_a_float16_point_whose_norm_overflows_is_projected_on_the_ball():
    assert_near(run(slope(FP16, -6e4, B=2**0.5), algos.DelayedSGD(1), Path(), 1), FP16, 1)


def test_a_sum_of_gradients_of_a_large_linear_layer():
    """Such a layer multiplies its gradient straight into the vector, which needs equal dtypes."""
    model = torch.nn.Linear(256, 256, dtype=BF16)
    data = torch.ones(1, 256, dtype=BF16), torch.zeros(1)
    problem = problems.Supervised(model, lambda output, _: output.sum(), data, 1)
    moved = run(problem, algos.MinibatchSGD(1), Intermittent(1, 3), 1).x - problem.initial()
    torch.testing.assert_close(moved, torch.full_like(moved, -1), atol=0.01, rtol=0)


def in_bfloat16(case):
    torch.set_default_dtype(BF16)
    try:
        return case.problem()
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_every_algorithm_sends_two_bytes_a_number_and_resumes_from_half_precision_sums(
    case, monkeypatch, tmp_path
):
    submit, receive, dtypes = Inline.submit, Inline.receive, set()

    def watched_submit(self, job, tensors):
        dtypes.update(tensor.dtype for tensor in tensors.values())
        submit(self, job, tensors)

    def watched_receive(self, until):
        arrival = receive(self, until)
        dtypes.update(tensor.dtype for tensor in arrival.tensors.values())
        return arrival

    def rounded(path, load=storage.load):
        skeleton, tensors = load(path)
        return Packed(
            skeleton, {n: t.to(BF16) if t.is_floating_point() and t.ndim else t for n, t in tensors.items()}
        )

    monkeypatch.setattr(Inline, "submit", watched_submit)
    monkeypatch.setattr(Inline, "receive", watched_receive)
    monkeypatch.setattr(storage, "load", rounded)
    problem = in_bfloat16(case)
    begun = run(problem, case.algorithm, case.scheduler, case.steps, max_calls=11, out=tmp_path)
    assert begun.summary["steps"] < case.steps
    result = lagrad.resume(tmp_path, problem, case.algorithm, max_calls=None)
    assert {result.x.dtype} == {dtype for dtype in dtypes if dtype.is_floating_point} == {BF16}
    assert result.summary["loss"] < problem.evaluate(problem.initial())["loss"] / 3
