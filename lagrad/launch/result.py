"""What a run returns, and the summary in it."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lagrad.algos import BUILTIN
from lagrad.analysis.bounds import for_run
from lagrad.launch.checked import Launch
from lagrad.problems.base import Problem
from lagrad.problems.buffers import Buffers
from lagrad.runtime.evaluation import Snapshot
from lagrad.runtime.ledger import Ledger
from lagrad.runtime.session import Session
from lagrad.runtime.storage import digest
from lagrad.workers.compress import TopK
from lagrad.workers.task import Tensors
from lagrad.workers.tree import unpack

_POSITION = ("step", "released", "updates", "calls", "depth", "size", "seconds", "batch_loss")
_ROUNDING = 1.01  # as in bfloat16
_CHEAP_SECONDS = 0.5


@dataclass(frozen=True)
class Result:
    x: Tensor = field(repr=False)
    """The output point, flat and on the CPU."""
    summary: dict[str, Any]
    """What `--json` prints."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """A row for each evaluation."""
    folder: Path | None
    buffers: Buffers = field(repr=False)
    problem: Problem = field(repr=False)

    @cached_property
    def model(self) -> nn.Module | None:
        """A trained copy of the problem's module. The caller's own is untouched."""
        return self.problem.model_at(self.x, self.buffers)

    def weights(self) -> Tensors:
        """The model's state dict as safetensors stores it, under the names that it has when not compiled.

        Tied weights stand under each of their names.
        """
        if self.model is None:
            return {"x": self.x}
        named = {name: value for name, value in self.model.state_dict().items() if isinstance(value, Tensor)}
        return {
            plain_name(name): tensor.detach().to_dense().cpu().contiguous().clone()
            for name, tensor in named.items()
        }


def plain_name(name: str) -> str:
    """A name in a state dict, without the level that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


def summarise(
    launch: Launch, session: Session, output: Snapshot, stopped: str, startup_seconds: float
) -> dict[str, Any]:
    ledger, plan, journal = session.coordinator.ledger, launch.plan, session.journal
    metrics = {name: value for name, value in output.row.items() if name not in _POSITION}
    floor = plan.problem.floor(ledger.depth, ledger.size) if ledger.depth else None
    bound = for_run(launch.constants, ledger.depth, ledger.size, floor, "prox" in plan.algorithm.needs)
    warnings = list(session.warnings)
    if ledger.lost:
        warnings.append(f"{ledger.lost} tasks were left out, because nobody held their data")
    for name, count in ledger.spoilt.items():
        warnings.append(
            f"the buffers {name} turned NaN or infinite in {count} tasks, and were left out of those"
        )
    if (
        isinstance(plan.codec, TopK)
        and ledger.used
        and not ledger.remembers
        and type(plan.algorithm) not in BUILTIN
    ):
        warnings.append(
            "top-k compressed nothing: list the updates that `work` returns in the algorithm's `updates`"
        )
    supplied = _supplied(launch, ledger)
    if supplied and (starved := _starved(launch, supplied)):
        warnings.append(starved)
    if blow_up := _blow_up(launch, session, output):
        warnings.append(blow_up)
    if (radius := plan.problem.constants.B) and (norm := float(output.x.norm())) > radius * _ROUNDING:
        bound = None
        warnings.append(
            f"the output's norm is {norm:.4g}, but the gap and the bounds are for the ball of radius "
            f"{radius:g}: end `tell` with state.setting.project(state.x)"
        )
    return {
        "steps": ledger.steps,
        "stopped": stopped,
        "calls": ledger.calls,
        "depth": ledger.depth,
        "size": ledger.size,
        "updates": ledger.updates,
        "dropped": ledger.dropped,
        "staleness": {"mean": ledger.staleness_sum / max(ledger.used, 1), "max": ledger.staleness_max},
        "shares": supplied and [count / ledger.used for count in supplied],
        "seconds": ledger.seconds,
        "startup_seconds": startup_seconds,
        "critical_seconds": ledger.critical_seconds,
        "oracle_seconds": ledger.oracle_seconds,
        **metrics,
        "lower_bound": bound and bound["value"],
        "bound": bound,
        "bytes": ledger.bytes,
        "digest": digest(output.x),
        "workers": launch.workers,
        "output": {name: output.row[name] for name in ("step", "released")},
        "reached": output.row if session.monitor.reached else None,
        "faults": {
            "lost_workers": journal.counts["lost"],
            "rollbacks": journal.counts["rollback"],
            "repeated_tasks": journal.repeated_tasks,
            "lost_tasks": ledger.lost,
        },
        "warnings": warnings,
    }


def _supplied(launch: Launch, ledger: Ledger) -> list[int] | None:
    """How many of the results that the algorithm used came from each machine.

    None if it used none, or if the run went on from a checkpoint that lacks these counts.
    """
    counts = [
        ledger.supplied.get(machine, 0) for machine in range(launch.plan.setting.scheduler.machine_count)
    ]
    return counts if sum(counts) == ledger.used > 0 else None


def _starved(launch: Launch, supplied: list[int]) -> str | None:
    """A warning if some shard had less than half of an even share, and the run is long enough to tell."""
    scheduler, even = launch.plan.setting.scheduler, sum(supplied) / len(supplied)
    sampled = scheduler.barrier and scheduler.width < len(supplied)  # every shard had the same chance
    enough = min(even / 2, even - 2 * math.sqrt(even))
    starved = [machine for machine, count in enumerate(supplied) if count < enough]
    own_data = (
        launch.plan.problem.sharded or "steps" in launch.plan.problem.offers
    )  # as ranks of `attach` have
    if sampled or not own_data or not starved:
        return None
    worst = min(starved, key=supplied.__getitem__)
    others = f" ({len(starved):,} of the {len(supplied):,} shards fell short)" if len(starved) > 1 else ""
    return (
        f"the shard of machine {worst} supplied {supplied[worst]:,} of the {sum(supplied):,} results "
        f"used, where an even share is {even:,.0f}{others}: the model leans towards the other shards' data"
    )


def _blow_up(launch: Launch, session: Session, output: Snapshot) -> str | None:
    rows, evaluator, last = session.monitor.rows, session.monitor.evaluator, output.row["loss"]
    if last is None:
        return None
    if len(rows) == 1 and launch.options.eval_every is None and evaluator.seconds < _CHEAP_SECONDS:
        rows = [evaluator.evaluate(Snapshot(unpack(session.start)["x"], {}, {"step": 0})).row, *rows]
    losses = [(row["loss"], row["step"]) for row in rows if row["loss"] is not None]
    if not (finite := [pair for pair in losses if math.isfinite(pair[0])]):
        return None
    (best, step), first = min(finite), finite[0][0]
    # Far: at least doubled, and by a tenth of all that had been gained, so that noise near 0 is no alarm.
    if last - best <= max(abs(best), 0.1 * (first - best)):
        return None
    return f"the loss ended at {last:.4g}, far above its best of {best:.4g} at step {step}"
