"""A user's own model, loss and data as a problem."""

import copy
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from lagrad.errors import BadInput, check_choice, check_count, without_numpy
from lagrad.problems import flat
from lagrad.problems.base import Constants, Parameter, Problem
from lagrad.problems.batches import Batches, Collate, as_dataset, checksum, checksum_of_data, moved
from lagrad.problems.buffers import Buffers, TrackedBuffers
from lagrad.problems.metrics import SetMeans, check_names
from lagrad.problems.outsiders import Outsiders
from lagrad.problems.sample import Sample
from lagrad.problems.scores import Forward, Score, takes_model
from lagrad.problems.snapshot import preserved

MAX_BATCH = 2**24
EVALUATED_EXAMPLES = 10_000
"""The training loss is measured on at most so many examples."""

_REPLICAS: "WeakKeyDictionary[Supervised, Supervised]" = WeakKeyDictionary()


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
        if any(isinstance(m, torch.jit.ScriptModule) and m.state_dict() for m in self.model.modules()):
            raise BadInput(
                "a TorchScript module cannot be copied: give lagrad the module from before torch.jit.script "
                "or torch.jit.trace, and script the trained one"
            )
        check_count("batch_size", self.batch_size, most=MAX_BATCH)
        self.batch_size = without_numpy(self.batch_size)
        check_choice("order", self.order, ("epochs", "independent"))
        if not isinstance(self.metrics, Mapping):
            raise BadInput("metrics must be a dict from names to functions")
        check_names(self.metrics, also=("loss", "test_loss"))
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
        self._flat: flat.FlatModule | None = None

    @property
    def size(self) -> int:
        """The number of training examples."""
        return 0 if self.train is None else len(self.train)

    def initial(self) -> Tensor:
        return flat.flatten(self.model)

    def layout(self) -> list[Parameter]:
        return flat.layout_of(self.model)

    @property
    def module(self) -> nn.Module:
        return self.model

    @property
    def buffers(self) -> TrackedBuffers | None:
        return self._flat.buffers if self._flat else None

    @property
    def unused(self) -> frozenset[int]:
        return self._flat.unused if self._flat else frozenset()

    def recipe(self, name: Callable[[object], object]) -> object:
        data = self.train
        while isinstance(data, Subset):
            data = data.dataset
        return id(self.model), type(data), *map(name, (self.loss, self.transform, self.collate_fn))

    def placed(self, device: torch.device, plain: bool = False) -> Self:
        placed = copy.copy(self)
        placed._device = device = torch.device(device)
        placed._flat = (flat.PlainModule if plain else flat.FlatModule).of(self.model, device)
        for score in (self.loss, *self.metrics.values()) if device.type != "cpu" else ():
            if isinstance(score, nn.Module):  # it may hold class weights
                score.to(device)
        return placed

    def batch(self, sample: Sample) -> Any:
        """The training batch of a sample, on this replica's device."""
        batches = self._batches
        rows = (batches.in_epochs if self.order == "epochs" else batches.drawn)(sample, self.batch_size)
        return self._prepared(batches.fetch(rows), sample)

    def gradient(self, x: Tensor, sample: Sample, out: Tensor) -> float:
        if self._flat is None:
            return self._replica.gradient(x.clone(), sample, out)
        loss, gradients = self._gradients(self._flat, x, sample)
        self._flat.write(gradients, out)
        return loss

    def add_gradient(self, x: Tensor, sample: Sample, out: Tensor, alpha: float, spare: Tensor) -> float:
        if self._flat is None:
            return self._replica.add_gradient(x.clone(), sample, out, alpha, spare)
        loss, gradients = self._gradients(self._flat, x, sample)
        self._flat.add(gradients, out, alpha)
        return loss

    def hessian_times(self, x: Tensor, sample: Sample, vector: Tensor) -> Tensor:
        """Exact, where a difference of gradients would be swamped by the kinks of ReLU."""
        if self._flat is None:
            return self._replica.hessian_times(x, sample, vector)
        return self._flat.hessian_times(x, self._loss_on(sample), vector)

    def evaluate(self, x: Tensor) -> dict[str, Any]:
        return self._measure(x, EVALUATED_EXAMPLES, None)

    def rehearse(self, x: Tensor) -> dict[str, Any]:
        return self._measure(x, self.batch_size, self.batch_size)

    @property
    def rehearsals(self) -> float:
        sizes = min(self.size, EVALUATED_EXAMPLES), 0 if self.test is None else len(self.test)
        return sum(sizes) / sum(min(size, self.batch_size) for size in sizes)

    def model_at(self, x: Tensor, buffers: Buffers) -> nn.Module:
        return flat.unflatten(self.model, x, buffers)

    def identity(self) -> dict[str, str]:
        return {
            **model_identity(self.model),
            "batches": f"{self.batch_size} examples, order {self.order}",
            "data": self.fingerprint(),
            "data in memory": checksum_of_data(self.train),
        }

    def fingerprint(self) -> str:
        """The size of the training data, and a checksum of a few examples as the model would get them."""
        if self.train is None:
            return "none"
        prepare = partial(self._prepared, sample=Sample(0, 0))
        with preserved(self):
            found = Batches(self.train, self.collate_fn).checksum(min(self.batch_size, 8), prepare)
        return f"{self.size} examples, checksum {found}"

    def __getstate__(self) -> dict[str, Any]:
        caches = ("_batches", "_outsiders", "_means")
        return {name: value for name, value in vars(self).items() if name not in caches} | {"_flat": None}

    @property
    def _replica(self) -> "Supervised":
        """It answers the calls that are made on the user's own problem."""
        if self not in _REPLICAS:
            _REPLICAS[self] = self.replica(self._device)
        return _REPLICAS[self]

    @cached_property
    def _outsiders(self) -> Outsiders:
        return Outsiders(self, self._flat.parameters if self._flat else [])

    @cached_property
    def _means(self) -> dict[str, SetMeans]:
        on_train = self.metrics if self.test is None else {}
        accuracy = "loss" not in self._takes_model
        return {
            "train": SetMeans("loss", self._loss, on_train, self._takes_model, accuracy=False),
            "test": SetMeans("test_loss", self._loss, self.metrics, self._takes_model, accuracy),
        }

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

    def _gradients(self, bound: flat.FlatModule, x: Tensor, sample: Sample) -> tuple[float, flat.Gradients]:
        with self._outsiders:
            return bound.gradients(x, self._loss_on(sample))

    def _measure(self, x: Tensor, train_rows: int, test_rows: int | None) -> dict[str, Any]:
        """The metrics on at most so many rows, in batches of the training size: those are known to fit."""
        if self._flat is None:
            return self._replica._measure(x, train_rows, test_rows)
        found: dict[str, Any] = {}
        with self._flat.evaluating(x.to(self._device)) as stay:
            if self.train is not None:
                forwards = partial(self._forwards, self._batches, train_rows, True)
                found |= self._means["train"].over(forwards, stay)
            if self.test is not None:
                test = Batches(self.test, self.collate_fn)
                forwards = partial(self._forwards, test, test_rows or test.size, False)
                found |= self._means["test"].over(forwards, stay)
        return found

    def _forwards(self, batches: Batches, rows: int, transformed: bool) -> Iterator[tuple[Forward, int]]:
        for number, chunk in enumerate(batches.selected(rows).split(self.batch_size)):
            batch = self._prepared(batches.fetch(chunk), Sample(0, number) if transformed else None)
            yield Forward(self.model, batch, self.loss is None), len(chunk)


def model_identity(model: nn.Module) -> dict[str, str]:
    """What two copies of a model must agree on, to exchange flat vectors."""
    layout = flat.layout_of(model)
    count = sum(p.numel() for p in flat.trainable(model).values())
    buffers = sum(buffer.numel() for buffer in model.buffers())
    named = sorted((name, tuple(b.shape), b.dtype) for name, b in model.named_buffers(remove_duplicate=False))
    return {
        "parameters": f"{count} of {flat.flat_dtype(model)}",
        "layout": f"{len(layout)} tensors, checksum {zlib.crc32(repr(layout).encode()):08x}",
        "buffers": f"{buffers} values",
        "names and shapes of the buffers": f"checksum {zlib.crc32(repr(named).encode()):08x}",
        "frozen parameters": checksum(p for p in model.parameters() if not p.requires_grad),
    }
