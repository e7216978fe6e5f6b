"""A run that is known to make sense, and the facts that are recorded of it."""

import dataclasses
import math
import platform
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch
import zmq

import lagrad
from lagrad import specs
from lagrad.algos import Algorithm, Optimizer
from lagrad.errors import BadInput, check_choice
from lagrad.launch import torchrun
from lagrad.launch.options import Options
from lagrad.problems.probe.calls import Probe
from lagrad.records import Settings
from lagrad.runtime.identity import UNUSED
from lagrad.schedulers import Helpers
from lagrad.workers.runner import Plan

STEP_SIZES = "step-size schedule"

_STRUCTURE = {"parameters", "layout", "buffers", "names and shapes of the buffers"}
_RECORDED_OPTIONS = (
    *("max_calls", "max_seconds", "target_loss", "target_accuracy", "target_gap", "eval_every"),
    *("coordinator_device", "checkpoint_seconds", "listen", "local_workers", "machines"),
    *("liveness_timeout", "task_timeout", "wait_timeout", "on_lost_data"),
)


@dataclass(frozen=True)
class Launch:
    plan: Plan
    options: Options
    workers: int
    given_algorithm: Algorithm  # before its defaults were filled in

    @property
    def collective(self) -> bool:
        return self.options.backend in ("gloo", "nccl")

    def device(self, place: int = 0) -> torch.device:
        """The device of this host's worker number `place`."""
        return device_of(self.options.device, place)

    @property
    def coordinator_device(self) -> torch.device:
        return device_of(self.options.coordinator_device or self.options.device, 0)

    @property
    def constants(self) -> dict[str, Any]:
        """Those of the problem that are known and finite."""
        given = dataclasses.asdict(self.plan.problem.constants)
        return {name: value for name, value in given.items() if value not in (None, math.inf)}

    @cached_property
    def identity(self) -> dict[str, str]:
        """What decides the bits. A resumed or replayed run must agree on it."""
        plan = self.plan
        # Rounded, because a constant that was computed from the data may differ in its last bits.
        constants = [f"{name}={value:.4g}" for name, value in self.constants.items() if name != "optimum"]
        recipes = [field for field in vars(plan.algorithm).values() if isinstance(field, Optimizer)]
        schedules = [recipe.schedule_settings(plan.setting.layout) for recipe in recipes if recipe.schedule]
        return {
            **self._problem_facts,
            "constants": ", ".join(constants),
            "algorithm": specs.describe(plan.algorithm, file=False),
            **({STEP_SIZES: "; ".join(schedules)} if schedules else {}),
            "schedule": specs.describe(plan.setting.scheduler, file=False),
            "seed": str(plan.setting.seed),
            "compression": specs.describe(plan.codec) if plan.codec else "none",
        }

    @property
    def shared_machines(self) -> list[int]:
        """Those whose data every host builds. Data from a factory may exist on one host only."""
        problem, scheduler = self.plan.problem, self.plan.setting.scheduler
        target = scheduler.target if isinstance(scheduler, Helpers) else None
        oracle = "f" if target is None else "h"
        return [m for m in range(scheduler.machine_count) if m == target or not problem.is_private(m, oracle)]

    @property
    def has_target(self) -> bool:
        """False on a host that joins with private parts alone, and so need not have the target's data."""
        joins, held = self.options.connect or torchrun.is_follower(), self.options.held_machines()
        return not (joins and held) or bool(set(held or ()) & set(self.shared_machines))

    def comparable(self, facts: dict[str, str]) -> dict[str, str]:
        """These facts, with those that need not agree with another run or host marked as such."""
        waived = {fact for fact in facts if fact.startswith("data") and not self.has_target}
        if self.options.accept_changes:
            waived |= self.changeable_facts
        return facts | dict.fromkeys(waived, UNUSED)

    @property
    def changeable_facts(self) -> set[str]:
        """The facts about the problem that `accept_changes` lets differ."""
        return self._problem_facts.keys() - _STRUCTURE

    @cached_property
    def _problem_facts(self) -> dict[str, str]:
        return self.plan.problem.identity()

    @property
    def host_identity(self) -> dict[str, str]:
        """What all the hosts of a run must agree on."""
        versions = {
            "lagrad version": lagrad.__version__,
            "torch version": torch.__version__.partition("+")[0],
        }
        injections = [specs.name_of(type(injection)) for injection in self.plan.injector.injections]
        rest = {"threads": str(self.options.threads), "injections": ", ".join(injections) or "none"}
        if torchrun.Ranks.here():  # a worker's number follows from its rank
            rest["local_workers"] = str(self.options.local_workers or 1)
        return {fact: text[:4096] for fact, text in (versions | self.identity | rest).items()}

    def with_probe(self, probe: Probe) -> "Launch":
        probed = dataclasses.replace(self, plan=dataclasses.replace(self.plan, probe=probe))
        if "_problem_facts" in vars(self):  # they take a pass over the data
            vars(probed)["_problem_facts"] = self._problem_facts
        return probed

    def settings(self) -> Settings:
        plan, options, scheduler = self.plan, self.options, self.plan.setting.scheduler
        return Settings(
            name=options.name or (Path(options.out).resolve().name if options.out else "run"),
            problem=plan.problem.spec or type(plan.problem).__name__,
            algorithm=specs.describe(plan.algorithm),
            schedule=specs.describe(scheduler),
            graph={"kind": specs.name_of(type(scheduler)), **dataclasses.asdict(scheduler)},
            steps=options.steps,
            seed=options.seed,
            backend=options.backend,
            workers=self.workers,
            threads=options.threads,
            # Each rank of nccl has a GPU of its own, so a resume must not give them all that of rank 0.
            device="cuda" if options.backend == "nccl" and self.workers > 1 else options.device,
            inject=[specs.absolute(specs.describe(injection)) for injection in plan.injector.injections],
            compress=specs.describe(plan.codec) if plan.codec else None,
            options={name: getattr(options, name) for name in _RECORDED_OPTIONS},
            constants=self.constants,
            identity=self.identity,
            versions={
                "lagrad": lagrad.__version__,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
                "libzmq": zmq.zmq_version(),
            },
            problem_spec=plan.problem.spec,
            probe=msgspec.to_builtins(plan.probe.readings),
            algorithm_spec=specs.describe(self.given_algorithm),
        )


def device_of(name: str, place: int) -> torch.device:
    kind, colon, index = name.partition(":")
    check_choice("device", kind, ("cpu", "cuda"))
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if not count or (colon and not (index.isdigit() and int(index) < count)):
        raise BadInput(f"there is no device {name}: torch finds {count} GPUs on this host")
    return torch.device("cuda", int(index) if colon else place % count)
