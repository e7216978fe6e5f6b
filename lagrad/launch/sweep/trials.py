"""A sweep's runs: where each is kept, and running them in turn or in a pool."""

import os
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from pathlib import Path

from lagrad.errors import BadInput, Diverged
from lagrad.launch import pickling
from lagrad.launch.run import run
from lagrad.launch.sweep.plan import Candidate
from lagrad.problems import Problem
from lagrad.problems.flags import TorchFlags

_ENDING = "ending.txt"

_problem: Problem
"""In a process of the pool, the problem that all its trials share."""


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    seed: int
    folder: Path

    @property
    def name(self) -> str:
        return f"{self.candidate.arm} ({self.candidate.settings}) seed {self.seed}"

    @property
    def ending(self) -> str | None:
        """How it ended: "done", or the message of its divergence. None if it has not run to its end."""
        marker = self.folder / _ENDING
        return marker.read_text(encoding="utf-8") or None if marker.exists() else None

    def run(self, problem: Problem) -> None:
        if self.folder.exists():
            shutil.rmtree(self.folder)  # this very trial, cut short
        method, ending = self.candidate, "done"
        options = {**method.options, "seed": self.seed, "name": self.name, "out": self.folder}
        try:
            run(problem, method.algorithm, method.scheduler, **options)
        except Diverged as error:
            ending = f"diverged: {error}"
        except Exception as error:
            error.add_note(f"in the sweep's run {self.name}")
            raise
        (self.folder / _ENDING).write_text(ending, encoding="utf-8")


def in_turn(problem: Problem, trials: Sequence[Trial]) -> Iterator[Trial]:
    for trial in trials:
        trial.run(problem)
        yield trial


def in_pool(problem: Problem, trials: Sequence[Trial], jobs: int) -> Iterator[Trial]:
    # Unlike multiprocessing, loky takes lambdas and does not run the user's script again.
    from joblib.externals.loky import ProcessPoolExecutor

    try:
        shared, own = pickling.dumps(problem), [pickling.dumps(trial) for trial in trials]
    except Exception as error:
        raise BadInput(f"cannot send the sweep to other processes ({error}): pass jobs=1") from None
    pool = ProcessPoolExecutor(jobs, initializer=_join, initargs=(os.getpid(), TorchFlags(), shared))
    try:
        futures = {pool.submit(_run, sent): trial for sent, trial in zip(own, trials, strict=True)}
        for future in as_completed(futures):
            future.result()
            yield futures[future]
    finally:
        pool.shutdown(kill_workers=True)


def _join(parent: int, flags: TorchFlags, problem: bytes) -> None:
    def leave_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    global _problem
    threading.Thread(target=leave_with_parent, daemon=True).start()
    flags.apply()
    _problem = pickling.loads(problem)


def _run(trial: bytes) -> None:
    pickling.loads(trial).run(_problem)
