"""Seconds to 96% on MNIST, beside a straggler and over a slow link."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lagrad import algos, schedulers
from lagrad.errors import RunFailed
from lagrad.launch.bench import peers
from lagrad.launch.bench.network import role, two_hosts
from lagrad.launch.bench.rows import LEAST_STEPS, Bench, Row, Side, Sides, Unavailable, rate_of, recorded
from lagrad.launch.bench.team import Place, Seat, Team
from lagrad.launch.bench.throughput import DDP, WORKERS
from lagrad.problems import Supervised
from lagrad.problems.public import SHA256, data_folder

MNIST = "mnist:batch_size=32"
GOAL = 0.96
CALLS_BETWEEN_LOOKS = 100
MOST_CALLS = 20_000

DELAYS = (0.01, 0.01, 0.01, 0.01, 0.1)
SLOW_MBIT = 100

# From the grids in docs/benchmarks.md, which ran on other seeds than the benchmark's.
STRAGGLER_LR, STRAGGLER_PEER_LR = 0.11, 0.4
SLOW_LINK_LR, SLOW_LINK_K, SLOW_LINK_PEER_LR = 0.15, 200, 0.25

_ESTIMATE = (
    "the peer's time is an estimate: its steps to the goal, run without the slow link, "
    "times a step timed with it (--full runs it all)"
)


def meets(goal: float, model: nn.Module, problem: Supervised) -> bool:
    """Whether the test accuracy is at least `goal`. It stops looking once there are too many errors."""
    inputs, labels = problem.test.tensors
    errors = 0
    with torch.no_grad():
        for rows, answers in zip(inputs.split(500), labels.split(500), strict=True):
            errors += int((model(rows).argmax(1) != answers).sum())
            if len(labels) - errors < goal * len(labels):
                return False
    return True


def peer_to_goal(seat: Seat, spec: str, lr: float, goal: float, **settings: Any) -> tuple[int, float]:
    """The steps and the seconds of DistributedDataParallel. Its clock stands while rank 0 evaluates."""
    peer, every, seconds = (
        peers.DataParallel(seat, spec, lr, **settings),
        CALLS_BETWEEN_LOOKS // seat.size,
        0.0,
    )
    for first in range(0, MOST_CALLS // seat.size, every):
        began = time.perf_counter()
        for number in range(first, first + every):
            peer.step(number)
        seconds += time.perf_counter() - began
        done = torch.tensor(int(not seat.rank and meets(goal, peer.model.module, peers.problem_of(spec))))
        dist.all_reduce(done)
        if done:
            return first + every, seconds
    raise RunFailed(f"{DDP} did not reach {goal:.0%} in {MOST_CALLS:,} calls")


def own_to_goal(spec: str, goal: float, *pieces: Any, **options: Any) -> float:
    """The seconds of a run with the goal as its target. Evaluation runs beside it, on the same cores."""
    problem = peers.problem_of(spec)
    with recorded(problem, *pieces, target_accuracy=goal, max_calls=MOST_CALLS, **options) as result:
        if not (reached := result.summary["reached"]):
            raise RunFailed(f"lagrad did not reach {goal:.0%} in {MOST_CALLS:,} calls")
        return float(reached["seconds"])


def _need_mnist() -> None:
    folder = data_folder()
    if not folder or not all((folder / name).is_file() for name in SHA256 if name.startswith("mnist/")):
        raise Unavailable("it needs MNIST's four files in $LAGRAD_DATA/mnist")


def _beside_straggler(seed: int) -> float:
    inject = [f"slow:machine={machine},ms={delay * 1e3}" for machine, delay in enumerate(DELAYS)]
    pieces = algos.RingmasterASGD(STRAGGLER_LR), schedulers.Async()
    options = {"workers": len(DELAYS), "inject": inject, "eval_every": CALLS_BETWEEN_LOOKS, "seed": seed}
    return own_to_goal(MNIST, GOAL, *pieces, **options)


def _over_slow_link(seat: Seat, address: str, seed: int) -> float:
    pieces = algos.LocalSGD(SLOW_LINK_LR), schedulers.Intermittent(2, SLOW_LINK_K)
    options = {"compress": "bf16", "eval_every": 1, "seed": seed, **role(seat, address, 1, 1)}
    return own_to_goal(MNIST, GOAL, *pieces, **options)


def _peer_over_slow_link(bench: Bench, slow: Team, seed: int) -> float:
    """Its steps do not depend on its speed, so unless `bench.full` they are counted where it runs fast."""
    to_goal = partial(peer_to_goal, seed=seed, halved=True)
    if bench.full:
        return slow.call(to_goal, MNIST, SLOW_LINK_PEER_LR, GOAL)[0][1]
    steps, _ = bench.team(WORKERS, peers.join_gloo).call(to_goal, MNIST, SLOW_LINK_PEER_LR, GOAL)[0]
    few = slow.call(partial(peers.data_parallel, halved=True), MNIST, SLOW_LINK_PEER_LR, LEAST_STEPS)
    return steps / rate_of(few[0].stamps)


def _seeded(measure: Callable[[int], float]) -> Side:
    """A side that measures with the seeds 0, 1, 2 and so on."""
    return map(measure, count()).__next__


@contextmanager
def _straggler(bench: Bench) -> Iterator[Sides]:
    _need_mnist()
    with Team([Place()] * len(DELAYS)) as team:

        def peer(seed: int) -> float:
            to_goal = partial(peer_to_goal, seed=seed, delays=DELAYS)
            return team.call(to_goal, MNIST, STRAGGLER_PEER_LR, GOAL)[0][1]

        team.call(peers.join_gloo)
        yield Sides(_seeded(_beside_straggler), _seeded(peer))


@contextmanager
def _slow_link(bench: Bench) -> Iterator[Sides]:
    _need_mnist()
    with two_hosts(SLOW_MBIT) as (team, address):
        yield Sides(
            _seeded(lambda seed: team.call(_over_slow_link, address, seed)[0]),
            _seeded(partial(_peer_over_slow_link, bench, team)),
            "" if bench.full else _ESTIMATE,
        )


ROWS = (
    Row("straggler", "accuracy", "MNIST to 96%, one straggler in five", "s", _straggler, 5, "time", DDP),
    Row("slow-link", "links", "MNIST to 96%, 100 Mbit/s link", "s", _slow_link, 10, "time", DDP),
)
