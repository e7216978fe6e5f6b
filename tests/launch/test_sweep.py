import csv
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import lagrad
from lagrad import Arm, algos, problems, schedulers
from lagrad.analysis.audit import audit
from lagrad.errors import BadInput, RunFailed
from lagrad.launch.commands.sweep import sweep as command
from lagrad.launch.sweep.file import read_sweep
from lagrad.records import Record

OWN_RULE = """
from dataclasses import dataclass
from lagrad.algos import Algorithm

@dataclass(frozen=True)
class Plain(Algorithm):
    lr: float = 0.1

    def tell(self, state, result):
        state.x.add_(result.grad, alpha=-self.lr)
"""
SWEEP_FILE = """
problem = "spectrum"
max_calls = 40
target_gap = 10.0
seeds = [4, 9]
jobs = 1

[arms."=1+1"]
algo = "rule.py:Plain"
schedule = "delay"
grid.lr = [0.1, 0.2]
schedule_grid.tau = [2]

[arms."[/b]<script>"]
algo = "minibatch-sgd:lr=0.1"
schedule = "layer:machines=4"
eval_every = 2
"""


def bowl(noise=0.0):
    """Without noise, SGD from 1 has the loss (1 - lr)^(2 updates) / 2."""
    return problems.Function(
        torch.ones(1, dtype=torch.float64),
        grad=lambda x, rng: x + noise * torch.randn(1, generator=rng),
        value=lambda x: float(x @ x) / 2,
    )


