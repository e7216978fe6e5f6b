"""The peers compute what lagrad computes, and the output has its shape. Speed is never asserted."""

import json
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch
from torch import nn

import lagrad
from lagrad import algos, schedulers, specs
from lagrad.errors import RunFailed
from lagrad.launch.bench import accuracy, algorithms, costs, peers, saturation, suite, table, throughput
from lagrad.launch.bench.rows import Bench, Row, Sides, measure, recorded
from lagrad.launch.bench.team import Place, Team
from lagrad.launch.cli import invoke
from lagrad.workers.inject import Hardware

BLOBS = """
import torch
from torch import nn
from lagrad import problems

def make():
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(600, 6, generator=rng)
    y = (x[:, 0] > x[:, 1]).long()
    model = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2))
    nn.utils.vector_to_parameters(torch.randn(47, generator=rng) / 4, model.parameters())
    train, test = (x[:400], y[:400]), (x[400:], y[400:])
    return problems.Supervised(model, nn.functional.cross_entropy, train, 4, test=test)
"""


@pytest.fixture(scope="module")
def blobs(tmp_path_factory):
    file = tmp_path_factory.mktemp("bench") / "blobs.py"
    file.write_text(BLOBS)
    return f"{file}:make"


@pytest.fixture(scope="module")
def team():
    with Team([Place()] * 2) as members:
        yield members.joined(peers.join_rpc, ["uv"])


def assert_same_point(peer, *pieces, steps):
    expected = lagrad.run(*pieces, steps=steps, backend="inline").x
    assert len(peer.stamps) == steps
    assert not torch.allclose(expected, peers.problem_of(pieces[0]).initial(), atol=1e-2)
    torch.testing.assert_close(torch.tensor(peer.head), expected, atol=1e-5, rtol=1e-4)


def test_all_reduce_and_the_server_follow_the_closed_form_on_echo(team):
    for peer in (peers.all_reduce, peers.parameter_server):
        assert team.call(peer, "echo:dim=3", 0.2, 7)[0].head == pytest.approx([0.9**7] * 3)


@pytest.mark.parametrize("peer", [peers.all_reduce, peers.data_parallel])
def test_synchronous_peers_are_minibatch_sgd_on_the_same_batches(team, blobs, peer):
    for rank in team.call(peer, blobs, 0.3, 9):
        assert_same_point(rank, blobs, algos.MinibatchSGD(0.3), schedulers.Layer(2), steps=9)


@pytest.mark.parametrize("spec", throughput.NETWORKS.values(), ids=throughput.NETWORKS)
def test_both_sides_take_the_same_adamw_steps_on_each_network(team, spec, monkeypatch):
    peer, _ = team.call(partial(peers.data_parallel, adamw=True), spec, 0.001, 3)
    pieces = algos.MinibatchSGD(0.001, optimizer="adamw"), schedulers.Layer(2)
    problem = peers.problem_of(spec)
    monkeypatch.setattr(type(problem), "evaluate", lambda *_: {})  # it would take most of the time
    ours = lagrad.run(problem, *pieces, steps=3, backend="inline").x
    start, end = (torch.tensor(peers.trained([], x).head) for x in (problem.initial(), ours))
    assert (torch.tensor(peer.head) - end).norm() < 0.02 * (end - start).norm()


def test_the_averager_is_local_sgd(team, blobs):
    for rank in team.call(peers.periodic_averaging, blobs, 0.3, 4, 5):
        assert_same_point(rank, blobs, algos.LocalSGD(0.3), schedulers.Intermittent(2, 4), steps=5)


def test_the_server_with_one_worker_is_sgd(team, blobs):
    server, _ = team.call(peers.parameter_server, blobs, 0.3, 9)
    assert_same_point(server, blobs, algos.DelayedSGD(0.3), schedulers.Path(), steps=9)


def test_both_sides_meet_a_goal_where_a_run_with_that_target_stops(team, blobs, monkeypatch):
    pieces, options = (algos.MinibatchSGD(0.01), schedulers.Layer(2)), {"backend": "inline", "eval_every": 50}
    reached = lagrad.run(blobs, *pieces, target_accuracy=0.9, steps=1000, **options).summary["reached"]
    assert reached["step"] > 50
    assert team.call(accuracy.peer_to_goal, blobs, 0.01, 0.9)[0][0] == reached["step"]
    assert accuracy.own_to_goal(blobs, 0.9, *pieces, **options) == reached["seconds"]
    monkeypatch.setattr(accuracy, "MOST_CALLS", 100)
    with pytest.raises(RunFailed, match="did not reach 90% in 100 calls"):
        accuracy.own_to_goal(blobs, 0.9, *pieces, **options)


