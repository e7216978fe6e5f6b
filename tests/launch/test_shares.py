"""The summary says how much each machine contributed."""

from collections import Counter

import pytest

import lagrad
from lagrad import problems
from lagrad.runtime import storage
from lagrad.workers.tree import pack, unpack
from tests.support import noisy

FREE = "async:machines=4"
STRAGGLER = ["slow:ms=1", "slow:machine=2,ms=8"]


def summary_of(algorithm, schedule=FREE, machines=4, **options):
    problem = problems.Sharded([noisy(2) for _ in range(machines)]) if machines else noisy(2)
    options = {"steps": 200, "backend": "inline", "eval_every": 0} | options
    return lagrad.run(problem, f"{algorithm}:lr=0.01", schedule, **options).summary


@pytest.mark.parametrize("algorithm", ["ringmaster-asgd", "delayed-sgd", "fedbuff"])
def test_a_slow_shard_is_named_and_the_shares_are_those_of_the_trace(tmp_path, algorithm):
    summary_of(algorithm, inject=STRAGGLER, steps=100, out=tmp_path)
    summary = summary_of(algorithm, inject=STRAGGLER, out=tmp_path, resume=True)
    used = Counter(e.machine for e in lagrad.Record(tmp_path).trace() if e.outcome in ("applied", "held"))
    assert summary["shares"] == [used[machine] / used.total() for machine in range(4)]
    [warning] = summary["warnings"]
    assert f"machine 2 supplied {used[2]} of the {used.total()} results" in warning


def test_a_method_that_uses_one_machine_of_several_shards_gets_the_warning():
    summary = summary_of("one-machine-sgd", "intermittent:machines=4,k=2", steps=30)
    assert summary["shares"] == [1, 0, 0, 0]
    assert "3 of the 4 shards fell short" in summary["warnings"][0]


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("delayed-sgd", {"inject": "slow:ms=1"}),
        ("delayed-sgd", {"inject": STRAGGLER, "machines": None}),
        ("delayed-sgd", {"inject": STRAGGLER, "steps": 3}),
        ("minibatch-sgd", {"inject": STRAGGLER, "schedule": "layer:machines=4", "steps": 20}),
        ("local-sgd", {"schedule": "intermittent:machines=50,k=1,sample=5", "machines": 50, "steps": 80}),
    ],
    ids=["even", "shared data", "short", "barrier", "sampled"],
)
def test_other_runs_get_no_such_warning(algorithm, options):
    summary = summary_of(algorithm, **options)
    assert sum(summary["shares"]) == pytest.approx(1)
    assert not [warning for warning in summary["warnings"] if "shard" in warning]


def test_a_checkpoint_without_the_counts_gives_no_shares_rather_than_wrong_ones(tmp_path):
    summary_of("delayed-sgd", steps=20, out=tmp_path)
    [file] = (tmp_path / "checkpoints").iterdir()
    tree = unpack(storage.load(file))
    del tree["ledger"]["supplied"]
    storage.save(file, pack(tree))
    assert summary_of("delayed-sgd", steps=40, out=tmp_path, resume=True)["shares"] is None
