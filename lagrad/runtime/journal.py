"""Where a run writes: its folder, or nowhere."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from safetensors.torch import save_file

from lagrad import records
from lagrad.errors import BadInput, RunFailed
from lagrad.records import Entry, Record, Settings
from lagrad.runtime import storage
from lagrad.workers.task import Tensors
from lagrad.workers.tree import Packed

logger = logging.getLogger("lagrad")

KEPT_CHECKPOINTS = 2
_LOGS = (records.TRACE, records.METRICS, records.EVENTS)


class Journal:
    """The record of a run that has no folder: it counts events and tells the user of those that matter."""

    folder: Path | None = None
    failure: RunFailed | None = None  # why the folder can no longer be written; it ends the run

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.repeated_tasks = 0

    def event(self, event: str, warning: str | None = None, **fields: Any) -> None:
        self._count(event, fields)
        if warning:
            logger.warning("lagrad: %s", warning)
            fields["message"] = warning
        self._append(records.EVENTS, {"event": event, "time": time.time(), **fields})

    def trace(self, entry: Entry) -> None:
        pass

    def metrics(self, row: dict[str, Any]) -> None:
        self._append(records.METRICS, row)

    def recorded_metrics(self, count: int) -> list[dict[str, Any]]:
        """The first `count` rows that an earlier process wrote."""
        return []

    def flush(self) -> None:
        pass

    def marks(self) -> dict[str, int]:
        """The lengths of the logs that a checkpoint vouches for."""
        return {}

    def rewind(self, marks: dict[str, int]) -> None:
        pass

    def checkpoint(self, step: int, packed: Packed) -> Path | None:
        """Its file, if one was written."""
        return None

    def conclude(self, summary: dict[str, Any], weights: Tensors, rest: Packed | None) -> None:
        pass

    def withdraw(self) -> None:
        """Remove a new run that was refused before its first release, so that its folder is free again."""

    def close(self) -> None:
        pass

    def _count(self, event: str, fields: dict[str, Any]) -> None:
        self.counts[event] += 1
        self.repeated_tasks += fields.get("repeated_tasks", 0)

    def _append(self, name: str, row: dict[str, Any]) -> None:
        pass


class Folder(Journal):
    """A run folder, which one process at a time may write.

    A resumed run only adds events until it has something to record. If it ends before, it takes them back.
    """

    folder: Path

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._encode = msgspec.json.Encoder(enc_hook=lambda value: value.tolist()).encode
        self._resume: _Resume | None = None
        self._new = False
        (folder / records.CHECKPOINTS).mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            self._logs = {name: files.enter_context((folder / name).open("ab")) for name in _LOGS}
            try:
                files.enter_context(storage.locked(self._logs[records.EVENTS]))
            except BlockingIOError:
                raise BadInput(f"{folder} is being written by another run") from None
            self._files = files.pop_all()
        self._write_trace = self._logs[records.TRACE].write

    @staticmethod
    def check_vacant(folder: Path) -> None:
        if (folder / records.SETTINGS).exists():
            raise BadInput(f"{folder} holds another run: choose another folder, or resume that run")
        ours = (*_LOGS, records.SUMMARY, records.MODEL, records.OUTPUT, records.INITIAL)
        taken = [folder / name for name in ours] + list((folder / records.CHECKPOINTS).glob("*.safetensors"))
        # A launch that was killed before it wrote its settings leaves empty logs and its starting point.
        for path in taken:
            if path.exists() and path.stat().st_size and not _is_abandoned_start(path):
                raise BadInput(f"the run would overwrite {path}: choose another folder")

    def begin(self, settings: Settings, start: Packed) -> None:
        """Write the starting point and the settings of a new run."""
        self._new = True
        storage.save(self.folder / records.INITIAL, start)
        self._write(records.SETTINGS, settings)

    def take_up(self, record: Record, settings: Settings, damaged: Sequence[Path]) -> None:
        """Carry on a recorded run with new `settings`, and without its `damaged` checkpoints."""
        for fields in record.events():
            self._count(fields["event"], fields)
        events = (self.folder / records.EVENTS).read_bytes()
        whole = events.rfind(b"\n") + 1  # a killed run may end in half a line
        self._resume = _Resume(settings, damaged, whole, events[whole:], {})
        self._logs[records.EVENTS].truncate(whole)

    def trace(self, entry: Entry) -> None:
        if self._resume:
            self._commit()
        try:
            if not self.failure:
                self._write_trace(self._encode(entry) + b"\n")
        except OSError as error:
            self._fail(error)

    def metrics(self, row: dict[str, Any]) -> None:
        self._commit()
        super().metrics(row)

    def recorded_metrics(self, count: int) -> list[dict[str, Any]]:
        return Record(self.folder).metrics(count)

    def flush(self) -> None:
        with self._writing():
            self._logs[records.TRACE].flush()

    def marks(self) -> dict[str, int]:
        self._commit()
        self.flush()
        return {name: (self.folder / name).stat().st_size for name in (records.TRACE, records.METRICS)}

    def rewind(self, marks: dict[str, int]) -> None:
        if self._resume:
            self._resume.marks = marks
            return
        with self._writing():
            for name in (records.TRACE, records.METRICS):
                self._logs[name].truncate(marks.get(name, 0))

    def checkpoint(self, step: int, packed: Packed) -> Path | None:
        """A checkpoint that cannot be written costs a warning, and no earlier one."""
        if self.failure:  # the logs have a gap, and a checkpoint would vouch for them
            return None
        earlier = self.checkpoints(self.folder)
        serial = _serial(earlier[0]) + 1 if earlier else 1
        path = self.folder / records.CHECKPOINTS / f"{serial:06}-step-{step}.safetensors"
        try:
            for log in self._logs.values():
                storage.sync(log.fileno())
            storage.save(path, packed)
        except OSError as error:
            self.event("checkpoint_failed", f"no checkpoint was written at step {step}: {error}", step=step)
            return None
        for old in earlier[KEPT_CHECKPOINTS - 1 :]:
            old.unlink()
        self.event("checkpoint", step=step, file=path.name)
        return path

    @staticmethod
    def checkpoints(folder: Path) -> list[Path]:
        """The newest first."""
        paths = (folder / records.CHECKPOINTS).glob("[0-9]*-step-*.safetensors")
        return sorted(paths, key=_serial, reverse=True)

    def conclude(self, summary: dict[str, Any], weights: Tensors, rest: Packed | None) -> None:
        self._commit()
        self.flush()
        if not self.failure:
            with self._writing():
                model = self.folder / records.MODEL
                storage.write_whole(model, lambda path: save_file(weights, path, {"format": "pt"}))
                if rest:
                    storage.save(self.folder / records.OUTPUT, rest)
                else:
                    (self.folder / records.OUTPUT).unlink(missing_ok=True)
                self._write(records.SUMMARY, summary)

    def withdraw(self) -> None:
        if self._new and not self._logs[records.TRACE].tell():
            with suppress(OSError):
                for name in (records.SETTINGS, records.INITIAL, *_LOGS):
                    (self.folder / name).unlink(missing_ok=True)
                (self.folder / records.CHECKPOINTS).rmdir()

    def close(self) -> None:
        with self._writing(), self._files:
            if self._resume:
                self._logs[records.EVENTS].truncate(self._resume.events_length)
                self._logs[records.EVENTS].write(self._resume.half_line)
                self._logs[records.EVENTS].flush()

    def _commit(self) -> None:
        """Make the changes that a resume has put off."""
        resume, self._resume = self._resume, None
        if resume:
            with self._writing():
                self._write(records.SETTINGS, resume.settings)
                (self.folder / records.SUMMARY).unlink(missing_ok=True)
                for path in resume.damaged:
                    path.rename(path.with_suffix(".damaged"))
                self.rewind(resume.marks)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        cause = f"cannot write to {self.folder}: {error.strerror or error}"
        self.failure = self.failure or RunFailed(f"{cause}; put that right, and resume the run")

    def _append(self, name: str, row: dict[str, Any]) -> None:
        if not self.failure:
            with self._writing():
                self._logs[name].write(self._encode(row) + b"\n")
                self._logs[name].flush()

    def _write(self, name: str, content: object) -> None:
        text = msgspec.json.format(self._encode(content)) + b"\n"
        storage.write_whole(self.folder / name, lambda path: path.write_bytes(text))


@dataclass
class _Resume:
    """What a resume is yet to change, and how the events ended before it."""

    settings: Settings
    damaged: Sequence[Path]
    events_length: int
    half_line: bytes
    marks: dict[str, int]


def _serial(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[0])


def _is_abandoned_start(path: Path) -> bool:
    return path.name == records.INITIAL and path.with_name(records.EVENTS).exists()
