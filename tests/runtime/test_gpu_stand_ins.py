"""The choices that lagrad makes around GPUs, checked without one. test_cuda.py needs a real one."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import lagrad
from lagrad.launch.prepare import prepare
from lagrad.launch.process_state import borrowed
from lagrad.runtime.nccl import NcclGroup
from lagrad.runtime.transport import Patience
from lagrad.workers.pool import CPU, Pool
from tests.runtime.gpu_stand_ins import Gpus

LAYER = "echo", "minibatch-sgd", "layer:machines=32"


@pytest.mark.parametrize(
    ("gpus", "options", "workers"),
    [
        (1, {"device": "cuda"}, 1),
        (4, {"device": "cuda"}, 4),
        (4, {"device": torch.device("cuda", 2)}, 1),
        (4, {"device": "cuda", "backend": "gloo"}, 4),
        (4, {"device": torch.device("cpu"), "backend": "nccl"}, 4),
        (4, {"device": "cuda:1", "backend": "nccl"}, 1),
        (2, {"device": "cuda", "inject": "slow:ms=9"}, 16),
        (2, {"backend": "nccl", "inject": "slow:ms=9"}, 2),
        (1, {"device": "cuda", "workers": 5}, 5),
        (1, {}, 32),
    ],
    ids=str,
)
def test_the_default_workers_follow_the_gpus_and_not_the_cores(monkeypatch, gpus, options, workers):
    Gpus(monkeypatch, gpus)
    monkeypatch.setattr("lagrad.launch.prepare.usable_cores", lambda: 64)
    assert prepare(*LAYER, steps=1, **options).workers == workers


def test_a_free_run_has_a_machine_for_each_gpu(monkeypatch):
    Gpus(monkeypatch, 2)
    monkeypatch.setattr("lagrad.launch.prepare.usable_cores", lambda: 64)
    launch = prepare("echo", "delayed-sgd", "async", steps=1, device="cuda")
    assert (launch.workers, launch.plan.setting.scheduler.machines) == (2, 2)


@pytest.mark.parametrize("options", [{"workers": 3}, {"workers": 2, "device": "cuda:1"}])
def test_local_nccl_workers_that_would_share_a_gpu_are_refused(monkeypatch, options):
    Gpus(monkeypatch, 2)
    with pytest.raises(lagrad.BadInput, match="a GPU for each"):
        prepare(*LAYER, steps=1, backend="nccl", **options)


def test_pinned_memory_opens_only_the_gpu_of_the_run(monkeypatch):
    gpus = Gpus(monkeypatch, 2)
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: nullcontext())
    with borrowed(1, torch.device("cuda", 1)):
        pool = Pool(pinned=True)
    pool.empty((5000,), torch.float32)
    assert (gpus.current, len(gpus.pinned)) == (0, 1)
    del pool
    gc.collect()
    assert (gpus.opened, gpus.pinned) == ({1}, set())


def joined():
    """Two ranks of an NCCL group, as threads."""
    store, patience = dist.HashStore(), Patience(60, 600, 60, False)
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda rank: NcclGroup(store, rank, 2, CPU, "127.0.0.1", patience), (0, 1)))


@pytest.fixture
def own_gpus(monkeypatch):
    Gpus(monkeypatch, 2, lambda device: os.urandom(8).hex())
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")  # two threads would race to set and restore it


def test_a_dead_nccl_rank_ends_the_wait_long_before_the_task_timeout(own_gpus):
    first, second = joined()
    second.close()
    del second
    with pytest.raises(lagrad.RunFailed, match="lost contact with another rank of the nccl group") as caught:
        first.sum(torch.ones(1))
    assert "Timed out" not in str(caught.value)
    assert first._nccl.aborted


def test_a_frozen_nccl_rank_is_reported_and_then_given_up(own_gpus):
    first, second = joined()
    events, first._patience = [], Patience(0.1, 0.3, 60, False)
    first.log = lambda event, _: events.append(event)
    with pytest.raises(lagrad.RunFailed, match="Timed out after task_timeout"):
        first.sum(torch.ones(1))
    assert (events, first._nccl.aborted) == (["stalled"], True)
    second.sum(torch.ones(1))  # lets the stand-in's own all-reduce end


def test_torch_starts_no_watchdog_for_the_group_and_the_environment_is_left_alone(monkeypatch):
    Gpus(monkeypatch, 1)
    monkeypatch.delenv("TORCH_NCCL_BLOCKING_WAIT", raising=False)
    alone = NcclGroup(dist.HashStore(), 0, 1, CPU, "127.0.0.1", Patience(60, 60, 60, False))
    assert not alone._nccl.has_watchdog
    assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ
