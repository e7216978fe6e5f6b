import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lagrad
from lagrad import algos, problems
from lagrad.schedulers import Intermittent, Path
from lagrad.workers.pool import Pool
from tests.algos.table import CASES
from tests.support import noisy

CURVATURES = torch.linspace(0.1, 1, 40)


def largest_tenth(vector):
    return vector * (vector.abs() >= vector.abs().sort().values[-4])


@pytest.mark.parametrize(
    ("codec", "down", "up", "size"),
    [
        ("bf16", lambda x: x.bfloat16().float(), lambda g: g.bfloat16().float(), 80 + 80),
        ("top-k:fraction=0.1", lambda x: x, largest_tenth, 160 + 4 * 8),
        (
            "top-k:fraction=0.1,bf16=true",
            lambda x: x.bfloat16().float(),
            lambda g: largest_tenth(g).bfloat16().float(),
            80 + 4 * 6,
        ),
    ],
)
def test_compressed_sgd_equals_a_plain_loop_with_error_feedback(codec, down, up, size):
    x, residual = torch.ones(40), torch.zeros(40)
    for _ in range(50):
        residual += CURVATURES * down(x)
        sent = up(residual)
        residual = residual - sent
        x = x.add(sent, alpha=-0.1)
    problem = problems.Function(torch.ones(40), grad=lambda x, rng: CURVATURES * x)
    result = lagrad.run(problem, algos.DelayedSGD(lr=0.1), Path(), steps=50, compress=codec)
    assert torch.equal(result.x, x)
    assert result.summary["bytes"] == 50 * size


@pytest.mark.parametrize("codec", ["bf16", "top-k:fraction=0.2"])
def test_compression_keeps_the_bits_across_workers_and_a_crash(codec):
    def summary(**options):
        return lagrad.run(
            noisy(), algos.LocalSGD(lr=0.02), Intermittent(3, k=2), steps=150, compress=codec, **options
        ).summary

    crashed, calm = summary(workers=2, inject=["crash:step=9"]), summary(backend="inline")
    assert crashed["faults"]["rollbacks"] == 1
    assert crashed["digest"] == calm["digest"]
    assert calm["loss"] < 0.5  # from 16.5


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_every_algorithm_runs_compressed_near_its_exact_result(case, monkeypatch):
    monkeypatch.setattr(lagrad.compress, "_SMALLEST", 1)

    def summary(**options):
        pieces, inject = (case.problem(), case.algorithm, case.scheduler), ["hardware:coordinator_gbps=1e9"]
        return lagrad.run(*pieces, steps=case.steps, backend="inline", inject=inject, **options).summary

    exact, rounded = summary(), summary(compress="bf16")
    assert summary(compress="top-k:fraction=1")["digest"] == exact["digest"] != rounded["digest"]
    assert rounded["loss"] == pytest.approx(exact["loss"], rel=0.05, abs=0.005)
    # A point that lost half of its entries would keep about half of the first loss.
    first = (problem := case.problem()).evaluate(problem.initial())["loss"]
    halved = summary(compress="top-k:fraction=0.5")
    assert halved["loss"] == pytest.approx(exact["loss"], rel=0.75, abs=first / 100)


@pytest.mark.parametrize("codec", ["top-k:fraction=0.1", "top-k:fraction=0.1,bf16=true"])
@pytest.mark.parametrize(
    "algorithm",
    [algos.OneMachineSGD(0.1), algos.OneMachineAcceleratedSGD(0.01), algos.SVRG(0.1, 6, 5)],
    ids=repr,
)
def test_points_are_not_sparsified_and_leave_no_residual(algorithm, codec):
    problem = problems.Function(torch.ones(40), grad=lambda x, rng: CURVATURES * (x - 2))
    options = {"steps": 8, "backend": "inline"}
    exact = lagrad.run(problem, algorithm, Intermittent(2, k=4), **options)
    compressed = lagrad.run(problem, algorithm, Intermittent(2, k=4), compress=codec, **options)
    torch.testing.assert_close(compressed.x, exact.x, rtol=0.02 if "bf16" in codec else 0, atol=0)


def test_an_own_algorithm_has_only_the_tensors_that_it_calls_updates_sparsified():
    class Walk(algos.Algorithm):
        updates = frozenset({"push"})

        def work(self, oracle, task):
            return algos.Result(point=task.x + 1, push=oracle.grad(task.x))

        def tell(self, state, result):
            state.x = result.point + result.push

    problem = problems.Function(torch.zeros(40), grad=lambda x, rng: CURVATURES)
    result = lagrad.run(problem, Walk(), Path(), steps=1, backend="inline", compress="top-k:fraction=0.1")
    assert torch.equal(result.x, 1 + largest_tenth(CURVATURES))


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1.0), (torch.float16, 1000.0)])
def test_the_residual_of_a_half_precision_update_loses_nothing(dtype, size):
    codec, memory, pool, sent = lagrad.compress.TopK(1 / 600), algos.State(), Pool(), torch.zeros(600)
    for _ in range(700):  # an entry waits for up to 600 turns
        parts = codec.encode_result({"grad": torch.full((600,), size, dtype=dtype)}, {"grad"}, memory, pool)
        assert {part.dtype for part in parts.values()} == {dtype, torch.int32}
        sent += codec.decode(parts, pool)["grad"]
    assert torch.equal(sent + memory.compression_residuals["grad"], torch.full((600,), 700 * size))


def test_bf16_leaves_a_float16_model_its_three_further_bits():
    def digest(**options):
        problem = noisy(dtype=torch.float16)
        return lagrad.run(
            problem, "delayed-sgd:lr=0.1", Path(), steps=9, backend="inline", **options
        ).summary["digest"]

    assert digest(compress="bf16") == digest()


@given(st.integers(16, 30_000), st.floats(0.001, 1), st.sampled_from(["dense", "sparse", "striped", "tied"]))
def test_top_k_takes_the_largest_entries_of_any_vector(size, fraction, kind):
    vector = torch.randn(size, generator=torch.Generator().manual_seed(size))
    if kind == "striped":  # just the entries that a sample sees are large
        vector[:: lagrad.compress._STRIDE] *= 100
    vector = {"sparse": vector * (vector > 3), "tied": vector.round()}.get(kind, vector)
    taken, count = lagrad.compress.TopK(fraction).largest(vector, Pool()), math.ceil(fraction * size)
    assert len(taken.unique()) == count
    assert torch.equal(vector[taken].abs().sort().values, vector.abs().sort().values[-count:])


def test_top_k_says_so_if_an_algorithm_names_no_update():
    class Own(lagrad.algos.Algorithm):
        def work(self, oracle, task):
            return lagrad.algos.Result(slope=oracle.grad(task.x))

        def tell(self, state, result):
            state.x.sub_(result.slope)

    result = lagrad.run("echo", Own(), "path", steps=2, backend="inline", compress="top-k")
    assert "top-k compressed nothing" in result.summary["warnings"][0]
