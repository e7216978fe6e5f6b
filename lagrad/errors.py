"""The errors that lagrad raises, and the checks that turn bad input into one clear line."""

import dataclasses
import difflib
import math
import numbers
import textwrap
import traceback
from collections.abc import Collection
from pathlib import Path
from signal import Signals
from typing import Any


class BadInput(ValueError):
    """A setting or file that cannot be used. The command line exits with status 2."""


class RunFailed(RuntimeError):
    """A run that could not go on. The command line exits with status 1."""

    result: Any = None
    """The `lagrad.Result` of the last good state, where there is one."""


class Diverged(RunFailed):
    """A gradient or an iterate turned NaN or infinite."""


class Interrupted(KeyboardInterrupt):
    """A signal ended the run. The command line exits with status 128 + `signal`."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal

    @staticmethod
    def by(number: int, detail: str = "") -> "Interrupted":
        return Interrupted(number, f"stopped by {Signals(number).name}{detail}")


def unknown(kind: str, name: object, choices: Collection[str]) -> BadInput:
    """The error for a name that is not among `choices`, with the nearest one.

    >>> print(unknown("schedule", "dealy", ["path", "delay"]))
    unknown schedule 'dealy'; did you mean 'delay'? (choices: path, delay)
    """
    if not choices:
        return BadInput(f"unknown {kind} {name!r}; there are none")
    [nearest] = difflib.get_close_matches(str(name), choices, n=1, cutoff=0)
    return BadInput(f"unknown {kind} {name!r}; did you mean {nearest!r}? (choices: {', '.join(choices)})")


def shown(value: object) -> str:
    """`value` in one short line."""
    return textwrap.shorten(repr(value), 80, placeholder=" ...")


def cause_of(error: BaseException) -> str:
    """An error of the user's code in one line, with the last place of theirs that it passed."""
    frames = traceback.extract_tb(error.__traceback__)[1:]  # the first is the one that caught it
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{place}"


def without_numpy(value: Any, arrays: bool = True) -> Any:
    """`value` with Python's own numbers in place of NumPy's, and lists in place of its `arrays`."""
    if type(value) in (list, tuple):
        return type(value)(without_numpy(item, arrays) for item in value)
    is_numpy = type(value).__module__ == "numpy" and hasattr(value, "tolist")
    return value.tolist() if is_numpy and (arrays or not value.shape) else value


def unwrap_numpy(settings: Any, arrays: bool = True) -> None:
    """The same for the fields of a frozen dataclass, in place."""
    for field in dataclasses.fields(settings):
        object.__setattr__(settings, field.name, without_numpy(getattr(settings, field.name), arrays))


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise unknown(name, value, choices)


def check_count(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    """Refuse anything but a whole number in [least, most]. None, a setting left out, passes."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise BadInput(f"{name} must be a whole number (an int), not {shown(value)}")
    if int(value) < least:
        raise BadInput(f"{name} must be at least {least}, not {value}")
    if int(value) > most:
        raise BadInput(f"{name} must be at most {most:,}, not {value:,}")


def check_number(name: str, value: object, *, zero: bool = False, most: float = math.inf) -> None:
    """Refuse anything but a finite number in (0, most], or [0, most] with `zero`. None passes."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise BadInput(f"{name} must be a finite number, not {shown(value)}")
    if float(value) < 0 or (value == 0 and not zero):
        raise BadInput(f"{name} must be {'at least' if zero else 'above'} 0, not {value}")
    if float(value) > most:
        raise BadInput(f"{name} must be at most {most:g}, not {value}")
