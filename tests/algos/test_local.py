import math
from types import SimpleNamespace

import pytest
import torch

import lagrad
from lagrad import problems
from lagrad.algos import DiLoCo, FedBuff, LocalSGD, MinibatchSGD, Scaffold, Setting, State, Task
from lagrad.errors import BadInput
from lagrad.schedulers import Async, Delay, Intermittent, Layer, Path, Slot
from tests.algos.bowls import CENTRES, CURVATURES, START, assert_same, bowl, gradient, run, shards


def walk(i, x, k, lr, correction=0.0, radius=math.inf):
    for _ in range(k):
        x = x - lr * (gradient(i, x) + correction)
        x = x * min(1, radius / x.norm())
    return x


def drawn(scheduler, step):
    program = scheduler.program(0, step, [])
    return [slot.machine for slot in [next(program) for _ in range(scheduler.width + 1)][1:]]


def setting(scheduler, offers=(), steps=100, **constants):
    return Setting(scheduler, steps, 0, problems.Constants(**constants), (), frozenset(offers))


@pytest.mark.parametrize("radius", [math.inf, 2.3])
def test_local_sgd_is_the_weighted_mean_of_each_machines_walk(radius):
    ks, weights, x = [2, 5, 3], [1.0, 2.0, 5.0], START
    for _ in range(4):
        x = sum(w * walk(i, x, ks[i], 0.3, radius=radius) for i, w in enumerate(weights)) / 8
    problem = shards(weights, B=None if radius == math.inf else radius)
    result = run(problem, LocalSGD(lr=0.3), Intermittent(3, ks), 4)
    assert_same(result.x, x)
    assert result.summary["calls"] == {"f": 40, "h": 0}


@pytest.mark.parametrize(
    "algorithm", [LocalSGD(0.1), Scaffold(0.1), DiLoCo(0.1, optimizer=None, outer_lr=1, outer_momentum=0)]
)
def test_one_local_step_is_minibatch_sgd(algorithm):
    noisy = problems.toy(noise=1.0).target
    expected = run(noisy, MinibatchSGD(0.1), Layer(4), 9).x
    assert_same(run(noisy, algorithm, Intermittent(4, k=1), 9).x, expected)


def test_one_machine_is_sgd_however_its_steps_are_cut_into_rounds():
    expected = walk(0, START, 12, 0.1)
    for scheduler, steps in [(Path(), 12), (Intermittent(1, 4), 3), (Intermittent(1, 3, overlap=True), 4)]:
        assert_same(run(bowl(), LocalSGD(0.1), scheduler, steps).x, expected)


def test_overlapped_machines_swap_their_own_displacement_for_the_mean_one_round_late():
    points, moves = [START] * 3, []
    for r in range(6):
        ends = [walk(i, y, 3, 0.1) for i, y in enumerate(points)]
        moves.append([end - y for end, y in zip(ends, points, strict=True)])
        points = [end + sum(moves[r - 1]) / 3 - moves[r - 1][i] if r else end for i, end in enumerate(ends)]
    result = run(shards(), LocalSGD(0.1), Intermittent(3, 3, overlap=True), 6)
    assert_same(result.x, sum(points) / 3)
    assert result.summary["staleness"]["max"] == 1


@pytest.mark.parametrize("overlap", [False, True])
def test_diloco_is_adamw_inside_and_torchs_nesterov_outside(overlap):
    x, ys = START.clone(), [START.clone() for _ in range(3)]
    outer = torch.optim.SGD([x], lr=0.7, momentum=0.9, nesterov=True)
    inners = [torch.optim.AdamW([y], lr=0.05) for y in ys]
    history, own = [START, START], [0, 0, 0]
    for _ in range(5):
        for i, y in enumerate(ys):
            start = history[-2] + own[i] if overlap else history[-1]
            y.copy_(start)
            for _ in range(4):
                y.grad = gradient(i, y)
                inners[i].step()
            own[i] = y - start
        x.grad = -sum(own) / 3
        outer.step()
        history.append(x.clone())
    assert_same(run(shards(), DiLoCo(lr=0.05), Intermittent(3, 4, overlap=overlap), 5).x, x)


def test_an_outer_optimiser_gives_fedavg_with_momentum():
    scheduler, x, velocity = Intermittent(3, 4, sample=2), START, 0
    for step in range(6):
        velocity = 0.5 * velocity + sum(walk(i, x, 4, 0.1) - x for i in drawn(scheduler, step)) / 2
        x = x + velocity
    assert_same(run(shards(), LocalSGD(0.1, outer="sgd(momentum=0.5)"), scheduler, 6).x, x)


def test_fedbuff_steps_on_a_full_buffer_and_discounts_stale_arrivals():
    x, updates, flying, buffer = START, 0, [], []
    for t in range(14 + 3):
        if t >= 3:
            move, read = flying.pop(0)
            buffer.append(move / math.sqrt(1 + updates - read))
        if len(buffer) == 2:
            x, updates, buffer = x + 0.8 * sum(buffer) / 2, updates + 1, []
        flying.append((walk(t % 3, x, 1, 0.1) - x, updates))
    result = run(shards(), FedBuff(0.1, buffer=2, outer_lr=0.8), Delay(3), 14)
    assert_same(result.x, x)
    assert result.summary["updates"] == 7