def test_a_measured_run_has_the_options_of_the_command_and_so_evaluates(tmp_path):
    words = "run --problem echo --algo delayed-sgd --schedule path --steps 100 --backend inline --out"
    assert invoke([*words.split(), str(tmp_path)]) == 0
    with recorded("echo", "delayed-sgd", "path", steps=100, backend="inline") as result:
        assert lagrad.Record(result.folder).settings.options == lagrad.Record(tmp_path).settings.options
        assert result.metrics[0]["step"] == 0


def test_a_peer_that_fails_is_an_error_and_not_a_hang():
    with Team([Place()]) as alone, pytest.raises(RunFailed, match="TypeError"):
        alone.call(int)


@pytest.mark.parametrize("name", algorithms.CASES)
def test_each_plain_loop_is_its_algorithm(blobs, name):
    """On whole batches, so that the order of samples does not matter."""
    made, case = peers.problem_of(blobs), algorithms.CASES[name]
    x, y = made.test.tensors
    target = replace(made, train=(x[:20], y[:20]), batch_size=20, test=None)
    helper = replace(target, train=(3 * x[20:40], y[20:40]))
    *_, point = islice(case.loop(target, helper), 6)
    ours = lagrad.run(case.problem(target, helper), case.algorithm, case.scheduler, steps=6, backend="inline")
    moved = nn.utils.parameters_to_vector(point) - target.initial()
    assert (ours.x - target.initial() - moved).norm() < 1e-3 * moved.norm() + 2e-7


def test_only_an_algorithm_that_needs_a_prox_has_no_plain_loop():
    assert set(algorithms.CASES) == {
        specs.name_of(kind) for kind in algos.BUILTIN if "prox" not in kind.needs
    }


@pytest.mark.parametrize(
    ("kind", "judged", "target", "ratio", "met"),
    [
        ("rate", "ratio", 3, 3, True),
        ("rate", "ratio", 3.1, 3, False),
        ("time", "ratio", 1, 1 / 3, False),
        ("cost", "ratio", 2, 3, False),
        ("cost", "figure", 6, 3, True),
        ("rate", "figure", 5, 3, True),
    ],
)
def test_sides_alternate_and_medians_are_judged(kind, judged, target, ratio, met):
    in_turn = iter([1.0, 6.0, 2.0, 100.0, 9.0, 5.0]).__next__
    row = Row(
        "a", "b", "c", "s", lambda _: nullcontext(Sides(in_turn, in_turn)), target, kind, "peer", judged
    )
    found = measure(row, Bench(repeats=3))
    assert (found.peer.values, found.lagrad.values) == ([1, 2, 9], [6, 100, 5])
    assert (found.ratio, found.met) == (pytest.approx(ratio), met)
    assert "6 ± 47.5 s" in table.line(found)


def test_a_failed_row_is_reported_and_the_next_one_still_runs(monkeypatch, capfd):
    def broken(_):
        raise RunFailed("no luck")

    fine = Row("b", "g", "second", "s", lambda _: nullcontext(Sides(lambda: 7.0)))
    monkeypatch.setattr(suite, "ROWS", (Row("a", "g", "first", "s", broken), fine))
    assert invoke(["bench", "--quick"]) == 1
    printed = capfd.readouterr().out
    assert "first: failed: no luck" in printed
    assert "| 7 s " in printed


def test_rows_without_their_data_or_privilege_say_so(monkeypatch, capfd):
    monkeypatch.delenv("LAGRAD_DATA", raising=False)
    monkeypatch.setattr("lagrad.launch.bench.hosts.available", lambda: False)
    assert invoke(["bench", "straggler", "links", "--json"]) == 0
    rows = json.loads(capfd.readouterr().out)["rows"]
    assert [(row["lagrad"], row["met"]) for row in rows] == [(None, None)] * 3
    assert all(cause in row["note"] for cause, row in zip(["MNIST", "MNIST", "root"], rows, strict=True))