def test_best_settings_costs_and_curves_match_the_closed_form(tmp_path):
    arms = {
        "path": Arm(algos.DelayedSGD(), schedulers.Path(), grid={"lr": np.array([0.1, 1e200, 0.5])}),
        "layer": Arm("minibatch-sgd:lr=0.5", "layer", schedule_grid={"machines": [4, 2]}),
    }
    found = lagrad.sweep(bowl(), arms, max_calls=20, target_loss=1e-3, seeds=2, jobs=1, out=tmp_path)

    assert list(found.best["settings"]) == ["lr=0.5", "machines=2"]
    assert list(found.best["calls_to_target"]) == [5, 10]  # 4^-5 / 2 is the first loss under 1e-3
    np.testing.assert_allclose(found.best["loss"], [4.0**-20 / 2, 4.0**-10 / 2])
    path = found.settings.query("arm == 'path'")
    assert list(path["settings"]) == ["lr=0.5", "lr=0.1", "lr=1e+200"]
    assert (list(path["reached"]), list(path["diverged"])) == ([2, 0, 0], [0, 0, 2])
    assert set(found.runs.query("not diverged")["calls"]) == {20}
    curve = found.curves.query("settings == 'machines=4'")
    np.testing.assert_allclose(curve["mean"], 0.25 ** (curve["calls"] // 4) / 2)
    assert found.curves.query("settings == 'lr=1e+200' and calls > 5")["mean"].isna().all()
    assert all(audit(folder).passed for folder in found.runs["folder"])
    assert [Record(folder).settings.name for folder in found.best_folders] == [
        "path (lr=0.5) seed 0",
        "layer (machines=2) seed 0",
    ]


@pytest.mark.parametrize("eval_every", [None, 0])
@pytest.mark.parametrize("steps", [8, 266])
def test_a_loss_that_blows_up_but_stays_finite_has_diverged(tmp_path, steps, eval_every):
    """A step multiplies the loss by 4, by 1.004 and by a quarter. After 266 the first is near 1e160."""
    arms = {"a": Arm("delayed-sgd", "path", grid={"lr": [3, 2.002, 0.5]})}
    found = lagrad.sweep(bowl(), arms, steps=steps, seeds=2, jobs=1, eval_every=eval_every, out=tmp_path)
    assert list(found.settings["settings"]) == ["lr=0.5", "lr=2.002", "lr=3"]
    assert list(found.settings["diverged"]) == [0, 0, 2]
    assert list(found.settings["loss"].isna()) == [False, False, True]
    assert found.curves["max"].max() <= 10.5


def test_noise_around_a_start_at_the_optimum_is_no_divergence():
    problem = problems.Function(
        torch.zeros(1),
        grad=lambda x, rng: x + torch.randn(1, generator=rng),
        value=lambda x: float(x @ x) / 2,
    )
    runs = lagrad.sweep(problem, {"a": Arm("delayed-sgd:lr=0.1", "path")}, steps=20, seeds=1, jobs=1).runs
    assert runs["loss"][0] > 0
    assert not runs["diverged"][0]


def test_a_blown_up_loss_counts_also_where_runs_are_compared_by_accuracy():
    inputs = torch.tensor([[1.0, 0.0], [0.0, 1.0]])
    model = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.zeros_(model.weight)
    data = inputs, torch.tensor([0, 1])
    problem = problems.Supervised(model, lambda out, y: (out - inputs[y]).square().mean(), data, 2, test=data)
    arms = {"a": Arm("delayed-sgd", "path", grid={"lr": [6, 1]})}
    found = lagrad.sweep(problem, arms, steps=21, target_accuracy=1.0, seeds=1, jobs=1)
    assert list(found.runs["diverged"]) == [True, False]


def test_the_spread_is_that_of_the_same_runs_made_alone():
    parts = "delayed-sgd:lr=0.1", "delay:tau=3"
    best = lagrad.sweep(bowl(1.0), {"a": Arm(*parts)}, max_calls=30, seeds=[2, 5, 7], jobs=1).best
    alone = [lagrad.run(bowl(1.0), *parts, max_calls=30, seed=seed, backend="inline") for seed in (2, 5, 7)]
    losses = [result.summary["loss"] for result in alone]
    assert best["loss"][0] == pytest.approx(np.mean(losses))
    assert best["loss_std"][0] == pytest.approx(np.std(losses, ddof=1))


def test_a_higher_accuracy_is_better():
    arms = {"a": Arm("delayed-sgd", "path", grid={"lr": [1e-6, 0.2]})}
    found = lagrad.sweep("digits", arms, max_calls=30, target_accuracy=1.0, seeds=1, jobs=1, eval_every=15)
    assert list(found.settings["settings"]) == ["lr=0.2", "lr=1e-06"]
    assert list(found.settings["reached"]) == [0, 0]


def test_a_budget_of_seconds_runs_on_real_processes_one_at_a_time(tmp_path):
    arms = {"a": Arm("delayed-sgd:lr=0.1", "async:machines=2")}
    found = lagrad.sweep(bowl(), arms, max_seconds=0.1, seeds=2, jobs=2, inject=["slow:ms=5"], out=tmp_path)
    first, second = (Record(folder) for folder in found.runs["folder"])
    assert first.settings.backend == second.settings.backend == "process"
    assert first.events()[-1]["time"] < second.events()[0]["time"]
    assert found.curves["seconds"].max() == 0.1


def test_only_new_unfinished_and_changed_runs_are_made_again(tmp_path):
    rule, data = tmp_path / "rule.py", tmp_path / "data.svm"
    rule.write_text(OWN_RULE)
    data.write_text("1 1:1\n-1 1:-2\n")

    def reused(rates):
        arms = {"own": Arm(f"{rule}:Plain", "path", {"lr": rates}), "sgd": Arm("delayed-sgd:lr=0.1", "path")}
        found = lagrad.sweep(
            f"logistic:data={data}", arms, max_calls=5, seeds=1, jobs=1, out=tmp_path / "out"
        )
        return list(found.runs["reused"]), found.runs

    assert reused([0.1])[0] == [False, False]
    flags, runs = reused([0.1, 0.2])
    assert flags == [True, False, True]
    Path(runs["folder"][0], "ending.txt").unlink()
    assert reused([0.1, 0.2])[0] == [False, True, True]
    rule.write_text(OWN_RULE.replace("-self.lr", "-2 * self.lr"))
    flags, doubled = reused([0.1])
    assert flags == [False, True]
    assert doubled["gap"][0] == runs["gap"][1]
    data.write_text("1 1:1\n-1 1:-3\n")
    assert reused([0.1])[0] == [False, False]


def test_a_change_to_lagrad_itself_outdates_every_run(tmp_path, monkeypatch):
    (tmp_path / "rule.py").write_text("one")
    monkeypatch.setattr("lagrad.launch.sweep.fingerprint._PACKAGE", tmp_path)
    arms, options = {"a": Arm("delayed-sgd:lr=0.1", "path")}, {"max_calls": 2, "seeds": 1, "out": tmp_path}
    assert [lagrad.sweep(bowl(), arms, **options).runs["reused"][0] for _ in range(2)] == [False, True]
    (tmp_path / "rule.py").write_text("two")
    assert not lagrad.sweep(bowl(), arms, **options).runs["reused"][0]


def test_the_command_reads_a_windows_file_and_keeps_names_as_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("rule.py").write_text(OWN_RULE)
    Path("mine.toml").write_text(SWEEP_FILE, encoding="utf-8-sig", newline="\r\n")
    command(Path("mine.toml"))
    printed = capsys.readouterr().out
    assert "[/b]" in printed
    for table in ("best", "settings", "runs", "curves"):
        with open(f"runs/mine/{table}.csv", newline="") as file:
            assert {row["arm"] for row in csv.DictReader(file)} == {"'=1+1", "[/b]<script>"}
    _, _, *folders, _, _ = shlex.split(printed.splitlines()[-1])
    assert [Record(folder).settings.seed for folder in folders] == [4, 4]


def test_the_example_file_is_a_valid_sweep():
    settings = read_sweep(Path(__file__).parents[2] / "examples" / "sweep.toml")
    found = lagrad.sweep(**{**settings, "max_calls": 4, "seeds": 1, "jobs": 1})
    assert list(found.best["arm"]) == ["minibatch", "delayed", "local"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_calls", "maxcalls", "unknown key in mine.toml 'maxcalls'; did you mean 'max_calls'"),
        ("eval_every", "evalevery", "did you mean 'eval_every'"),
        ("grid.lr", "grid.lrr", "arm '=1+1': unknown field of plain 'lrr'; did you mean 'lr'"),
        ("[0.1, 0.2]", "0.1", "needs a list of values for lr"),
        ("[0.1, 0.2]", "[]", "needs a list of values for lr"),
        ("[0.1, 0.2]", "[0.1, 0.1]", "holds lr=0.1 tau=2 twice"),
        ("tau = [2]", "tau = [2, 0]", "tau must be at least 1"),
        ("tau = [2]", f"tau = {list(range(1, 30_000))}", "past the limit of 100,000 runs"),
        ("layer:machines=4", "helpers:k=2", "arm '[/b]<script>': "),
        ("eval_every = 2", "inject = ['slwo:ms=1']", "did you mean 'slow'"),
        ("eval_every = 2", "backend = 'inlin'", "did you mean 'inline'"),
        ('schedule = "delay"', "", "needs schedule"),
        ('problem = "spectrum"', "", "missing required field `problem`"),
        ("max_calls = 40", "", "needs a budget"),
        ("max_calls = 40", "max_calls = 'many'", "max_calls must be a whole number"),
        ("jobs = 1", "max_seconds = 3", "only one of max_calls and max_seconds"),
        ("jobs = 1", "jobs = 0", "jobs must be at least 1"),
        ("[4, 9]", "[4, 4]", "the same seed twice"),
        ("target_gap = 10.0", "target_gap = nan", "target_gap must be a finite number"),
        ("target_gap = 10.0", "target_accuracy = 0.9", "accuracy, which this problem does not give"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_input_is_refused_before_any_run(tmp_path, monkeypatch, old, new, message):
    monkeypatch.chdir(tmp_path)
    Path("rule.py").write_text(OWN_RULE)
    Path("mine.toml").write_text(SWEEP_FILE.replace(old, new))
    with pytest.raises(BadInput, match=re.escape(message)):
        command(Path("mine.toml"))
    assert not Path("runs").exists()


def test_a_failure_other_than_divergence_ends_the_sweep():
    problem = problems.Function(torch.ones(1), grad=lambda x, rng: 1 / 0, value=lambda x: 0.0)
    with pytest.raises(RunFailed, match="ZeroDivisionError"):
        lagrad.sweep(problem, {"a": Arm("delayed-sgd:lr=1", "path")}, max_calls=2, jobs=1)


def test_a_pool_serves_an_unguarded_script_and_dies_with_it(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, pathlib, time, torch, lagrad
def grad(x, rng):
    if os.path.exists("hang"):
        pathlib.Path(f"pid-{os.getpid()}").touch()
        time.sleep(200)
    return x + torch.randn(1, generator=rng)
problem = lagrad.problems.Function(torch.ones(1), grad=grad, value=lambda x: float(x @ x))
arms = {"a": lagrad.Arm("delayed-sgd:lr=0.1", "path")}
losses = [list(lagrad.sweep(problem, arms, max_calls=9, jobs=jobs).runs["loss"]) for jobs in (1, 2)]
assert losses[0] == losses[1], losses
os.mkdir("hang")
lagrad.sweep(problem, arms, max_calls=9, jobs=2, out="out")
""")
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path) as script:
        try:
            while len(list(tmp_path.glob("pid-*"))) < 2:
                assert script.poll() is None
                time.sleep(0.05)
            children = psutil.Process(script.pid).children(recursive=True)
            with pytest.raises(BadInput, match="being written by another sweep"):
                lagrad.sweep(
                    bowl(), {"a": Arm("delayed-sgd:lr=1", "path")}, max_calls=1, out=tmp_path / "out"
                )
        finally:
            script.kill()
    assert {f"pid-{child.pid}" for child in children} >= {file.name for file in tmp_path.glob("pid-*")}
    while any(map(is_alive, children)):
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_budget_of_steps_gives_every_arm_the_same_graph_and_a_column_for_each_field():
    taus = {"tau": np.array([1, 4])}
    arms = {
        "delayed": Arm("delayed-sgd", "delay", {"lr": [0.01, 0.1]}, taus),
        "waiting": Arm("wait-and-collect:batch=1", "delay", {"gamma": [0.01]}, taus),
    }
    found = lagrad.sweep(bowl(), arms, steps=40, target_loss=0.1, seeds=np.arange(2), jobs=1)
    best = found.settings.drop_duplicates(["arm", "tau"]).sort_values(["arm", "tau"])
    assert list(best["depth"]) == [40, 10, 40, 10]
    assert list(best["calls"]) == [40, 40, 40, 10]
    assert list(best["lr"][:2]) == [0.1, 0.1]
    assert best["steps_to_target"].iloc[0] == 8  # 0.81^8 / 2 is the first loss under 0.1
    assert found.curves["steps"].max() == 40


def test_runs_are_not_reused_once_a_file_that_they_open_as_they_go_has_changed(tmp_path):
    def centre():
        return float((tmp_path / "".join(["cen", "tre"])).read_text())

    def loss_after(text):
        (tmp_path / "centre").write_text(text)
        problem = lagrad.problems.Function(
            [0.0], grad=lambda x, rng: x - centre(), value=lambda x: (x - centre()).square().sum()
        )
        arms = {"sgd": lagrad.Arm("delayed-sgd:lr=0.5", "path")}
        return lagrad.sweep(problem, arms, steps=1, seeds=1, jobs=1, out=tmp_path / "out").runs["loss"].item()

    assert (loss_after("2"), loss_after("4")) == (1, 4)