@pytest.mark.parametrize("steps", [3, 8])
def test_fedbuff_outputs_a_buffer_that_is_not_full_at_its_share(steps):
    x = START
    for arrivals in [5] * (steps // 5) + [steps % 5]:
        x = x + 0.8 * arrivals * (walk(0, x, 1, 0.1) - x) / 5
    assert_same(run(bowl(), FedBuff(0.1, buffer=5, outer_lr=0.8), Path(), steps).x, x)


def test_fedbuffs_output_lies_between_two_outer_steps_and_disturbs_neither(tmp_path):
    fedadam = FedBuff(0.1, buffer=4, outer="adam", outer_lr=0.05)
    before, after = (run(bowl(), fedadam, Path(), steps).x for steps in (8, 12))
    assert_same(run(bowl(), fedadam, Path(), 9, eval_every=1, out=tmp_path).x, before.lerp(after, 1 / 4))
    assert torch.equal(lagrad.resume(tmp_path, bowl(), steps=12).x, after)


def test_fedbuff_takes_k_local_steps_a_task():
    assert_same(run(bowl(), FedBuff(0.1), Async(1, k=4), 3).x, walk(0, START, 12, 0.1))


@pytest.mark.parametrize("scheduler", [Intermittent(3, [2, 5, 3]), Intermittent(3, 4, sample=1)])
def test_scaffold_equals_a_plain_loop(scheduler):
    x, cs = START, [0 * START] * 3
    for step in range(8):
        c, ends = sum(cs) / 3, []
        for i in drawn(scheduler, step):
            k = scheduler.chains[i]
            ends.append(walk(i, x, k, 0.1, correction=c - cs[i]))
            cs[i] = cs[i] - c + (x - ends[-1]) / (k * 0.1)
        x = sum(ends) / len(ends)
    assert_same(run(shards(), Scaffold(0.1), scheduler, 8).x, x)


@pytest.mark.parametrize("sample", [None, 2])
def test_scaffold_finds_the_weighted_optimum_that_local_sgd_drifts_from(sample):
    weights = torch.tensor([[1.0], [2.0], [5.0]])
    optimum = (weights * CURVATURES * CENTRES).sum(0) / (weights * CURVATURES).sum(0)
    problem, scheduler = shards([1.0, 2.0, 5.0]), Intermittent(3, 6, sample=sample)
    assert (run(problem, Scaffold(0.1), scheduler, 80).x - optimum).norm() < 1e-6
    assert (run(problem, LocalSGD(0.1), scheduler, 80).x - optimum).norm() > 0.1


def test_a_plain_local_step_is_one_fused_call_and_keeps_no_state():
    calls = []
    oracle = SimpleNamespace(  # with no memory and no grad, so using either fails
        setting=setting(Intermittent(2, 3)),
        copy=torch.clone,
        add_grad=lambda out, x, alpha: calls.append(out is x) or out.add_(gradient(0, x), alpha=alpha),
    )
    result = LocalSGD(0.1).work(oracle, Task(x=START, slot=Slot(0, 0, k=3)))
    assert calls == [True] * 3
    assert_same(result.delta, walk(0, START, 3, 0.1) - START)


def test_a_caller_that_takes_the_steps_needs_no_lr_and_no_oracle_calls():
    own_loop = setting(Intermittent(2, 3, overlap=True), offers=["steps"])
    algorithm = LocalSGD().fitted(own_loop)
    oracle = SimpleNamespace(setting=own_loop, copy=torch.clone, memory=State())
    task = Task(x=START, slot=Slot(0, 0, k=3))
    result = algorithm.finish(oracle, algorithm.begin(oracle, task).add_(2), task)
    assert_same(result.delta, torch.full_like(START, 2))
    assert_same(algorithm.begin(oracle, Task(x=START, slot=Slot(1, 0, k=3))), START + 2)
    assert_same(algorithm.begin(oracle, Task(x=START, slot=Slot(2, 0, k=3))), START)


@pytest.mark.parametrize(
    ("constants", "lr"),
    [({"H": 1, "L": 2, "B": 1}, 1 / 40), ({"H": 50, "L": 2, "B": 1}, 1 / 200), ({"H": 2, "sigma": 0}, 1 / 8)],
)
def test_the_default_step_comes_from_the_constants(constants, lr):
    assert LocalSGD().fitted(setting(Intermittent(2, 4), **constants)).lr == pytest.approx(lr)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LocalSGD().fitted(setting(Path())), "local-sgd needs lr"),
        (lambda: LocalSGD(lr=-1), "lr must be above 0"),
        (lambda: LocalSGD(outer_lr=0), "outer_lr must be above 0"),
        (lambda: DiLoCo(outer_momentum=1.5), "outer_momentum must be at most 1"),
        (lambda: FedBuff(buffer=0), "buffer must be at least 1"),
        (lambda: Scaffold(0.1).fitted(setting(Intermittent(2, 2, overlap=True))), "scaffold cannot.*overlap"),
        (lambda: Scaffold(0.1).fitted(setting(Path(), ["steps"])), "scaffold must take its own steps"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(BadInput, match=message):
        make()
