"""Problems made of other problems: a target with helpers, and data in shards."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any, Literal

from torch import Tensor, nn

from lagrad.errors import BadInput, check_choice, check_count, check_number
from lagrad.problems.base import Parameter, Problem
from lagrad.problems.batches import checksum_of_data
from lagrad.problems.buffers import ModuleBuffers
from lagrad.problems.supervised import Supervised
from lagrad.problems.wrapper import Wrapper

Part = Problem | Callable[[], Problem]
"""A problem, or a factory of one. A factory is called once, and only on a worker that serves that part."""

Weights = Literal["equal", "size"] | Sequence[float]
MAX_PARTS = 100_000
_COMPARED_PARTS = 4


class _Divided(Wrapper):
    """A target and numbered parts that share its parameters."""

    noun: str

    def __init__(self, target: Problem, parts: Sequence[Part], weights: Weights) -> None:
        super().__init__(target)
        self._given, self._weights = parts, weights
        self.parts = len(parts)
        if isinstance(weights, str):
            check_choice("weights", weights, ("equal", "size"))
        elif len(weights) != len(parts):
            raise BadInput(f"weights lists {len(weights)} numbers for {len(parts)} {self.noun}s")
        self._made: dict[int, Wrapper] = {}
        self._local = {i: self._checked(i, p) for i, p in enumerate(parts) if isinstance(p, Problem)}
        self._evaluators: dict[int, Problem] = {}
        vars(self)["runs_user_code"] |= any(part.runs_user_code for part in self._local.values())

    def identity(self) -> dict[str, str]:
        weights = self._weights if isinstance(self._weights, str) else list(self._weights)
        facts = {f"{self.noun}s": f"{self.parts}, weights {weights}"}
        for index, part in islice(self._local.items(), _COMPARED_PARTS):
            if isinstance(part.target, Supervised):  # its identity() would sum the frozen weights again
                facts[f"{self.noun} {index}"] = (
                    f"batches of {part.target.batch_size}, {part.target.fingerprint()}"
                )
        if data := [p.target.train for p in self._local.values() if isinstance(p.target, Supervised)]:
            facts[f"{self.noun}s' data in memory"] = checksum_of_data(data)
        return super().identity() | facts

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": {}, "_evaluators": {}}  # what factories made stays where it was made

    def _part(self, index: int) -> Problem:
        if not 0 <= index < len(self._given):
            raise BadInput(f"machine {index} has no {self.noun}: the problem has {len(self._given)}")
        if index in self._local:
            return self._local[index]
        if index not in self._made:
            factory = self._given[index]
            assert callable(factory)
            try:
                made = factory()
            except BadInput as error:
                raise BadInput(f"{self.noun} {index}: {error}") from error
            self._made[index] = self._checked(index, made)
        return self._made[index]

    def _checked(self, index: int, part: object) -> Wrapper:
        name = f"{self.noun} {index}"
        if not isinstance(part, Problem):
            raise BadInput(f"the factory of {name} returned a {type(part).__name__}, not a Problem")
        if isinstance(part, Sharded):
            raise BadInput(f"{name} has shards of its own; list them instead")
        for ours, theirs in zip_longest(self.target.layout(), part.layout()):
            if ours is None or theirs is None or ours[1:] != theirs[1:]:
                raise BadInput(f"{name} has {_described(theirs)} where the target has {_described(ours)}")
        if part.module is not self.module and _sizes(part.module) != _sizes(self.module):
            raise BadInput(f"{name} and the target have different buffers")
        size = getattr(part, "size", None)
        if size == 0:
            raise BadInput(f"{name} is empty")
        if isinstance(self._weights, str):
            return Wrapper(part, float(size or 1) if self._weights == "size" else 1.0)
        check_number(f"the weight of {name}", self._weights[index])
        return Wrapper(part, float(self._weights[index]))

    def _by_part(self, x: Tensor) -> dict[str, list[Any]]:
        """Each metric as a list with an entry a part: None for private ones, whose data is elsewhere."""
        buffers, found = self.buffers.changed() if self.buffers else {}, {}
        for index, part in self._local.items():
            if index not in self._evaluators:
                self._evaluators[index] = part.placed(x.device)
            if tracked := self._evaluators[index].buffers:
                tracked.set(buffers)
            found[index] = self._evaluators[index].evaluate(x)
        names = dict.fromkeys(name for metrics in found.values() for name in metrics)
        return {name: [found.get(i, {}).get(name) for i in range(len(self._given))] for name in names}

    def _labelled(self, by_part: dict[str, list[Any]]) -> dict[str, Any]:
        return {f"{name}_by_{self.noun}": values for name, values in by_part.items()}


class Auxiliary(_Divided):
    """A target f, and helpers h that are cheaper to call and resemble it. Helper i is machine i.

    `helpers` is one problem or factory, or a list of them. `weights` sets each helper's share in the mean
    of their end points. With `correlated`, the difference of the gradients of f and h is taken on one
    sample for both. With `by_helper`, evaluation also reports each helper's own metrics. `delta`,
    `sigma_d`, `sigma_h` and `F0` are the constants from which the theory's step sizes follow.

    Under a scheduler other than `Helpers`, every machine calls the target.
    """

    noun = "helper"

    def __init__(
        self,
        target: Problem,
        helpers: Part | Sequence[Part],
        *,
        weights: Weights = "equal",
        correlated: bool = False,
        by_helper: bool = False,
        delta: float | None = None,
        sigma_d: float | None = None,
        sigma_h: float | None = None,
        F0: float | None = None,
    ) -> None:
        super().__init__(target, _listed(self.noun, helpers), weights)
        if isinstance(target, Sharded):
            raise BadInput("the target must be the whole problem, not its shards: those can be the helpers")
        given: dict[str, Any] = {"delta": delta, "sigma_d": sigma_d, "sigma_h": sigma_h, "F0": F0}
        for name, value in given.items():
            check_number(name, value, zero=True)
        self.constants = replace(self.constants, **{k: v for k, v in given.items() if v is not None})
        self.offers |= {"helpers", "correlated"} if correlated else {"helpers"}
        self._by_helper = by_helper

    def part(self, machine: int, oracle: str) -> Problem:
        return self._part(machine) if oracle == "h" else self.target

    def is_private(self, machine: int, oracle: str) -> bool:
        return oracle == "h" and machine not in self._local

    def evaluate(self, x: Tensor) -> dict[str, Any]:
        return super().evaluate(x) | (self._labelled(self._by_part(x)) if self._by_helper else {})


class Sharded(_Divided):
    """Machine i calls shard i only. Barriers weigh the shards by their numbers of examples.

    `target` gives the coordinator the model, the starting point and the overall metrics, and needs no
    training data. Without it the first shard gives the model, and metrics are the shards' weighted means.
    """

    noun = "shard"

    def __init__(
        self, shards: Sequence[Part], target: Problem | None = None, *, weights: Weights = "size"
    ) -> None:
        shards = _listed(self.noun, shards)
        local = [shard for shard in shards if isinstance(shard, Problem)]
        if target is None and len(local) < len(shards):
            raise BadInput("shards from factories need target=, a problem with the model and any test set")
        super().__init__(local[0] if target is None else target, shards, weights)
        self._has_target = target is not None
        if target is None:  # what is known of one shard says nothing of their mean
            self.constants = replace(Problem.constants, B=self.constants.B)
        self.offers = self.offers.intersection(*(shard.offers for shard in local))

    def part(self, machine: int, oracle: str) -> Problem:
        return self._part(machine)

    def is_private(self, machine: int, oracle: str) -> bool:
        return machine not in self._local

    def evaluate(self, x: Tensor) -> dict[str, Any]:
        by_shard = self._by_part(x)
        if self._has_target:
            return super().evaluate(x) | self._labelled(by_shard)
        weights = [shard.weight or 1.0 for shard in self._local.values()]
        means = {}
        for name, values in by_shard.items():
            if known := [(w, v) for w, v in zip(weights, values, strict=True) if isinstance(v, int | float)]:
                means[name] = sum(w * v for w, v in known) / sum(w for w, _ in known)
        return means | self._labelled(by_shard)


def _listed(noun: str, parts: Part | Sequence[Part]) -> list[Part]:
    listed = list(parts) if isinstance(parts, Sequence) else [parts]
    check_count(f"the number of {noun}s", len(listed), most=MAX_PARTS)
    for index, part in enumerate(listed):
        if not isinstance(part, Problem) and (not callable(part) or isinstance(part, nn.Module)):
            raise BadInput(
                f"{noun} {index} must be a Problem or a factory of one, not a {type(part).__name__}"
            )
    return listed


def _described(place: Parameter | None) -> str:
    return "no parameter" if place is None else f"{place.name} of shape {place.shape}, stride {place.stride}"


def _sizes(module: nn.Module | None) -> dict[str, list[int]]:
    buffers = ModuleBuffers(nn.Module() if module is None else module)
    return {key: buffers.sizes[key] for key in buffers.buffer_keys()}
