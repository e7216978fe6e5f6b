"""What a newcomer gets wrong, or writes in another way than the manual does."""

import errno
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lagrad
from lagrad import algos, problems, schedulers
from lagrad.errors import BadInput
from lagrad.launch.cli import invoke
from lagrad.launch.options import NAMES
from tests.algos.table import CASES
from tests.support import noisy

RUN = "run --problem echo:dim=1 --algo delayed-sgd --schedule path --steps 2 --backend inline --out a"
RULE = "from lagrad import algos\nclass It(algos.Algorithm):\n"
PLAIN = f"""{RULE}
    def __init__(self, lr=0.5):
        self.lr = lr

    def tell(self, state, result):
        state.x -= self.lr
"""


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("flag", "source", "status", "message"),
    [
        ("--problem", "\nimport nothere", 2, "No module named 'nothere' (own.py, line 2)"),
        ("--problem", "def It(:", 2, "cannot load own.py: SyntaxError"),
        ("--problem", "raise SystemExit(0)", 2, "cannot load own.py: SystemExit"),
        ("--problem", "def It():\n return {}['k']", 2, "KeyError: 'k' (own.py, line 2)"),
        ("--problem", "It = 3", 2, "where a Problem is needed"),
        ("--algo", f"{RULE} pass", 2, "It needs a method tell"),
        ("--algo", f"{RULE} def tell(self, state, result): 1 / 0", 1, "by zero (own.py, line 3)"),
        ("--algo", f"{RULE} def tell(self, state, result): return state.x - 1", 2, "`tell` changes state.x"),
        ("--algo", f"{PLAIN}    def ask(self, state, slot): return state.x", 2, "`ask` must return a Task"),
        ("--algo", f"{PLAIN}        self.lr /= 2", 2, "`tell` changed self.lr: keep it as state.lr"),
        ("--algo", PLAIN.replace("self.lr", "self.rate"), 2, "must keep lr as self.lr"),
    ],
)
def test_a_mistake_in_the_users_file_gets_one_line(flag, source, status, message, capfd):
    Path("own.py").write_text(source)
    command = RUN.split()
    command[command.index(flag) + 1] = "own.py:It"
    assert invoke([*command, "--json"]) == status
    last = capfd.readouterr().err.splitlines()[-1]
    assert last.startswith("lagrad: ")
    assert message in last


def test_fields_for_a_ready_object_are_refused_and_not_ignored():
    Path("own.py").write_text("from lagrad import algos\nrule = algos.DelayedSGD(lr=0.5)")
    with pytest.raises(BadInput, match="takes no fields"):
        lagrad.run("echo", "own.py:rule:lr=0.1", "path", steps=1, backend="inline")


def test_the_arguments_of_a_hand_written_init_survive_a_resume():
    Path("own.py").write_text(PLAIN)
    lagrad.run("echo:dim=1", "own.py:It:lr=0.125", "path", steps=2, backend="inline", out="a")
    with pytest.raises(BadInput, match=r"lr=0\.125"):
        lagrad.resume("a", algorithm="own.py:It:lr=0.25", steps=4)
    lagrad.resume("a", steps=4)
    assert load_file("a/model.safetensors")["x"].tolist() == [1 - 4 * 0.125]


def test_a_gradient_that_writes_to_x_through_numpy_is_refused():
    def grad(x, rng):
        values = x.numpy()
        values *= 2
        return values

    problem = problems.Function([1.0], grad=grad)
    with pytest.raises(BadInput, match="grad changed x in place"):
        lagrad.run(problem, "minibatch-sgd:lr=0.1", "layer:machines=3", steps=2, backend="inline")


def test_numpy_numbers_count_as_numbers():
    two, six = np.array([2, 6])
    assert repr(schedulers.Delay(np.array([2, 6]))) == repr(schedulers.Delay([2, 6]))
    assert repr(schedulers.Intermittent(two, k=[two, six])) == repr(schedulers.Intermittent(2, k=[2, 6]))
    options = {"steps": six, "workers": two, "seed": two, "max_seconds": np.float32(9)}
    result = lagrad.run("echo", "delayed-sgd", schedulers.Delay(two), backend="inline", out="a", **options)
    assert (result.summary["depth"], lagrad.Record("a").settings.steps) == (3, 6)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_an_algorithm_with_numpy_settings_resumes_to_the_bits_of_plain_ones(case):
    plain = {name: value for name, value in vars(case.algorithm).items() if type(value) in (int, float)}
    algorithm = replace(case.algorithm, **{name: np.array(value)[()] for name, value in plain.items()})
    options = {"steps": case.steps, "backend": "inline"}
    digest = lagrad.run(case.problem(), case.algorithm, case.scheduler, **options).summary["digest"]
    lagrad.run(case.problem(), algorithm, case.scheduler, out="a", **options)
    assert lagrad.resume("a", case.problem(), case.algorithm).summary["digest"] == digest


