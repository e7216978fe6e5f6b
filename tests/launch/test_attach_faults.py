"""An attached run that is interrupted, held up or left by one of its ranks."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import lagrad
from lagrad import BadInput, Diverged, Record, RunFailed
from lagrad.algos import DiLoCo, FedBuff, LocalSGD
from lagrad.schedulers import Async, Intermittent
from tests.launch.loops import assert_same, averaged, events, network, sgd, step, together, until, walked

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ROUNDS = LocalSGD(), Intermittent(2, 2)
ALONE = LocalSGD(), Intermittent(1, 2)


def train(algorithm, scheduler, length, *, at=None, **options):
    """`at` maps the number of a step to what happens just before it."""
    model = network()
    optimizer = sgd(model)
    with lagrad.attach(model, optimizer, algorithm, scheduler, **options) as job:
        for number in range(job.steps, length):
            (at or {}).get(number, lambda model: None)(model)
            step(model, optimizer, job.rank, number)
    return model


def crash(_):
    raise KeyError("no such batch")


def after_rounds(*present):
    """Local SGD with k = 2, given the ranks that take part in each round."""
    model = network()
    for round_, ranks in enumerate(present):
        model = averaged([walked(model, i, [2 * round_, 2 * round_ + 1]) for i in ranks], [1] * len(ranks))
    return model


def scheduled(scheduler, crash_at=None, device="cpu", **options):
    model = network(norm=True).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20)
    state = {"schedule": schedule, "scaler": torch.amp.GradScaler(device)}
    with lagrad.attach(model, optimizer, DiLoCo(), scheduler, state=state, **options) as job:
        first = job.steps
        for number in range(first, 20):
            if number == crash_at:
                raise KeyError
            if number == 3:
                job.checkpoint()
            step(model, optimizer, job.rank, number)
            schedule.step()
    return model, first


def check_resume(folder, overlap, ending, device="cpu"):
    compress = "top-k:fraction=0.5" if overlap else None
    loop = partial(scheduled, Intermittent(2, 2, overlap=overlap), compress=compress, device=device)
    [(unbroken, _), _] = together(folder / "unbroken", loop, loop)
    together(folder / "run", partial(loop, **ending), loop, failures=True)
    with pytest.raises(BadInput, match="holds another run"):
        together(folder / "run", loop, loop)
    for model, first in together(folder / "run", partial(loop, resume=True), loop):
        assert 4 <= first <= 12
        assert_same(model, unbroken, 0)
    assert Record(folder / "run").summary["calls"]["f"] == 40


@pytest.mark.parametrize("ending", [{"crash_at": 15}, {"steps": 6}])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_resumed_run_ends_with_the_bits_of_an_unbroken_one(tmp_path, overlap, ending):
    check_resume(tmp_path, overlap, ending)


@cuda
def test_resume_on_cuda(tmp_path):
    check_resume(tmp_path, True, {"crash_at": 15}, "cuda")


def test_a_free_run_resumes_with_no_step_lost_or_repeated(tmp_path):
    loop = partial(train, FedBuff(), Async(2, k=2), 12, resume=True)
    together(tmp_path, partial(loop, steps=5), loop)
    assert Record(tmp_path).summary["calls"]["f"] == 10
    together(tmp_path, loop, loop)
    assert Record(tmp_path).summary["calls"]["f"] == 24


def test_a_resume_needs_the_objects_that_were_saved(tmp_path):
    alone = partial(train, LocalSGD(), Intermittent(1, 2), 4, out=tmp_path, resume=True)
    alone()
    with pytest.raises(BadInput, match=r"holds \['optimizer'\], not \['optimizer', 'scaler'\]"):
        alone(state={"scaler": torch.amp.GradScaler("cpu")})


def test_a_validation_longer_than_the_liveness_timeout_loses_nobody(tmp_path):
    loop = partial(train, *ROUNDS, 4, liveness_timeout=1)
    pause = lambda _: time.sleep(2)  # noqa: E731
    for model in together(tmp_path, partial(loop, at={1: pause}), partial(loop, at={2: pause})):
        assert_same(model, after_rounds([0, 1], [0, 1]))
    assert events(tmp_path, "lost") == []


def test_the_others_go_on_after_an_exception_in_one_rank(tmp_path):
    loop = partial(train, *ROUNDS, 6)
    model, error = together(tmp_path, loop, partial(loop, at={3: crash}), failures=True)
    assert isinstance(error, KeyError)
    assert_same(model, after_rounds([0, 1], [0], [0]))
    assert [event["cause"] for event in events(tmp_path, "lost")] == ["it raised KeyError: 'no such batch'"]
    assert Record(tmp_path).summary["faults"]["lost_tasks"] == 1


@pytest.mark.parametrize(("culprit", "options"), [(0, {}), (1, {"on_lost_data": "fail"})])
def test_an_exception_that_ends_the_run_is_named_on_every_rank(tmp_path, culprit, options):
    loops = [partial(train, *ROUNDS, 6, at={3: crash} if i == culprit else {}, **options) for i in range(2)]
    errors = together(tmp_path, *loops, failures=True)
    assert isinstance(errors[culprit], KeyError)
    with pytest.raises(RunFailed, match=f"lost rank {culprit} .* KeyError: 'no such batch'"):
        raise errors[1 - culprit]
    assert not [thread for thread in threading.enumerate() if thread.name == "lagrad-coordinator"]


def test_a_rank_that_turns_nan_ends_the_run(tmp_path):
    loop, spoil = partial(train, *ROUNDS, 6), lambda model: model[0].bias.detach().fill_(torch.nan)
    errors = together(tmp_path, loop, partial(loop, at={3: spoil}), failures=True)
    assert isinstance(errors[0], Diverged)
    assert "step 1, machine 1" in str(errors[1])
    assert_same(errors[0].result.model, after_rounds([0, 1]))


def test_a_stuck_rank_is_given_up_after_task_timeout(tmp_path):
    loop = partial(train, *ROUNDS, 4, task_timeout=2)
    stuck = partial(loop, at={2: lambda _: until(lambda: events(tmp_path, "lost"))})
    model, error = together(tmp_path, loop, stuck, failures=True)
    assert_same(model, after_rounds([0, 1], [0]))
    assert "one round took more than task_timeout (2 s)" in str(error)


def test_a_lost_rank_can_join_again(tmp_path):
    def restarted(**options):
        with pytest.raises(KeyError):
            train(*ROUNDS, 6, at={3: crash}, **options)
        return train(*ROUNDS, 2, **options)

    patient = partial(train, *ROUNDS, 6, at={2: lambda _: until(lambda: events(tmp_path, "joined")[2:])})
    first, second = together(tmp_path, patient, restarted)
    before = after_rounds([0, 1], [0])
    assert_same(first, averaged([walked(before, 0, [4, 5]), walked(before, 1, [0, 1])], [1, 1]))
    assert_same(second, first, 0)


def test_a_process_beyond_the_last_rank_is_sent_away(tmp_path):
    def surplus(connect, rank):
        until(lambda: events(tmp_path, "joined")[1:])
        return train(*ROUNDS, 2, connect=connect)

    patient = partial(train, *ROUNDS, 2, at={0: lambda _: until(lambda: events(tmp_path, "joined")[2:])})
    model, _, error = together(tmp_path, patient, patient, surplus, failures=True)
    assert_same(model, after_rounds([0, 1]))
    assert "already has its 2 ranks" in str(error)


def test_a_rank_with_other_settings_is_refused_and_then_missed(tmp_path):
    first, other = (
        partial(train, *ROUNDS, 2, wait_timeout=3),
        partial(train, LocalSGD(), Intermittent(2, 3), 2),
    )
    missed, refused = together(tmp_path, first, other, failures=True)
    assert "rank 1 did not join" in str(missed)
    assert "schedule differs" in str(refused)


def test_unfreezing_inside_the_block_is_refused():
    model = network()
    optimizer = sgd(model)
    model[0].requires_grad_(False)
    with (
        pytest.raises(BadInput, match="trainable parameters changed"),
        lagrad.attach(model, optimizer, LocalSGD(), Intermittent(1, 1)),
    ):
        step(model.requires_grad_(True), optimizer, 0, 0)


def test_a_loop_that_swallows_the_end_of_the_run_still_hears_of_it(tmp_path):
    def careless(**options):
        model = network()
        optimizer = sgd(model)
        with lagrad.attach(model, optimizer, *ROUNDS, **options):
            for number in range(100):
                with suppress(Exception):
                    step(model, optimizer, 1, number)

    _, error = together(tmp_path, partial(train, *ROUNDS, 6, at={3: crash}), careless, failures=True)
    assert "lost rank 0" in str(error)


DOOMED = """
import os, signal, time
from tests.launch.test_attach_faults import ROUNDS, train

