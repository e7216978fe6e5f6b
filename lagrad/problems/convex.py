"""Linear models on a data file. Each works out its own constants and optimum, so that `gap` is real."""

import hashlib
import logging
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lagrad.errors import BadInput, check_count, check_number
from lagrad.problems.base import Constants, Problem
from lagrad.problems.files import Column, Table, read_table
from lagrad.problems.losses import Array, Hinge, Logistic, Loss, Squared
from lagrad.problems.sample import Sample
from lagrad.problems.synthetic import SCALE_LIMIT, check_scale
from lagrad.problems.tuning import Bowl
from lagrad.specs import remembered

MAX_BATCH = 10**6
_ROUGH = 1e-6  # a less certain optimum, as a share of the loss at 0, earns a warning


class Linear(Problem):
    """F(x) = mean_i loss(a_i . x, y_i) on the ball of radius B. A call draws rows with replacement.

    `constants.optimum` is proved to be under the minimum by at most `uncertainty`.
    """

    runs_user_code = False

    def __init__(self, table: Table, loss: Loss, B: float = 1.0, batch_size: int = 1) -> None:
        from lagrad.problems.optimum import minimum

        check_scale("B", B)
        check_count("batch_size", batch_size, most=MAX_BATCH)
        self.loss, self.batch_size = loss, batch_size
        self.sparse = not isinstance(table.features, np.ndarray)
        features, y = table.features.astype(np.float64), _targets(table.labels, loss)
        rows = len(y) - table.held_out
        largest = max(abs(features).max(), np.abs(y).max())
        if not (abs(features[:rows]).max() > 1 / SCALE_LIMIT and largest < SCALE_LIMIT):
            raise BadInput(f"the data are all zero, or too near it, or above {SCALE_LIMIT:g}: rescale them")
        self.features, self.y, self.test = features[:rows], y[:rows], (features[rows:], y[rows:])
        if batch_size == 1:
            self.offers = self.offers | {"prox"}

        squares = self.features.multiply(self.features) if self.sparse else self.features**2
        self.norms = np.sqrt(np.asarray(squares.sum(axis=1)).ravel())
        steepest = self.norms * loss.steepest(B * self.norms, self.y)
        low, high, best = minimum(self.features, self.y, loss, B)
        self.uncertainty = high - low
        if self.uncertainty > _ROUGH * loss.value(0.0, self.y).mean():
            logging.getLogger("lagrad").warning(f"gap may read too high, by {self.uncertainty:.1g} at most")
        self.constants = Constants(
            L=float(steepest.max()),
            H=loss.bend * float(self.norms.max()) ** 2,
            B=B,
            sigma=math.sqrt(np.mean(steepest**2) / batch_size),
            optimum=low,
            convex=True,
        )
        self.defaults = self._bowl(best, B).defaults()

    def initial(self) -> Tensor:
        return torch.zeros(self.features.shape[1], dtype=torch.float64)

    def rows(self, sample: Sample) -> Array:
        """The row of a sample, or with a batch the array of its rows."""
        if self.batch_size == 1:
            return sample.word("row") * len(self.y) >> 32
        return torch.randint(len(self.y), (self.batch_size,), generator=sample.generator()).numpy()

    def gradient(self, x: Tensor, sample: Sample, out: Tensor) -> float:
        return self.add_gradient(x, sample, out.zero_(), 1.0, out)

    def add_gradient(self, x: Tensor, sample: Sample, out: Tensor, alpha: float, spare: Tensor) -> float:
        """Touches only the features that the sample's rows have."""
        rows = self.rows(sample)
        y, point, target = self.y[rows], x.numpy(), out.numpy()
        if self.batch_size == 1:
            columns, values = self._row(rows)
            p = values @ point[columns]
            target[columns] += alpha * self.loss.slope(p, y) * values
            return float(self.loss.value(p, y))
        if self.sparse:
            owners, columns, values = _entries(self.features, rows)
            p = np.bincount(owners, values * point[columns], self.batch_size)
            np.add.at(target, columns, (alpha / self.batch_size * self.loss.slope(p, y))[owners] * values)
        else:
            batch = self.features[rows]
            p = batch @ point
            target += alpha / self.batch_size * self.loss.slope(p, y) @ batch
        return float(self.loss.value(p, y).sum()) / self.batch_size

    def prox(self, x: Tensor, beta: float, sample: Sample, out: Tensor) -> None:
        check_number("beta", beta)
        row, point = self.rows(sample), out.copy_(x).numpy()
        if norm := self.norms[row]:
            columns, values = self._row(row)
            slope = self.loss.prox_slope(values @ point[columns], self.y[row], norm**2 / beta)
            point[columns] -= slope / beta * values

    def evaluate(self, x: Tensor) -> dict[str, Any]:
        p, (test, test_y) = self.features @ x.numpy(), self.test
        metrics = {"loss": float(self.loss.value(p, self.y).mean())}
        if self.loss.classifies:
            metrics["train_accuracy"] = _accuracy(p, self.y)
            if len(test_y):
                metrics["accuracy"] = _accuracy(test @ x.numpy(), test_y)
        return metrics

    def placed(self, device: torch.device, plain: bool = False) -> Self:
        if device.type != "cpu":
            raise BadInput(f"logistic, hinge and least-squares run on the CPU only, not on {device}")
        return self

    def identity(self) -> dict[str, str]:
        a = self.features
        digest = hashlib.sha256()
        for array in (self.y, a.data, a.indices, a.indptr) if self.sparse else (self.y, a):
            digest.update(np.ascontiguousarray(array).data)
        return {
            **super().identity(),
            "data": f"{len(self.y)} rows, sha256 {digest.hexdigest()[:16]}",
            "loss": f"{type(self.loss).__name__}, B={self.constants.B}, batch_size={self.batch_size}",
        }

    def _bowl(self, best: Array, B: float) -> Bowl:
        """The shape at the minimiser `best`. The floors serve where it separates the data, or is 0."""
        p, squares = self.features @ best, self.norms**2
        slopes = self.loss.slope(p, self.y)
        gradient = self.features.T @ slopes / len(p)
        at_start = np.mean(self.loss.slope(0 * p, self.y) ** 2 * squares)
        variance = max(
            np.mean(slopes**2 * squares) - gradient @ gradient, 1e-6 * at_start, 1 / SCALE_LIMIT**2
        )
        bend = max(float(np.mean(self.loss.curvature(p, self.y, 1.0))), 1 / 16)  # a kink counts as 1 wide
        distance = max(float(np.linalg.norm(best)), 1e-6 * B)
        return Bowl(
            distance=distance,
            deviation=math.sqrt(variance / self.batch_size),
            curvature=bend * _largest_second_moment(self.features),
            call_curvature=float(bend * np.average(squares, weights=squares) / self.batch_size),
            least_curvature=float(max(-gradient @ best, 0) / distance**2),
        )

    def _row(self, row: int) -> tuple[Array, Array]:
        a = self.features
        if not self.sparse:
            return slice(None), a[row]
        entries = slice(a.indptr[row], a.indptr[row + 1])
        return a.indices[entries], a.data[entries]


