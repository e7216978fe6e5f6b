import pytest

from lagrad import problems
from lagrad.algos import DelayAdaptiveSGD, DelayedSGD, MinibatchSGD, RennalaSGD, RingmasterASGD
from lagrad.errors import BadInput
from lagrad.records import Record
from lagrad.schedulers import Async, Delay, Layer, Path
from tests.algos.bowls import START, assert_same, bowl, gradient, run, shards

# The clock is virtual, so long delays cost nothing, and they drown the real time that calls take.
UNEVEN = ["slow:machine=0,ms=23000", "slow:machine=1,ms=2000", "slow:machine=2,ms=3000"]
SLOW = ["slow:machine=0,ms=100000", "slow:machine=1,ms=1000", "slow:machine=2,ms=1000"]


@pytest.mark.parametrize(
    "algorithm", [DelayAdaptiveSGD(0.1), RennalaSGD(0.1, batch=2), RingmasterASGD(0.1, threshold=3)], ids=repr
)
def test_each_method_equals_a_plain_loop_over_the_arrivals(algorithm, tmp_path):
    result = run(shards(), algorithm, Async(3), 60, inject=UNEVEN, out=tmp_path / "run")
    points, batch, dropped, stalest = [START], [], 0, 0
    for entry in list(Record(result.folder).trace())[:60]:  # the rest were abandoned
        g, s = gradient(entry.machine, points[entry.version]), len(points) - 1 - entry.version
        stalest = max(stalest, s)
        if isinstance(algorithm, DelayAdaptiveSGD):
            points.append(points[-1] - 0.1 * (3 / s if s > 3 else 1) * g)
        elif s >= (3 if isinstance(algorithm, RingmasterASGD) else 1):
            dropped += 1
        elif isinstance(algorithm, RingmasterASGD):
            points.append(points[-1] - 0.1 * g)
        elif len(batch := [*batch, g]) == 2:
            points.append(points[-1] - 0.1 * sum(batch) / 2)
            batch = []
    assert stalest > 3
    assert_same(result.x, points[-1])
    assert (result.summary["dropped"], result.summary["calls"]["f"]) == (dropped, 60)


@pytest.mark.parametrize("method", [DelayAdaptiveSGD, RingmasterASGD])
def test_with_equal_delays_they_are_delayed_sgd(method):
    assert_same(run(bowl(), method(0.1), Delay(4), 30).x, run(bowl(), DelayedSGD(0.1), Delay(4), 30).x)


def test_on_one_machine_rennala_is_minibatch_sgd():
    noisy = problems.toy(noise=1.0).target
    assert_same(
        run(noisy, RennalaSGD(0.1, batch=4), Path(), 20).x, run(noisy, MinibatchSGD(0.1), Layer(4), 5).x
    )


def worst_late_loss(method):
    """The largest loss once the fast machines have converged, while machine 0 takes 100 times as long."""
    result = run(problems.toy().target, method(), Async(3), 500, inject=SLOW, eval_every=1)
    losses = [row["loss"] for row in result.metrics]
    return max(losses[len(losses) // 3 :])


def test_one_very_slow_machine_throws_back_only_plain_delayed_sgd():
    assert worst_late_loss(DelayedSGD) > 3e-3  # one full step from the start is (1 / 12)^2 / 2
    assert worst_late_loss(DelayAdaptiveSGD) < 1e-5
    assert worst_late_loss(RingmasterASGD) < 1e-10


def test_one_very_slow_machine_changes_nothing_that_rennala_computes():
    problem = problems.toy().target
    result = run(problem, RennalaSGD(), Async(3), 500, inject=SLOW)
    assert result.summary["updates"] > 60
    assert result.x.item() == pytest.approx((1 - 1 / 4) ** result.summary["updates"], rel=1e-9)


def test_rennala_refuses_a_run_that_would_end_before_its_first_update():
    with pytest.raises(BadInput, match="steps=5 is too few: an update takes batch=6"):
        run(bowl(), RennalaSGD(0.1), Async(3), 5)


@pytest.mark.parametrize(("method", "field"), [(RennalaSGD, "batch"), (RingmasterASGD, "threshold")])
def test_bad_settings_are_named(method, field):
    with pytest.raises(BadInput, match=f"{field} must be at least 1"):
        method(**{field: 0})
