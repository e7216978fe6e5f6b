"""Check that a user's loop and a run fit, and find this process's place in it."""

import gc
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lagrad import specs
from lagrad.algos import Algorithm, DiLoCo, LocalMethod
from lagrad.algos.local import Averaging
from lagrad.errors import BadInput, check_choice, check_count
from lagrad.launch import catalog
from lagrad.launch.attach.rank import FOUND, Stateful
from lagrad.launch.checked import Launch
from lagrad.launch.prepare import prepare
from lagrad.launch.sessions import limits_of
from lagrad.launch.torchrun import Ranks
from lagrad.problems import Problem, flat
from lagrad.problems.base import Parameter
from lagrad.problems.buffers import Buffers
from lagrad.problems.supervised import model_identity
from lagrad.schedulers import Async, Scheduler
from lagrad.workers.tree import check_packable

OPTIONS = (
    *("steps", "max_seconds", "seed", "compress", "out", "resume", "name", "checkpoint_seconds"),
    *("listen", "connect", "liveness_timeout", "task_timeout", "wait_timeout", "on_lost_data"),
)


@dataclass(eq=False)
class OwnLoop(Problem):
    """A model whose loss, data and steps are its owner's business."""

    model: nn.Module
    offers = frozenset({"steps"})
    runs_user_code = False  # lagrad never calls it

    @property
    def module(self) -> nn.Module:
        return self.model

    def initial(self) -> Tensor:
        return flat.flatten(self.model)

    def layout(self) -> list[Parameter]:
        return flat.layout_of(self.model)

    def model_at(self, x: Tensor, buffers: Buffers) -> nn.Module:
        return flat.unflatten(self.model, x, buffers)

    def identity(self) -> dict[str, str]:
        return model_identity(self.model)


def check_loop(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    if not isinstance(model, nn.Module):
        raise BadInput(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise BadInput(f"optimizer must be a torch.optim optimizer, not a {type(optimizer).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise BadInput("attach takes the place of DistributedDataParallel: give it the bare model")
    shared = set(model.parameters())
    if any(p not in shared for group in optimizer.param_groups for p in group["params"]):
        raise BadInput("the optimizer has a parameter that the model lacks, and that no rank would share")


def launch_of(
    model: nn.Module, algorithm: Algorithm | str, scheduler: Scheduler | str, given: dict[str, Any]
) -> Launch:
    """A launch with one worker for each machine."""
    for name in given:
        check_choice("option", name, (*OPTIONS, "batch_size", "state", "rank"))
    scheduler = catalog.scheduler(scheduler)
    unsized = isinstance(scheduler, Async) and scheduler.machines is None
    ranks = Ranks.here()
    own = {"workers": 1, "local_workers": 1, "on_lost_data": "continue"}
    own |= {name: value for name, value in given.items() if value is not None}
    launch = prepare(OwnLoop(model), _without_inner(catalog.algorithm(algorithm)), scheduler, **own)
    options, machines = launch.options, launch.plan.setting.scheduler.machine_count
    if options.listen or options.connect:
        if unsized:
            raise BadInput("say how many ranks will join: Async(machines=...)")
    elif machines != launch.workers:
        started = f"torchrun started {ranks.size}" if ranks else "use torchrun, or listen and connect"
        raise BadInput(f"the schedule has {machines} machines, and each needs a process: {started}")
    return replace(launch, workers=machines, options=replace(options, local_workers=None))


def seat_of(launch: Launch, rank: int | None) -> int | None:
    """This process's rank. None leaves it to the order of joining."""
    if launch.options.connect:
        if rank is None and (text := os.environ.get("LAGRAD_RANK")):
            rank = specs.parse_fields(f"rank={text}")["rank"]
        check_count("the rank of a process that connects", rank, most=launch.workers - 1)
        return rank
    ranks = Ranks.here()
    seat = ranks.rank if ranks else 0
    if rank not in (None, seat):
        raise BadInput(f"this process is rank {seat}, not {rank}: only one that connects chooses its rank")
    return seat


def saved_objects(
    launch: Launch, optimizer: torch.optim.Optimizer, state: Mapping[str, Stateful]
) -> dict[str, Stateful]:
    """What a checkpoint holds of this rank."""
    if not isinstance(state, Mapping):
        raise BadInput("state must be a dict of named objects, such as {'scaler': scaler}")
    for name, owner in state.items():
        if not (hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")):
            raise BadInput(f"state[{name!r}] needs the methods state_dict and load_state_dict")
    if state.get("optimizer", optimizer) is not optimizer:
        raise BadInput("state['optimizer'] is the attached optimizer: give the other one another name")
    skeleton = check_packable(state)
    if limits_of(launch.options).keeps and _lacks_schedule(optimizer, state, skeleton):
        raise BadInput(
            "the optimizer has a step-size schedule, which a resume would start afresh: "
            "pass state={'schedule': schedule}, or checkpoint_seconds=0 for no checkpoints"
        )
    plateaus = _plateaus(optimizer) if limits_of(launch.options).keeps else []
    found = {f"{FOUND}{place}": plateau for place, plateau in enumerate(plateaus)}
    return {"optimizer": optimizer, **found, **state}


def _plateaus(optimizer: torch.optim.Optimizer) -> list[Stateful]:
    """Each ReduceLROnPlateau of the optimizer. They leave no mark on it, so they are searched for."""
    kind = torch.optim.lr_scheduler.ReduceLROnPlateau
    return [item for item in gc.get_objects() if issubclass(type(item), kind) and item.optimizer is optimizer]


def _lacks_schedule(optimizer: torch.optim.Optimizer, state: Mapping[str, Stateful], skeleton: str) -> bool:
    # PyTorch's schedules leave `initial_lr` in the optimizer, and `last_epoch` in whatever saves them.
    return (
        any("initial_lr" in group for group in optimizer.param_groups)
        and not any(getattr(owner, "optimizer", None) is optimizer for owner in state.values())
        and '"last_epoch"' not in skeleton
    )


def _without_inner(algorithm: Algorithm) -> Algorithm:
    """The user's optimizer takes the local steps, so the algorithm must not name another."""
    name = specs.name_of(type(algorithm))
    if not isinstance(algorithm, LocalMethod):
        raise BadInput(
            f"attach needs a method with local steps, not {name}: use local-sgd, diloco or fedbuff"
        )
    if not isinstance(algorithm, Averaging):
        return algorithm
    default = DiLoCo() if isinstance(algorithm, DiLoCo) else Averaging()
    if (algorithm.lr, algorithm.optimizer) != (default.lr, default.optimizer):
        raise BadInput(f"your own optimizer takes the local steps: leave lr and optimizer out of {name}")
    return replace(algorithm, lr=None, optimizer=None)
