"""The tensors that tasks carry, which must not change while a task is out."""

from collections.abc import Sized

from torch import Tensor

from lagrad.runtime.transport import Transport
from lagrad.workers.runner import Plan
from lagrad.workers.task import Tensors

_SHARED = "_lagrad_shared"  # marks a tensor that changes only while no task is out


class Handouts:
    """A value that may yet change is copied, once for all the tasks between two releases."""

    def __init__(self, plan: Plan, transport: Transport, running: Sized) -> None:
        self._transport = transport
        self._running = running
        self._codec = plan.codec
        self._many_readers = plan.setting.scheduler.barrier and plan.setting.scheduler.machine_count > 1
        self._copies: dict[str, tuple[Tensor, int, Tensors]] = {}

    def of(self, name: str, tensor: Tensor) -> Tensors:
        source, version, copies = self._copies.get(name) or (None, 0, {})
        if source is not tensor or version != tensor._version:
            parts = self._codec.encode_task(name, tensor) if self._codec else {name: tensor}
            copies = {
                label: part if hasattr(part, _SHARED) else self._transport.snapshot(part)
                for label, part in parts.items()
            }
            self._copies[name] = tensor, tensor._version, copies
        return copies

    def forget(self) -> None:
        self._copies.clear()

    def successor(self, tensor: Tensor, spare: Tensor | None) -> Tensor:
        """See `algos.base.successor`."""
        pool = self._transport.pool
        if pool is None or not tensor.is_cpu or (hasattr(tensor, _SHARED) and not self._running):
            return tensor
        # A result lies in its worker's memory, which suits only if that worker alone gets the next task.
        blank = pool.like(tensor) if spare is None or self._many_readers else spare
        setattr(blank, _SHARED, True)
        return blank
