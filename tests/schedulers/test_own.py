"""A scheduler of the user's own keeps the rules or is told which it broke, and then works like any other."""

from dataclasses import dataclass
from itertools import count

import pytest

import lagrad
from lagrad import algos, schedulers
from lagrad.runtime import loop
from lagrad.schedulers import Release, Slot, rules
from tests.support import noisy


@dataclass(frozen=True)
class Plain(algos.Algorithm):
    def tell(self, state, result):
        state.x.sub_(result.grad, alpha=0.1)


def made_of(events_of, barrier):
    @dataclass(frozen=True)
    class Mine(schedulers.Scheduler):
        machine_count = 2

        def program(self, seed, start, unreleased):
            for step in count(start):
                yield from events_of(step)

    Mine.barrier = barrier
    return Mine()


@pytest.mark.parametrize(
    ("events_of", "barrier", "rule"),
    [
        (lambda t: [Release(2 * t - 2), Slot(2 * t, 0)], False, "one by one"),
        (lambda t: [Release(t), Slot(t + 1, 0)], True, "from `start`"),
        (lambda t: [Slot(t % 3, 0), Release(t % 3)], True, "one by one"),
        (lambda t: [Slot(0, 0), Release(0)], True, "go on to the next step"),
        (lambda t: [Release(t - 1), Slot(t, 0), Slot(t, 1)], False, "barrier = True"),
        (lambda t: [Release(t - 1), Slot(t, 2)], False, "machines are 0 to 1"),
        (lambda t: [Release(t - 1), Slot(t, 0, k=0)], False, "k must be"),
        (lambda t: [(t, 0)], False, "only Slot and Release"),
        (lambda t: [Release(), Slot(t, 0)], False, "wait for ever"),
        (lambda t: [Slot(t, 0), Slot(t, 1), Release()], True, "must name its step"),
        (lambda t: [Release(t)], False, "grant the next step"),
        (lambda t: [Slot(t, 0), Release(t + 1)], False, "never releases step 0"),
    ],
)
def test_a_broken_rule_is_named(monkeypatch, events_of, barrier, rule):
    for module in rules, loop:
        monkeypatch.setattr(module, "MAX_MACHINES", 100)  # how long a program may go without progress
    with pytest.raises(lagrad.BadInput, match=rule):
        lagrad.run(noisy(), Plain(), made_of(events_of, barrier), steps=10, backend="inline")


@pytest.mark.parametrize(
    "scheduler",
    [
        schedulers.Path(),
        schedulers.Layer(2),
        schedulers.Delay([3, 1, 5]),
        schedulers.Intermittent(3, k=[1, 2, 3], overlap=True),
        schedulers.Helpers(2, 2, helpers=3),
        schedulers.Async(3, max_delay=2),
    ],
    ids=str,
)
def test_the_built_in_schedulers_keep_the_rules(scheduler):
    program, out, answer = rules.checked(scheduler.program(0, 4, []), scheduler, 4, []), [], None
    for _ in range(60):
        if isinstance(event := program.send(answer), Slot):
            out.append(last := event.step)
        else:
            answer = out[-1] if event.step is None else event.step
            out = [step for step in out if step != answer]
    assert last > 10


def test_a_program_that_ends_before_its_run_is_reported():
    class Short(schedulers.Path):
        def program(self, seed, start, unreleased):
            return [Slot(0, 0), Release(0), Slot(1, 0)]

    [warning] = lagrad.run(noisy(), Plain(), Short(), steps=10, backend="inline").summary["warnings"]
    assert "ended after 2 steps with 1 tasks unreleased" in warning


class Eager(schedulers.Async):
    pass


@pytest.mark.parametrize(
    "scheduler",
    [
        made_of(lambda t: [Release(t - 2), Slot(t, 0), Slot(t, 1, k=2)], barrier=True),
        made_of(lambda t: [Release(t - 3), Slot(t, t % 2)], barrier=False),
        Eager(3),
    ],
    ids=["barrier", "delay", "free"],
)
def test_one_that_is_passed_again_resumes_and_replays(tmp_path, scheduler):
    options = {"backend": "inline", "inject": ["exponential:ms=1"]}
    lagrad.run(noisy(), Plain(), scheduler, steps=7, out=tmp_path, **options)
    for again in lagrad.resume, lagrad.replay:
        with pytest.raises(lagrad.BadInput, match="scheduler was made in Python, so give it again"):
            again(tmp_path, noisy(), Plain())
    whole = lagrad.run(noisy(), Plain(), scheduler, steps=15, **options).summary
    resumed = lagrad.resume(tmp_path, noisy(), Plain(), scheduler, steps=15).summary
    replayed = lagrad.replay(tmp_path, noisy(), Plain(), scheduler=scheduler).summary
    for summary in resumed, replayed:
        assert (summary["digest"], summary["calls"], summary["updates"]) == (
            whole["digest"],
            whole["calls"],
            15,
        )
