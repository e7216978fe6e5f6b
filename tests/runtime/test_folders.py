"""A resume never spoils a run folder, and a folder works wherever files do."""

import errno
import fcntl
import os
import signal
import stat
import threading

import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file
from torch import nn

import lagrad
from lagrad import algos, problems
from lagrad.launch.cli import invoke
from lagrad.runtime import storage
from lagrad.runtime.capture import opened
from lagrad.runtime.journal import Folder
from lagrad.workers.tree import pack, unpack
from tests.support import noisy

SGD = algos.DelayedSGD(lr=0.05)


def run(folder, schedule="delay:tau=3", problem=None, **options):
    options = {"steps": 40, "backend": "inline", "inject": ["exponential:ms=1"]} | options
    return lagrad.run(problem or noisy(), SGD, schedule, out=folder, **options)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def network():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2)), torch.randn(16, 3)
    return problems.Supervised(model, nn.functional.cross_entropy, (inputs, (inputs[:, 0] > 0).long()), 8)


@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        ("delay:tau=3", {}),
        ("delay:tau=3", {"checkpoint_seconds": 0}),
        ("async:machines=3", {"max_seconds": 0.01}),
        ("async:machines=3", {"callback": lambda row: row["step"] == 10, "eval_every": 5}),
    ],
    ids=["steps", "no checkpoint", "seconds", "callback"],
)
def test_a_run_that_has_finished_is_returned_as_it_is(tmp_path, schedule, options):
    first, before = run(tmp_path, schedule, network(), **options), files(tmp_path)
    forgetful = options | ({"callback": lambda row: False} if "callback" in options else {})
    for again in (
        lagrad.resume(tmp_path, network()),
        run(tmp_path, schedule, network(), resume=True, **forgetful),
    ):
        assert (again.summary, again.metrics) == (first.summary, first.metrics)
        assert torch.equal(again.x, first.x)
        torch.testing.assert_close(again.weights(), first.weights(), rtol=0, atol=0)
    assert files(tmp_path) == before


def test_a_new_ending_takes_the_place_of_the_callback(tmp_path):
    run(tmp_path, callback=lambda row: row["step"] == 10, eval_every=5)
    assert lagrad.resume(tmp_path, noisy(), callback=lambda row: row["step"] == 20).summary["steps"] == 20
    assert lagrad.resume(tmp_path, noisy(), steps=40).summary["digest"] == run(None).summary["digest"]


def damage_last_checkpoint(folder):
    Folder.checkpoints(folder)[0].write_bytes(b"")


def edit_model(folder):
    safetensors.torch.save_file({"x": torch.ones(33)}, folder / "model.safetensors")


def kill_in_mid_line(folder):
    (folder / "summary.json").unlink()
    with (folder / "events.jsonl").open("a") as events:
        events.write('{"event": "joi')
    damage_last_checkpoint(folder)


def remove_checkpoints(folder):
    for path in Folder.checkpoints(folder):
        path.unlink()


@pytest.mark.parametrize(
    ("prepare", "changes", "message"),
    [
        (remove_checkpoints, {"steps": 10}, "no whole checkpoint"),
        (remove_checkpoints, {"steps": 90}, "no whole checkpoint"),
        (damage_last_checkpoint, {"steps": 30}, "already made 40 steps"),
        (damage_last_checkpoint, {"max_calls": 30}, "already made 40 calls"),
        (edit_model, {}, "does not have the recorded digest"),
        (None, {"steps": 90, "target_accuracy": 0.9}, "reports no accuracy"),
        (kill_in_mid_line, {"target_accuracy": 0.9}, "reports no accuracy"),
        (None, {"steps": 90, "backend": "process", "problem": noisy(hook=threading.Lock().locked)}, "sent"),
    ],
)
def test_a_refused_resume_changes_no_byte(tmp_path, prepare, changes, message):
    run(tmp_path, steps=20)
    lagrad.resume(tmp_path, noisy(), steps=40)
    if prepare:
        prepare(tmp_path)
    before = files(tmp_path)
    with pytest.raises(lagrad.BadInput, match=message):
        lagrad.resume(tmp_path, **{"problem": noisy()} | changes)
    assert files(tmp_path) == before


def test_a_refused_new_run_leaves_its_folder_free(tmp_path):
    with pytest.raises(lagrad.BadInput, match="reports no accuracy"):
        run(tmp_path, target_accuracy=0.9)
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_does_not_grow_with_the_evaluations_and_a_resume_has_them_all(tmp_path):
    short = run(tmp_path, eval_every=1, steps=100)
    longer = lagrad.resume(tmp_path, noisy(), steps=900)
    late, early = (path.stat().st_size for path in Folder.checkpoints(tmp_path))
    assert late < 1.1 * early
    assert longer.metrics[:100] == short.metrics[:100]
    assert longer.metrics == lagrad.Record(tmp_path).metrics()
    assert [row["step"] for row in longer.metrics] == list(range(901))


def test_a_tree_of_any_length_stays_out_of_the_header(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "HEADER_TREE_BYTES", 1000)
    storage.save(tmp_path / "file", pack({"history": list(range(1000)), "x": torch.ones(2)}))
    assert int.from_bytes((tmp_path / "file").read_bytes()[:8], "little") < 1000
    tree = unpack(storage.load(tmp_path / "file"))
    assert (tree["history"], tree["x"].tolist()) == (list(range(1000)), [1, 1])


