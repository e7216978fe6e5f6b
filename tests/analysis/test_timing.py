from dataclasses import astuple

import msgspec
import pytest

import lagrad
from lagrad.analysis.graph import Graph
from lagrad.analysis.timing import time_split, worker_spans
from lagrad.records import Entry


@pytest.fixture
def split_of(tmp_path):
    """The split of a layer graph whose tasks have the given (worker, granted, ..., released, cost)."""
    lagrad.run("spectrum", "minibatch-sgd", "layer:machines=2", steps=1, backend="inline", out=tmp_path)

    def split(*tasks):
        names = ("worker", "granted", "started", "finished", "arrived", "released", "coordinator")
        entries = [
            Entry(
                t,
                t // 2,
                t % 2,
                t + 1,
                1,
                t - t % 2,
                0,
                outcome="applied",
                **dict(zip(names, v, strict=True)),
            )
            for t, v in enumerate(tasks)
        ]
        (tmp_path / "trace.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(entries))
        return time_split(tmp_path)

    return split


def test_a_straggler_is_part_of_the_critical_path(split_of):
    split = split_of(
        (0, 0, 0, 1, 1, 5, 0), (1, 0, 0, 5, 5, 5, 0), (0, 5, 5, 8, 8, 8, 0), (1, 5, 5, 6, 6, 8, 0)
    )
    assert astuple(split) == (8, 0, 0, 0, 0)
    assert split.share == 1


def test_each_cost_goes_to_its_own_part(split_of):
    split = split_of(
        (0, 0, 1, 4, 5, 10, 0.25),  # 1 s out, 3 s of work, then the other task takes its turn for 4 s
        (0, 0, 4, 8, 9.75, 10, 0.25),  # 1.75 s back
        (0, 30, 30, 32, 32, 32, 0),  # nothing happened for 20 s
        (1, 30, 30, 31, 31, 32, 0),
    )
    assert (split.critical, split.compute, split.coordinator) == (4 + 2, 3, 0.25)
    assert (split.transfer, split.waiting) == (1 + 1.75, 20)
    assert (split.seconds, split.share) == (32, 6 / 32)


def test_a_transfer_hidden_behind_a_slower_task_costs_nothing(split_of):
    assert astuple(split_of((0, 0, 2, 3, 5, 9, 0), (1, 0, 0, 9, 9, 9, 0))) == (9, 0, 0, 0, 0)


def test_a_task_that_never_came_back_occupies_its_worker_from_when_that_was_free(tmp_path):
    lagrad.run("echo", "delayed-sgd", "path", steps=1, backend="inline", out=tmp_path)
    tasks = [  # machine, worker, outcome, bytes, granted, started, finished
        (0, 1, "applied", 8, 0, 0, 3),
        (1, 0, "abandoned", 8, 0, 1, 9),  # it came back, but was not released
        (0, None, "abandoned", 4, 2, 2, 2),  # on the worker that its machine last had
        (3, None, "abandoned", 4, 4, 4, 4),  # queued behind that one
        (2, None, "abandoned", 0, 5, 5, 5),  # an idle slot
    ]
    names = "machine", "worker", "outcome", "bytes", "granted", "started", "finished"
    base = {"step": 0, "node": 1, "nodes": 1, "seen": 0, "version": 0}
    entries = [
        Entry(t, **base, **dict(zip(names, v, strict=True)), arrived=v[-1]) for t, v in enumerate(tasks)
    ]
    (tmp_path / "trace.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(entries))
    spans = worker_spans(Graph.read(lagrad.Record(tmp_path)), workers=2)
    found = zip(spans.worker, spans.started, spans.finished, strict=True)
    assert list(found) == [(1, 0, 3), (0, 1, 9), (1, 3, 9), (1, 9, 9)]


def test_an_empty_trace_has_no_share(split_of):
    assert split_of().share is None


@pytest.mark.parametrize("schedule", ["delay:tau=[3,1,2]", "async:machines=3", "layer:machines=3"])
@pytest.mark.parametrize("backend", ["inline", "process"])
def test_the_parts_of_a_real_run_add_up_to_its_seconds(tmp_path, schedule, backend):
    algorithm = "minibatch-sgd:lr=0.01" if "layer" in schedule else "delayed-sgd:lr=0.01"
    options = {"steps": 20, "workers": 2, "backend": backend, "inject": ["slow:machine=0,ms=2"]}
    summary = lagrad.run("spectrum", algorithm, schedule, out=tmp_path, **options).summary
    split = time_split(tmp_path)
    assert min(astuple(split)) >= 0
    assert split.seconds == pytest.approx(summary["seconds"], abs=1e-4)
    assert split.critical == pytest.approx(summary["critical_seconds"], abs=1e-4)
