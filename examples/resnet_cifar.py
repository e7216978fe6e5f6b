"""Train a ResNet with BatchNorm on CIFAR-10: an ordinary loop, made local SGD by `lagrad.attach`.

Two processes on one machine:

    torchrun --standalone --nproc-per-node 2 examples/resnet_cifar.py --data cifar10.npz

Two machines, with the same LAGRAD_SECRET on both, and --node-rank 1 on the second:

    torchrun --nnodes 2 --node-rank 0 --master-addr first-host examples/resnet_cifar.py --data cifar10.npz

The file holds x_train, y_train, x_test and y_test, with images as N x 32 x 32 x 3 bytes.
CIFAR-10 is by Alex Krizhevsky.
"""

import argparse
import os

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import lagrad
from lagrad import algos, schedulers

parser = argparse.ArgumentParser()
source = parser.add_mutually_exclusive_group(required=True)
source.add_argument("--data")
source.add_argument("--synthetic", action="store_true", help="made-up images, to try the script")
parser.add_argument("--machines", type=int, default=int(os.environ.get("WORLD_SIZE", 1)))
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--k", type=int, default=8, help="steps between exchanges")
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--blocks", type=int, default=3, help="in each stage: 3 gives ResNet-20")
parser.add_argument("--width", type=int, default=16)
parser.add_argument("--out", help="a run folder")
args = parser.parse_args()

gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if gpu else torch.device("cpu")


def load(part: str) -> TensorDataset:
    if args.synthetic:  # each class is a colour under noise
        rng = np.random.default_rng(len(part))
        labels, colours = (
            rng.integers(10, size=256),
            np.random.default_rng(0).integers(192, size=(10, 1, 1, 3)),
        )
        images = colours[labels] + rng.integers(64, size=(256, 32, 32, 3))
    else:
        with np.load(args.data) as arrays:
            images, labels = arrays[f"x_{part}"], arrays[f"y_{part}"]
    pixels = torch.tensor(images, dtype=torch.float32).permute(0, 3, 1, 2).div_(64).sub_(2)
    return TensorDataset(pixels, torch.tensor(labels).long().flatten())


def augmented(images: torch.Tensor) -> torch.Tensor:
    """Flip each image or not, and shift the batch by up to four pixels."""
    flipped = torch.where(torch.rand(len(images), 1, 1, 1, device=device) < 0.5, images.flip(3), images)
    top, left = torch.randint(9, (2,)).tolist()
    return F.pad(flipped, (4, 4, 4, 4), mode="reflect")[..., top : top + 32, left : left + 32]


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs)
        )
        self.skip = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.body(x) + self.skip(x))


@torch.no_grad()
def accuracy(model: nn.Module) -> float:
    right = sum((model(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in DataLoader(test, 256))
    return right / len(test)


if args.synthetic:
    print("using synthetic images")
train, test = load("train"), load("test")
torch.manual_seed(0)
widths = [args.width * 2**stage for stage in range(3) for _ in range(args.blocks)]
model = nn.Sequential(
    *(convolution(3, args.width), nn.ReLU(), *map(Block, [args.width, *widths], widths)),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)),
).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
scaler = torch.amp.GradScaler(device.type, enabled=gpu)

rounds = schedulers.Intermittent(args.machines, args.k)
state = {"schedule": schedule, "scaler": scaler}
with lagrad.attach(model, optimizer, algos.LocalSGD(), rounds, state=state, out=args.out) as job:
    torch.manual_seed(job.rank)
    sampler = DistributedSampler(train, job.ranks, job.rank)
    for epoch in range(schedule.last_epoch, args.epochs):  # a restarted job begins its epoch again
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(train, args.batch_size, sampler=sampler):
            job.batch_size = len(labels)  # an epoch's last batch weighs less
            with torch.autocast(device.type, enabled=gpu):
                loss = F.cross_entropy(model(augmented(images.to(device))), labels.to(device))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        schedule.step()
        if job.rank == 0:
            job.log(accuracy=(score := accuracy(job.global_model())))
            print(f"epoch {epoch + 1}: {score:.1%}")

if job.rank == 0:
    print(f"after {job.summary['updates']} exchanges: test accuracy {accuracy(model.eval()):.4f}")