def test_a_child_that_was_forked_during_a_run_does_not_keep_its_folder_locked(tmp_path):
    def duplicate(row):  # as a fork does
        held = (
            n
            for n in os.listdir("/proc/self/fd")
            if os.path.realpath(f"/proc/self/fd/{n}").endswith("events.jsonl")
        )
        inherited.extend(os.dup(int(number)) for number in list(held))

    inherited = []
    try:
        run(tmp_path, callback=duplicate, eval_every=0)
        assert inherited
        assert lagrad.resume(tmp_path, noisy(), steps=50).summary["steps"] == 50
    finally:
        for descriptor in inherited:
            os.close(descriptor)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL])
def test_a_file_system_without_locks_syncs_or_modes_holds_runs_and_sweeps(tmp_path, monkeypatch, code):
    def unsupported(*_, **__):
        raise OSError(code, os.strerror(code))

    for module, name in (fcntl, "flock"), (fcntl, "lockf"), (os, "fsync"), (os, "chmod"):
        monkeypatch.setattr(module, name, unsupported)
    run(tmp_path / "run", steps=20)
    assert lagrad.resume(tmp_path / "run", noisy(), steps=40).summary["digest"] == run(None).summary["digest"]
    if code == errno.ENOSYS:
        found = lagrad.sweep(
            noisy(), {"a": lagrad.Arm(SGD, "path")}, steps=3, seeds=1, jobs=1, out=tmp_path / "all"
        )
        assert found.runs["calls"].tolist() == [3]


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_every_file_follows_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        run(tmp_path)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in files(tmp_path)} == {0o666 & ~umask}


ECHO = "--problem echo --algo delayed-sgd --schedule path --steps 3 --backend inline"


@pytest.mark.parametrize("command", [f"run {ECHO} --out", f"run {ECHO} --resume --out", "resume", "audit"])
def test_a_name_that_is_too_long_gets_one_line(tmp_path, capfd, command):
    assert invoke([*command.split(), str(tmp_path / ("n" * 300))]) == 2
    [line] = capfd.readouterr().err.splitlines()
    assert "too long" in line


def test_a_disk_that_is_full_from_the_start_gets_one_line(tmp_path, capfd, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(safetensors.torch, "save_file", no_space)
    assert invoke(["run", *ECHO.split(), "--out", str(tmp_path)]) == 2
    [line] = capfd.readouterr().err.splitlines()
    assert "No space left" in line
    assert not list(tmp_path.iterdir())


def test_a_signal_during_the_last_checkpoint_gives_its_status_and_loses_nothing(tmp_path, monkeypatch):
    def interrupted(path, packed):
        if path.parent.name == "checkpoints":
            signal.raise_signal(signal.SIGINT)
        save(path, packed)

    save = storage.save
    monkeypatch.setattr(storage, "save", interrupted)
    assert invoke(["run", *ECHO.split(), "--out", str(tmp_path)]) == 130
    assert len(Folder.checkpoints(tmp_path)) == 1
    assert torch.equal(lagrad.resume(tmp_path).x, load_file(tmp_path / "model.safetensors")["x"])


def test_state_that_was_saved_on_the_cpu_goes_to_the_device_of_the_resumed_run(tmp_path):
    meta, algorithm = torch.device("meta"), "diloco:lr=0.01"
    lagrad.run(
        noisy(),
        algorithm,
        "intermittent:machines=2,k=2,overlap=true",
        steps=4,
        backend="inline",
        out=tmp_path,
    )
    tree = opened(storage.load(Folder.checkpoints(tmp_path)[0]), meta)
    assert (tree["state"]["x"].device, tree["state"]["velocity"].device) == (meta, meta)
    for memory in tree["memories"].values():
        assert all(tensor.is_cpu for tensor in memory.tensors.values())  # it has yet to travel
        state = unpack(memory, meta)
        moments = state["optimizer"]["optimizer"]["state"][0].values()
        assert {tensor.device for tensor in (state["delta"], *moments)} == {meta}
    assert len(tree["memories"]) == 2


def test_what_a_run_on_a_device_kept_on_the_cpu_stays_there():
    meta = torch.device("meta")
    generator = torch.Generator().get_state()
    for x, moves in (torch.ones(1), True), (torch.ones(1, device=meta), False):
        state = {"x": x, "other": torch.ones(1), "generator": generator}
        tree = {"state": state, "memories": {}, "unreleased": {}}
        packed = pack(tree, lambda tensor: torch.zeros_like(tensor, device="cpu"))
        found = opened(packed, meta)["state"]
        assert (found["x"].is_meta, found["other"].is_meta, found["generator"].is_meta) == (
            True,
            moves,
            False,
        )


def test_a_replay_that_differs_says_by_how_much(tmp_path, caplog):
    def slope(value):
        return problems.Function([0.0] * 4, grad=lambda x, rng: torch.full_like(x, value))

    first = run(tmp_path / "run", problem=slope(1)).summary
    same = lagrad.replay(tmp_path / "run", slope(1)).summary
    assert (same["replay"], same["warnings"]) == ({"recorded_digest": first["digest"], "distance": 0}, [])
    other = lagrad.replay(tmp_path / "run", slope(1.25), out=tmp_path / "other", accept_changes=True).summary
    assert other["replay"]["distance"] == pytest.approx(2 * 40 * 0.05 * 0.25, rel=1e-5)
    assert "at distance 1 from the recorded one, whose norm is 4" in caplog.text
    assert lagrad.Record(tmp_path / "other").summary["warnings"] == other["warnings"] != []
