"""Where a run begins: at the problem's starting point, or where its folder left off."""

from contextlib import ExitStack
from pathlib import Path

import torch

from lagrad import records, specs
from lagrad.errors import BadInput
from lagrad.launch import torchrun
from lagrad.launch.checked import STEP_SIZES, Launch
from lagrad.launch.sessions import Origin
from lagrad.records import Record
from lagrad.runtime import storage
from lagrad.runtime.identity import difference
from lagrad.runtime.journal import Folder
from lagrad.workers.tree import Packed, pack, unpack


def fresh(launch: Launch) -> Origin:
    problem = launch.plan.problem
    return Origin(pack({"x": problem.initial(), "buffers": problem.read_buffers()}))


def open_folder(launch: Launch, path: Path, origin: Origin | None) -> tuple[Folder, Origin]:
    """A job that torchrun or SLURM has started again takes up the run that it finds in its folder."""
    resuming = (launch.options.resume or torchrun.is_restart()) and (path / records.SETTINGS).exists()
    if resuming:
        record = Record(path)
        check_same(launch, record)
    else:
        Folder.check_vacant(path)
    with ExitStack() as on_failure:
        folder = Folder(path)
        on_failure.callback(folder.close)
        if resuming:
            origin = Origin(recorded_start(record), _last_checkpoint(launch, folder, record))
            folder.begin(launch.settings(), None)
        else:
            Folder.check_vacant(path)  # again, now that no other run can be writing it
            origin = origin or fresh(launch)
            folder.begin(launch.settings(), origin.start)
        on_failure.pop_all()
    return folder, origin


def check_same(launch: Launch, record: Record) -> None:
    recorded = record.settings
    # Not every folder of format 1 records this fact.
    facts = {
        fact: text
        for fact, text in launch.identity.items()
        if fact != STEP_SIZES or fact in recorded.identity
    }
    reason = difference(recorded.identity, facts, "the run", "this one")
    given_alike = specs.describe(launch.given_algorithm) == recorded.algorithm_spec
    if reason and reason.startswith("algorithm") and given_alike and launch.options.steps != recorded.steps:
        raise BadInput(f"{record.folder} cannot be extended, as its settings depend on its length: {reason}")
    if reason:
        raise BadInput(f"{record.folder} holds a different run: {reason}")


def recorded_start(record: Record) -> Packed:
    try:
        return storage.load(record.folder / records.INITIAL)
    except storage.Damaged as error:
        raise BadInput(str(error)) from None


def _last_checkpoint(launch: Launch, folder: Folder, record: Record) -> Packed | None:
    """The newest that is whole, or None to begin again."""
    folder.take_up(record)
    for path in folder.checkpoints():
        try:
            packed = storage.load(path)
        except storage.Damaged as error:
            folder.event("damaged_checkpoint", f"{error}; falling back to the one before", file=path.name)
            path.rename(path.with_suffix(".damaged"))
            continue
        outline = unpack(Packed(packed.skeleton, dict.fromkeys(packed.tensors, torch.empty(0))))
        step = outline["ledger"]["steps"]
        if step > (launch.options.steps or step):
            raise BadInput(f"{record.folder} has already made {step} steps: ask for at least as many")
        for name, length in outline["marks"].items():
            if (record.folder / name).stat().st_size < length:
                raise BadInput(
                    f"{record.folder / name} is shorter than at the last checkpoint: it was cut or edited"
                )
        folder.event("resumed", step=step, file=path.name)
        return packed
    folder.event("resumed", f"{record.folder} has no checkpoint: starting again from step 0", step=0)
    return None
