"""Train a character-level transformer with DiLoCo, in a loop of your own.

Two processes on one machine:

    torchrun --standalone --nproc-per-node 2 examples/shakespeare_diloco.py --text input.txt

Two machines, with the same LAGRAD_SECRET on both:

    LAGRAD_LISTEN=:5555 python examples/shakespeare_diloco.py --text input.txt --machines 2
    LAGRAD_CONNECT=first-host:5555 python examples/shakespeare_diloco.py --text input.txt --machines 2

The baselines: `--method ddp` under torchrun, and `--method alone` under plain python.
Any text will do. tinyshakespeare is data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import lagrad
from lagrad import algos, schedulers

parser = argparse.ArgumentParser()
source = parser.add_mutually_exclusive_group(required=True)
source.add_argument("--text", type=Path)
source.add_argument("--synthetic", action="store_true", help="made-up text, to try the script")
parser.add_argument("--method", choices=["diloco", "ddp", "alone"], default="diloco")
parser.add_argument("--machines", type=int, default=int(os.environ.get("WORLD_SIZE", 1)))
parser.add_argument("--steps", type=int, default=1500, help="on each machine")
parser.add_argument("--k", type=int, default=50, help="steps between exchanges")
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--outer-lr", type=float, default=0.7)
parser.add_argument("--outer-momentum", type=float, default=0.5)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--out", help="a run folder; the script takes up the run that it finds there")
args = parser.parse_args()

CONTEXT, BATCH, WIDTH = 64, 16, 48

if args.synthetic:
    print("using synthetic text")
    text = " ".join(f"{n} and {n} make {2 * n}." for n in range(1000))
else:
    text = args.text.read_text(encoding="utf-8")
alphabet = {character: number for number, character in enumerate(sorted(set(text)))}
tokens = torch.tensor([alphabet[character] for character in text], device=args.device)
train, held_out = (part.unfold(0, CONTEXT + 1, 1) for part in tokens.tensor_split([len(tokens) * 9 // 10]))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(alphabet), WIDTH)
        self.position = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(alphabet)))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each character from those before it."""
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, windows.device)
        x = self.embedding(windows[:, :-1]) + self.position
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def validation_loss(model: nn.Module) -> float:
    windows = held_out[::CONTEXT]
    return sum(model(batch).item() * len(batch) for batch in windows.split(64)) / len(windows)


torch.manual_seed(args.seed)
model = Transformer().to(args.device)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps, eta_min=args.lr / 10)


def train_step(model: nn.Module, rank: int, step: int) -> None:
    """The same for all three methods, and so are the batches."""
    rng = torch.Generator().manual_seed(hash((args.seed, rank, step)))
    optimizer.zero_grad()
    model(train[torch.randint(len(train), (BATCH,), generator=rng)]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()


if args.method == "diloco":
    diloco = algos.DiLoCo(outer_lr=args.outer_lr, outer_momentum=args.outer_momentum)
    rounds = schedulers.Intermittent(args.machines, args.k)
    saving = {"state": {"schedule": schedule}, "out": args.out, "resume": bool(args.out)}
    with lagrad.attach(model, optimizer, diloco, rounds, **saving) as job:
        for step in range(job.steps, args.steps):
            train_step(model, job.rank, step)
            if job.rank == 0 and job.synced and job.rounds % 10 == 0:
                job.log(loss=(loss := validation_loss(job.global_model())))
                print(f"round {job.rounds}: {loss:.4f}")
    rank = job.rank
elif args.method == "ddp":
    dist.init_process_group()
    rank, wrapped = dist.get_rank(), nn.parallel.DistributedDataParallel(model)
    for step in range(args.steps):
        train_step(wrapped, rank, step)
    dist.destroy_process_group()
else:
    rank = 0
    for step in range(args.steps):
        train_step(model, rank, step)

if rank == 0:
    parameters = sum(p.numel() for p in model.parameters())
    print(f"{args.method}, {parameters:,} parameters: validation loss {validation_loss(model.eval()):.4f}")
