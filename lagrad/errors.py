"""The errors that lagrad raises, and the checks that turn bad input into one clear line."""

import dataclasses
import difflib
import logging
import math
import numbers
import re
import reprlib
import sys
import traceback
from collections.abc import Collection
from pathlib import Path
from signal import Signals
from types import UnionType
from typing import Any

MAX_COUNT = 2**63 - 1  # what torch and the run folder can hold

# Control codes, line separators, marks that reorder text, and the undecodable bytes of file names.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 3, 80, 200


class BadInput(ValueError):
    """A setting or file that cannot be used. The command line exits with status 2."""

    def __str__(self) -> str:
        return printable(super().__str__())


class RunFailed(RuntimeError):
    """A run that could not go on. The command line exits with status 1."""

    result: Any = None
    """The `lagrad.Result` of the last good state, where there is one."""

    def __str__(self) -> str:
        return printable(super().__str__(), keep="\n\t")  # it may quote a worker's traceback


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


def printable(text: object, keep: str = "") -> str:
    r"""Spell out the characters that a terminal would obey, except those in `keep`.

    >>> print(printable("\x1b[31mgröße\n"))
    \x1b[31mgröße\n
    """
    return _UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], str(text))


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


logging.getLogger("lagrad").addFilter(_make_printable)


def unknown(kind: str, name: object, choices: Collection[str]) -> BadInput:
    """The error for a name that is not among `choices`, with the nearest one.

    >>> print(unknown("schedule", "dealy", ["path", "delay"]))
    unknown schedule 'dealy'; did you mean 'delay'? (choices: path, delay)
    """
    given = shown(name)
    if not choices:
        return BadInput(f"unknown {kind} {given}; there are none")
    [nearest] = difflib.get_close_matches(name[:200] if isinstance(name, str) else given, choices, 1, 0)
    return BadInput(f"unknown {kind} {given}; did you mean {nearest!r}? (choices: {', '.join(choices)})")


def shown(value: object) -> str:
    """`value` in one short line."""
    try:
        return shortened(" ".join(_BRIEF.repr(value).split()))
    except ValueError:  # Python does not spell out a number of thousands of digits
        return "a huge number"


def shortened(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:76]} ..."


def cause_of(error: BaseException) -> str:
    """An error of the user's code in one line, with the last place of theirs that it passed."""
    frames = traceback.extract_tb(error.__traceback__)[1:]  # the first is the one that caught it
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{place}"


def without_numpy(value: Any, arrays: bool = True, depth: int = 32) -> Any:
    """`value` with Python's own numbers in place of NumPy's, and lists in place of its `arrays`."""
    if type(value) in (list, tuple) and depth:
        return type(value)(without_numpy(item, arrays, depth - 1) for item in value)
    is_numpy = type(value).__module__ == "numpy" and hasattr(value, "tolist")
    return value.tolist() if is_numpy and (arrays or not value.shape) else value


def unwrap_numpy(settings: Any, arrays: bool = True) -> None:
    """The same for the fields of a frozen dataclass, in place."""
    for field in dataclasses.fields(settings):
        object.__setattr__(settings, field.name, without_numpy(getattr(settings, field.name), arrays))


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise unknown(name, value, choices)


def check_type(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    """Refuse anything but an instance of `kind`, which `wanted` describes. None passes."""
    if value is not None and not isinstance(value, kind):
        raise BadInput(f"{name} must be {wanted}, not {shown(value)}")


def check_count(name: str, value: object, least: int = 1, most: float = MAX_COUNT) -> None:
    """Refuse anything but a whole number in [least, most]. None, a setting left out, passes."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise BadInput(f"{name} must be a whole number (an int), not {shown(value)}")
    if int(value) < least:
        raise BadInput(f"{name} must be at least {least}, not {shown(int(value))}")
    if int(value) > most:
        raise BadInput(f"{name} must be at most {most:,}, not {shown(int(value))}")


def check_finite(name: str, value: Any) -> None:
    """Refuse anything but a number that a float can hold. None passes."""
    value = without_numpy(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if value is not None and not (is_number and abs(value) <= sys.float_info.max):
        raise BadInput(f"{name} must be a finite number, not {shown(value)}")


def check_number(name: str, value: Any, *, zero: bool = False, most: float = math.inf) -> None:
    """Refuse anything but a finite number in (0, most], or [0, most] with `zero`. None passes."""
    if value is None:
        return
    check_finite(name, value)
    if float(value) < 0 or (value == 0 and not zero):
        raise BadInput(f"{name} must be {'at least' if zero else 'above'} 0, not {value}")
    if float(value) > most:
        raise BadInput(f"{name} must be at most {most:g}, not {value}")
