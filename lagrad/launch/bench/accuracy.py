"""Seconds to 96% on MNIST, beside a straggler and over a slow link. No clock counts evaluation."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lagrad import algos, schedulers
from lagrad.errors import RunFailed
from lagrad.launch.bench import peers
from lagrad.launch.bench.network import role, two_hosts
from lagrad.launch.bench.rows import LEAST_STEPS, Bench, Row, Side, Sides, Unavailable, rate_of, recorded
from lagrad.launch.bench.team import Place, Seat, Team
from lagrad.launch.bench.throughput import DDP, WORKERS
from lagrad.problems import Supervised
from lagrad.problems.public import SHA256, data_folder
from lagrad.problems.wrapper import Wrapper

MNIST = "mnist:batch_size=32"
GOAL = 0.96
CALLS_BETWEEN_LOOKS = 100
MOST_CALLS = 20_000

DELAYS = (0.01, 0.01, 0.01, 0.01, 0.1)
SLOW_MBIT = 100

# From the grids in docs/benchmarks.md, which ran on other seeds than the benchmark's.
STRAGGLER_LR, STRAGGLER_PEER_LR = 0.11, 0.4
SLOW_LINK_LR, SLOW_LINK_K, SLOW_LINK_PEER_LR = 0.15, 200, 0.25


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


class _Kept(Wrapper):
    """Keeps the points that it is asked to evaluate, so that evaluation takes no core from the run."""

    def __init__(self, target: Supervised) -> None:
        super().__init__(target)
        self.points: list[Tensor] = []

    def evaluate(self, x: Tensor) -> dict[str, Any]:
        self.points.append(x)
        return {}


def own_to_goal(spec: str, goal: float, calls: int, *pieces: Any, **options: Any) -> float | None:
    """When a run of `calls` first met the goal, if it did. Only its coordinator knows."""
    problem = peers.problem_of(spec)
    kept = _Kept(problem)
    with recorded(kept, *pieces, max_calls=calls, **options) as result:
        for row, x in zip(result.metrics, kept.points, strict=False):
            if meets(goal, problem.model_at(x, {}), problem):
                return float(row["seconds"])
    return None


def _own_side(attempt: Callable[[int, int], float | None]) -> Side:
    """`attempt(calls, seed)` with a new seed each time. One that falls short is made again, twice as long."""
    seeds = count()

    def side() -> float:
        seed, calls = next(seeds), 2400
        while calls <= MOST_CALLS:
            if (seconds := attempt(calls, seed)) is not None:
                return seconds
            calls *= 2
        raise RunFailed(f"lagrad did not reach {GOAL:.0%} in {MOST_CALLS:,} calls")

    return side


def _peer_side(
    bench: Bench, slow: Team, fast: Team, lr: float, delays: Any = (), halved: bool = False
) -> Side:
    """The peer's steps do not depend on its speed, so they are counted where it runs fast."""
    seeds = count()

    def side() -> float:
        to_goal = partial(peer_to_goal, seed=next(seeds), halved=halved)
        if bench.full:
            return slow.call(partial(to_goal, delays=delays), MNIST, lr, GOAL)[0][1]
        steps, _ = fast.call(to_goal, MNIST, lr, GOAL)[0]
        few = slow.call(partial(peers.data_parallel, delays=delays, halved=halved), MNIST, lr, LEAST_STEPS)
        return steps / rate_of(few[0].stamps)

    return side


def _note(bench: Bench, without: str) -> str:
    estimate = (
        f"its steps to the goal, run without {without}, times a step timed with it (--full runs it all)"
    )
    return "the peer ran from end to end" if bench.full else f"the peer's time is an estimate: {estimate}"


def _need_mnist() -> None:
    folder = data_folder()
    if not folder or not all((folder / name).is_file() for name in SHA256 if name.startswith("mnist/")):
        raise Unavailable("it needs MNIST's four files in $LAGRAD_DATA/mnist")


def _beside_straggler(calls: int, seed: int) -> float | None:
    inject = [f"slow:machine={machine},ms={delay * 1e3}" for machine, delay in enumerate(DELAYS)]
    pieces = algos.RingmasterASGD(STRAGGLER_LR), schedulers.Async()
    options = {"workers": len(DELAYS), "inject": inject, "eval_every": CALLS_BETWEEN_LOOKS, "seed": seed}
    return own_to_goal(MNIST, GOAL, calls, *pieces, **options)


def _over_slow_link(seat: Seat, address: str, calls: int, seed: int) -> float | None:
    pieces = algos.LocalSGD(SLOW_LINK_LR), schedulers.Intermittent(2, SLOW_LINK_K)
    options = {"compress": "bf16", "eval_every": 1, "seed": seed, **role(seat, address, 1, 1)}
    return own_to_goal(MNIST, GOAL, calls, *pieces, **options)


@contextmanager
def _straggler(bench: Bench) -> Iterator[Sides]:
    _need_mnist()
    with Team([Place()] * len(DELAYS)) as team:
        peer = _peer_side(bench, team.joined(peers.join_gloo), team, STRAGGLER_PEER_LR, DELAYS)
        yield Sides(_own_side(_beside_straggler), peer, _note(bench, "the delay"))


@contextmanager
def _slow_link(bench: Bench) -> Iterator[Sides]:
    _need_mnist()
    with two_hosts(SLOW_MBIT) as (team, address):
        ours = _own_side(lambda calls, seed: team.call(_over_slow_link, address, calls, seed)[0])
        peer = _peer_side(bench, team, bench.team(WORKERS, peers.join_gloo), SLOW_LINK_PEER_LR, halved=True)
        yield Sides(ours, peer, _note(bench, "the slow link"))


ROWS = (
    Row("straggler", "accuracy", "MNIST to 96%, one straggler in five", "s", _straggler, 5, "time", DDP),
    Row("slow-link", "links", "MNIST to 96%, 100 Mbit/s link", "s", _slow_link, 10, "time", DDP),
)
