"""The probe's calls, and the comparison of their readings."""

import platform
from dataclasses import dataclass, field
from functools import partial

import msgspec
import torch

from lagrad.errors import BadInput
from lagrad.problems.probe.reading import Reading, nudged
from lagrad.problems.probe.replica import Address, Replica, Start
from lagrad.problems.sample import Sample, key_of

TOLERANCE = 1e-4
"""Between two readings of one function, unless rounding is measured to move the gradient by more."""


class Readings(msgspec.Struct, frozen=True):
    """What the probe read at a run's first point. The run folder keeps it, and hosts that join get it."""

    device: str  # as `describe` gives it
    parts: dict[str, Reading] = {}  # by oracle and machine, such as "f0"
    evaluation: Reading | None = None  # the loss of one batch in evaluation mode


@dataclass(frozen=True)
class Probe:
    """What the probe found out about a problem, and all that a worker needs to repeat it."""

    start: Start = field(default_factory=Start)
    seed: int = 0
    addresses: tuple[Address, ...] = ()
    readings: Readings | None = None
    evaluation_seconds: float = 0.0  # an estimate, from one batch
    explores: bool = True  # False for a problem that fails anywhere but at its first point and sample

    def read(self, replica: Replica, turn: int = 0) -> Readings:
        """Call each probed part. Turn 0 is the probe's own call, and turn 1 another that comes between."""
        parts = {label(address): self._read(replica, address, turn) for address in self.addresses}
        return Readings(describe(replica.device), parts)

    def difference(self, replica: Replica, ours: Readings, theirs: Readings) -> str | None:
        """How `theirs` differ from `ours`, which are those of `replica`, by more than rounding."""
        for address in self.addresses:
            reading, other = ours.parts[label(address)], theirs.parts.get(label(address))
            if other and comparable(reading, ours.device, theirs.device):
                noise = partial(map, partial(self._read, replica, address, 0), (1, 2, 3))
                if difference := reading.difference(other, TOLERANCE, noise):
                    return difference
        return None

    def _read(self, replica: Replica, address: Address, turn: int, rounding: int = 0) -> Reading:
        """`rounding` numbers a disturbance of the point that is as small as a rounding error."""
        assert self.start.x is not None
        x, (machine, oracle), turn = self.start.x, address, turn if self.explores else 0
        if self.explores and replica.problem.module is not None:
            x = nudged(x, 0.01, 2 + turn, least=0.1)  # a layer that starts at zero would hide those before it
        if rounding:
            least = 1e-6 if replica.device.type == "cpu" else 1e-3  # TensorFloat-32 keeps ten bits
            x = nudged(x, max(4 * torch.finfo(x.dtype).eps, least), 3 + rounding)
        stream = machine + 1 if replica.problem.sharded or oracle == "h" else 0
        return replica.read(address, x, Sample(self.seed, key_of(stream, turn)))


def describe(device: torch.device) -> str:
    """Dropout draws the same numbers on devices with the same description."""
    model = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return f"{device.type} {model}, torch {torch.__version__.partition('+')[0]}"


def comparable(reading: Reading, device: str, other: str) -> bool:
    """Whether a reading on `device` should be the same, to rounding, on the `other` one."""
    return device == other or (device.split()[0] == other.split()[0] and not reading.draws)


def repeat_tolerance(device: torch.device) -> float:
    """One thread of a CPU repeats its bits. Several threads, and a GPU, may add in another order."""
    return 0.05 if device.type != "cpu" else 1e-5 if torch.get_num_threads() == 1 else 1e-3


def hidden_state(symptom: str, changes: list[str]) -> BadInput:
    """The error for calls that depend on the calls before them. `changes` name what they changed."""
    cause = f"change {', '.join(changes[:6])}" if changes else "keep state, or draw unseeded numbers"
    return BadInput(
        f"{symptom}. Calls {cause}, and each worker would have its own. Keep what changes in a buffer of "
        "the model (register_buffer) that has a value before the run, and draw from the global generators "
        "or from one that is made before the run"
    )


def label(address: Address) -> str:
    return f"{address[1]}{address[0]}"
