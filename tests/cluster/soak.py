"""Runs of every algorithm under random faults. Each must end as if nothing had happened.

    python -m tests.cluster.soak --count 200 --seed 0

The seed fixes each run's algorithm, hosts and faults. Where in the run a fault lands depends on the clock.
"""

import argparse
import functools
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import torch

import lagrad
from lagrad import algos
from lagrad.analysis.audit import audit
from lagrad.launch.bench import hosts
from lagrad.schedulers import Async, Delay, Intermittent, Layer
from tests.algos.table import CASES, Case
from tests.cluster.rig import Rig, traffic
from tests.support import is_gone, noisy, wait_for

RUN_SECONDS = 1.5  # of injected delay along the longest chain
LIVENESS_SECONDS = 0.6
FAULTS = ("kill", "freeze", "cut", "coordinator")

# Some runs send points of 3 MB, more than the kernel buffers, over links that need a quarter of a second.
SLOW_SHARE, SLOW_MBIT, SLOW_LIVENESS_SECONDS = 0.15, 100, 1
large = functools.partial(noisy, 750_000)
LARGE_CASES = [
    Case("large delay", large, algos.DelayedSGD(lr=0.05), Delay(3), 15),
    Case("large async", large, algos.DelayedSGD(lr=0.05), Async(3), 24),
    Case("large layer", large, algos.MinibatchSGD(lr=0.05), Layer(3), 5),
    Case("large with state", large, algos.Scaffold(lr=0.05), Intermittent(3, k=2), 3),
]


@functools.cache
def undisturbed(index):
    case = [*CASES, *LARGE_CASES][index]
    return lagrad.run(
        case.problem(), case.algorithm, case.scheduler, steps=case.steps, backend="inline"
    ).summary


