"""The built-in networks. Each starts from the same weights, and leaves the global generator as it was."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, Subset, TensorDataset

from lagrad.errors import BadInput, check_count, check_type
from lagrad.problems.arrangement import SelfHelped, arranged
from lagrad.problems.batches import seeded_globals
from lagrad.problems.files import Column, Table, read_idx, read_table
from lagrad.problems.public import data_folder, mnist_split
from lagrad.problems.sample import Sample
from lagrad.problems.scaling import Scaling
from lagrad.problems.supervised import Supervised
from lagrad.problems.tuning import suited
from lagrad.specs import remembered

MAX_CLASSES = 10_000
MAX_PARAMETERS = 2**28
_MNIST_MEAN, _MNIST_DEVIATION = 0.1307, 0.3081


@remembered
@arranged
def digits(batch_size: int = 32) -> Supervised:
    """A 64-64-10 network on scikit-learn's 8 x 8 digits. It needs no download."""
    from sklearn.datasets import load_digits

    loaded = load_digits()
    x, y = torch.tensor(loaded.images / 16, dtype=torch.float32), torch.tensor(loaded.target)
    held = torch.arange(len(y)) % 5 == 0
    train, test = (x[~held], y[~held]), (x[held], y[held])
    defaults = suited(lr=0.3, gamma=0.002)
    return SelfHelped(_perceptron(64, 64, 10), cross_entropy, train, batch_size, test=test, defaults=defaults)


@remembered
@arranged
def mnist(batch_size: int = 64, standardise: bool = True, data: str | None = None) -> Supervised:
    """A 784-512-512-10 network on MNIST, or one sized to fit the IDX files in the folder `data`."""
    check_type("standardise", standardise, bool, "true or false")
    if data is None:
        parts = [(images / 255, labels) for images, labels in map(mnist_split, ("train", "t10k"))]
        mean, deviation, classes = _MNIST_MEAN, _MNIST_DEVIATION, 10
    else:
        parts, classes = _own_images(data)
        # Rounded like MNIST's published figures, so that a copy of MNIST gives the same run.
        deviation, mean = (round(float(each), 4) for each in torch.std_mean(parts[0][0]))
    if standardise:
        for images, _ in parts:
            images.sub_(mean).div_(deviation or 1)
    train, test = parts
    model, defaults = _perceptron(train[0][0].numel(), 512, 512, classes), suited(lr=0.1, gamma=3e-4, room=4)
    return SelfHelped(model, cross_entropy, train, batch_size, test=test, defaults=defaults)


@remembered
def mlp(batch_size: int = 32) -> Supervised:
    """The 784-512-512-10 network on random data, for timing."""
    rng = torch.Generator().manual_seed(0)
    data = torch.rand(4096, 784, generator=rng) - 0.5, torch.randint(10, (4096,), generator=rng)
    model = _perceptron(784, 512, 512, 10)
    return Supervised(model, cross_entropy, data, batch_size, defaults=suited(lr=0.01, gamma=1e-5))


@remembered
@arranged
def cifar10(batch_size: int = 64, data: str | None = None) -> Supervised:
    """A small convolutional network on an npz of CIFAR-10: `data`, or the one in $LAGRAD_DATA/cifar10."""
    if data is None:
        found = list(folder.glob("cifar10/*.npz")) if (folder := data_folder()) else []
        if len(found) != 1:
            raise BadInput(
                f"cifar10 needs data=FILE or one npz in $LAGRAD_DATA/cifar10, and found {len(found)}"
            )
        data = str(found[0])
    table = read_table(data)
    if not isinstance(table.features, np.ndarray) or table.features.shape[1] != 32 * 32 * 3:
        raise BadInput(f"{data} must be an npz of 32 x 32 x 3 images")
    images = torch.as_tensor(table.features, dtype=torch.float32).view(-1, 32, 32, 3).permute(0, 3, 1, 2)
    labels, classes = _classes(data, table)
    train, test = _split(TensorDataset(images.contiguous().div_(127.5).sub_(1), labels), table)
    with seeded_globals(Sample(0, 0)):
        stages = [(nn.Conv2d(i, o, 5), nn.ReLU(), nn.MaxPool2d(2)) for i, o in ((3, 6), (6, 16))]
    model = nn.Sequential(*stages[0], *stages[1], *_perceptron(400, 120, 84, classes))
    return SelfHelped(model, cross_entropy, train, batch_size, test=test, defaults=suited(0.05, 1e-4))


