import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from itertools import count

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import lagrad
from lagrad import algos, schedulers
from lagrad.analysis.audit import audit
from lagrad.errors import BadInput
from lagrad.launch.commands.audit import audit as command

SGD, MINIBATCH, LOCAL = "delayed-sgd:lr=0.01", "minibatch-sgd:lr=0.01", "local-sgd:lr=0.01"
UNEVEN = ["slow:machine=0,ms=7", "slow:machine=1,ms=2", "slow:machine=2,ms=3"]


@dataclass(frozen=True)
class Pairs(schedulers.Scheduler):
    """A user's own graph: a pair of calls, which sees all but the pair before it."""

    barrier = True
    machine_count = 4

    def program(self, seed, start, unreleased):
        for step in count(start):
            yield schedulers.Release(step - 2)
            yield from (schedulers.Slot(step, 2 * (step % 2) + side) for side in (0, 1))


@dataclass(frozen=True)
class Picky(algos.Algorithm):
    """Leaves slots idle, and holds and drops results."""

    def ask(self, state, slot):
        return None if slot.step % 5 == 4 else algos.Task(x=state.x)

    def tell(self, state, result):
        return [None, "held", "dropped"][result.slot.step % 3]


# Name: problem, algorithm, schedule, and the depth and size of 12 steps, abandoned tasks included.
RUNS = {
    "path": ("spectrum", SGD, "path", 12, 12),
    "delay": ("spectrum", SGD, "delay:tau=5", 3, 12),
    "delays": ("spectrum", SGD, "delay:tau=[4,1]", 6, 12),
    "idle": ("spectrum", Picky(), "delay:tau=3", 4, 12),
    "layer": ("spectrum", MINIBATCH, "layer:machines=3", 12, 36),
    "chains": ("spectrum", LOCAL, "intermittent:machines=3,k=[1,4,2]", 48, 84),
    "sampled": ("spectrum", LOCAL, "intermittent:machines=5,k=2,sample=3", 24, 72),
    "overlap": ("spectrum", LOCAL, "intermittent:machines=2,k=3,overlap=true", 36, 72),
    "helpers": ("toy", "naive:lr=0.01", "helpers:k=3", None, None),
    "momentum": ("toy", "aux-mom:lr=0.01,a=0.5", "helpers:k=3", None, None),
    "async": ("spectrum", SGD, "async:machines=3", None, 12 + 2),
    "picky": ("spectrum", Picky(), "async:machines=3,k=2", None, 24 + 4),
    "bounded": ("spectrum", SGD, "async:machines=3,max_delay=3", None, 12),
    "own": ("spectrum", Picky(), Pairs(), 6, 24),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name, (*parts, _, _) in RUNS.items():
        inject = UNEVEN if "async" in str(parts[2]) else ()
        lagrad.run(*parts, steps=12, backend="inline", inject=inject, out=root / name)
    return root


def lines_of(folder):
    return [json.loads(line) for line in (folder / "trace.jsonl").read_text().splitlines()]


def altered(source, target, change, summary=True):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)
    lines = lines_of(source)
    change(lines)
    (target / "trace.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if not summary:
        (target / "summary.json").unlink()
    return target


def depth_by_definition(lines):
    depths = {}
    for line in sorted(lines, key=lambda line: line["task"]):
        own = [
            other for other in lines if other["machine"] == line["machine"] and other["task"] < line["task"]
        ]
        above = (depths[other["task"]] for other in lines[: line["seen"]] + own)
        depths[line["task"]] = line["nodes"] + max(above, default=0)
    return max(depths.values())


@pytest.mark.parametrize("name", RUNS)
def test_an_honest_run_passes_with_its_depth_and_size(runs, name):
    found, (*_, depth, size) = audit(runs / name), RUNS[name]
    assert found.findings == ()
    assert found.depth == depth_by_definition(lines_of(runs / name)) == (depth or found.depth)
    assert found.size == (size or sum(line["nodes"] for line in lines_of(runs / name)))
    assert found.declared == (name != "own")


@pytest.mark.parametrize("name", ["delays", "overlap", "momentum", "bounded"])
def test_real_processes_pass_when_stopped_early_and_when_resumed(tmp_path, name):
    def stop(row):
        return row["step"] >= 5

    lagrad.run(*RUNS[name][:3], steps=2000, workers=2, eval_every=5, callback=stop, out=tmp_path / "a")
    assert audit(tmp_path / "a").findings == ()
    lagrad.run(*RUNS[name][:3], steps=7, workers=2, out=tmp_path / "b")
    lagrad.resume(tmp_path / "b", steps=15)
    assert audit(tmp_path / "b").findings == ()
    assert len({line["step"] for line in lines_of(tmp_path / "b") if line["order"] is not None}) == 15


@pytest.mark.parametrize("name", RUNS)
def test_a_run_killed_at_any_line_passes(runs, tmp_path, name):
    text = (runs / name / "trace.jsonl").read_text()
    folder = altered(runs / name, tmp_path / "run", lambda lines: None, summary=False)
    for cut in range(0, len(text), len(text) // 17):
        (folder / "trace.jsonl").write_text(text[:cut])
        assert audit(folder).findings == ()


def peek(lines, i):
    """See one release more, with the version, staleness and times that would go with it."""
    line = lines[i]
    extra = lines[line["seen"]]
    line["staleness"] -= extra["updates"] - line["version"]
    line.update(seen=line["seen"] + 1, version=extra["updates"])
    for other in lines:
        other.update(granted=0, started=0, finished=0, arrived=0, released=0)


def add(field, amount):
    return lambda lines, i: lines[i].update({field: lines[i][field] + amount})


CHEATS = {
    "newer version": add("version", 1),
    "inflated updates": add("updates", 2),
    "understated staleness": add("staleness", -1),
    "extra call": lambda lines, i: lines[i].update(calls=lines[i]["nodes"] + 1),
    "extra node": add("nodes", 1),
    "sees itself": lambda lines, i: lines[i].update(seen=i + 1),
    "sees past the end": add("seen", 10**9),
    "negative": lambda lines, i: lines[i].update(seen=-1),
    "deleted": lambda lines, i: lines.pop(i),
    "repeated": lambda lines, i: lines.insert(i, lines[i]),
    "swapped": lambda lines, i: lines.insert(i - 1 if i else 1, lines.pop(i)),
    "disowned": lambda lines, i: lines[i].update(outcome="abandoned", order=None),
    "early start": add("started", -100),
    "late finish": add("finished", 100),
    "early release": add("released", -100),
}


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(list(RUNS)), st.sampled_from(list(CHEATS)), st.data())
def test_any_cheat_on_any_task_fails(runs, tmp_path, name, cheat, data):
    worked = [i for i, line in enumerate(lines_of(runs / name)) if line["calls"]]
    row = data.draw(st.sampled_from(worked))
    assert not audit(altered(runs / name, tmp_path / "run", lambda lines: CHEATS[cheat](lines, row))).passed


@pytest.mark.parametrize("name", [name for name in RUNS if name not in ("async", "picky", "bounded", "own")])
def test_no_task_of_an_imposed_graph_can_see_one_release_more(runs, tmp_path, name):
    for row, line in enumerate(lines_of(runs / name)):
        folder = altered(runs / name, tmp_path / "run", lambda lines: peek(lines, row), summary=False)  # noqa: B023
        assert {line["task"], line["task"] + 1} & {finding.task for finding in audit(folder).findings}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("delay", lambda lines: peek(lines, 7), "task 7 saw task 3, which the graph does not let it see"),
        ("delay", lambda lines: lines[7].update(version=4), "task 7 read version 4, but the 3 tasks"),
        ("delay", lambda lines: lines[7].update(machine=1), "task 7 has machine 1, where the graph has 2"),
        ("delay", lambda lines: lines[7].update(seen=2), "task 7 saw 2 tasks, where the graph gives it 3"),
        ("layer", lambda lines: peek(lines, 5), "task 5 saw part of a barrier: task 3, but not task 4"),
        ("layer", lambda lines: lines[4].update(machine=0), "task 4 shares machine 0 with task 3"),
        ("layer", lambda lines: lines[4].update(machine=3), "task 4 is on machine 3, of only 3"),
        ("layer", lambda lines: lines[4].update(calls=2), "task 4 made 2 oracle calls on 1 nodes"),
        ("path", lambda lines: lines[3].update(seen=4), "task 3 saw its own result"),
        ("path", lambda lines: lines[3].update(seen=6), "task 3 saw task 5, which was granted after it"),
        (
            "path",
            lambda lines: lines[3].update(outcome="dropped"),
            "task 3 was dropped, yet took the updates",
        ),
        ("path", lambda lines: lines.pop(), "summary.json gives size as 12, and the trace gives 11"),
        ("own", lambda lines: peek(lines, 3), "task 3 saw update 1 without task 1"),
        ("async", lambda lines: lines[0].update(machine=0), "was granted while its machine still had task 0"),
    ],
)
def test_a_finding_names_the_task_and_the_cause(runs, tmp_path, capsys, name, change, message):
    assert command(altered(runs / name, tmp_path / "run", change)) == 1
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "claim", "message"),
    [
        ("delay", {"tau": 6}, "does not let it see"),
        ("chains", {"overlap": True}, "does not let it see"),
        ("overlap", {"overlap": False}, "where the graph gives it"),
        ("async", {"max_delay": 3}, "against max_delay"),
    ],
)
def test_a_run_fails_against_a_graph_that_it_did_not_follow(runs, tmp_path, name, claim, message):
    file = shutil.copytree(runs / name, tmp_path / "run") / "run.json"
    described = json.loads(file.read_text())
    described["graph"] |= claim
    file.write_text(json.dumps(described))
    assert any(message in finding.cause for finding in audit(file.parent).findings)


def test_the_command_prints_depth_and_size(runs, capsys):
    assert command(runs / "delay") == 0
    assert capsys.readouterr().out == "audit passed: 12 tasks, depth 3, size 12\n"
    assert command(runs / "layer", json=True) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"passed": True, "depth": 12, "size": 36}.items()


@pytest.mark.parametrize("damage", [{"seen": "many"}, {"seen": 2**63}, {"oracle": "é"}])
def test_a_damaged_trace_is_bad_input(runs, tmp_path, damage):
    with pytest.raises(BadInput, match=r"trace\.jsonl.* is damaged"):
        audit(altered(runs / "path", tmp_path / "run", lambda lines: lines[2].update(damage)))


def test_an_audit_loads_no_scheduler_and_no_torch(runs):
    code = "import sys, lagrad.analysis.audit as a; assert a.audit(sys.argv[1]).passed; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, runs / "delay"], text=True).split()
    assert not {"torch", "lagrad.schedulers"} & set(loaded)
