"""Where a run begins: at the problem's starting point, or where its folder left off."""

import os
from contextlib import ExitStack
from pathlib import Path

from lagrad import records, specs
from lagrad.errors import BadInput
from lagrad.launch import torchrun
from lagrad.launch.checked import STEP_SIZES, Launch
from lagrad.launch.probing import IF_MEANT
from lagrad.launch.sessions import Origin
from lagrad.records import Record
from lagrad.runtime import storage
from lagrad.runtime.capture import outline
from lagrad.runtime.identity import difference
from lagrad.runtime.journal import Folder
from lagrad.runtime.migration import migrated
from lagrad.workers.tree import Packed, pack, unpack

_NOT_IN_FORMAT_1 = (STEP_SIZES, "data in memory", "shapes of the buffers")


def fresh(launch: Launch) -> Origin:
    problem = launch.plan.problem
    return Origin(pack({"x": problem.initial(), "buffers": problem.read_buffers()}))


def open_folder(launch: Launch, path: Path, origin: Origin | None) -> tuple[Folder, Origin]:
    """Open the folder for a new run, or for the rest of the run that it holds. A refusal changes no byte."""
    record = recorded_run(launch, path)
    with ExitStack() as on_failure:
        try:
            if not record:
                Folder.check_vacant(path)
            folder = Folder(path)
            on_failure.callback(folder.close)
            on_failure.callback(folder.withdraw)
            if record:
                start = origin.start if origin else recorded_start(launch, record)
                origin = Origin(start, _take_up(launch, folder, record))
            else:
                Folder.check_vacant(path)  # again, now that no other run can be writing it
                origin = origin or fresh(launch)
                folder.begin(launch.settings(), origin.start)
        except OSError as error:
            raise BadInput(f"cannot write to {path}: {error.strerror or error}") from None
        on_failure.pop_all()
    return folder, origin


def recorded_run(launch: Launch, path: Path) -> Record | None:
    """The run that is to be resumed. A job that torchrun or SLURM has started again resumes unasked."""
    if not (launch.options.resume or torchrun.is_restart()) or not os.path.exists(path / records.SETTINGS):
        return None
    check_same(launch, record := Record(path))
    return record


def check_same(launch: Launch, record: Record) -> None:
    recorded = record.settings
    facts = {
        fact: text
        for fact, text in launch.comparable(launch.identity).items()
        if fact in recorded.identity or not fact.endswith(_NOT_IN_FORMAT_1)
    }
    reason = difference(recorded.identity, facts, "the run", "this one")
    given_alike = specs.describe(launch.given_algorithm) == recorded.algorithm_spec
    if reason and reason.startswith("algorithm") and given_alike and launch.options.steps != recorded.steps:
        raise BadInput(f"{record.folder} cannot be extended, as its settings depend on its length: {reason}")
    if reason:
        hint = f". {IF_MEANT}" if reason.partition(" differs")[0] in launch.changeable_facts else ""
        raise BadInput(f"{record.folder} holds a different run: {reason}{hint}")


def recorded_start(launch: Launch, record: Record) -> Packed:
    try:
        return migrated(storage.load(record.folder / records.INITIAL), launch.plan.problem.module)
    except storage.Damaged as error:
        raise BadInput(str(error)) from None


def _take_up(launch: Launch, folder: Folder, record: Record) -> Packed | None:
    """The newest checkpoint that is whole, or None to begin again."""
    damaged, packed = {}, None
    for path in Folder.checkpoints(record.folder):
        try:
            packed = migrated(storage.load(path), launch.plan.problem.module)
            break
        except storage.Damaged as error:
            damaged[path] = error
    _check_not_set_back(launch, record, packed is not None)
    step = _checked_step(launch, record, packed) if packed else 0
    folder.take_up(record, launch.settings(), list(damaged))
    if launch.options.accept_changes:
        folder.event("changes_accepted", step=step)
    for file, damage in damaged.items():
        folder.event("damaged_checkpoint", f"{damage}; falling back to the one before", file=file.name)
    if packed:
        folder.event("resumed", step=step, file=path.name)
    else:
        folder.event("resumed", f"{record.folder} has no checkpoint: starting again from step 0", step=0)
    return packed


def _check_not_set_back(launch: Launch, record: Record, has_checkpoint: bool) -> None:
    """Refuse what would replace the model of a run that has ended with that of a shorter one."""
    summary, options = record.summary, launch.options
    if summary is None or summary["stopped"] == "diverged":
        return
    if not has_checkpoint:
        raise BadInput(
            f"{record.folder} has ended and has no whole checkpoint to go on from: "
            f"its model is in {records.MODEL}; to train again, choose another folder"
        )
    recorded = {"steps": record.settings.steps, **record.settings.options}
    made = {
        "steps": summary["steps"],
        "max_calls": sum(summary["calls"].values()),
        "max_seconds": summary["seconds"],
    }
    for name, amount in made.items():
        if (asked := getattr(options, name)) and asked < amount and asked != recorded.get(name):
            unit = name.removeprefix("max_")
            raise BadInput(f"{record.folder} has already made {amount:.10g} {unit}: ask for at least as many")


def _checked_step(launch: Launch, record: Record, checkpoint: Packed) -> int:
    tree = unpack(outline(checkpoint))
    step: int = tree["ledger"]["released" if tree["ledger"].get("free") else "steps"]
    if step > (launch.options.steps or step):
        raise BadInput(f"{record.folder} has already made {step} steps: ask for at least as many")
    for name, length in tree["marks"].items():
        if (record.folder / name).stat().st_size < length:
            raise BadInput(
                f"{record.folder / name} is shorter than at the last checkpoint: it was cut or edited"
            )
    return step
