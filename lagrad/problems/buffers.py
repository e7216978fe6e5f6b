"""The state that a module's `forward` may change: buffers, frozen parameters and counters."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lagrad.errors import BadInput
from lagrad.problems import writes

Buffers = dict[str, Tensor]
"""A model's buffers, such as BatchNorm statistics, as the flat tensors of `ModuleBuffers`."""

COUNTER = "number"
"""In place of a dtype, marks a Python number that a module holds as an attribute."""
FROZEN = "frozen"
_GROUPED_NUMBERS = 1 << 14


class _Member(NamedTuple):
    """A tensor, with the places that hold it: `forward` may put another tensor there."""

    name: str
    home: Tensor
    places: list[tuple[dict[str, Tensor | None], str]]

    def current(self) -> Tensor:
        table, key = next(((t, k) for t, k in self.places if t.get(k) is not self.home), self.places[0])
        now = table.get(key)
        if now is None or now.numel() != self.home.numel():
            raise _resized(self.name)
        return now.detach()

    def set(self, values: Tensor) -> None:
        if values.numel() != self.home.numel():
            raise _resized(self.name)
        if self.home.grad_fn is not None:  # `forward` updated it with its graph still attached
            self.home.detach_()
        self.home.data.copy_(values.view(self.home.shape))
        for table, key in self.places:
            table[key] = self.home


class ModuleBuffers:
    """A module's buffers and frozen parameters, as flat tensors whose names are the same in every process.

    Small tensors with the same last name and dtype, such as every `running_mean`, share one flat tensor.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        members: dict[int, _Member] = {}
        for name, table, key in sorted(_places(module), key=lambda place: place[0]):
            home = table[key]
            members.setdefault(id(home), _Member(name, home, [])).places.append((table, key))
        self.groups: dict[str, list[_Member]] = {}
        for member in members.values():
            self.groups.setdefault(_group_of(member.name, member.home), []).append(member)
        self.sizes = {key: [member.home.numel() for member in group] for key, group in self.groups.items()}

    def read(self, keys: Iterable[str] | None = None) -> Buffers:
        """A copy of these groups. By default of all buffers, and no frozen parameters."""
        return {key: self._read(key) for key in (self.buffer_keys() if keys is None else keys)}

    def write(self, buffers: Buffers) -> None:
        for key, flat in buffers.items():
            if key.endswith(COUNTER):
                setattr(*self._counter(key), flat.item())
            else:
                for member, piece in zip(self.groups[key], flat.split(self.sizes[key]), strict=True):
                    member.set(piece)

    def buffer_keys(self) -> list[str]:
        return [key for key in self.groups if not key.endswith(FROZEN)]

    def _read(self, key: str) -> Tensor:
        if key.endswith(COUNTER):
            value = getattr(*self._counter(key))
            return torch.tensor([value], dtype=torch.float64 if isinstance(value, float) else None)
        pieces = [member.current().reshape(-1).to(member.home) for member in self.groups[key]]
        if [len(piece) for piece in pieces] != self.sizes[key]:
            raise _resized(self.groups[key][0].name)
        return torch.cat(pieces)

    def _counter(self, key: str) -> tuple[nn.Module, str]:
        owner, _, name = key.partition(" ")[0].rpartition(".")
        return self._module.get_submodule(owner), name


class TrackedBuffers(ModuleBuffers):
    """Tells which groups differ from a starting state, so that the others need not travel."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__(module)
        self._start: dict[str, list[Tensor]] = {}
        self._counters: Buffers = {}
        self._changed: dict[str, None] = {}
        for key, group in self.groups.items():
            for member in group:
                data = member.home.data.to(device)
                member.home.data = data.contiguous() if 0 in data.stride() else data
            self._take_as_start(key)

    def start_from(self, buffers: Buffers) -> None:
        """Take these values as the starting state. Counters among them are tracked from now on."""
        self.set({})
        for key, flat in buffers.items():
            if key.endswith(COUNTER):
                self.write({key: flat})
                self._counters[key] = flat
            elif not writes.same_values(flat.to(self.groups[key][0].home.device), self._read(key)):
                self.write({key: flat})
                self._take_as_start(key)

    def set(self, changed: Buffers) -> None:
        """Go to the starting state, but for `changed`. A helper may lack the target's frozen weights."""
        changed = {key: flat for key, flat in changed.items() if key in self.groups or key.endswith(COUNTER)}
        for key, start in self._start.items():
            if key not in changed and (key in self._changed or self._is_touched(key)):
                for member, values in zip(self.groups[key], start, strict=True):
                    member.set(values)
                    writes.watch(member.home)
        for key in changed.keys() - self._start.keys() - self._counters.keys():
            self._counters[key] = self._read(key)
        self.write(self._counters | changed)
        self._changed = dict.fromkeys(changed)

    def changed(self) -> Buffers:
        """The groups that were `set`, those that calls have changed since, and the counters."""
        for key, start in self._start.items():
            if key not in self._changed and self._is_touched(key):
                for member, values in zip(self.groups[key], start, strict=True):
                    if not writes.same_values(member.current(), values):
                        self._changed[key] = None
                    writes.watch(member.home)
        return self.read(self._changed | self._counters)

    def _take_as_start(self, key: str) -> None:
        self._start[key] = [writes.private(member.home.data) for member in self.groups[key]]

    def _is_touched(self, key: str) -> bool:
        for _, home, places in self.groups[key]:
            if not writes.untouched(home) or any(table.get(name) is not home for table, name in places):
                return True
        return False


def counters_of(module: nn.Module) -> Buffers:
    """Every Python number that is an attribute of the module, of a submodule or of their classes."""
    found = []
    for path, owner in module.named_modules():
        names = {name: value for kind in type(owner).__mro__[::-1] for name, value in vars(kind).items()}
        for name, value in (names | vars(owner)).items():
            if type(value) is float or (type(value) is int and abs(value) < 2**63):
                found.append(f"{path}.{name} {COUNTER}".lstrip("."))
    return ModuleBuffers(module).read(found)


def spoilt(now: Buffers, before: Buffers) -> list[str]:
    """The groups in which a value that was finite no longer is. A mask may be infinite from the start."""
    suspects = (
        key for key, flat in now.items() if flat.is_floating_point() and not math.isfinite(flat.sum())
    )
    return [
        key
        for key in suspects
        if (
            ~now[key].isfinite() & (before[key].isfinite().to(now[key].device) if key in before else True)
        ).any()
    ]


def _places(module: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    for path, owner in module.named_modules(remove_duplicate=False):
        for table in (owner._buffers, owner._parameters):
            for key, tensor in table.items():
                learns = table is owner._parameters and tensor is not None and tensor.requires_grad
                if tensor is not None and not learns and writes.is_dense(tensor):
                    yield f"{path}.{key}".lstrip("."), table, key


def _group_of(name: str, tensor: Tensor) -> str:
    pattern = name if tensor.numel() > _GROUPED_NUMBERS else f"*{name.rpartition('.')[2]}"
    frozen = f" {FROZEN}" if isinstance(tensor, nn.Parameter) else ""
    return f"{pattern.replace('/', '.')} {dtype_name(tensor)}{frozen}"


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _resized(name: str) -> BadInput:
    return BadInput(
        f"buffer {name} changed its size, so it cannot be shared: give it its final size before the run, "
        "as one call of the model may do"
    )
