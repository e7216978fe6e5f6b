"""The process that imports torch once, so that workers start in milliseconds. It never computes.

For each run it forks a nursery, which loads the run's work once and forks the workers, so they share one
copy of the data. The nursery replaces workers that die, and when the launcher is gone, however it went,
it kills them and removes the run's private directory.
"""

import gc
import importlib
import os
import pickle
import select
import shutil
import signal
import socket
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from lagrad.errors import BadInput, RunFailed

WORK = "work.pt"
REQUEST_BYTES = 1 << 16
RESTARTS, RESTART_WINDOW_SECONDS = 25, 5.0  # a worker that dies this often cannot start
_REPLACE = 75


@dataclass(frozen=True)
class Order:
    """The first message to a nursery. Later ones are pids to kill."""

    workers: int
    restart: bool
    cwd: str
    path: list[str]
    environment: dict[str, str]


def main(descriptor: int) -> None:
    """Serve requests: a directory and modules to import, with a control socket, stdout and stderr."""
    # Job managers signal every process. The launcher decides when these end, after its checkpoint.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    launcher, requests = os.getppid(), socket.socket(fileno=descriptor)
    importlib.import_module("lagrad.launch.hosting")
    while (ready := _readable(descriptor)) or os.getppid() == launcher:
        _continue_stopped_children(os.WNOHANG)
        if not ready:
            continue
        request, descriptors, _, _ = socket.recv_fds(requests, REQUEST_BYTES, 3)
        if not descriptors:
            _continue_stopped_children(0)
            break
        directory, modules = pickle.loads(request)
        for module in modules:
            importlib.import_module(module)
        if os.fork() == 0:
            requests.close()
            Nursery(Path(directory), *descriptors).run()
        for passed in descriptors:
            os.close(passed)
    os._exit(0)  # tearing torch down takes a third of a second


def _continue_stopped_children(flags: int) -> None:
    """Continue nurseries that a signal has stopped. Without WNOHANG, go on until all have ended."""
    with suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WUNTRACED | flags)[0]:  # with SIGCHLD ignored, only stops are reported
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def _readable(*descriptors: int) -> list[int]:
    """Waits half a second at most. `select` would refuse descriptors from 1,024 on."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(500)]


class Nursery:
    """Tells the launcher ("began", pid), ("died", pid, cause), ("failed", error) and ("ended",)."""

    def __init__(self, directory: Path, control: int, stdout: int, stderr: int) -> None:
        os.setpgid(0, 0)
        for passed, standard in ((stdout, 1), (stderr, 2)):
            os.dup2(passed, standard)
            os.close(passed)
        self._server = os.getppid()
        self._directory = directory
        self._control: Connection = Connection(control)
        self._places: dict[int, int] = {}
        self._starts: dict[int, deque[float]] = {}
        self._woken, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> NoReturn:
        try:
            self._control.send(("began", os.getpid()))
            self._order: Order = self._control.recv()
            try:
                self._work = self._load()
            except (Exception, SystemExit):
                self._control.send(
                    ("failed", RunFailed(f"workers cannot load the run:\n{traceback.format_exc()}"))
                )
            else:
                for place in range(self._order.workers):
                    self._start(place)
            self._watch()
        except (EOFError, OSError):
            pass
        finally:
            for pid in self._places:
                os.kill(pid, signal.SIGKILL)
            shutil.rmtree(self._directory, ignore_errors=True)
            for pid in self._places:
                os.waitpid(pid, 0)
            with suppress(OSError):
                self._control.send(("ended",))
            os.killpg(0, signal.SIGKILL)  # with whatever the workers started
            os._exit(0)

    def _load(self) -> Callable[[int], bool]:
        import torch

        from lagrad.launch import pickling

        os.chdir(self._order.cwd)
        sys.path[:] = self._order.path
        os.environ.clear()
        os.environ.update(self._order.environment)
        torch.set_num_threads(
            1
        )  # a child of a process that has used threads hangs in its first parallel step
        file = self._directory / WORK
        work: Callable[[int], bool] = pickling.load(file)
        file.unlink()
        gc.freeze()  # or the workers' collections would write to, and so copy, every page of objects
        return work

    def _watch(self) -> None:
        while os.getppid() == self._server:
            ready = _readable(self._control.fileno(), self._woken)
            if self._control.fileno() in ready and (doomed := self._control.recv()) in self._places:
                os.kill(doomed, signal.SIGKILL)
            if self._woken in ready:
                os.read(self._woken, 4096)
            while self._places and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._places:
                    self._mourn(ended[0], os.waitstatus_to_exitcode(ended[1]))

    def _mourn(self, pid: int, status: int) -> None:
        place, note = self._places.pop(pid), self._directory / str(pid)
        if note.exists():
            if error := pickle.loads(note.read_bytes()):
                self._control.send(("failed", error))
            return
        cause = f"killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        self._control.send(("died", pid, "it lost its connection" if status == _REPLACE else cause))
        starts = self._starts[place]
        if len(starts) == RESTARTS and time.monotonic() - starts[0] < RESTART_WINDOW_SECONDS:
            self._control.send(("failed", RunFailed(f"this host's worker {place} keeps dying: {cause}")))
        elif self._order.restart:
            self._start(place)

    def _start(self, place: int) -> None:
        self._starts.setdefault(place, deque(maxlen=RESTARTS)).append(time.monotonic())
        if pid := os.fork():
            self._places[pid] = place
            return
        try:
            self._control.close()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._live(place)
        finally:
            os._exit(_REPLACE)

    def _live(self, place: int) -> None:
        """A worker that is not to be replaced leaves a note, since user code can exit with any status."""
        error: Exception | None = None
        try:
            if not self._work(place):
                return
        except (BadInput, RunFailed) as known:
            error = known
        except Exception:
            error = RunFailed(f"this host's worker {place} failed:\n{traceback.format_exc()}")
        draft = self._directory / f"{os.getpid()}.draft"
        draft.write_bytes(pickle.dumps(error))
        draft.rename(draft.with_suffix(""))
