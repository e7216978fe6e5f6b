"""PyTorch's own ways to train on several processes. Each function runs on every member of a team.

They use the same networks as lagrad, and draw the very batches that it draws on the same graph.
"""

import copy
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import rpc
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from lagrad.launch import catalog
from lagrad.launch.bench.team import Seat
from lagrad.problems import Problem, Supervised
from lagrad.problems.sample import Sample

problem_of: Callable[[str], Any] = cache(catalog.problem)


class Trained(NamedTuple):
    stamps: list[float]  # the time at which each step ended
    head: list[float]  # a spread of the final point's coordinates, by which to check the arithmetic


def trained(stamps: list[float], x: Tensor) -> Trained:
    return Trained(stamps, x[:: max(len(x) // 100, 1)].tolist())


def loss_of(model: nn.Module, problem: Supervised, call: int, seed: int = 0) -> Tensor:
    """The loss on the batch of the run's `call`-th node, counted from 0."""
    inputs, labels = problem.batch(Sample(seed, call))
    assert problem.loss is not None
    loss: Tensor = problem.loss(model(inputs), labels)
    return loss


def descend(model: nn.Module, loss: Tensor, lr: float) -> None:
    """A step of torch.optim.SGD, without that class's overhead."""
    parameters: list[Any] = list(model.parameters())
    for parameter in parameters:
        parameter.grad = None
    loss.backward()
    with torch.no_grad():
        torch._foreach_add_(parameters, [parameter.grad for parameter in parameters], alpha=-lr)


def flat_gradient(problem: Problem) -> Callable[[Tensor, int], Tensor]:
    """The gradient at a flat point on a numbered batch, in a buffer that the next call reuses."""
    out = problem.initial()
    if not isinstance(problem, Supervised):
        return lambda x, call: torch.mul(x, 0.5, out=out)
    model = copy.deepcopy(problem.model)
    parameters = list(model.parameters())

    def gradient(x: Tensor, call: int) -> Tensor:
        vector_to_parameters(x, parameters)  # makes views, and copies nothing
        parts = torch.autograd.grad(loss_of(model, problem, call), parameters)
        return torch.cat([part.view(-1) for part in parts], out=out)

    return gradient


def timed(step: Callable[[int], object], steps: int) -> list[float]:
    stamps = []
    for number in range(steps):
        step(number)
        stamps.append(time.perf_counter())
    return stamps


def join_gloo(seat: Seat) -> None:
    dist.init_process_group("gloo", f"file://{seat.store}", rank=seat.rank, world_size=seat.size)


def all_reduce(seat: Seat, spec: str, lr: float, steps: int) -> Trained:
    """One all-reduce of a flat gradient, and a step in place."""
    x, gradient = problem_of(spec).initial(), flat_gradient(problem_of(spec))

    def step(number: int) -> None:
        total = gradient(x, number * seat.size + seat.rank)
        dist.all_reduce(total)
        x.add_(total, alpha=-lr / seat.size)

    return trained(timed(step, steps), x)


class DataParallel:
    """DistributedDataParallel. Rank i sleeps `delays[i]` seconds a step, and `halved` sends float16.

    It steps by plain SGD, or with `adamw` by torch's fused AdamW.
    """

    def __init__(
        self,
        seat: Seat,
        spec: str,
        lr: float,
        seed: int = 0,
        delays: Sequence[float] = (),
        halved: bool = False,
        adamw: bool = False,
    ) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        self._seat, self._problem, self._lr, self._seed = seat, problem_of(spec), lr, seed
        self._delay = delays[seat.rank] if delays else 0
        self.model = nn.parallel.DistributedDataParallel(
            copy.deepcopy(self._problem.model), gradient_as_bucket_view=True, static_graph=True
        )
        if halved:
            self.model.register_comm_hook(None, fp16_compress_hook)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr, fused=True) if adamw else None

    def step(self, number: int) -> None:
        if self._delay:
            time.sleep(self._delay)
        call = number * self._seat.size + self._seat.rank
        loss = loss_of(self.model, self._problem, call, self._seed)
        if self._optimizer:
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
        else:
            descend(self.model, loss, self._lr)


def data_parallel(seat: Seat, spec: str, lr: float, steps: int, **settings: Any) -> Trained:
    peer = DataParallel(seat, spec, lr, **settings)
    return trained(timed(peer.step, steps), parameters_to_vector(peer.model.parameters()))


def periodic_averaging(seat: Seat, spec: str, lr: float, k: int, rounds: int) -> Trained:
    """Local SGD by PeriodicModelAverager. A stamp is a round of k steps."""
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

    problem = problem_of(spec)
    model, averager = copy.deepcopy(problem.model), PeriodicModelAverager(k, warmup_steps=k - 1)

    def one_round(number: int) -> None:
        first = (number * seat.size + seat.rank) * k
        for call in range(first, first + k):
            descend(model, loss_of(model, problem, call), lr)
            averager.average_parameters(model.parameters())

    return trained(timed(one_round, rounds), parameters_to_vector(model.parameters()))


def join_rpc(seat: Seat, transports: list[str] | None) -> None:
    join_gloo(seat)  # for barriers, outside the timed part
    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=seat.size, init_method=f"file://{seat.store}.rpc", _transports=transports
    )
    rpc.init_rpc(str(seat.rank), rank=seat.rank, world_size=seat.size, rpc_backend_options=options)


class _Server:
    x: Tensor
    lr: float
    steps: int
    stamps: list[float]
    lock = threading.Lock()


def _exchange(gradient: Tensor) -> Tensor | None:
    """The point goes back without a copy, so it may change on its way. That favours the peer."""
    with _Server.lock:
        if len(_Server.stamps) == _Server.steps:
            return None
        _Server.x.add_(gradient, alpha=-_Server.lr)
        _Server.stamps.append(time.perf_counter())
    return _Server.x


def parameter_server(seat: Seat, spec: str, lr: float, steps: int) -> Trained:
    """Rank 0 serves. An update is one round trip: a flat gradient there, and the flat point back."""
    x, gradient = problem_of(spec).initial(), flat_gradient(problem_of(spec))
    _Server.x, _Server.lr, _Server.steps, _Server.stamps = x, lr, steps, []
    dist.barrier()
    call = seat.rank - 1
    while seat.rank and x is not None:
        x = rpc.rpc_sync("0", _exchange, (gradient(x, call),))
        call += seat.size - 1
    dist.barrier()
    return trained(_Server.stamps, _Server.x)
