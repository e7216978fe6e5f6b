"""What the loop asks of whoever decides when it ends."""

from enum import Enum, auto
from typing import Protocol


class Course(Enum):
    GO = auto()
    DRAIN = auto()  # grant no more, and release what is out
    HALT = auto()  # abandon what is out


class Supervisor(Protocol):
    """Is asked at the only two places where the loop's state is whole."""

    deadline: float

    def between_steps(self) -> Course: ...

    def while_waiting(self, free: bool) -> Course: ...
