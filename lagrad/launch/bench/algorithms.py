"""Every built-in algorithm on one worker, against the same rule in a plain loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from lagrad import algos, problems, specs
from lagrad.launch.bench import peers, plain
from lagrad.launch.bench.plain import GAMMA, LR, A, K
from lagrad.launch.bench.rows import Bench, Row, Side, Sides, Unavailable, release_times
from lagrad.launch.bench.team import Seat
from lagrad.launch.bench.throughput import MLP
from lagrad.schedulers import Async, Helpers, Intermittent, Path, Scheduler

SHARE = 0.4  # of a measurement's usual time, since there are twenty of these rows


class Case(NamedTuple):
    algorithm: algos.Algorithm
    scheduler: Scheduler
    rule: Callable[..., plain.Steps]

    def problem(self, target: problems.Supervised, helper: problems.Supervised) -> problems.Problem:
        return problems.Auxiliary(target, helper) if isinstance(self.scheduler, Helpers) else target

    def loop(self, target: problems.Supervised, helper: problems.Supervised) -> plain.Steps:
        x = plain.clone(list(target.model.parameters()))
        return self.rule(x, plain.Gradient(target), plain.Gradient(helper))


_ROUNDS, _HELPED = Intermittent(1, K), Helpers(K)
CASES = {
    specs.name_of(type(case.algorithm)): case
    for case in (
        Case(algos.DelayedSGD(LR), Path(), plain.sgd),
        Case(algos.MinibatchSGD(LR), Path(), plain.sgd),
        Case(algos.DelayAdaptiveSGD(LR), Async(1), plain.sgd),
        Case(algos.RingmasterASGD(LR), Async(1), plain.sgd),
        Case(algos.RennalaSGD(LR, batch=2), Async(1), plain.in_pairs),
        Case(algos.AveragedSGD(LR), Path(), plain.averaged),
        Case(algos.AcceleratedSGD(GAMMA), Path(), plain.accelerated),
        Case(algos.WaitAndCollect(GAMMA), Path(), plain.accelerated),
        Case(algos.OneMachineSGD(LR), _ROUNDS, partial(plain.averaged, k=K)),
        Case(algos.OneMachineAcceleratedSGD(GAMMA), _ROUNDS, partial(plain.accelerated, k=K)),
        Case(algos.SVRG(LR, samples=K, inner=K // 2, keep="last"), _ROUNDS, plain.svrg),
        Case(algos.LocalSGD(LR), _ROUNDS, partial(plain.sgd, k=K)),
        Case(algos.DiLoCo(LR), _ROUNDS, plain.diloco),
        Case(algos.FedBuff(LR), Async(1, K), partial(plain.sgd, k=K)),
        Case(algos.Scaffold(LR), _ROUNDS, plain.scaffold),
        Case(algos.Naive(LR), _HELPED, plain.naive),
        Case(algos.FineTuning(LR, pretrain=10**9), _HELPED, plain.pretraining),
        Case(algos.AuxMOM(LR, A), _HELPED, plain.auxmom),
        Case(algos.AuxMOMV0(LR, A), _HELPED, plain.auxmom_v0),
        Case(algos.AuxMVR(LR, A), _HELPED, partial(plain.auxmom, variance_reduced=True)),
    )
}


def _plain_stamps(seat: Seat, name: str, steps: int) -> list[float]:
    loop = CASES[name].loop(peers.problem_of(MLP), peers.problem_of(MLP))
    return peers.timed(lambda _: next(loop), steps)


@contextmanager
def _sides(name: str, bench: Bench) -> Iterator[Sides]:
    if name not in CASES:
        raise Unavailable("it needs a prox oracle, and a network has none")
    case, team = CASES[name], bench.team(1, peers.join_gloo)
    pieces = case.problem(peers.problem_of(MLP), peers.problem_of(MLP)), case.algorithm, case.scheduler

    def milliseconds(stamps_of: Callable[[int], list[float]]) -> Side:
        rate = bench.rate(
            lambda steps: stamps_of(steps + steps % 2), share=SHARE
        )  # SVRG's stage is two steps
        return lambda: 1e3 / rate()

    yield Sides(
        milliseconds(lambda steps: release_times(*pieces, steps=steps, workers=1)),
        milliseconds(lambda steps: team.call(_plain_stamps, name, steps)[0]),
    )


ROWS = tuple(
    Row(
        name, "algorithms", f"{name}, one worker", "ms/step", partial(_sides, name), 1.4, "cost", "plain loop"
    )
    for name in map(specs.name_of, algos.BUILTIN)
)
