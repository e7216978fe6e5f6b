"""The model and the loop behind the sample folders that were made in Python."""

import torch
from torch import nn

import lagrad

DATA = torch.linspace(-20, 20, 96).sin().view(32, 3) + 2, torch.arange(32) % 2


def model():
    """Its buffers are registered in another order than that of their names."""
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2), nn.BatchNorm1d(2))
    layers.register_buffer("unchanging", torch.tensor([7.0, -torch.inf]))
    return layers


def problem():
    return lagrad.problems.Supervised(model(), nn.functional.cross_entropy, DATA, 8)


def run(steps, **options):
    """It ends with machine state, and with a round's results still unreleased."""
    pieces = (
        problem(),
        "local-sgd:lr=0.1,optimizer=sgd(momentum=0.5)",
        "intermittent:machines=2,k=2,overlap=true",
    )
    return lagrad.run(*pieces, steps=steps, eval_every=2, **options)


def loop(steps, **options):
    trained = model()
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.1, momentum=0.5)
    with lagrad.attach(trained, optimizer, "diloco", "intermittent:machines=1,k=2", **options) as job:
        for _ in range(job.steps, steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(trained(DATA[0]), DATA[1]).backward()
            optimizer.step()
    return trained
