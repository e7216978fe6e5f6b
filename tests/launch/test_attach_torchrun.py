"""lagrad beside PyTorch's own tools. The ranks of the torchrun job run this file."""

import os
import random
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import lagrad
from lagrad import problems
from lagrad.algos import LocalSGD, MinibatchSGD
from lagrad.analysis.audit import audit
from lagrad.schedulers import Intermittent, Layer
from tests.launch.loops import batch, network

K, LAYERS = 4, 30


def supervised():
    return problems.Supervised(network(), mse_loss, batch(0, 0, size=100), batch_size=8)


def fit(model, optimizer, batches, after_step=lambda: None):
    for x, y in batches:
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
        after_step()


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return torch.get_num_threads(), torch.get_rng_state().tolist(), random.getstate(), handlers


def main(folder):
    dist.init_process_group("gloo")
    rank, found = dist.get_rank(), {}
    data = TensorDataset(*batch(rank, 0, size=48))

    def epochs(workers):
        loader = DataLoader(data, 8, num_workers=workers, generator=torch.Generator())
        for _ in range(2):
            yield from loader

    model, averager = network(), PeriodicModelAverager(K, warmup_steps=K - 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    fit(model, optimizer, epochs(0), lambda: averager.average_parameters(model.parameters()))
    found["averager"] = model.state_dict()

    found["taken up at"] = []
    for signalled in (True, False):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        pieces, options = (LocalSGD(), Intermittent(2, K)), {"out": folder / "signalled", "resume": True}
        with suppress(lagrad.Interrupted), lagrad.attach(model, optimizer, *pieces, **options) as job:
            found["taken up at"].append(job.steps)
            for number, one in islice(enumerate(epochs(0)), job.steps, None):
                if signalled and number == K:
                    signal.raise_signal(signal.SIGTERM)
                fit(model, optimizer, [one])
    found["signalled"] = model.state_dict()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(1))
    model = network(seed=rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    torch.set_num_threads(2)
    states = [process_state()]
    with lagrad.attach(model, optimizer, LocalSGD(), Intermittent(2, K), out=folder / "run"):
        fit(model, optimizer, epochs(1), lambda: states.append(process_state()))
    found["attach"] = model.state_dict()
    found["untouched"] = [state == process_state() for state in states]

    model, problem = network(), supervised()
    batches = (problem.batch(problems.Sample(0, 2 * layer + rank)) for layer in range(LAYERS))
    fit(DistributedDataParallel(model), torch.optim.Adam(model.parameters(), lr=0.01), batches)
    found["ddp"] = model.state_dict()
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_attach_equals_periodic_averaging_and_layer_with_adam_equals_ddp(tmp_path, request):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, "--nproc-per-node=2", "-m", "tests.launch.test_attach_torchrun", tmp_path],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        cwd=request.config.rootpath,
        check=True,
    )
    layered = lagrad.run(supervised(), MinibatchSGD(lr=0.01, optimizer="adam"), Layer(2), steps=LAYERS)
    for rank in range(2):
        found = torch.load(tmp_path / f"{rank}.pt")
        # Its DataLoader forked a worker in each epoch, beside the connection and the coordinator.
        torch.testing.assert_close(found["attach"], found["averager"], rtol=0, atol=1e-13)
        torch.testing.assert_close(layered.model.state_dict(), found["ddp"], rtol=0, atol=1e-13)
        torch.testing.assert_close(found["signalled"], found["attach"], rtol=0, atol=0)
        assert found["taken up at"] == [0, K]
        assert found["untouched"] == [True] * 13
        with pytest.raises(AssertionError):
            torch.testing.assert_close(found["attach"], network().state_dict())
    assert audit(tmp_path / "run").passed


if __name__ == "__main__":
    main(Path(sys.argv[1]))
