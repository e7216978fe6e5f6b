"""Means of a loss and its metrics over a whole data set, which do not depend on the batch size."""

import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lagrad.errors import BadInput
from lagrad.problems.flat import check_loss
from lagrad.problems.reach import Opaque
from lagrad.problems.scores import Forward, Score

RESERVED = {
    *("step", "released", "updates", "calls", "depth", "size", "seconds", "batch_loss", "gap", "steps"),
    *("stopped", "dropped", "staleness", "startup_seconds", "critical_seconds", "oracle_seconds", "bytes"),
    *("wall_seconds", "lower_bound", "bound", "digest", "workers", "output", "reached", "faults", "warnings"),
    *("shares", "replay"),
}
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

    A batch's cross-entropy is a mean over the total weight of its labels, and not over its rows. Where those
    totals differ, the whole set's follows from them. A score that is more than that one number takes a
    second pass, in which each batch is given the whole set's.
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
        self._takes_model, self._accuracy = takes_model, accuracy and "accuracy" not in metrics
        self._needs_gradients = False

    def over(self, forwards: Forwards, after_score: Callable[[], None]) -> dict[str, float]:
        self._after_score = after_score
        try:
            return self._means(forwards)
        except RuntimeError:
            if self._needs_gradients:
                raise
        self._needs_gradients = True  # as a loss with a gradient penalty does
        return self._means(forwards)

    def _means(self, forwards: Forwards) -> dict[str, float]:
        scores = self._pass(forwards, {})
        means = {name: _known_mean(batches) for name, batches in scores.items()}
        if unknown := {name: _whole_losses(scores[name]) for name, mean in means.items() if mean is None}:
            scores = self._pass(forwards, unknown)
        return {
            name: _mean((b.value, b.weight) for b in scores[name] if b.losses) if mean is None else mean
            for name, mean in means.items()
        }

    def _pass(self, forwards: Forwards, whole: dict[str, list[float]]) -> dict[str, list["_Scored"]]:
        scores: defaultdict[str, list[_Scored]] = defaultdict(list)
        ignored = {IGNORED_LABEL}

        def score(name: str, weight: int, function: Callable[..., Any], *arguments: Any) -> None:
            with _LabelLosses(whole.get(name, []), ignored) as mode:
                value = function(*arguments) if weight else 0
            if name == self._name:
                with torch.no_grad():
                    check_loss(value)
            scores[name].append(_Scored(_number(name, value), weight, mode.losses))
            self._after_score()

        with torch.set_grad_enabled(self._needs_gradients), ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # compiled code would hide its losses
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for forward, rows in forwards():
                if not forward.own_loss and "loss" not in self._takes_model:
                    _ = forward.output  # outside the mode, which slows every operation
                score(self._name, rows, self._loss, forward)
                labelled = forward.labelled(ignored) if self._accuracy or self._metrics else None
                count = rows if labelled is None else int(labelled.sum())
                if self._accuracy and (accuracy := forward.accuracy(labelled)) is not None:
                    scores["accuracy"].append(_Scored(float(accuracy), count, []))
                for name, metric in self._metrics.items():
                    score(name, count, forward.metric, metric, name in self._takes_model, labelled)
        return scores


class _Scored(NamedTuple):
    """One batch's value of a score."""

    value: float
    weight: int  # its rows, or for a metric its labels
    losses: list[tuple[float, float]]  # each mean over labels that it took, with their total weight


class _LabelLosses(TorchFunctionMode):
    """Notes the means over labels that a score takes, and replaces them with `whole` where that has them."""

    def __init__(self, whole: list[float], ignored: set[int]) -> None:
        super().__init__()
        self.losses: list[tuple[float, float]] = []
        self._whole, self._ignored = whole, ignored

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        value = func(*args, **kwargs or {})
        if func not in _BY_LABEL:
            return value
        call = _BY_LABEL[func].bind(*args, **kwargs or {})
        call.apply_defaults()
        given = call.arguments
        self._ignored.add(given["ignore_index"])
        if given["target"].is_floating_point() or given["reduction"] != "mean" or value.ndim:
            return value
        labels = given["target"][given["target"] != given["ignore_index"]]
        weight = float(len(labels) if given["weight"] is None else given["weight"][labels.long()].sum())
        self.losses.append((float(value.detach()), weight))
        if len(self.losses) <= len(self._whole):
            return value.nan_to_num() * 0 + self._whole[len(self.losses) - 1]
        return value


def _known_mean(batches: list[_Scored]) -> float | None:
    """The score of the whole set, if one pass tells it."""
    batches = [batch for batch in batches if batch.weight]
    if len({tuple(round(w / batch.weight, 6) for _, w in batch.losses) for batch in batches}) <= 1:
        return _mean((batch.value, batch.weight) for batch in batches)
    labelled = [batch for batch in batches if any(weight for _, weight in batch.losses)]
    if labelled and all([value for value, _ in batch.losses] == [batch.value] for batch in labelled):
        return _whole_losses(labelled)[0]
    return None


def _whole_losses(batches: list[_Scored]) -> list[float]:
    return [_mean(filter(None, column)) for column in zip_longest(*(batch.losses for batch in batches))]


def _mean(weighted: Iterable[tuple[float, float]]) -> float:
    pairs = [(value, weight) for value, weight in weighted if weight]
    return sum(v * w for v, w in pairs) / sum(w for _, w in pairs) if pairs else math.nan


def _number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise BadInput(f"metric {name!r} must return one number, the mean over its batch") from None