def test_problems_and_injections_take_numpy_numbers():
    four, million = np.array([4, 10**6])
    assert problems.pair_chain(million).constants == problems.pair_chain(10**6).constants
    assert problems.toy(delta=np.array([1.0, 2.0]), zeta=np.zeros(2)).parts == 2
    problem = problems.Supervised(torch.nn.Linear(1, 1), torch.nn.MSELoss(), (torch.ones(9, 1),) * 2, four)
    slow = lagrad.inject.Slow(machine=four, ms=np.float32(1000))
    pieces = problems.Sharded(problems.split(problem, four + 1)), "minibatch-sgd:lr=0.1", "layer:machines=5"
    result = lagrad.run(*pieces, steps=2, backend="inline", inject=[slow], out="a")
    assert result.summary["seconds"] == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algorithm": algos.DelayedSGD}, r"call it, as in DelayedSGD\(...\)"),
        ({"problem": problems.digits}, r"call it, as in digits\(...\)"),
        ({"problem": torch.nn.Sequential(torch.nn.ReLU())}, "instance of Problem, not Sequential"),
        ({"problem": replace(problems.mlp(), constants={"L": 1})}, "a problems.Constants"),
        (
            {"algorithm": "wait-and-collect", "problem": "spectrum:noise=1", "steps": None, "max_calls": 9},
            "needs steps",
        ),
        ({"steps": torch.ones(99, 99)}, "steps must be a whole number"),
        ({"out": True}, "out must be the path of a folder"),
    ],
)
def test_a_wrong_argument_gets_one_line(change, message):
    given = {"problem": "echo", "algorithm": "delayed-sgd", "scheduler": "path", "steps": 1}
    with pytest.raises(BadInput, match=message) as caught:
        lagrad.run(**given | change)
    assert "\n" not in str(caught.value)


def test_constants_as_a_dict_are_refused_by_name():
    with pytest.raises(BadInput, match=r"a problems\.Constants"):
        problems.Function([1], grad=min, optimum=0, constants={"L": 1})


def test_a_rule_that_leaves_the_ball_is_not_compared_with_the_bound():
    Path("own.py").write_text(f"{RULE} def tell(self, state, result): state.x -= result.grad")
    summary = lagrad.run("max-chain:depth=10", "own.py:It", "path", steps=9, backend="inline").summary
    assert summary["lower_bound"] is None
    assert "ball of radius 1" in summary["warnings"][-1]


@pytest.mark.parametrize(("lr", "warned"), [(0.01, False), (1, True)])
def test_a_run_with_no_curve_still_warns_of_a_blow_up(lr, warned):
    result = lagrad.run(noisy(), algos.DelayedSGD(lr), "delay:tau=16", steps=99, backend="inline")
    assert (len(result.metrics), bool(result.summary["warnings"])) == (1, warned)


def test_a_changed_step_size_is_not_blamed_on_a_longer_run():
    lagrad.run("echo", "delayed-sgd:lr=0.1", "path", steps=2, backend="inline", out="a")
    with pytest.raises(BadInput, match="a different run: algorithm differs"):
        lagrad.resume("a", algorithm="delayed-sgd:lr=0.2", steps=4)


def test_report_says_what_it_takes_and_makes(capfd):
    assert invoke(RUN.replace("--out a", "--out many/a").split()) == 0
    assert invoke(["report", "many"]) == invoke(["report", "many/a", "--out", "figure.pdf"]) == 2
    assert re.search("such as many/a\n.*name it figure.html", capfd.readouterr().err)


def one_line(capfd):
    [line] = capfd.readouterr().err.splitlines()
    assert len(line) < 600
    return line


@pytest.mark.parametrize("goal", [{"target_loss": 0.1}, {"target_accuracy": 0.5}, {"callback": bool}])
def test_a_goal_that_is_never_evaluated_needs_another_ending(goal):
    pieces, options = ("echo", "delayed-sgd", "path"), {"eval_every": 0, "backend": "inline"}
    with pytest.raises(BadInput, match=f"{next(iter(goal))} .*eval_every=0"):
        lagrad.run(*pieces, **goal, **options)
    assert lagrad.run(*pieces, steps=2, target_loss=0.1, **options).summary["steps"] == 2