def test_the_users_problem_gets_a_row_for_each_schedule_and_count(blobs, capfd):
    words = f"bench --problem {blobs} --workers 1,2 --schedules async,intermittent --quick --json"
    assert invoke(words.split()) == 0
    report = json.loads(capfd.readouterr().out)
    assert [row["name"] for row in report["rows"]] == [
        "async-1",
        "async-2",
        "intermittent-1",
        "intermittent-2",
    ]
    assert all(row["unit"] == "calls/s" and len(row["lagrad"]["values"]) == 1 for row in report["rows"])
    assert report["machine"]["torch"] == torch.__version__


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("asnyc", "did you mean 'async'"),
        ("--repeats 0", "repeats must be at least 1"),
        ("--workers 2", "need --problem"),
        ("async --problem echo", "neither rows"),
        ("--problem echo --workers 1,x", "such as 1,2,4"),
        ("--problem echo --workers 1,9999", "at most 1,024"),
        ("--problem echo --schedules layre", "did you mean 'layer'"),
    ],
)
def test_bad_input_is_refused_before_any_row(words, cause, capfd):
    assert invoke(["bench", *words.split()]) == 2
    printed = capfd.readouterr()
    assert (printed.out, cause in printed.err) == ("", True)


def test_no_name_is_both_a_row_and_another_rows_group():
    for row in suite.ROWS:
        assert suite.chosen([row.name]) == [row]


def test_the_import_count_sees_torch_when_it_is_there():
    assert costs.torch_modules("-m", "lagrad", "--help") == 0
    assert costs.torch_modules("-c", "import torch") > 100


@pytest.mark.parametrize(("mbit", "limit"), [(None, 1 / 0.005), (3200, 1 / 0.01)])
def test_saturation_agrees_with_the_queue_worked_by_hand(mbit, limit):
    """A million parameters: 1 ms a task, 4 ms for 8 MB, and on the link 10 ms each way."""
    hardware = Hardware(call_ms=100, coordinator_ms=1, coordinator_gbps=2, mbit=mbit)
    alone = 0.105 + (0.02 if mbit else 0)
    assert saturation.limit(hardware, 10**6) == pytest.approx(limit)
    assert saturation.simulated_rate(hardware, 10**6, 1) == pytest.approx(1 / alone)
    assert saturation.saturating_workers(hardware, 10**6) == pytest.approx(limit * alone, rel=0.25)


def own_rows(words, capfd, status=0):
    assert invoke(["bench", "--quick", "--json", *words.split()]) == status
    return json.loads(capfd.readouterr().out)["rows"]


def test_the_users_problem_runs_on_gloo_under_the_schedules_that_it_has(blobs, capfd):
    rows = own_rows(f"--problem {blobs} --backend gloo --workers 2", capfd)
    assert [(row["name"], row["failed"]) for row in rows] == [("layer-2", False), ("intermittent-2", False)]


def test_a_row_with_fewer_workers_than_its_title_fails_and_ends_the_table(monkeypatch, capfd):
    monkeypatch.setattr("lagrad.launch.backends.LATECOMER_SECONDS", 0)
    monkeypatch.setenv("LAGRAD_LOCAL_WORKERS", "1")
    [row] = own_rows("--problem echo --listen 127.0.0.1:0 --workers 3,4", capfd, status=1)
    assert (row["lagrad"], row["note"]) == (None, "failed: only 1 of 3 workers joined")


def test_saturation_takes_the_size_of_the_users_problem(monkeypatch, capfd):
    monkeypatch.setattr(saturation, "calibrated", lambda _: Hardware(coordinator_ms=1, coordinator_gbps=2))
    near, far = own_rows("saturation --problem echo:dim=1000000", capfd)
    assert ("at most 200 updates/s" in near["note"], "at most 31.2 updates/s" in far["note"]) == (True, True)


def test_an_interrupted_benchmark_still_gives_its_finished_rows(monkeypatch, capfd):
    def interrupted(_):
        raise KeyboardInterrupt

    fine = Row("a", "g", "first", "s", lambda _: nullcontext(Sides(lambda: 7.0)))
    monkeypatch.setattr(suite, "ROWS", (fine, Row("b", "g", "second", "s", interrupted)))
    assert [row["name"] for row in own_rows("", capfd, status=130)] == ["a"]
