"""Means of a loss and its metrics over a whole data set, which do not depend on the batch size."""

import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lagrad.errors import BadInput
from lagrad.problems.flat import check_loss
from lagrad.problems.reach import Opaque
from lagrad.problems.scores import Forward, Score

RESERVED = frozenset(
    {
        "step",
        "released",
        "updates",
        "calls",
        "depth",
        "size",
        "seconds",
        "batch_loss",
        "gap",
        "steps",
        "stopped",
    }
    | {
        "dropped",
        "staleness",
        "startup_seconds",
        "critical_seconds",
        "oracle_seconds",
        "wall_seconds",
        "bytes",
    }
    | {
        "lower_bound",
        "bound",
        "digest",
        "workers",
        "output",
        "reached",
        "faults",
        "warnings",
        "shares",
        "replay",
    }
)
"""The keys that lagrad itself writes beside a problem's metrics, in a row of metrics or in the summary."""

IGNORED_LABEL = -100
_BY_LABEL = {function: inspect.signature(function) for function in (F.cross_entropy, F.nll_loss)}

Forwards = Callable[[], Iterable[tuple[Forward, int]]]
"""Gives the model on each batch of a set, with the batch's number of rows."""


def check_names(names: Iterable[str], also: Collection[str] = ()) -> None:
    for name in names:
        if not isinstance(name, str):
            raise BadInput(f"a metric's name must be text, not {name!r}")
        if name in RESERVED or name in also:
            raise BadInput(
                f"a metric cannot be named {name!r}: lagrad reports that itself, so choose another"
            )


class SetMeans(Opaque):
    """Measures one data set.

    A batch's cross-entropy is a mean over the total weight of its labels, and not over its rows. So each is
    rescaled by its share of the set's total. A first pass finds those totals, and is repeated if need be.
    """

    def __init__(
        self,
        name: str,
        loss: Callable[[Forward], Any],
        metrics: Mapping[str, Score],
        takes_model: Collection[str],
        accuracy: bool,
    ) -> None:
        self._name, self._loss, self._metrics = name, loss, metrics
        self._takes_model, self._accuracy = takes_model, accuracy
        self._weights_per_row: dict[int, float] = {}
        self._needs_gradients = False

    def over(self, forwards: Forwards) -> dict[str, float]:
        try:
            return self._rescaled(forwards)
        except RuntimeError:
            if self._needs_gradients:
                raise
        self._needs_gradients = True  # as a loss with a gradient penalty does
        return self._rescaled(forwards)

    def _rescaled(self, forwards: Forwards) -> dict[str, float]:
        for _ in range(2):
            means, labels = self._pass(forwards)
            self._weights_per_row = labels.weights_per_row()
            if labels.were_right():
                break
        return means

    def _pass(self, forwards: Forwards) -> tuple[dict[str, float], "_LabelWeights"]:
        labels = _LabelWeights(self._weights_per_row)
        totals: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        with torch.set_grad_enabled(self._needs_gradients), ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # compiled code would hide its losses
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for forward, rows in forwards():
                for name, value, weight in self._scores(forward, rows, labels):
                    totals[name][0] += _number(name, value) * weight if weight else 0.0
                    totals[name][1] += weight
        return {
            name: total / weight if weight else math.nan for name, (total, weight) in totals.items()
        }, labels

    def _scores(self, forward: Forward, rows: int, labels: "_LabelWeights") -> Iterable[tuple[str, Any, int]]:
        if not forward.own_loss and "loss" not in self._takes_model:
            _ = forward.output  # outside the mode, which slows every operation
        with labels.of_batch(rows):
            loss = self._loss(forward)
        with torch.no_grad():
            check_loss(loss)
        yield self._name, loss, rows
        if not self._accuracy and not self._metrics:
            return
        labelled = forward.labelled(labels.ignored)
        count = rows if labelled is None else int(labelled.sum())
        if self._accuracy and (accuracy := forward.accuracy(labels.ignored)) is not None:
            yield "accuracy", accuracy, count
        for name, metric in self._metrics.items():
            yield name, count and forward.metric(metric, name in self._takes_model, labelled), count


class _LabelWeights(TorchFunctionMode):
    """Sees the losses that a batch takes by label, numbered in their order, and rescales them."""

    def __init__(self, assumed: dict[int, float]) -> None:
        super().__init__()
        self.ignored = {IGNORED_LABEL}
        self._assumed = assumed
        self._seen: defaultdict[int, list[tuple[float, int]]] = defaultdict(list)  # weight and rows
        self._rows = self._number = 0

    def of_batch(self, rows: int) -> "_LabelWeights":
        self._rows, self._number = rows, 0
        return self

    def weights_per_row(self) -> dict[int, float]:
        return {n: sum(w for w, _ in seen) / sum(rows for _, rows in seen) for n, seen in self._seen.items()}

    def were_right(self) -> bool:
        """Whether each batch was divided by the weight that the whole set has for so many rows."""
        return all(
            math.isclose(self._assumed.get(number) or weight / rows, true, rel_tol=1e-6)
            for number, true in self.weights_per_row().items()
            for weight, rows in self._seen[number]
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _BY_LABEL:
            return func(*args, **kwargs or {})
        call = _BY_LABEL[func].bind(*args, **kwargs or {})
        call.apply_defaults()
        given = call.arguments
        target: Tensor = given["target"]
        self.ignored.add(given["ignore_index"])
        if target.is_floating_point() or (given["reduction"], given["size_average"], given["reduce"]) != (
            "mean",
            None,
            None,
        ):
            return func(**given)
        labels = target[target != given["ignore_index"]]
        weight = float(len(labels) if given["weight"] is None else given["weight"][labels.long()].sum())
        self._seen[self._number].append((weight, self._rows))
        assumed = self._assumed.get(self._number)
        self._number += 1
        if not weight:  # the mean would be NaN
            return func(**given | {"reduction": "sum"})
        scale = weight / (assumed * self._rows) if assumed else 1.0
        return func(**given) if scale == 1 else func(**given) * scale


def _number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise BadInput(f"metric {name!r} must return one number, the mean over its batch") from None
