"""Default step sizes, from a problem's constants. docs/theory.md states what each one guarantees."""

import math
from dataclasses import replace
from typing import NamedTuple, TypeVar

from lagrad.algos.base import Setting
from lagrad.errors import BadInput
from lagrad.problems.base import Constants
from lagrad.specs import name_of

T = TypeVar("T")


class Rule(NamedTuple):
    """A step size for accelerated SGD, and the expected gap that it guarantees."""

    guarantee: float
    gamma: float


def missing(algorithm: object, field: str, setting: Setting) -> BadInput:
    """The error for a setting that was left out and has no default."""
    name, c = name_of(type(algorithm)), setting.constants
    lacks = (
        "needs steps"
        if c.B and noise(c, 1) is not None and not setting.steps
        else "needs the constants L, H, B and sigma"
    )
    return BadInput(f"{name} needs {field}, as in {name}:{field}=VALUE (a default {lacks})")


def required(algorithm: object, field: str, value: T | None, setting: Setting) -> T:
    if value is None:
        raise missing(algorithm, field, setting)
    return value


def noise(c: Constants, batch: int) -> float | None:
    """The standard deviation of a mean of `batch` gradients. L bounds that of one, if sigma is unknown."""
    sigma = c.L if c.sigma is None else c.sigma
    return None if sigma is None else sigma / math.sqrt(batch)


def sgd(c: Constants, updates: int | None, batch: int = 1, tau: float = 1) -> float | None:
    """min(1 / (4 H tau), B / (sigma sqrt T)) if smooth, and otherwise B / (L sqrt(T (2 tau - 1)))."""
    sigma = noise(c, batch)
    if 0 < c.H < math.inf and sigma == 0:
        return 1 / (4 * c.H * tau)
    if not (c.B and updates):
        return None
    if 0 < c.H < math.inf and sigma:
        return min(1 / (4 * c.H * tau), c.B / (sigma * math.sqrt(updates)))
    return c.B / (c.L * math.sqrt(updates * (2 * tau - 1))) if c.L else None


def averaged(c: Constants, updates: int | None, batch: int = 1, tau: int = 1) -> float | None:
    """The longer of the two steps of `sgd`: for the mean iterate, either guarantees about B^2 / (lr T)."""
    steps = (sgd(replace(c, H=H), updates, batch, tau) for H in (c.H, math.inf))
    return max(filter(None, steps), default=None)


def accelerated(c: Constants, stages: int | None, batch: int) -> float | None:
    """The gamma of whichever rule, smooth or non-smooth, guarantees more."""
    sigma = noise(c, batch)
    cap = 1 / (4 * c.H) if c.H else math.inf
    if not (c.B and stages) or sigma is None:
        return cap if sigma == 0 and 0 < cap < math.inf else None
    rules = []
    if cap and (sigma or c.H):
        rules.append(accelerated_rule(c.B, stages, sigma, cap))
    if c.L:
        rules.append(accelerated_rule(c.B, stages, (2 * c.L + sigma) / math.sqrt(2)))
    return min(rules).gamma if rules else None


def accelerated_rule(B: float, S: int, s: float, cap: float = math.inf) -> Rule:
    """The gamma up to `cap` that minimises B^2 / (gamma S (S + 1)) + gamma s^2 (2 S + 1) / 3."""
    gamma = min(cap, B / s * math.sqrt(3 / (S * (S + 1) * (2 * S + 1)))) if s else cap
    return Rule(B**2 / (gamma * S * (S + 1)) + gamma * s**2 * (2 * S + 1) / 3, gamma)
