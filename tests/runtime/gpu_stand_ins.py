"""What lagrad asks of CUDA and NCCL, played by the CPU and gloo."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.distributed as dist


class Gpus:
    """`opened` holds the GPUs on which a real process would by now have a context."""

    def __init__(self, patch, count, uuid_of=lambda device: device.index):
        self.current, self.opened, self.pinned = 0, set(), set()
        cudart = SimpleNamespace(cudaHostRegister=self._pin, cudaHostUnregister=self._unpin)
        calls = {
            "device_count": lambda: count,
            "current_device": lambda: self.current,
            "set_device": lambda device: None,
            "device": self._using,
            "get_device_properties": lambda device: SimpleNamespace(uuid=uuid_of(device)),
            "cudart": lambda: cudart,
            "check_error": lambda status: None,
        }
        for name, call in calls.items():
            patch.setattr(torch.cuda, name, call)
        patch.setattr(dist, "ProcessGroupNCCL", Nccl, raising=False)

    @contextmanager
    def _using(self, device):
        before, self.current = self.current, getattr(device, "index", device)
        yield
        self.current = before

    def _pin(self, address, size, flags):
        self.opened.add(self.current)
        self.pinned.add(address)

    def _unpin(self, address):
        self.opened.add(self.current)
        self.pinned.remove(address)


class Nccl:
    """As between the GPUs of one host, a collective with a dead rank neither ends nor fails."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        self.has_watchdog = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") != "1"
        self.aborted = False
        loopback = dist.ProcessGroupGloo._Options()
        loopback._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._gloo = dist.ProcessGroupGloo(store, rank, size, loopback)

    def allreduce(self, tensors):
        return _Work(self._gloo.allreduce(tensors))

    def broadcast(self, tensors, options):
        return _Work(self._gloo.broadcast(tensors, options))

    def abort(self):
        self.aborted = True


class _Work:
    def __init__(self, work):
        self._work = work

    def is_completed(self):
        try:
            return self._work.is_completed() and self._work.wait()
        except RuntimeError:
            return False

    def wait(self):
        assert self.is_completed(), "a wait would block, and see no signal"
