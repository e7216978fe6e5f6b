"""Try a problem before its run, and refuse it unless a copy trains as the problem itself does."""

import time
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from lagrad.errors import BadInput, cause_of
from lagrad.problems import generators, writes
from lagrad.problems.base import Problem
from lagrad.problems.buffers import Buffers, counters_of
from lagrad.problems.flat import BINDING
from lagrad.problems.probe.calls import (
    TOLERANCE,
    Probe,
    Readings,
    comparable,
    hidden_state,
    label,
    repeat_tolerance,
)
from lagrad.problems.probe.reading import Reading
from lagrad.problems.probe.replica import Address, Replica, Start
from lagrad.problems.reach import Reach, code_of
from lagrad.problems.snapshot import Snapshot, preserved, restored

MOST_PARTS = 16
UNLIKE_TOLERANCE = 0.02
"""Between the losses on a CPU and on a GPU, one of which may compute in half precision."""


def probed(
    problem: Problem,
    addresses: Iterable[Address],
    device: torch.device,
    x: Tensor,
    buffers: Buffers,
    seed: int,
    *,
    evaluates: bool = True,
    expected: Readings | None = None,
) -> tuple[Probe, str | None]:
    """Probe the parts at `addresses`, at the run's first point `x` and its `buffers`.

    Returns the findings, and in words how they differ from the `expected` ones, if they do.
    Raises `BadInput` if a copy of the problem would not train as the problem itself does.
    """
    if not problem.runs_user_code:
        return Probe(Start(None, buffers), seed), None
    probe = Probe(Start(x, buffers), seed, _chosen(problem, addresses, expected))
    trial = _tried(problem, device, probe, evaluates)
    trial = trial or _tried(problem, device, replace(probe, explores=False), evaluates)
    if trial is None:  # the run's first task makes the same call, and shows the user's own error
        return probe, None
    trial.check_repeatable()
    probe, plain = trial.probe, _read_plainly(problem, device, trial.probe)
    if isinstance(plain, Exception):
        raise BadInput(f"the problem fails under plain PyTorch: {cause_of(plain)}") from plain
    with restored(problem):
        if difference := probe.difference(trial.replica, trial.first, plain):
            symptom = f"a copy of the problem would train something other than your model ({difference})"
            raise _unlike_its_copy(problem, symptom, trial.changes)
        readings = Readings(trial.first.device, trial.first.parts, trial.evaluation)
        probe = replace(probe, readings=readings, evaluation_seconds=trial.evaluation_seconds)
        return probe, trial.difference(expected) if expected else None


def _chosen(problem: Problem, addresses: Iterable[Address], expected: Readings | None) -> tuple[Address, ...]:
    """One part for each model and set of functions or, if those are many, for each piece of code."""
    parts = {address: problem.part(*address) for address in addresses}
    parts = {address: part for address, part in parts.items() if part.runs_user_code}
    for name in (id, code_of):
        firsts = {part.recipe(name): address for address, part in reversed(parts.items())}
        if len(firsts) <= MOST_PARTS:
            break
    chosen = set(firsts.values())
    return tuple(a for a in parts if a in chosen or (expected and label(a) in expected.parts))


class _Trial:
    """On a new copy: one call, another one, and the first again, between two rehearsals of the evaluation."""

    def __init__(self, problem: Problem, device: torch.device, probe: Probe, evaluates: bool) -> None:
        self.replica = replica = Replica(problem, device, probe.start)
        self.probe = probe
        self.evaluation_seconds = 0.0
        snapshot = Snapshot(replica.problem)
        self.evaluation = self._rehearse() if evaluates else None
        for address in probe.addresses:
            replica.part(*address)
        module = replica.problem.module
        before = _numbers(problem.module)
        self.first, once = probe.read(replica), _numbers(module)
        probe.read(replica, turn=1)
        self._again, again = probe.read(replica), _numbers(module)
        self.changes = [name for name in snapshot.changes() if not name.endswith(BINDING)]
        self._evaluation_again = self._rehearse() if evaluates and module is not None else None
        # A number that the same call leaves at another value is a counter. It travels as a buffer does.
        lasting = before.keys() & once.keys() & again.keys()
        self.counters = {key: before[key] for key in sorted(lasting) if once[key] != again[key]}
        self.made_generators = not all(map(replica.knows, generators.within(Reach(replica.problem))))

    def check_repeatable(self) -> None:
        tolerance = repeat_tolerance(self.replica.device)
        for first, again in zip(self.first.parts.values(), self._again.parts.values(), strict=True):
            if difference := first.difference(again, tolerance):
                symptom = f"the same call gives another result when it is repeated ({difference})"
                raise hidden_state(symptom, self.changes)
        before, after = self.evaluation, self._evaluation_again
        if before and after and (difference := before.difference(after, max(tolerance, TOLERANCE))):
            symptom = f"training calls change what evaluation gives at one point ({difference})"
            raise hidden_state(symptom, self.changes)

    def difference(self, expected: Readings) -> str | None:
        """Gradients decide where they can be compared, and otherwise the loss in evaluation mode."""
        compared = [
            comparable(part, self.first.device, expected.device) for part in self.first.parts.values()
        ]
        difference = self.probe.difference(self.replica, self.first, expected)
        if added := sorted(self.first.parts.keys() - expected.parts.keys()):
            return (
                difference or f"machine {added[0][1:]} has a model or functions of its own, which it had not"
            )
        ours, theirs = self.evaluation, expected.evaluation
        if difference or (compared and all(compared)) or not ours or not theirs:
            return difference
        drew = ours.draws and self.replica.problem.module is not None
        return None if drew else theirs.difference(ours, UNLIKE_TOLERANCE)

    def _rehearse(self) -> Reading:
        assert self.probe.start.x is not None
        try:
            began, reading = time.monotonic(), self.replica.rehearse(self.probe.start.x)
        except BadInput:
            raise
        except Exception as error:
            self.probe.read(self.replica)  # if it cannot train either, that is the error to show
            raise BadInput(f"the problem trains, but cannot be evaluated: {cause_of(error)}") from error
        self.evaluation_seconds = (time.monotonic() - began) * self.replica.problem.rehearsals
        return reading


def _tried(problem: Problem, device: torch.device, probe: Probe, evaluates: bool) -> _Trial | None:
    """A trial that knows the problem's counters and lazy generators. None if the user's own code fails."""
    try:
        trial = _apart(problem, device, probe, evaluates)
        if not trial.counters and not trial.made_generators:
            return trial
        start = Start(probe.start.x, probe.start.buffers | trial.counters, trial.made_generators)
        return _apart(problem, device, replace(probe, start=start), evaluates)
    except BadInput:
        raise
    except Exception as error:
        if isinstance(_read_plainly(problem, device, probe, turns=2), Exception):
            return None
        raise BadInput(
            f"a copy of the problem fails where the problem does not: {cause_of(error)}"
        ) from error


def _apart(problem: Problem, device: torch.device, probe: Probe, evaluates: bool) -> _Trial:
    """A trial, in which no gradient may land on the user's own tensors."""
    with preserved(problem) as snapshot:
        trial = _Trial(problem, device, probe, evaluates)
        for tensor in snapshot.graph.of_type(Tensor):
            if tensor.is_leaf and tensor.grad is not None:
                raise _unlike_its_copy(
                    problem, f"a copy sends gradients to {snapshot.graph.name(tensor)}", []
                )
    return trial


def _read_plainly(
    problem: Problem, device: torch.device, probe: Probe, turns: int = 1
) -> Readings | Exception:
    """The readings of the user's own objects, which stay as they were, or the error that they raise."""
    with preserved(problem):
        try:
            plain = Replica(problem, device, probe.start, plain=True)
            first, *_ = (probe.read(plain, turn) for turn in range(turns))
        except BadInput:
            raise
        except Exception as error:
            return error
    return first


def _numbers(module: nn.Module | None) -> Buffers:
    return {} if module is None else counters_of(module)


def _unlike_its_copy(problem: Problem, symptom: str, changes: list[str]) -> BadInput:
    graph = Reach(problem)
    tensors = [t for t in graph.of_type(Tensor) if writes.is_dense(t) and t.numel()]
    weights = {t.untyped_storage()._cdata: t for t in tensors if t.is_leaf and t.requires_grad}
    for tensor in tensors:
        if (weight := weights.get(tensor.untyped_storage()._cdata, tensor)) is not tensor:
            return BadInput(
                f"{graph.name(tensor)} shares its memory with {graph.name(weight)}, and would not follow it "
                f"in training: hold the parameter itself, as in head.weight = embedding.weight"
            )
    if changes:
        return hidden_state(symptom, changes)
    return BadInput(
        f"{symptom}. It depends on an object that cannot be copied with it, such as a hook on an autograd "
        "node or a model that an installed package holds: make that in `forward`, or keep it in the model"
    )
