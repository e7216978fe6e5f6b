"""Links that are slow, or that fall silent while a tensor is crossing them."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from functools import cache, partial

import pytest
import torch
import torch._dynamo  # optimizers import it: here once, and not in every fork

import lagrad
from lagrad.runtime import wire
from lagrad.runtime.clocks import ClockOffset
from lagrad.runtime.liveness import Silence, Traffic
from tests.cluster.rig import traffic
from tests.support import wait_for

LIVENESS = 2
ADDRESS = "host0:5555"
LARGE = 2_000_000  # numbers: more than the kernel's buffers hold, so a heartbeat waits behind them


def descend(dim, steps=1, **where):
    options = {"steps": steps, "liveness_timeout": LIVENESS} | where
    print(json.dumps(lagrad.run(f"echo:dim={dim}", "delayed-sgd:lr=0.5", "path", **options).summary))


def own_loop(dim, steps=2, liveness=LIVENESS, **where):
    model = torch.nn.Linear(dim, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rounds = "intermittent:machines=2,k=1"
    with lagrad.attach(model, optimizer, "local-sgd", rounds, liveness_timeout=liveness, **where) as job:
        for _ in range(steps):
            model.weight.grad = torch.full_like(model.weight, 1 + where.get("rank", 0))
            optimizer.step()
    print(json.dumps(job.summary))


def await_transfer(host, direction):
    """Wait until a tensor is well on its way to the host ("down") or from it ("up")."""
    wait_for(lambda: traffic(host)[direction] > 500_000)


def on(host, *command):
    subprocess.run(host.command(*command), check=True, capture_output=True)


def mute(host, other):
    """Drop what `host` sends to `other`, and leave the opposite direction alone."""
    on(host, "ip", "neighbor", "replace", other.address, "lladdr", "02:00:00:00:00:ff", "dev", "eth0")


@pytest.mark.parametrize("direction", ["down", "up"])
def test_a_run_goes_on_when_a_link_is_cut_under_a_tensor(rig, direction):
    a, b, c = rig.hosts(3, mbit=100)
    coordinator = rig.python(partial(descend, LARGE, listen="5555", out=rig.out), host=a)
    rig.sees("listening")
    victim = rig.python(partial(descend, LARGE, connect=ADDRESS, wait_timeout=5), host=b)
    await_transfer(b, direction)
    b.cut()
    rig.sees("lost")
    rig.python(partial(descend, LARGE, connect=ADDRESS), host=c).ends()
    expected = lagrad.run(f"echo:dim={LARGE}", "delayed-sgd:lr=0.5", "path", steps=1, backend="inline")
    assert coordinator.summary()["digest"] == expected.summary["digest"]
    assert "no coordinator answered" in victim.ends(1).err


@pytest.mark.parametrize("direction", ["down", "up"])
@pytest.mark.parametrize("silent", ["both", "coordinator", "rank"])
def test_both_ends_of_an_attached_job_notice_a_link_that_falls_silent_under_a_tensor(rig, direction, silent):
    a, b = rig.hosts(2, mbit=100)
    first = rig.python(partial(own_loop, LARGE, listen="5555", out=rig.out), host=a)
    rig.sees("listening")
    second = rig.python(partial(own_loop, LARGE, connect=ADDRESS, rank=1, wait_timeout=5), host=b)
    await_transfer(b, direction)
    {"both": b.cut, "coordinator": partial(mute, a, b), "rank": partial(mute, b, a)}[silent]()
    cut = time.time()
    assert rig.sees("lost")[0]["time"] - cut < 3 * LIVENESS  # within one, on a host that is not overloaded
    assert first.summary()["faults"]["lost_workers"] == 1
    second.ends(1, seconds=30)


def test_a_link_that_needs_longer_than_the_timeout_for_one_frame_is_alive(rig):
    a, b = rig.hosts(2, mbit=0.4)  # 2.4 s for each copy of the model
    coordinator = rig.python(partial(descend, 30_000, listen="5555"), host=a)
    follower = rig.python(partial(descend, 30_000, connect=ADDRESS), host=b)
    summary = coordinator.summary()
    assert summary["faults"]["lost_workers"] == 0
    assert summary["seconds"] > 2 * LIVENESS
    assert follower.summary()["digest"] == summary["digest"]


def test_a_forwarded_port_that_trickles_is_alive(rig):
    def trickle(source, sink):
        with suppress(OSError):
            while piece := source.recv(200):
                sink.sendall(piece)
                time.sleep(0.02)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def forward():
        with socket.create_server(("127.0.0.1", 5556)) as server:
            while True:
                ends = server.accept()[0], socket.create_connection(("127.0.0.1", 5555))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=trickle, args=pair, daemon=True).start()

    [host] = rig.hosts(1)
    coordinator = rig.python(partial(descend, 7000, listen="127.0.0.1:5555", out=rig.out), host=host)
    rig.sees("listening")
    forwarder = rig.python(forward, host=host)

    def follow():
        wire._host = cache(lambda: None)  # as from another host
        descend(7000, connect="127.0.0.1:5556")

    follower = rig.python(follow, host=host)
    summary = coordinator.summary()
    assert (summary["faults"]["lost_workers"], follower.summary()["digest"]) == (0, summary["digest"])
    assert summary["seconds"] > 2 * LIVENESS
    forwarder.popen.kill()


@pytest.mark.parametrize(
    ("at_second", "alive"),
    [
        pytest.param(lambda t: Traffic(40 * t, t, t, 0), True, id="heartbeats"),
        pytest.param(lambda t: Traffic(0, t, t, 0), True, id="data behind a gap"),
        pytest.param(lambda t: Traffic(0, 0, t, 50_000), True, id="our tensor drains"),
        pytest.param(lambda t: Traffic(0, 0, t, 80), False, id="only its kernel answers"),
        pytest.param(lambda t: Traffic(0, 0, 0, 50_000), False, id="our tensor is stuck"),
        pytest.param(lambda t: Traffic(0, t, 0, 80), False, id="it repeats itself and hears nothing"),
    ],
)
def test_what_counts_as_a_sign_of_life(at_second, alive):
    silence = Silence(at_second(0))
    assert [silence.update(at_second(t), 1) for t in (1, 2, 3)] == ([0, 0, 0] if alive else [1, 2, 3])


def test_a_worker_that_freezes_while_a_tensor_is_sent_to_it_is_replaced(rig):
    """Its kernel goes on acknowledging what it is sent."""
    a, b = rig.hosts(2, mbit=100)
    coordinator = rig.python(partial(descend, LARGE, listen="5555", out=rig.out), host=a)
    rig.python(partial(descend, LARGE, connect=ADDRESS), host=b)
    await_transfer(b, "down")
    os.kill(rig.events("joined")[0]["pid"], signal.SIGSTOP)
    assert coordinator.summary()["faults"]["lost_workers"] == 1


def test_both_ends_may_hold_the_interpreter_lock_for_longer_than_the_timeout(rig):
    def hold_the_lock(*_):
        ctypes.PyDLL(None).sleep(LIVENESS + 1)

    def grad(x, rng):
        with suppress(FileNotFoundError):
            os.rename("cue", "cue.taken")
            hold_the_lock()
        return x

    class Pondering(lagrad.algos.DelayedSGD):
        def tell(self, state, result):
            if result.slot.step == 0:
                hold_the_lock()

    def play(**where):
        problem = lagrad.problems.Function([1.0], grad=grad)
        result = lagrad.run(problem, Pondering(0.1), "path", steps=2, liveness_timeout=LIVENESS, **where)
        print(json.dumps(result.summary))

    a, b = rig.hosts(2)
    coordinator = rig.python(partial(play, listen="5555", out=rig.out), host=a)
    follower = rig.python(partial(play, connect=ADDRESS), host=b)
    rig.sees("joined")
    (rig.folder / "cue").touch()
    follower.ends()
    assert coordinator.summary()["faults"]["lost_workers"] == 0
    assert (rig.folder / "cue.taken").exists()


def test_a_job_that_is_suspended_as_a_whole_loses_nobody(rig):
    a, b = rig.hosts(2)
    slow = partial(descend, 2, steps=20, inject="slow:ms=50")
    coordinator = rig.python(partial(slow, listen="5555", out=rig.out), host=a)
    follower = rig.python(partial(slow, connect=ADDRESS), host=b)
    everyone = coordinator.pid, follower.pid, rig.sees("joined")[0]["pid"]
    for number, seconds in ((signal.SIGSTOP, LIVENESS + 0.5), (signal.SIGCONT, 0)):
        for pid in everyone:
            os.kill(pid, number)
        time.sleep(seconds)
    assert coordinator.summary()["faults"]["lost_workers"] == 0


def test_the_trace_shows_both_transfers_of_a_host_whose_clock_is_another_and_that_dialled_early(rig):
    a, b = rig.hosts(2, mbit=8)  # 1 s for each copy of the model

    def follow():
        monotonic = time.monotonic
        time.monotonic = lambda: monotonic() + 1000
        own_loop(250_000, steps=1, liveness=20, connect=ADDRESS, rank=1)

    follower = rig.python(follow, host=b)
    time.sleep(2)
    rig.python(partial(own_loop, 250_000, steps=1, liveness=20, listen="5555", out=rig.out), host=a).ends()
    follower.ends()
    [entry] = [entry for entry in lagrad.Record(rig.out).trace() if entry.machine == 1 and entry.calls]
    assert entry.started - entry.granted > 0.7
    assert entry.arrived - entry.finished > 0.7


@pytest.mark.parametrize("drift", [-1e-4, 0, 1e-4])
def test_the_clock_offset_follows_a_drift_and_ignores_slow_messages(drift):
    def theirs(ours):
        return 500 + ours * (1 + drift)

    offset = ClockOffset(sent=theirs(0), received=3)  # the first message lay unread
    for now in range(10, 10_000, 10):
        offset.outward(now, theirs(now + 0.001))
        offset.inward(theirs(now + 0.001), now + 0.002)
        offset.inward(theirs(now + 1), now + 9)  # an upload
        assert theirs(now + 1) + offset.seconds == pytest.approx(now + 1, abs=0.002)


@pytest.mark.parametrize("listen", ["six:5555", ":5555"])
def test_a_name_with_only_an_ipv6_address_that_becomes_known_late(rig, listen):
    a, b = rig.hosts(2)
    if not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("this kernel has no IPv6")
    for number, host in enumerate((a, b), 1):
        on(host, "ip", "address", "add", f"fd00::{number}/64", "dev", "eth0", "nodad")
    follower = rig.python(partial(descend, 2, connect="six:5555"), host=b)
    time.sleep(0.5)
    for host in (a, b):  # each has an /etc/hosts of its own
        on(host, "sh", "-c", "echo fd00::1 six >> /etc/hosts")
    coordinator = rig.python(partial(descend, 2, listen=listen), host=a)
    assert coordinator.summary()["digest"] == follower.summary()["digest"]