def die(model):
    if os.fork() == 0:  # as a DataLoader's worker does, it holds the connection open
        time.sleep(200)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)

train(*ROUNDS, 6, at={3: die})
"""


def test_the_others_go_on_after_a_killed_rank_whose_child_holds_its_socket(tmp_path, request):
    def doomed(connect, rank):
        environment = os.environ | {"LAGRAD_CONNECT": connect, "LAGRAD_RANK": str(rank)}
        command = [sys.executable, "-c", DOOMED]
        process = subprocess.Popen(command, env=environment, cwd=request.config.rootpath, process_group=0)
        request.addfinalizer(lambda: os.killpg(process.pid, signal.SIGKILL))
        return process.wait()

    model, status = together(tmp_path, partial(train, *ROUNDS, 6, liveness_timeout=2), doomed)
    assert status == -signal.SIGKILL
    assert_same(model, after_rounds([0, 1], [0], [0]))
    assert Record(tmp_path).summary["faults"]["lost_workers"] == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_checkpoint_from_which_no_step_is_lost(tmp_path, number):
    alone = partial(train, LocalSGD(), Intermittent(1, 4), 9, out=tmp_path, resume=True)
    before = signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    try:
        with pytest.raises(lagrad.Interrupted, match=f"{number.name} at step 6"):
            alone(at={6: lambda _: signal.raise_signal(number)})
        assert Record(tmp_path).summary["stopped"] == "signal"
        heard = []
        signal.signal(number, lambda *_: heard.append(number))
        model = alone(at={5: crash, 7: lambda _: signal.raise_signal(number)})
    finally:
        signal.signal(number, before)
    assert heard == [number]
    assert_same(model, walked(network(), 0, range(9)))


def test_a_rank_that_is_in_no_checkpoint_is_named_when_it_is_lost_and_when_it_begins_again(tmp_path):
    loop = partial(train, *ROUNDS, 6, resume=True)
    together(tmp_path, loop, partial(loop, at={3: crash}), failures=True)
    assert "rank 1 was lost in step 2" in Record(tmp_path).summary["warnings"][0]
    together(tmp_path, loop, loop)
    assert [event["worker"] for event in events(tmp_path, "begins_again")] == [1]


def test_training_by_another_optimizer_is_refused_and_not_thrown_away():
    model = network()
    with pytest.raises(BadInput, match="took no step"), lagrad.attach(model, sgd(model), *ALONE):
        step(model, sgd(model), 0, 0)
    assert_same(model, walked(network(), 0, [0]))


@pytest.mark.parametrize("first_length", [8, 10])
def test_a_lone_rank_with_overlap_counts_each_step_once_across_a_resume(tmp_path, first_length):
    alone = partial(train, LocalSGD(), Intermittent(1, 4, overlap=True), out=tmp_path, resume=True)
    alone(first_length)
    assert_same(alone(16), walked(network(), 0, range(16)))


def test_attach_without_with_is_refused_at_the_first_step():
    model = network()
    optimizer = sgd(model)
    lagrad.attach(model, optimizer, *ALONE)
    with pytest.raises(BadInput, match=r"with lagrad\.attach"):
        step(model, optimizer, 0, 0)
    step(model, optimizer, 0, 0)
    assert_same(model, walked(network(), 0, [0]))

    for _ in range(2):  # a mistake that is put right before any step costs nothing
        lagrad.attach(model, optimizer, *ALONE)
    with lagrad.attach(model, optimizer, *ALONE):
        step(model, optimizer, 0, 1)
    assert_same(model, walked(network(), 0, [0, 1]))


@pytest.mark.parametrize("state", [None, {"scaler": torch.amp.GradScaler("cpu")}])
def test_a_schedule_that_a_resume_would_lose_is_refused_at_the_start(tmp_path, state):
    model = network()
    optimizer = sgd(model)
    torch.optim.lr_scheduler.StepLR(optimizer, 2)
    attached = partial(lagrad.attach, model, optimizer, *ALONE, state=state, out=tmp_path / "run")
    with pytest.raises(BadInput, match="step-size schedule"), attached():
        pass
    assert not (tmp_path / "run").exists()
    with attached(checkpoint_seconds=0) as job:
        step(model, optimizer, 0, 0)
    assert job.summary["calls"]["f"] == 1


@pytest.mark.parametrize("kind", ["wrapped", "own", "made in the block"])
def test_other_ways_to_keep_a_schedule_resume_as_one_run(tmp_path, kind):
    def loop(length, **options):
        model = network()
        optimizer, state = sgd(model), {}
        make = partial(torch.optim.lr_scheduler.LambdaLR, optimizer, lambda number: 1 / (1 + number))
        if kind == "wrapped":
            schedule = make()
            state["trainer"] = SimpleNamespace(
                state_dict=lambda: {"inner": schedule.state_dict()},
                load_state_dict=lambda saved: schedule.load_state_dict(saved["inner"]),
            )
        elif kind == "own":
            schedule = make()
            state["own"] = SimpleNamespace(
                optimizer=optimizer,
                state_dict=lambda: {"at": schedule.last_epoch},
                load_state_dict=lambda saved: setattr(schedule, "last_epoch", saved["at"]),
            )
        with lagrad.attach(model, optimizer, *ALONE, state=state, **options) as job:
            if not state:
                schedule = make(last_epoch=job.steps - 1)
            for number in range(job.steps, length):
                step(model, optimizer, 0, number)
                schedule.step()
        return model

    loop(4, out=tmp_path)
    assert_same(loop(8, out=tmp_path, resume=True), loop(8))


def test_an_error_after_a_signal_is_kept_as_the_cause_of_the_interruption(tmp_path):
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with pytest.raises(lagrad.Interrupted) as caught:
            train(*ALONE, 9, out=tmp_path, at={3: lambda _: crash(signal.raise_signal(signal.SIGTERM))})
    finally:
        signal.signal(signal.SIGTERM, before)
    assert isinstance(caught.value.__cause__, KeyError)
    assert Record(tmp_path).summary["calls"]["f"] == 3


def test_a_plateau_schedule_is_saved_without_being_named(tmp_path):
    def step_size(length, **options):
        optimizer = sgd(model := network())
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=5)
        with lagrad.attach(model, optimizer, *ALONE, **options) as job:
            for number in range(job.steps, length):
                step(model, optimizer, 0, number)
                plateau.step(1.0)
        return optimizer.param_groups[0]["lr"]

    assert step_size(4, out=tmp_path) == 0.05
    assert step_size(8, out=tmp_path, resume=True) == step_size(8) == pytest.approx(0.005)