def _largest_second_moment(a: Array) -> float:
    """The top eigenvalue of a.T a / rows, by power iteration."""
    vector = np.random.default_rng(0).standard_normal(a.shape[1])
    for _ in range(20):
        vector = a.T @ (a @ (vector / np.linalg.norm(vector))) / a.shape[0]
    return float(np.linalg.norm(vector))


def _entries(a: Array, rows: Array) -> tuple[Array, Array, Array]:
    """Place in `rows`, column and value of each of their entries, without building a CSR matrix."""
    ends = a.indptr[rows + 1]
    counts = ends - a.indptr[rows]
    owners = np.repeat(np.arange(len(rows)), counts)
    entries = (ends - counts.cumsum())[owners] + np.arange(len(owners))
    return owners, a.indices[entries], a.data[entries]


def _accuracy(p: Array, y: Array) -> float:
    return float(np.mean((p > 0) == (y > 0)))


def _targets(labels: Array, loss: Loss) -> Array:
    """Numbers to regress on stay as they are. Two classes become -1 and +1, in sorted order."""
    if not loss.classifies and labels.dtype.kind in "biuf":
        return labels.astype(np.float64)
    classes = np.unique(labels)
    if len(classes) != 2:
        wanted = "two classes" if loss.classifies else "numbers or two classes"
        some = ", ".join(repr(label)[:30] for label in classes[:3].tolist()) + ", ..." * (len(classes) > 3)
        raise BadInput(f"the labels must be {wanted}, but they take {len(classes)} value(s): {some}")
    return np.where(labels == classes[1], 1.0, -1.0)


@remembered
def logistic(
    data: str,
    label: Column | None = None,
    B: float = 1.0,
    batch_size: int = 1,
    ignore: Sequence[Column] = (),
    header: bool | None = None,
) -> Problem:
    """Logistic regression on a file of two classes, or `mushrooms`: log(1 + exp(-y a . x))."""
    return Linear(read_table(data, label, ignore, header), Logistic(), B, batch_size)


@remembered
def hinge(
    data: str,
    label: Column | None = None,
    B: float = 1.0,
    batch_size: int = 1,
    ignore: Sequence[Column] = (),
    header: bool | None = None,
) -> Problem:
    """A linear SVM on a file of two classes, or `mushrooms`: max(0, 1 - y a . x), which is not smooth."""
    return Linear(read_table(data, label, ignore, header), Hinge(), B, batch_size)


@remembered
def least_squares(
    data: str,
    label: Column | None = None,
    B: float = 1.0,
    batch_size: int = 1,
    ignore: Sequence[Column] = (),
    header: bool | None = None,
) -> Problem:
    """Linear regression on a file, or `mushrooms`: (a . x - y)^2 / 2."""
    return Linear(read_table(data, label, ignore, header), Squared(), B, batch_size)
