"""A small cluster: hosts, the processes that run on them, and what they leave behind."""

import itertools
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import torch.distributed.run
import torch.utils.serialization  # noqa: F401 - imported here once, and not in every fork

import lagrad
import lagrad.launch.again
import lagrad.launch.cli
from lagrad.launch.bench import hosts
from tests.cluster.forks import Fork, Popen
from tests.support import events, is_gone, wait_for

ROOT = Path(__file__).parents[2]
PROBLEMS = ROOT / "tests/cluster/problems.py"


class Process:
    def __init__(self, popen, host, log):
        self.popen, self.pid, self.host, self._log = popen, popen.pid, host, log

    @property
    def out(self):
        return self._log.with_suffix(".out").read_text()

    @property
    def err(self):
        return self._log.with_suffix(".err").read_text()

    def ends(self, status=0, seconds=150):
        """Wait for the end, and check the exit status."""
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(seconds)
        assert self.popen.returncode == status, f"status {self.popen.returncode}:\n{self.err}"
        return self

    def summary(self):
        return json.loads(self.ends().out)


class Rig:
    """Its processes work in `folder`, and by default on a host of their own where one can be made."""

    def __init__(self, folder):
        self.folder, self.out = folder, folder / "run"
        self.secret = secrets.token_hex(8)
        self._stack = ExitStack()
        self._processes = []
        self._names = itertools.count()
        self._temporary = Path(tempfile.mkdtemp())  # short, for the paths of sockets
        self._stack.callback(shutil.rmtree, self._temporary)
        self._host = self.hosts(1)[0] if hosts.available() else None
        self._stack.callback(self._end_all)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"

    def hosts(self, count, mbit=None):
        if not hosts.available():
            pytest.skip("network namespaces need root, iproute2 and util-linux")
        return self._stack.enter_context(hosts.hosts(count, mbit))

    def python(self, *words, host=None, env=None, forked=True):
        """Start `python words`, or a function. In `env`, None removes a variable."""
        host, log = host or self._host, self.folder / f"process{next(self._names)}"
        own = {"LAGRAD_SECRET": self.secret, "TMPDIR": self._temporary, "PYTHONPATH": ROOT}
        wanted = {**os.environ, **own, "HOME": self.folder, "OMP_NUM_THREADS": 1, **(env or {})}
        command = [sys.executable, *(word if callable(word) else str(word) for word in words)]
        with log.with_suffix(".out").open("w") as out, log.with_suffix(".err").open("w") as err:
            popen = (Fork if forked else Popen)(
                host.command(*command) if host and not forked else command,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=self.folder,
                env={name: str(value) for name, value in wanted.items() if value is not None},
                preexec_fn=host.enter if host and forked else None,
                start_new_session=True,
            )
        self._processes.append(popen)
        return Process(popen, host, log)

    def lagrad(self, *words, **how):
        return self.python("-m", "lagrad", *words, **how)

    def worker(self, *words, address=None, **how):
        return self.lagrad("worker", "--connect", address or self.address, *words, **how)

    def torchrun(self, *words, ranks=2, **how):
        """On one node."""
        meeting = ["--master-addr=127.0.0.1", f"--master-port={self.port}", f"--nproc-per-node={ranks}"]
        return self.python("-m", "torch.distributed.run", *meeting, *words, **how)

    def torchrun_on(self, nodes, *words):
        """A rank on each of `nodes`, which meet at the first one's name."""
        meeting = [f"--nnodes={len(nodes)}", f"--master-addr={nodes[0].name}", f"--master-port={self.port}"]
        return [
            self.python("-m", "torch.distributed.run", *meeting, f"--node-rank={rank}", *words, host=node)
            for rank, node in enumerate(nodes)
        ]

    def script(self, text):
        path = self.folder / "train.py"
        path.write_text(text)
        return path

    def hold(self):
        """Until `release`, the calls of the paced problems get ever slower, so that the run cannot end."""
        (self.folder / "hold").touch()

    def release(self):
        (self.folder / "hold").unlink()

    def events(self, kind):
        return events(self.out, kind)

    def sees(self, kind, count=1):
        """Wait for that many events of a kind in the run's folder."""
        wait_for(lambda: len(self.events(kind)) >= count, 90)
        return self.events(kind)

    def sees_work(self, count=1):
        """Wait until that many workers have had a task released from now on."""
        trace = self.out / "trace.jsonl"
        known = wait_for(lambda: trace.exists() and [trace.read_text().count("\n")], 90)[0]

        def workers():
            return {json.loads(line)["worker"] for line in trace.read_text().split("\n")[known:-1]} - {None}

        wait_for(lambda: len(workers()) >= count, 90)

    def leftovers(self, seconds=30):
        """The processes and private directories that stay. Shared memory goes with its processes."""
        deadline = time.monotonic() + seconds
        while (found := [*self._running(), *self._temporary.glob("lagrad*")]) and time.monotonic() < deadline:
            time.sleep(0.02)
        return found

    def close(self):
        self._stack.close()

    def _running(self):
        everyone = psutil.process_iter(["cwd"])
        return [p for p in everyone if p.info["cwd"] == str(self.folder) and not is_gone(p.pid)]

    def _end_all(self):
        for process in self._running():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for popen in self._processes:
            popen.wait()


def traffic(host):
    """The bytes that the host's link has brought "down" to it, and taken "up" from it."""
    table = Path(f"/proc/{host._holder}/net/dev").read_text()
    counts = table.partition(f"{hosts.INTERFACE}:")[2].split()
    return {"down": int(counts[0]), "up": int(counts[8])}


def flags(problem, algo, schedule, steps, *more):
    """The words of `lagrad run` for one of problems.py, with the run's folder where a rig looks for it."""
    pieces = ["--problem", f"{PROBLEMS}:{problem}", "--algo", algo, "--schedule", schedule]
    return ["run", *pieces, "--steps", steps, "--out", "run", "--json", *more]


def alone(problem, algo, schedule, steps, **options):
    """The undisturbed run, in this process."""
    return lagrad.run(f"{PROBLEMS}:{problem}", algo, schedule, steps=steps, backend="inline", **options)


def digest(*run, **options):
    return alone(*run, **options).summary["digest"]
