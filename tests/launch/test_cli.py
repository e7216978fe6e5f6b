import json
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import lagrad
from lagrad import specs
from lagrad.launch import catalog, hosting
from lagrad.launch.cli import invoke
from tests.support import shell

ECHO = "run --problem echo --algo delayed-sgd:lr=0.1 --schedule delay:tau=4 --steps 20"
OWN_FILE = """
from dataclasses import dataclass
import torch
from lagrad import algos, problems

def make_problem(dim: int = 3):
    print("chatter")
    return problems.Function(torch.ones(dim), loss=lambda x, rng: x.square().sum() / 2)

@dataclass(frozen=True)
class SignSGD(algos.Algorithm):
    lr: float

    def tell(self, state, result):
        state.x.sub_(result.grad.sign(), alpha=self.lr)
"""


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summary_of(command, capfd):
    assert invoke([*command.split(), "--json"]) == 0
    return json.loads(capfd.readouterr().out)


def test_a_run_prints_one_object_and_fills_a_new_folder(capfd):
    summary = summary_of(f"{ECHO} --workers 2 --inject slow:machine=0,ms=2", capfd)
    assert summary["calls"] == {"f": 20, "h": 0}
    assert (summary["depth"], summary["size"], summary["updates"]) == (5, 20, 20)
    assert summary["staleness"] == {"mean": (0 + 1 + 2 + 3 * 17) / 20, "max": 3}
    assert summary["bytes"] == 20 * 2 * 112 * 4
    assert summary["accuracy"] is summary["gap"] is summary["lower_bound"] is None
    assert summary["seconds"] >= 5 * 0.002
    folder = Path(summary["folder"])
    logs = {"trace.jsonl", "metrics.jsonl", "events.jsonl", "run.json", "summary.json"}
    assert {path.name for path in folder.iterdir()} == logs | {
        "model.safetensors",
        "initial.safetensors",
        "checkpoints",
    }
    assert summary_of(ECHO, capfd)["folder"] != summary["folder"]


def test_flags_override_a_file_even_with_a_default_value(capfd):
    text = '\ufeffproblem = "spectrum:noise=1"\r\nalgo = "delayed-sgd:lr=0.1"\r\nschedule = "path"\r\n'
    Path("e.toml").write_text(
        text + 'steps = 9\r\nseed = 4\r\nbackend = "inline"\r\neval-every = 3\r\n', newline=""
    )
    for flags, seed, steps in [("", 4, 9), ("--seed 0 --steps 5", 0, 5)]:
        direct = lagrad.run(
            "spectrum:noise=1", "delayed-sgd:lr=0.1", "path", steps=steps, seed=seed, backend="inline"
        )
        assert summary_of(f"run e.toml {flags}", capfd)["digest"] == direct.summary["digest"]


def test_the_users_own_file_is_run_resumed_and_replayed_from_elsewhere(capfd, monkeypatch):
    Path("mine.py").write_text(OWN_FILE)
    own = "--problem mine.py:make_problem:dim=2 --algo mine.py:SignSGD:lr=0.125"
    summary_of(f"run {own} --schedule async:machines=2 --steps 3 --out a", capfd)
    monkeypatch.chdir("a")
    extended = summary_of("resume . --steps 5", capfd)
    assert load_file("model.safetensors")["x"].tolist() == [1 - 5 * 0.125] * 2
    assert summary_of("replay . --workers 1", capfd)["digest"] == extended["digest"]
    Path("../mine.py").write_text(OWN_FILE.replace("sub_", "add_"))
    assert invoke(["replay", "."]) == 1
    assert (
        "the digest differs from the recorded one, at distance 1.77" in capfd.readouterr().err
    )  # 1.25 sqrt 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--schedule delay:tau=0", "tau must be at least 1"),
        ("--schedule delay:tau=1.5", "cannot use tau=1.5"),
        ("--schedule delay", "delay needs tau"),
        ("--schedule dealy:tau=2", "did you mean 'delay'"),
        ("--schedule delay:tua=2", "did you mean 'tau'"),
        ("--schedule layer:machines=2", "use path or delay or async"),
        ("--algo delayd-sgd", "did you mean 'delayed-sgd'"),
        ("--algo delayed-sgd:lr=nan", "finite"),
        ("--algo smoothed-sgd", "prox"),
        ("--algo naive --schedule helpers:k=2", "needs a problem with helpers"),
        ("--problem nowhere.py:make", "no such file"),
        ("--problem logistic:data=nowhere.txt", "nowhere.txt"),
        ("--inject slow:machine=4,ms=1", "machines are 0 to 3"),
        ("--backend gloo", "gloo back end cannot run the delay schedule"),
        ("--backend mpi", "unknown backend"),
        ("--device cuda:99", "no device cuda:99"),
        ("--workers 0", "workers must be at least 1"),
        ("--target-accuracy 97", "a fraction"),
        ("--listen nowhere", "HOST:PORT"),
        ("--wokers 2", "Did you mean --workers"),
        ("missing.toml", "cannot read missing.toml"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_before_any_worker(change, message, capfd, monkeypatch):
    monkeypatch.delattr(hosting, "Crew")
    Path("e.toml").write_text('problem = "echo"\nalgo = "delayed-sgd"\nschedule = "delay:tau=4"\nsteps = 5')
    assert invoke(["run", *([] if "toml" in change else ["e.toml"]), *change.split()]) == 2
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert not Path("runs").exists()


def test_list_shows_every_choice(capfd):
    assert invoke(["list"]) == 0
    words = capfd.readouterr().out.split()
    assert all(specs.name_of(maker) in words for makers in catalog.CHOICES.values() for maker in makers)


def test_help_imports_no_torch():
    done = shell(sys.executable, "-X", "importtime", "-m", "lagrad", "--help")
    assert "resume" in done.stdout
    assert "cyclopts" in done.stderr
    assert " torch\n" not in done.stderr


def test_the_demo_trains_four_methods_and_saves_its_plot(capfd):
    assert invoke(["demo", "--out", "shown"]) == 0
    summaries = [lagrad.Record(path).summary for path in Path("shown").iterdir() if path.is_dir()]
    table = capfd.readouterr().out
    assert len(summaries) == 4
    assert all(summary["accuracy"] > 0.94 and f"{summary['accuracy']:.1%}" in table for summary in summaries)
    assert Path("shown/demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "thing",
    [
        lagrad.schedulers.Intermittent(3, k=[1, 2, 3], overlap=True),
        lagrad.inject.Timings("odd, (name) [1].csv", machine=0),
        lagrad.inject.Timings("1e3"),
        lagrad.algos.AuxMOMV0(lr=1e-5),
    ],
)
def test_a_spec_builds_what_it_describes(thing):
    choices = [maker for makers in catalog.CHOICES.values() for maker in makers]
    assert specs.build("thing", specs.describe(thing), choices, type(thing)) == thing
