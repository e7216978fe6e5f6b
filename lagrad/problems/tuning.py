"""Default step sizes of the built-in problems. docs/theory.md gives the reasons and the measurements."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

Defaults = dict[str, dict[str, Any]]
"""Settings by algorithm. Each is a value, or a function of the `Pace` that gives a value or None."""

_LAST_POINT = (
    "delayed-sgd minibatch-sgd delay-adaptive-sgd rennala-sgd ringmaster-asgd local-sgd fedbuff scaffold"
)
_MEAN_POINT = "averaged-sgd one-machine-sgd"
_ACCELERATED = "accelerated-sgd wait-and-collect smoothed-sgd one-machine-accelerated-sgd"
_LONG_RUN = 1500  # stages, after which a network's gamma no longer falls
_SWINGS = 16  # delays that it takes a step near the limit of stability to spoil a network


class Pace(NamedTuple):
    """How an algorithm will use its step size in a run."""

    updates: int | None  # None if the run has no set length
    batch: int = 1  # the gradients or displacements that an update averages
    lag: float = 1  # an update rests on a point that is lag - 1 updates old
    local: int = 1  # the steps that make one displacement
    scale: float = 1  # what an update multiplies the mean by

    @property
    def delay(self) -> float:
        """The lag in steps. Local steps see each other, so k of them count as sqrt(k) and not as k."""
        return 1 + (self.lag - 1) * math.sqrt(self.local)


def suited(lr: float, gamma: float, room: int = 2) -> Defaults:
    """The defaults of a network, from its three measured numbers."""
    network = Network(lr, gamma, room)
    return _by_name(
        {
            f"{_LAST_POINT} {_MEAN_POINT}": {"lr": network.sgd},
            _ACCELERATED: {"gamma": network.accelerated},
            "svrg": {"lr": _rounded(1.5 * lr)},
            "naive fine-tuning": {"lr": lr / 2},
            "auxmom-v0": {"lr": lr / 5},
            "auxmom": {"lr": partial(_helped, lr / 10)},
            "auxmvr": {"lr": partial(_helped, lr / 20)},  # with a rotated helper, twice this collapses
        }
    )


@dataclass(frozen=True)
class Network:
    """Step sizes for a network, whose curvature and noise are known only through the steps that work."""

    lr: float  # of SGD on single calls
    gamma: float  # of a long run of accelerated SGD on single calls
    room: int  # the lag up to which `lr` holds

    def sgd(self, pace: Pace) -> float:
        """Noise and curvature limit `lr` equally, so a batch can double it. A delay divides it."""
        if pace.updates:  # a short run ends before a long delay has built up an oscillation
            pace = pace._replace(lag=min(pace.lag, max(10, pace.updates * pace.local / _SWINGS)))
        step = min(2 * pace.batch / (pace.batch + 1), self.room / pace.delay) / pace.scale
        return _rounded(self.lr * min(step, 1 if pace.local > 1 else 2))

    def accelerated(self, pace: Pace) -> float:
        """Noise collapses a run once t gamma is too long, so a short run or a batch allows a larger gamma."""
        short_run = min(self.gamma * _LONG_RUN / pace.updates, 1.5 * self.lr) if pace.updates else 0.0
        return _rounded(max(self.gamma * min(pace.batch, 8) ** 1.5, short_run))


@dataclass(frozen=True)
class Bowl:
    """Step sizes for a convex problem, from its shape near the minimiser.

    Each is the lesser of the longest stable step and the one that balances progress against noise.
    """

    distance: float  # from the start to the minimiser
    deviation: float  # of one call's gradient there
    curvature: float  # the largest of the mean loss
    call_curvature: float  # and of one call's loss
    least_curvature: float  # what the ball adds in every direction, if the minimiser lies on its surface

    def defaults(self) -> Defaults:
        return _by_name(
            {
                _LAST_POINT: {"lr": self.last_point},
                f"{_MEAN_POINT} svrg": {"lr": self.mean_point},
                _ACCELERATED: {"gamma": self.accelerated},
            }
        )

    def last_point(self, pace: Pace) -> float | None:
        """A step leaves noise in the last point in proportion to its length, and the bias falls with it."""
        if not pace.updates:
            return None
        steps, mu = pace.updates * pace.local, self.least_curvature
        balanced = self._reach(steps, pace.batch)
        if (room := (mu * balanced * steps) ** 2) > math.e:  # the bias falls geometrically
            return self._stable(pace, math.log(room) / (2 * mu * steps))
        return self._stable(pace, balanced / (2 * math.sqrt(math.e)))

    def mean_point(self, pace: Pace) -> float | None:
        """Averaging, or variance reduction, takes out most of the noise, so the step can be longer."""
        return self._stable(pace, 2 * self._reach(pace.updates, pace.batch)) if pace.updates else None

    def accelerated(self, pace: Pace) -> float | None:
        """Stage t steps by t gamma, so the last stage must be stable against one batch's curvature."""
        if not (stages := pace.updates):
            return None
        stable = 1 / (2 * self.curvature + stages * self.call_curvature / pace.batch)
        return _rounded(min(stable, 2 * self._reach(stages, pace.batch) / stages))

    def _reach(self, steps: int, batch: int) -> float:
        """The step at which noise alone would carry the point as far as the minimiser lies."""
        return self.distance * math.sqrt(batch / steps) / self.deviation

    def _stable(self, pace: Pace, step: float) -> float:
        longest = 1 / (self.curvature * pace.delay + 2 * self.call_curvature / pace.batch)
        alone = 1 / (2 * self.curvature + self.call_curvature) if pace.local > 1 else math.inf
        return _rounded(min(min(step, longest) / pace.scale, alone))


def _helped(lr: float, pace: Pace) -> float:
    """A correction holds only near the round's first point, so a long round takes shorter steps."""
    return _rounded(lr * min(1, 16 / pace.local))


def _by_name(groups: Mapping[str, Mapping[str, float | Callable[[Pace], float | None]]]) -> Defaults:
    return {name: dict(fields) for names, fields in groups.items() for name in names.split()}


def _rounded(step: float) -> float:
    """Two digits, so that hosts whose arithmetic differs in the last bits agree on it."""
    return float(f"{step:.2g}")