class Trial:
    def __init__(self, rig, seed, number):
        self.rig, self.rng = rig, random.Random(f"{seed}/{number}")
        slow = hosts.available() and self.rng.random() < SLOW_SHARE
        index = len(CASES) + self.rng.randrange(len(LARGE_CASES)) if slow else number % len(CASES)
        self.case, self.expected = [*CASES, *LARGE_CASES][index], undisturbed(index)
        self.fired = Counter()
        several = slow or (hosts.available() and self.rng.random() < 0.6)
        self.hosts = rig.hosts(3, SLOW_MBIT if slow else None) if several else [None]
        possible = [fault for fault in FAULTS if fault != "cut" or self.hosts[0]]
        self.faults = self.rng.choices(possible, k=self.rng.randint(2, 4))
        if slow:
            self.faults[:2] = ["cut_in_transfer", self.rng.choice(["cut_in_transfer", *FAULTS])]
        self.options = {
            "steps": self.case.steps,
            "inject": f"exponential:ms={1e3 * RUN_SECONDS / self.expected['depth']}",
            "liveness_timeout": SLOW_LIVENESS_SECONDS if slow else LIVENESS_SECONDS,
        }

    def run(self):
        rig, case = self.rig, self.case
        own = {"out": rig.out, "workers": 3, "checkpoint_seconds": self.rng.choice([0.02, 0.2, 60])}
        if self.hosts[0]:
            own |= {"listen": "5555", "local_workers": 1}
        self.coordinator = rig.python(functools.partial(self._play, **own), host=self.hosts[0])
        follow = functools.partial(self._play, connect="host0:5555")
        followers = [rig.python(follow, host=host) for host in self.hosts[1:]]
        self.known = 0  # workers that joined earlier coordinators
        for fault in self.faults:
            self._until(lambda: len(rig.events("joined")) >= self.known + 3)
            time.sleep(self.rng.uniform(0, RUN_SECONDS / len(self.faults)))
            if not self._ended():
                self.fired[fault] += bool(getattr(self, f"_{fault}")())

        digest = self.coordinator.ends().out
        if case.imposed:
            assert digest.strip() == self.expected["digest"], "the digest differs from the undisturbed one"
            assert lagrad.Record(rig.out).summary["calls"] == self.expected["calls"]
        else:
            replayed = lagrad.replay(rig.out, case.problem(), case.algorithm, backend="inline")
            assert digest.strip() == replayed.summary["digest"], "the digest differs from the replay's"
        found = audit(rig.out)
        assert found.passed, found.findings
        for follower in followers:
            self._dismiss(follower, digest)
        assert not rig.leftovers()
        self.fired.update(runs=1, imposed=int(case.imposed), rollbacks=len(rig.events("rollback")))
        return self.fired

    def _play(self, **own):
        case = self.case
        print(
            lagrad.run(case.problem(), case.algorithm, case.scheduler, **self.options, **own).summary[
                "digest"
            ]
        )

    def _resume(self):
        print(lagrad.resume(self.rig.out, self.case.problem(), self.case.algorithm).summary["digest"])

    def _kill(self, fault=signal.SIGKILL):
        """True if the coordinator noticed, as for the other faults."""
        pid = self.rng.choice(self.rig.events("joined")[self.known :][-3:])["pid"]
        if is_gone(pid):
            return False
        with suppress(ProcessLookupError):
            os.kill(pid, fault)
        return self._until(lambda: any(f"(pid {pid} " in lost["message"] for lost in self.rig.events("lost")))

    def _freeze(self):
        return self._kill(signal.SIGSTOP)

    def _cut(self):
        host, before = self.rng.choice(self.hosts), len(self.rig.events("lost"))
        host.cut()
        time.sleep(self.rng.uniform(0.5, 3) * self.options["liveness_timeout"])  # the short ones go unnoticed
        noticed = len(self.rig.events("lost")) > before
        self.fired["unnoticed cuts"] += not noticed
        host.mend()
        return noticed

    def _cut_in_transfer(self):
        """The link stays down until the coordinator has noticed, so one that hangs fails the run."""
        host, direction = self.rng.choice(self.hosts[1:]), self.rng.choice(["down", "up"])
        counts = [traffic(host)[direction]]

        def is_busy():
            counts.append(traffic(host)[direction])
            return counts[-1] - counts[-2] > 50_000

        wait_for(lambda: self._ended() or is_busy(), 60)
        if self._ended():
            return False
        before = len(self.rig.events("lost"))
        host.cut()
        noticed = self._until(
            lambda: any(f"on {host.name})" in lost["message"] for lost in self.rig.events("lost")[before:])
        )
        host.mend()
        return noticed

    def _coordinator(self):
        self.coordinator.popen.kill()
        if self.coordinator.popen.wait() != -signal.SIGKILL:
            return False
        unfinished, before = lagrad.Record(self.rig.out).summary is None, len(self.rig.events("resumed"))
        self.known = len(self.rig.events("joined"))
        self.coordinator = self.rig.python(self._resume, host=self.hosts[0])
        self._until(lambda: len(self.rig.events("resumed")) > before)
        self.fired["resumes from a checkpoint"] += unfinished and self.rig.events("resumed")[-1]["step"] > 0
        return unfinished

    def _dismiss(self, follower, digest):
        """A host that was cut off at the end waits for the coordinator to come back."""
        with suppress(AssertionError):
            wait_for(lambda: follower.popen.poll() is not None, 2)
        follower.popen.kill()
        follower.popen.wait()
        assert (follower.out, follower.err) in ((digest, ""), ("", "")), follower.err
        self.fired["hosts that missed the end"] += not follower.out

    def _ended(self):
        return self.coordinator.popen.poll() is not None

    def _until(self, condition):
        wait_for(lambda: self._ended() or condition(), 60)
        return condition()


def trial(seed, number):
    """The faults that fired. A failure keeps its folder."""
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    with closing(Rig(folder)) as rig:
        one = Trial(rig, seed, number)
        try:
            fired = one.run()
        except Exception as error:
            raise AssertionError(
                f"run {number}, {one.case.id}, {one.faults}, in {folder}: {error!r}"
            ) from error
    shutil.rmtree(folder)
    return fired


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=3, help="runs at once")
    given, total = parser.parse_args(), Counter()
    torch.set_num_threads(1)
    for index in range(len(CASES) + len(LARGE_CASES)):
        undisturbed(index)
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("fork")) as pool:
        for future in [pool.submit(trial, given.seed, number) for number in range(given.count)]:
            if error := future.exception():
                print(error, flush=True)
            total.update({"failures": 1} if error else future.result())
    print({"failures": 0, **total})
    raise SystemExit(bool(total["failures"]))


if __name__ == "__main__":
    main()
