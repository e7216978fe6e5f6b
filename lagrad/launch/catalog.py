"""Objects from specs. An object passes through as it is."""

import dataclasses
import inspect
from collections.abc import Iterable
from typing import TypeVar

from lagrad import algos, problems, schedulers, specs
from lagrad.errors import BadInput, shown, unwrap_numpy
from lagrad.workers import compress, inject

T = TypeVar("T")

CHOICES: dict[str, Iterable[specs.Maker]] = {
    "problem": problems.BUILTIN,
    "algorithm": algos.BUILTIN,
    "schedule": schedulers.BUILTIN,
    "injection": inject.BUILTIN,
    "compression": compress.BUILTIN,
}


def problem(given: problems.Problem | str) -> problems.Problem:
    made = _made("problem", given, problems.Problem)
    if isinstance(given, str):
        made.spec = specs.absolute(given.strip())
    return made


def algorithm(given: algos.Algorithm | str) -> algos.Algorithm:
    made = _made("algorithm", given, algos.Algorithm)
    if type(made).tell is algos.Algorithm.tell:
        raise BadInput(f"{type(made).__name__} needs a method tell(self, state, result) that updates state.x")
    return made


def scheduler(given: schedulers.Scheduler | str) -> schedulers.Scheduler:
    return _made("schedule", given, schedulers.Scheduler)


def injection(given: inject.Injection | str) -> inject.Injection:
    return _made("injection", given, inject.Injection)


def codec(given: compress.Codec | str) -> compress.Codec:
    return _made("compression", given, compress.Codec)


def _made(kind: str, given: object, base: type[T]) -> T:
    if isinstance(given, str):
        return specs.build(kind, given, CHOICES[kind], base)
    if inspect.isfunction(given) or (inspect.isclass(given) and issubclass(given, base)):
        raise BadInput(f"the {kind} must be an instance: call it, as in {given.__name__}(...)")
    if not isinstance(given, base):
        raise BadInput(f"the {kind} must be a spec or an instance of {base.__name__}, not {shown(given)}")
    if dataclasses.is_dataclass(given) and not isinstance(given, problems.Problem):
        unwrap_numpy(given, arrays=False)  # a spec must build them again, and a checkpoint hold them
    return given
