"""Barriers by all-reduce. Every rank runs the same loop, and does the tasks of its own machines."""

import math
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import torch

from lagrad.errors import BadInput, RunFailed
from lagrad.runtime.group import Group, Shapes
from lagrad.runtime.mean import Mean, dtype_name, wide
from lagrad.runtime.transport import Arrival, Transport, task_failed
from lagrad.workers.pool import ALIGNMENT, Pool
from lagrad.workers.runner import Plan, Runner
from lagrad.workers.task import Job, Report, Tensors, size_of
from lagrad.workers.tree import Packed, pack, unpack


class _Note(msgspec.Struct, array_like=True):
    """What a rank tells the others at a barrier, beside its tensors."""

    reports: list[tuple[Report, int]]  # each with the bytes of its result
    shapes: Shapes
    weights: dict[str, float]
    last: dict[str, int]  # the last task to return each name that is not averaged
    wishes: int
    error: tuple[bool, str] | None
    began: float  # its round, on its own clock


class Collective(Transport):
    """A barrier costs one all-reduce, in which the ranks' notes ride behind the tensors.

    That needs every rank to know the tensors' shapes and the notes' length beforehand. They are taken to be
    those of the last barrier, and when the notes show otherwise the all-reduce is made again.
    """

    def __init__(self, plan: Plan, group: Group) -> None:
        self._group = group
        self._pool = Pool()
        self._runner = Runner(plan, group.device, self._pool)
        self._arrivals: deque[Arrival] = deque()
        self._shapes: Shapes = {}
        self._scales: dict[str, float] = {}  # each name's last total weight, which spares a division
        self._note_bytes = 256
        self._wishes = self._agreed = 0
        self._error: tuple[bool, str] | None = None  # whether it is bad input, and its text
        self._begin_round()
        with self._sharing_errors(None):
            self._runner.prepare()

    def now(self) -> float:
        """The clock stands still from a round's first grant to its barrier, as all ranks begin at once."""
        return self._began or time.monotonic()

    def submit(self, job: Job, tensors: Tensors) -> None:
        self._began = self.now()
        if self._group.rank_of(job.slot.machine) != self._group.rank or self._error:
            return
        with self._sharing_errors(job):
            report, outputs = self._runner.run(job, tensors)
            self._reports.append((report, size_of(outputs)))
            self._mean.add({}, outputs, report.weight)
            self._last |= {name: job.task for name, tensor in outputs.items() if not _averaged(tensor.dtype)}

    def receive(self, until: float) -> Arrival:
        if not self._arrivals:
            self._barrier()
        return self._arrivals.popleft()

    def agree(self, wishes: int) -> int:
        """Wishes ride on the next barrier, so they take effect one step late."""
        agreed, self._agreed = self._agreed, 0
        self._wishes = wishes & ~agreed
        return agreed

    def memories(self) -> dict[int, Packed]:
        """Rank 0, which writes the checkpoints, gets those of all machines, and any other rank its own."""
        group, memories = self._group, self._runner.recall_all()
        for root in range(1, group.size):
            if root == group.rank:
                group.send(pack(memories))
            elif share := group.receive(root, keep=group.rank == 0):
                memories |= {machine: Packed(*memory) for machine, memory in unpack(share).items()}
        return memories

    def restore(self, memories: dict[int, Packed]) -> None:
        group = self._group
        self._runner.reset({m: memory for m, memory in memories.items() if group.rank_of(m) == group.rank})

    @contextmanager
    def _sharing_errors(self, job: Job | None) -> Iterator[None]:
        """Keep an error for the next barrier, where every rank raises it."""
        try:
            yield
        except BadInput as error:
            self._error = True, str(error)
        except Exception:
            self._error = False, str(task_failed(f"worker {self._group.rank}", job, traceback.format_exc()))

    def _begin_round(self) -> None:
        self._began = 0.0
        self._mean = Mean()
        self._reports: list[tuple[Report, int]] = []
        self._last: dict[str, int] = {}

    def _barrier(self) -> None:
        own = self._mean
        shapes = {
            name: (own.sent_as.get(name) or dtype_name(tensor.dtype), tuple(tensor.shape))
            for name, tensor in own.tensors.items()
        }
        began = self.now()
        note = _Note(self._reports, shapes, own.weights, self._last, self._wishes, self._error, began)
        notes, tensors = self._exchange(msgspec.msgpack.encode(note))
        for name, tensor in tensors.items():
            if not _averaged(tensor.dtype):
                owner = max(range(len(notes)), key=lambda rank: notes[rank].last.get(name, -1))
                tensors[name] = self._group.broadcast(own.tensors.get(name, tensor), owner)
                continue
            total = sum(other.weights.get(name, 0.0) for other in notes) or 1.0
            if total != self._scales[name]:
                tensor.mul_(self._scales[name] / total)
            self._scales[name] = total
            tensors[name] = tensor.to(getattr(torch, self._shapes[name][0]))
        arrivals = []
        for rank, other in enumerate(notes):
            self._agreed |= other.wishes
            # Clocks differ between hosts, so each rank's tasks are timed from the start of its round.
            arrivals += [Arrival(r, {}, rank, r.finished - other.began + began, n) for r, n in other.reports]
        arrivals.sort(key=lambda arrival: arrival.report.task)
        arrivals[0].tensors = tensors
        self._arrivals.extend(arrivals)
        self._begin_round()

    def _exchange(self, note: bytes) -> tuple[list[_Note], Tensors]:
        while True:
            tensors, texts = self._all_reduce(note)
            longest = max(int.from_bytes(text[:4]) for text in texts)
            if longest + 4 > self._note_bytes:
                self._note_bytes = longest + longest // 4
                continue
            notes = [
                msgspec.msgpack.decode(text[4 : 4 + int.from_bytes(text[:4])], type=_Note) for text in texts
            ]
            for other in notes:
                if other.error:
                    raise (BadInput if other.error[0] else RunFailed)(other.error[1])
            shapes = {name: shape for other in notes for name, shape in other.shapes.items()}
            unscaled = shapes.keys() - self._scales.keys()
            if shapes == self._shapes and not unscaled:
                return notes, tensors
            self._shapes = shapes
            self._scales |= {
                name: sum(other.weights.get(name, 0.0) for other in notes) or 1.0 for name in unscaled
            }

    def _all_reduce(self, note: bytes) -> tuple[Tensors, list[bytes]]:
        """Sums of the weighted tensors over `_scales`, in float32 or wider, and every rank's note."""
        group, own = self._group, self._mean
        tensors: Tensors = {}
        layouts: dict[torch.dtype, dict[str, tuple[int, ...]]] = {}
        for name, (sent_as, shape) in self._shapes.items():
            dtype = getattr(torch, sent_as)
            if _averaged(dtype):
                layouts.setdefault(wide(dtype), {})[name] = shape
            else:
                tensors[name] = torch.empty(shape, dtype=dtype, device=group.device)
        # One byte a number, and zeros from all other ranks, survive a sum in any float type.
        rider = bytearray(self._note_bytes * group.size)
        own_part = (len(note).to_bytes(4) + note)[: self._note_bytes]
        rider[group.rank * self._note_bytes : group.rank * self._note_bytes + len(own_part)] = own_part
        texts = b""
        for place, (dtype, shapes) in enumerate((layouts or {torch.float32: {}}).items()):
            sizes = [math.prod(shape) + -math.prod(shape) % ALIGNMENT for shape in shapes.values()]
            sizes.append(0 if place else len(rider))
            flat = self._pool.empty((sum(sizes),), dtype, group.device)
            *parts, tail = flat.split(sizes)
            for (name, shape), part in zip(shapes.items(), parts, strict=True):
                tensors[name] = view = part[: math.prod(shape)].view(shape)
                part[view.numel() :] = 0
                mine = own.tensors.get(name)
                if mine is not None and mine.shape == view.shape and wide(mine.dtype) == dtype:
                    torch.mul(mine.to(dtype), own.weights[name] / self._scales[name], out=view)
                else:
                    view.zero_()
            if not place:
                tail.copy_(torch.frombuffer(rider, dtype=torch.uint8))
            group.sum(torch.view_as_real(flat) if flat.is_complex() else flat)
            texts = texts or tail.real.to(torch.uint8).cpu().numpy().tobytes()
        return tensors, [
            texts[start : start + self._note_bytes] for start in range(0, len(texts), self._note_bytes)
        ]


def _averaged(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
