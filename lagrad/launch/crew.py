"""Start this host's workers through the fork server, and see that none outlives the run."""

import os
import pickle
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from lagrad.errors import BadInput, RunFailed
from lagrad.launch.forkserver import WORK, Order

_SERVER_ENVIRONMENT = {
    # Thread pools do not survive a fork. Workers set their own count afterwards.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # So that a module which asks for CUDA on import does not ruin it for the forked workers.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # Keep freed activations and gradients, instead of faulting their pages in again at every step.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"),  # and in huge pages
}
_LONGEST_DIRECTORY = 70  # the path of a socket holds about 100 bytes
EXIT_SECONDS = 10  # for a fork server or a nursery to end by itself, before it is killed


class _Server:
    def __init__(self) -> None:
        self._requests, theirs = socket.socketpair()
        self._used = False
        self._lock = threading.Lock()
        code = f"import sys; sys.path[:] = {_import_path()!r}; import lagrad.launch.forkserver as server"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", f"{code}; server.main({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _SERVER_ENVIRONMENT,
                start_new_session=True,  # it must outlive a kill of the launcher's group, to clean up
            )

    def nursery(self, directory: Path, modules: Sequence[str]) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, self._lock:
            socket.send_fds(
                self._requests, [pickle.dumps((str(directory), modules))], [theirs.fileno(), 1, 2]
            )
        self._used = True
        return ours

    def keep_running(self) -> None:
        """Continue it if a signal has stopped it. It does the same for its nurseries."""
        self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self._requests.shutdown(socket.SHUT_WR)  # forked children of the user's may hold it open
        self._requests.close()
        if self._used:
            self.keep_running()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_SECONDS)
        self._process.kill()
        self._process.wait()


def _import_path() -> list[str]:
    """`sys.path` as Python reads it: entries that are not strings, such as a `Path`, do not count."""
    return [str(entry) for entry in sys.path if isinstance(entry, str)]


def private_directory() -> Path:
    """A new temporary directory that only this user can enter, with a path short enough for a socket."""
    try:
        short = len(os.fsencode(tempfile.gettempdir())) < _LONGEST_DIRECTORY
        return Path(tempfile.mkdtemp(prefix="lagrad-", dir=None if short else "/tmp"))
    except OSError as error:
        raise _cannot_write("a temporary directory", error) from None


def _cannot_write(what: str, error: OSError) -> BadInput:
    return BadInput(f"cannot write {what}: {error.strerror}; free some space, or set TMPDIR to another place")


_servers: dict[int, _Server] = {}


@contextmanager
def warm() -> Iterator[None]:
    """Keep one fork server for all the runs inside, which then start in milliseconds.

    Otherwise each run waits about a second for its own to import torch.
    """
    if os.getpid() in _servers:
        yield
        return
    _servers[os.getpid()] = _Server()
    try:
        yield
    finally:
        _servers.pop(os.getpid()).close()


class Crew:
    """This host's workers for one run. `directory` is private, and is removed whatever happens."""

    def __init__(self, size: int, modules: Sequence[str] = ()) -> None:
        self.name = secrets.token_hex(8)
        self.size = size
        self._nursery: int | None = None
        self._next_nudge = 0.0
        with ExitStack() as stack:
            self._server = _servers.get(os.getpid()) or stack.enter_context(closing(_Server()))
            self.directory = private_directory()
            stack.callback(shutil.rmtree, self.directory, ignore_errors=True)
            self._socket = stack.enter_context(self._server.nursery(self.directory, modules))
            self._control: Connection = stack.enter_context(Connection(os.dup(self._socket.fileno())))
            self._stack = stack.pop_all()

    def start(self, work: Callable[[int], bool], restart: bool) -> None:
        """Call `work(place)` in each worker. With `restart`, one that dies or returns False is replaced."""
        from lagrad.launch import pickling  # it imports torch

        file = self.directory / WORK
        try:
            pickling.save(work, file)
        except (OSError, RuntimeError):
            try:  # torch does not say why a write failed, so find out with one of our own
                with file.open("ab") as rest:
                    rest.write(bytes(1 << 20))
            except OSError as error:
                raise _cannot_write(f"the workers' copy of the problem to {file.parent}", error) from None
            raise
        environment = os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        self._control.send(Order(self.size, restart, os.getcwd(), _import_path(), environment))

    def kill(self, pid: int) -> None:
        with suppress(OSError):
            self._control.send(pid)

    def deaths(self) -> list[tuple[int, str]]:
        found = []
        if (now := time.monotonic()) > self._next_nudge:
            self._next_nudge = now + 1
            self._server.keep_running()
        try:
            while self._control.poll():
                kind, *content = self._control.recv()
                if kind == "began":
                    self._nursery = content[0]
                elif kind == "died":
                    found.append((content[0], content[1]))
                elif kind == "failed":
                    raise content[0]
        except (EOFError, OSError):
            raise RunFailed("the process that starts this host's workers has died") from None
        return found

    def close(self) -> None:
        """Returns once the workers are gone."""
        with self._stack:
            self._server.keep_running()
            if not self._nursery_ends() and self._nursery:  # it is stuck, or was killed and left its workers
                with suppress(ProcessLookupError):
                    os.killpg(self._nursery, signal.SIGKILL)

    def _nursery_ends(self) -> bool:
        with suppress(EOFError, OSError):
            self._socket.shutdown(socket.SHUT_WR)
            while self._control.poll(EXIT_SECONDS):
                kind, *content = self._control.recv()
                if kind == "began":
                    self._nursery = content[0]
                elif kind == "ended":
                    return True
        return False
