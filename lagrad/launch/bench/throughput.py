"""Steps a second on two workers of one host, and the time of a whole short command."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lagrad import algos, schedulers
from lagrad.errors import RunFailed
from lagrad.launch.bench import models, peers
from lagrad.launch.bench.rows import Bench, Row, Side, Sides, release_times
from lagrad.launch.bench.team import Place, Team

WORKERS = 2
K = 8
STARTED_WORKERS = 8
SETTLED_STEPS = 100  # the first use of a 47 MB block takes twenty steps' time, and belongs in the warm-up
MLP = "mlp:batch_size=32"
ECHOES = {"small": 112, "medium": 669_706, "large": 11_689_512}
DDP = "DistributedDataParallel"
LR = 1e-6  # so that echo's point stays clear of the subnormal numbers, which are slow
ADAMW_LR = 1e-3
NETWORKS = {name: f"{models.__file__}:{name}" for name in ("convolutional", "transformer")}

_RPC_TRANSPORTS = {"shared memory": None, "TCP": ["uv"]}


def peer_rate(
    bench: Bench, team: Team, peer: Callable[..., peers.Trained], *given: Any, each: int = 1
) -> Side:
    return bench.rate(lambda steps: team.call(peer, *given, steps)[0].stamps, each, least=SETTLED_STEPS)


def own_rate(bench: Bench, *pieces: Any, each: int = 1, **options: Any) -> Side:
    return bench.rate(lambda steps: release_times(*pieces, steps=steps, **options), each, least=SETTLED_STEPS)


@contextmanager
def _free_run(spec: str, bench: Bench) -> Iterator[Sides]:
    variants = {
        name: peer_rate(bench, bench.team(WORKERS + 1, peers.join_rpc, way), peers.parameter_server, spec, LR)
        for name, way in _RPC_TRANSPORTS.items()
    }
    best = max(variants, key=lambda name: variants[name]())
    ours = own_rate(bench, spec, algos.DelayedSGD(LR), schedulers.Async(), workers=WORKERS)
    yield Sides(ours, variants[best], f"the peer's faster transport here: {best}")


@contextmanager
def _layer(spec: str, backend: str, bench: Bench) -> Iterator[Sides]:
    peer = peers.data_parallel if spec == MLP else peers.all_reduce
    graph = schedulers.Layer(WORKERS)
    yield Sides(
        own_rate(bench, spec, algos.MinibatchSGD(LR), graph, workers=WORKERS, backend=backend),
        peer_rate(bench, bench.team(WORKERS, peers.join_gloo), peer, spec, LR),
    )


@contextmanager
def _layer_with_adamw(spec: str, bench: Bench) -> Iterator[Sides]:
    pieces = spec, algos.MinibatchSGD(ADAMW_LR, optimizer="adamw"), schedulers.Layer(WORKERS)
    team, peer = bench.team(WORKERS, peers.join_gloo), partial(peers.data_parallel, adamw=True)
    yield Sides(own_rate(bench, *pieces, workers=WORKERS), peer_rate(bench, team, peer, spec, ADAMW_LR))


@contextmanager
def _intermittent(bench: Bench) -> Iterator[Sides]:
    team = bench.team(WORKERS, peers.join_gloo)
    yield Sides(
        own_rate(
            bench, MLP, algos.LocalSGD(LR), schedulers.Intermittent(WORKERS, K), workers=WORKERS, each=K
        ),
        peer_rate(bench, team, peers.periodic_averaging, MLP, LR, K, each=K),
    )


def python(*arguments: object) -> "subprocess.CompletedProcess[str]":
    """Run Python to its end, in a folder of its own."""
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=folder,
            env=os.environ | Place().environment | {"TMPDIR": folder},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        raise RunFailed(f"a command of the benchmark failed: {done.stderr}")
    return done


def _seconds_of(*arguments: object) -> float:
    began = time.perf_counter()
    python(*arguments)
    return time.perf_counter() - began


@contextmanager
def _start_to_finish(bench: Bench) -> Iterator[Sides]:
    ours = f"-m lagrad run --problem echo --algo minibatch-sgd --schedule layer:machines={STARTED_WORKERS}"
    yield Sides(
        partial(_seconds_of, *ours.split(), "--steps", 1, "--workers", STARTED_WORKERS),
        partial(_seconds_of, "-P", Path(__file__).with_name("one_step.py"), STARTED_WORKERS),
    )


def _rows() -> Iterator[Row]:
    problems = {size: (f"echo:dim={dim}", f"echo {dim:,}") for size, dim in ECHOES.items()}
    problems["mlp"] = (MLP, "mlp")
    for (size, (spec, title)), target in zip(problems.items(), (3, 4, 4, 2), strict=True):
        sides, peer = partial(_free_run, spec), "RPC parameter server"
        yield Row(f"async-{size}", "async", f"async, {title}", "updates/s", sides, target, peer=peer)
    for (size, (spec, title)), target in zip(problems.items(), (5, 4, 2, 2), strict=True):
        sides, peer = partial(_layer, spec, "process"), DDP if spec == MLP else "gloo all-reduce"
        yield Row(f"layer-{size}", "layer", f"layer, {title}", "steps/s", sides, target, peer=peer)
    for (name, spec), ratio in zip(NETWORKS.items(), (1.5, 1.25), strict=True):
        sides = partial(_layer_with_adamw, spec)
        yield Row(f"layer-{name}", "layer", f"layer with AdamW, {name}", "steps/s", sides, ratio, peer=DDP)
    title, peer = f"intermittent k = {K}, mlp", "PeriodicModelAverager"
    yield Row("intermittent", "rounds", title, "steps/s", _intermittent, 1.1, peer=peer)
    title = f"start to finish, {STARTED_WORKERS} workers"
    yield Row("start", "start", title, "s", _start_to_finish, 3, "time", "torchrun and gloo")
    yield Row(
        "gloo", "rounds", "gloo back end, layer, mlp", "steps/s", partial(_layer, MLP, "gloo"), 0.95, peer=DDP
    )


ROWS = tuple(_rows())
