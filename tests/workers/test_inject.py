"""Injected timings: exact on the virtual clock, and never shorter than asked on the real one."""

import statistics

import pytest

import lagrad
from lagrad.launch import catalog
from lagrad.workers.inject import Injector
from lagrad.workers.timings import read_timings

IDEAL = "hardware:call_ms=0,coordinator_ms=0,coordinator_gbps=1e9"


def simulate(schedule, *inject, steps=10, **options):
    algorithm = "delayed-sgd" if schedule.startswith(("async", "delay")) else "minibatch-sgd"
    options = {"backend": "inline", "inject": [IDEAL, *inject], **options}
    return lagrad.run("echo:dim=1000", algorithm, schedule, steps=steps, **options)


def durations(spec, seed=0, machine=0, calls=4000):
    injector = Injector([catalog.injection(spec)], seed, machines=2)
    return [injector.duration(machine, call, 0.0) * 1e3 for call in range(calls)]


@pytest.mark.parametrize(
    ("spec", "median"),
    [("exponential:ms=10", 6.931), ("log-normal:ms=10,sigma=0.5", 8.825), ("pareto:ms=10,alpha=3", 8.399)],
)
def test_random_times_have_their_mean_and_median_and_follow_the_seed(spec, median):
    drawn = durations(spec)
    assert statistics.mean(drawn) == pytest.approx(10, rel=0.05)
    assert statistics.median(drawn) == pytest.approx(median, rel=0.05)
    assert drawn[:9] == durations(spec, calls=9)
    assert durations(spec, seed=1, calls=9) != drawn[:9] != durations(spec, machine=1, calls=9)


def test_pauses():
    assert durations("pause:ms=5,call=2", calls=4) == [0, 0, 5, 0]
    assert durations("pause:ms=5,every=2", calls=4) == [0, 5, 0, 5]
    assert statistics.mean(durations("pause:ms=5,chance=0.2")) == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize(
    ("schedule", "inject", "options", "ms"),
    [
        ("layer:machines=4", ["slow:ms=10", "slow:machine=2,factor=3"], {}, 10 * 30),
        ("layer:machines=4", ["slow:ms=10"], {"workers": 2}, 10 * 20),
        ("intermittent:machines=2,k=5", ["slow:ms=10"], {}, 10 * 50),
        ("delay:tau=5", ["slow:ms=10"], {}, 2 * 10),
        ("layer:machines=4", ["slow:ms=10", "link:ms=2,mbit=32"], {}, 10 * (10 + 2 * (2 + 1))),
        ("layer:machines=4", [f"{IDEAL},mbit=32"], {}, 10 * (4 + 1)),  # the last task leaves after 4 ms
        ("async:machines=4", [f"{IDEAL},coordinator_ms=3"], {}, (13 + 10) * 1.5),  # 13 grants, 10 releases
        ("path", ["slow:ms=10", "crash:step=4"], {}, 10 * 10 + 50),
    ],
)
def test_the_virtual_clock_gives_the_time_worked_out_by_hand(schedule, inject, options, ms):
    assert simulate(schedule, *inject, **options).summary["seconds"] * 1e3 == pytest.approx(ms)


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_a_slow_link_blocks_no_other_machine_on_its_worker(tmp_path, backend):
    inject, done = ["link:machine=0,ms=3600000", "slow:ms=0.1"], lambda row: row["updates"] >= 30
    simulate(
        "async:machines=2",
        *inject,
        steps=None,
        callback=done,
        eval_every=5,
        workers=1,
        backend=backend,
        out=tmp_path,
    )
    assert {entry.machine for entry in lagrad.Record(tmp_path).trace() if entry.outcome == "applied"} == {1}


def test_real_workers_sleep_what_the_simulator_counts(tmp_path):
    def traced(backend):
        inject = ["exponential:ms=3", "link:machine=1,ms=4"]
        simulate("intermittent:machines=2,k=2", *inject, steps=5, backend=backend, out=tmp_path / backend)
        return lagrad.Record(tmp_path / backend).trace()

    for real, virtual in zip(traced("process"), traced("inline"), strict=True):
        assert real.injected >= virtual.injected > 0
        assert real.arrived - real.granted >= virtual.injected + 0.008 * real.machine


def test_another_method_runs_under_recorded_timings(tmp_path):
    first = simulate("async:machines=3", "pareto:ms=5", steps=90, out=tmp_path)
    again = simulate("async:machines=3", f"timings:file={tmp_path}", steps=90, seed=7)
    assert again.summary["seconds"] == pytest.approx(first.summary["seconds"])
    times = read_timings(str(tmp_path))
    layers = simulate("layer:machines=3", f"timings:file={tmp_path}", steps=5)
    assert layers.summary["seconds"] == pytest.approx(
        sum(max(times[m][t] for m in range(3)) for t in range(5))
    )


@pytest.mark.parametrize(
    "text",
    [
        "machine,ms\n0,1.5\n1,4\n0,2",
        "\ufeffMS; Machine\r\n1.5;0\r\n;\r\n\r\n4;1\r\n2;0\r\n",
        'machine\tms\tnote\n0\t"1.5"\n1\t4\tx\n0\t2\n',
    ],
)
def test_timings_from_a_file_as_people_save_it(tmp_path, text):
    (tmp_path / "t.csv").write_text(text, newline="")
    assert read_timings(str(tmp_path / "t.csv")) == {0: [0.0015, 0.002], 1: [0.004]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1\n", "line 1: the header"),
        ("machine,ms\n0,1,5\n", "line 2"),
        ("machine;ms\n0;1\n1;1,5\n", "line 3"),
        ("machine,ms\n0,-1\n", "line 2"),
        ("machine,ms\n0,1\n", "no timings for machine 1"),
    ],
)
def test_doubtful_timings_are_refused_with_their_line(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(lagrad.BadInput, match=message):
        simulate("layer:machines=2", f"timings:file={tmp_path / 't.csv'}")


def test_a_straggler_that_never_came_back_is_slow_in_the_timings_of_its_run(tmp_path):
    simulate("async:machines=2", "slow:ms=10", "slow:machine=1,ms=60000", out=tmp_path)
    again = simulate("layer:machines=2", f"timings:file={tmp_path}", steps=3)
    assert again.summary["seconds"] == pytest.approx(3 * 0.1)