@remembered
@arranged
def classifier(
    data: str,
    label: Column | None = None,
    ignore: Sequence[Column] = (),
    hidden: int = 64,
    batch_size: int = 32,
    header: bool | None = None,
) -> Supervised:
    """A network with one hidden layer on your own LIBSVM, CSV, TSV, npz or IDX files."""
    check_count("hidden", hidden)
    table = read_table(data, label, ignore, header)
    labels, classes = _classes(data, table)
    width = table.features.shape[1]
    if hidden * (width + classes) > MAX_PARAMETERS:
        raise BadInput(f"{data} has {width:,} features: hidden={hidden} passes {MAX_PARAMETERS:,} parameters")
    scaling = Scaling(table.features[_split_rows(table)[0]])
    dtype = scaling.centre.numpy().dtype
    if isinstance(table.features, np.ndarray):
        train, test = _split(TensorDataset(torch.from_numpy(table.features.astype(dtype)), labels), table)
        collate = None
    else:
        train, test = _split(_SparseRows(table.features.astype(dtype), labels), table)
        collate = list
    model = nn.Sequential(scaling, *_perceptron(width, hidden, classes))
    # Each scaled feature adds to the curvature, so wide tables need shorter steps.
    shrink = min(1.0, 256 / width) if collate is None else 1.0
    defaults = suited(lr=0.1 * shrink, gamma=5e-4 * shrink)
    return SelfHelped(
        model, cross_entropy, train, batch_size, test=test, collate_fn=collate, defaults=defaults
    )


def _perceptron(*widths: int) -> nn.Sequential:
    with seeded_globals(Sample(0, 0)):
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def _own_images(data: str) -> tuple[list[tuple[Tensor, Tensor]], int]:
    """Read training and test images, scaled to at most 1, and count the outputs: label i is output i."""
    table, shape = read_idx(data)
    _classes(data, table)
    if (table.labels % 1).any() or not 0 <= table.labels.min() <= int(table.labels.max()) < MAX_CLASSES:
        raise BadInput(
            f"{data}: mnist needs whole labels from 0 to {MAX_CLASSES - 1:,}; classifier takes any"
        )
    images, labels = torch.from_numpy(table.features), torch.tensor(table.labels).long()
    brightest = max(float(images.max()), -float(images.min())) or 1
    images = images.div_(brightest).float().view(-1, *[1] * (len(shape) == 2), *shape or [1])
    return [(images[rows], labels[rows]) for rows in _split_rows(table)], int(labels.max()) + 1


def _classes(data: str, table: Table) -> tuple[Tensor, int]:
    """Each label's rank among the distinct ones, and their number."""
    values, ranks = np.unique(table.labels, return_inverse=True)
    if len(values) < 2:
        raise BadInput(f"{data}: every label is {values[0]}, and a classifier needs two classes")
    if len(values) > min(MAX_CLASSES, max(20, len(ranks) / 3)):
        raise BadInput(f"{data}: {len(values):,} different labels in {len(ranks):,} rows are not classes")
    return torch.tensor(ranks), len(values)


def _split(examples: Dataset[Any], table: Table) -> tuple[Subset[Any], Subset[Any]]:
    train, test = _split_rows(table)
    return Subset(examples, train), Subset(examples, test)


def _split_rows(table: Table) -> tuple[list[int], list[int]]:
    """The file's own training and test rows, or else a random fifth for testing."""
    size = len(table.labels)
    rows = list(range(size)) if table.held_out else np.random.default_rng(0).permutation(size).tolist()
    cut = size - (table.held_out or max(1, size // 5))
    return rows[:cut], rows[cut:]


class _SparseRows(Dataset[Any]):
    """Rows of a CSR matrix, made dense a batch at a time."""

    def __init__(self, features: Any, labels: Tensor) -> None:
        self.features, self.labels = features, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> list[Tensor]:
        return [column[0] for column in self.__getitems__([row])]

    def __getitems__(self, rows: list[int]) -> list[Tensor]:
        return [torch.from_numpy(self.features[rows].toarray()), self.labels[rows]]
