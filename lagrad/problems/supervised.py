"""A user's own model, loss and data as a problem."""

import copy
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from lagrad.errors import BadInput, check_choice, check_count, without_numpy
from lagrad.problems import flat
from lagrad.problems.base import Buffers, Constants, Parameter, Problem
from lagrad.problems.batches import Batches, Collate, as_dataset, checksum, moved
from lagrad.problems.sample import Sample
from lagrad.problems.scores import Forward, Score, takes_model

MAX_BATCH = 2**24
EVALUATED_EXAMPLES = 10_000
"""The training loss is measured on at most so many examples."""


@dataclass(eq=False, repr=False)
class Supervised(Problem):
    """The mean loss of a module on a data set. The module itself is never changed.

    `loss` is called as `loss(output, target)`, where a batch is `(inputs..., target)` or a dict with
    "labels". If its first parameter is named `model`, it is called as `loss(model, batch)`. With None
    the model gets the whole batch and returns its own loss, as Hugging Face models do.

    `dataclasses.replace(problem, train=...)` gives a helper or a shard on the same model.
    """

    model: nn.Module
    loss: Score | None
    train: Any
    """A map-style data set, or a tuple or dict of tensors. None for a problem that only evaluates."""
    batch_size: int = 32
    _: KW_ONLY
    test: Any = None
    collate_fn: Collate | None = None
    metrics: Mapping[str, Score] = field(default_factory=dict)
    """Batch means, called like the loss. They are measured on `test` or, without it, on `train`."""
    order: Literal["epochs", "independent"] = "epochs"
    """One reshuffled pass after another, or rows drawn with replacement."""
    transform: Callable[[Any, torch.Generator], Any] | None = None
    """`transform(batch, rng)` changes each training batch, before it moves to the device."""
    constants: Constants = field(default_factory=Constants)
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise BadInput(f"model must be a torch.nn.Module, not a {type(self.model).__name__}")
        flat.trainable(self.model)
        check_count("batch_size", self.batch_size, most=MAX_BATCH)
        self.batch_size = without_numpy(self.batch_size)
        check_choice("order", self.order, ("epochs", "independent"))
        if not isinstance(self.metrics, Mapping):
            raise BadInput("metrics must be a dict from names to functions")
        if taken := {"loss", "test_loss", "gap", "step"} & self.metrics.keys():
            raise BadInput(f"a metric cannot be named {min(taken)!r}: lagrad reports that itself")
        scores = {name: s for name, s in {"loss": self.loss, **self.metrics}.items() if s is not None}
        for name, score in scores.items():
            if not callable(score) or isinstance(score, type):
                raise BadInput(f"{name} must be a function or an instance of a module, not {score!r:.60}")
        self._takes_model = {name for name, score in scores.items() if takes_model(score)}
        if self.train is not None or self.test is None:
            self.train = as_dataset("train", self.train)
        if self.test is not None:
            self.test = as_dataset("test", self.test)
        self._device = torch.device("cpu")

    @property
    def size(self) -> int:
        """The number of training examples."""
        return 0 if self.train is None else len(self.train)

    def initial(self) -> Tensor:
        return flat.flatten(self.model)

    def layout(self) -> list[Parameter]:
        return flat.layout_of(self.model)

    def replica(self, device: torch.device) -> Self:
        replica = copy.copy(self)
        replica._device = torch.device(device)
        if isinstance(self.loss, nn.Module):  # it may hold class weights
            replica.loss = copy.deepcopy(self.loss).to(device)
        vars(replica)["_flat"] = flat.FlatModule(self.model, replica._device)
        return replica

    def batch(self, sample: Sample) -> Any:
        """The training batch of a sample, on this replica's device."""
        batches = self._batches
        rows = (batches.in_epochs if self.order == "epochs" else batches.drawn)(sample, self.batch_size)
        return self._prepared(batches.fetch(rows), sample)

    def gradient(self, x: Tensor, sample: Sample, out: Tensor) -> float:
        loss, gradients = self._flat.gradients(x, self._loss_on(sample))
        self._flat.write(gradients, out)
        return loss

    def add_gradient(self, x: Tensor, sample: Sample, out: Tensor, alpha: float, spare: Tensor) -> float:
        loss, gradients = self._flat.gradients(x, self._loss_on(sample))
        self._flat.add(gradients, out, alpha)
        return loss

    def hessian_times(self, x: Tensor, sample: Sample, vector: Tensor) -> Tensor:
        """Exact, where a difference of gradients would be swamped by the kinks of ReLU."""
        return self._flat.hessian_times(x, self._loss_on(sample), vector)

    def evaluate(self, x: Tensor) -> dict[str, Any]:
        found: dict[str, Any] = {}
        with self._flat.evaluating(x.to(self._device)) as module:
            if self.train is not None:
                found |= self._means(module, self._batches, testing=False)
            if self.test is not None:
                found |= self._means(module, Batches(self.test, self.collate_fn), testing=True)
        return found

    def read_buffers(self) -> Buffers:
        if "_flat" in vars(self):
            return self._flat.buffers.read()
        return {key: values.cpu() for key, values in flat.FlatBuffers(self.model).read().items()}

    def write_buffers(self, buffers: Buffers) -> None:
        self._flat.buffers.write(buffers)

    def model_at(self, x: Tensor, buffers: Buffers) -> nn.Module:
        return flat.unflatten(self.model, x, buffers)

    def identity(self) -> dict[str, str]:
        return {
            **model_identity(self.model),
            "batches": f"{self.batch_size} examples, order {self.order}",
            "data": self.fingerprint(),
        }

    def fingerprint(self) -> str:
        """The size of the training data, and a checksum of a few examples as the model would get them."""
        if self.train is None:
            return "none"
        prepare = partial(self._prepared, sample=Sample(0, 0))
        return f"{self.size} examples, checksum {self._batches.checksum(min(self.batch_size, 8), prepare)}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_flat", "_batches")}

    @cached_property
    def _flat(self) -> flat.FlatModule:
        return flat.FlatModule(self.model, self._device)

    @cached_property
    def _batches(self) -> Batches:
        if self.train is None:
            raise BadInput("train is None, so this problem can evaluate but not train")
        return Batches(self.train, self.collate_fn)

    def _prepared(self, batch: Any, sample: Sample | None) -> Any:
        if self.transform is not None and sample is not None:
            batch = self.transform(batch, torch.Generator().manual_seed(sample.word("transform")))
        return batch if self._device.type == "cpu" else moved(batch, self._device)

    def _loss(self, forward: Forward) -> Any:
        return forward.score(self.loss, "loss" in self._takes_model)

    def _loss_on(self, sample: Sample) -> Callable[[nn.Module], Any]:
        batch = self.batch(sample)
        return lambda module: self._loss(Forward(module, batch, self.loss is None))

    def _means(self, module: nn.Module, batches: Batches, testing: bool) -> dict[str, float]:
        """Means over the examples, taken in batches of the training size: those are known to fit."""
        rows = batches.spread(batches.size if testing else EVALUATED_EXAMPLES)
        metrics = self.metrics if testing or self.test is None else {}
        means: dict[str, float] = defaultdict(float)
        for number, chunk in enumerate(rows.split(self.batch_size)):
            batch = self._prepared(batches.fetch(chunk), None if testing else Sample(0, number))
            forward = Forward(module, batch, self.loss is None)
            values: dict[str, Any] = {
                "test_loss" if testing else "loss": flat.check_loss(self._loss(forward))
            }
            if testing and "loss" not in self._takes_model and (accuracy := forward.accuracy()) is not None:
                values["accuracy"] = accuracy
            values |= {name: forward.score(m, name in self._takes_model) for name, m in metrics.items()}
            for name, value in values.items():
                means[name] += _number(name, value) * len(chunk)
        return {name: total / len(rows) for name, total in means.items()}


def model_identity(model: nn.Module) -> dict[str, str]:
    """What two copies of a model must agree on, to exchange flat vectors."""
    layout = flat.layout_of(model)
    count = sum(p.numel() for p in flat.trainable(model).values())
    buffers = sum(buffer.numel() for buffer in model.buffers())
    return {
        "parameters": f"{count} of {flat.flat_dtype(model)}",
        "layout": f"{len(layout)} tensors, checksum {zlib.crc32(repr(layout).encode()):08x}",
        "buffers": f"{buffers} values",
        "frozen parameters": checksum(p for p in model.parameters() if not p.requires_grad),
    }


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise BadInput(f"metric {name!r} must return one number, the mean over its batch") from None