@pytest.mark.parametrize("name", NAMES)
def test_every_option_refuses_a_wrong_type(name):
    deep = []
    for _ in range(3000):
        deep = [deep]
    for value in ({"a": 1}, deep, 1j, 10**400):
        with pytest.raises(BadInput, match=name) as caught:
            lagrad.run("echo", "delayed-sgd", "path", **{"steps": 1, "backend": "inline", name: value})
        assert len(str(caught.value)) < 300


def test_devices_may_be_torchs_own():
    cpu = torch.device("cpu")
    options = {"device": cpu, "coordinator_device": cpu, "backend": "inline", "out": "a"}
    assert lagrad.run("echo", "delayed-sgd", "path", steps=1, **options).summary["steps"] == 1


@pytest.mark.parametrize("command", ["run", "sweep"])
@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("listen = 5555", "listen"),
        ("name = 5", "name"),
        ("progress = 'no'", "progress"),
        ("coordinator_device = 0", "coordinator_device"),
        ("on_lost_data = [1]", "on_lost_data"),
        ("target_loss = true", "target_loss"),
        ("target_loss = " + "9" * 400, "target_loss"),
        ("max_seconds = 2024-01-31", "max_seconds"),
        ('out = "a\\u0000"', "out"),
        ("workers = " + "9" * 5000, "TOML"),
        ("inject = " + "[" * 3000 + "]" * 3000, "TOML"),
        ("target_gap" + ".a" * 1500 + " = 1", "target_gap"),
    ],
    ids=range(12),
)
def test_a_setting_of_the_wrong_type_in_a_file_gets_one_line(command, line, word, capfd):
    method = "[arms.a]\n" * (command == "sweep") + "algo = 'delayed-sgd'\nschedule = 'path'"
    Path("a.toml").write_text(f"problem = 'echo'\nsteps = 1\n{line}\n{method}")
    assert invoke([command, "a.toml"]) == 2
    assert word in one_line(capfd)


def test_endless_brackets_in_a_spec_get_one_short_line(capfd):
    assert invoke(RUN.replace("path", "delay:tau=" + "[" * 3000 + "]" * 3000).split()) == 2
    assert "cannot use tau=[[" in one_line(capfd)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "out of memory"),
        (OSError(errno.ENOMEM, "no"), "out of memory"),
        (OSError(errno.EIO, "Input/output error", "a\nb"), r"a\nb: Input/output error"),
    ],
)
def test_a_failure_of_the_system_gets_one_line(error, message, monkeypatch, capfd):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(lagrad, "run", fail, raising=False)
    assert invoke(RUN.split()) == 1
    assert message in one_line(capfd)


@pytest.mark.parametrize("method", ["start(self, state)", "work(self, oracle, task)"])
def test_an_allocation_that_torch_cannot_make_gets_one_line(method, capfd):
    Path("own.py").write_text(f"import torch\n{PLAIN}    def {method}: torch.empty(2**60)")
    assert invoke(RUN.replace("delayed-sgd", "own.py:It").split()) == 1
    assert "out of memory" in one_line(capfd)


CODES, SPELLED = "\x1b[2J\x9b\u202e", r"\x1b[2J\x9b\u202e"


def test_escape_codes_stay_text_in_errors_and_warnings(caplog):
    Path("a.csv").write_text(f"{CODES}größe,kind\n,cat\n1,dog\n")
    with pytest.raises(BadInput) as caught:
        problems.read_table("a.csv")
    problems.read_table("a.csv", "kind")
    assert f"{SPELLED}größe" in str(caught.value)
    assert f"{SPELLED}größe is missing" in caplog.text
    assert str(lagrad.RunFailed(f"a\n{CODES}")) == f"a\n{SPELLED}"


def test_escape_codes_stay_text_in_all_that_commands_print(capfd):
    arm = f"[arms.{json.dumps(CODES)}]\nalgo = 'delayed-sgd'\nschedule = 'path'"
    Path("a.toml").write_text(f"problem = 'echo'\nsteps = 1\nseeds = 1\n{arm}")
    for command in (
        [*RUN.split()[:-1], CODES, "--name", CODES, "--progress"],
        ["sweep", "a.toml", "--out", f"b{CODES}"],
        ["audit", f"c{CODES}"],
        ["run", f"--{CODES}"],
    ):
        invoke(command)
        printed = "".join(capfd.readouterr())
        assert SPELLED in printed
        assert not {"\x9b", "\u202e"} & set(printed)
