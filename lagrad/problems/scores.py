"""How a loss or a metric meets a model and a batch."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lagrad.errors import BadInput

Score = Callable[[Any, Any], Any]
"""A loss or a metric: `score(output, target)`, or `score(model, batch)`."""

_HINT = "to have a function called as f(model, batch), name its first parameter `model`"


def takes_model(score: Score) -> bool:
    """Whether its first parameter is named `model`, or its second `batch`."""
    try:
        names = list(inspect.signature(score.forward if isinstance(score, nn.Module) else score).parameters)
    except ValueError:  # written in C
        return False
    return names[:1] == ["model"] or names[1:2] == ["batch"]


def target_key(batch: Any) -> Any:
    """Where a batch holds its target: a key, the index -1, or None."""
    if isinstance(batch, Mapping):
        return next((key for key in ("labels", "label") if key in batch), None)
    return -1 if isinstance(batch, list | tuple) and len(batch) > 1 else None


class Forward:
    """A model on one batch. It runs once at most, however many scores read its output."""

    def __init__(self, model: nn.Module, batch: Any, own_loss: bool) -> None:
        self.model, self.batch, self.own_loss = model, batch, own_loss
        self._target_key = target_key(batch)

    def score(self, score: Score | None, takes_model: bool) -> Any:
        """The value of a score, or with None the loss that the model itself returns."""
        if score is None:
            return self._returned_loss()
        if takes_model:
            return score(self.model, self.batch)
        try:
            return score(self.output, self.target)
        except (TypeError, AttributeError, IndexError) as error:
            error.add_note(f"lagrad called f(output, target); {_HINT}")
            raise

    def accuracy(self, labelled: Tensor | None) -> Tensor | None:
        """The share of right answers, if the output is a row of class scores for each whole-number target."""
        if labelled is None:
            return None
        output, target = self.output, self.target
        if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] < 2:
            return None
        return (
            (output.argmax(1) == target)[labelled].double().mean()
            if target.shape == output.shape[:1]
            else None
        )

    def labelled(self, ignored: Collection[int]) -> Tensor | None:
        """Which of the labels count. None unless the batch has whole-number labels."""
        target = None if self._target_key is None else self.target
        if not isinstance(target, Tensor) or target.is_floating_point() or target.is_complex():
            return None
        return ~torch.isin(target.long(), torch.tensor(list(ignored), device=target.device))

    def metric(self, score: Score, takes_model: bool, labelled: Tensor | None) -> Any:
        """The value of a metric. One of `(output, target)` is not shown the rows whose label is ignored."""
        if takes_model or labelled is None or labelled.ndim != 1 or labelled.all():
            return self.score(score, takes_model)
        output = self.output
        if isinstance(output, Tensor) and output.shape[:1] == labelled.shape:
            return score(output[labelled], self.target[labelled])
        return self.score(score, takes_model)

    @property
    def output(self) -> Any:
        return getattr(self._returned, "logits", self._returned)

    @property
    def target(self) -> Any:
        if self._target_key is None:
            kind = f"dict of {list(self.batch)}" if isinstance(self.batch, Mapping) else "single value"
            raise BadInput(
                f"a batch must be (inputs..., target) or a dict with 'labels', not a {kind}; {_HINT}"
            )
        return self.batch[self._target_key]

    @cached_property
    def _returned(self) -> Any:
        batch = self.batch
        if not self.own_loss:
            _ = self.target  # a batch without one gets our message, not the model's
        if isinstance(batch, Mapping):
            hidden = None if self.own_loss else self._target_key
            return self.model(**{key: value for key, value in batch.items() if key != hidden})
        if not isinstance(batch, list | tuple):
            return self.model(batch)
        return self.model(*(batch if self.own_loss else batch[:-1]))

    def _returned_loss(self) -> Any:
        returned = self._returned
        loss = returned.get("loss") if isinstance(returned, Mapping) else getattr(returned, "loss", returned)
        if loss is None:
            raise BadInput("loss is None, but the model returned no loss: does the batch have 'labels'?")
        return loss
