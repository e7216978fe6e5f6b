"""Bounds on the expected gap of convex, L-Lipschitz, H-smooth problems on a ball of radius B.

They are those of Woodworth, Wang, Smith, McMahan and Srebro, "Graph Oracle Models, Lower Bounds, and
Gaps for Parallel Stochastic Optimization" (2018). docs/theory.md says where the constants differ.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lagrad.errors import check_count, check_number

MAX_NODES = 10**30

Regime = Literal["smooth", "non-smooth", "statistical"]
"""The term that decides: the one in depth and H, the one in depth and L, or the one in size."""


class Term(NamedTuple):
    value: float
    regime: Regime


class Rate(NamedTuple):
    """What a method guarantees on a graph, up to a constant factor."""

    method: str
    value: float
    regime: Regime
    formula: str


@dataclass(frozen=True)
class FunctionClass:
    L: float
    H: float
    B: float

    def __post_init__(self) -> None:
        check_number("L", self.L)
        check_number("H", None if math.inf == self.H else self.H, zero=True)
        check_number("B", self.B)

    def statistical(self, samples: float) -> Term:
        return Term(self.L * self.B / math.sqrt(samples), "statistical")

    def smooth(self, divisor: float) -> Term:
        return Term(self.H * self.B * self.B / divisor, "smooth")

    def non_smooth(self, divisor: float) -> Term:
        return Term(self.L * self.B / divisor, "non-smooth")

    def optimal(self, depth: float, prox: bool) -> Term:
        """The best order that `depth` rounds of exact answers can reach."""
        return min(self.non_smooth(depth if prox else math.sqrt(depth)), self.smooth(depth**2))


@dataclass(frozen=True)
class Graph:
    """One of the four graphs of Table 1. `steps` is its T, and `tau` its largest delay."""

    kind: Literal["path", "layer", "delay", "intermittent"]
    steps: int
    machines: int = 1
    k: int = 1
    tau: int = 1

    def __post_init__(self) -> None:
        for name in ("steps", "machines", "k", "tau"):
            check_count(name, getattr(self, name), most=MAX_NODES)

    @property
    def rounds(self) -> int:
        return -(-self.steps // self.tau)

    @property
    def depth(self) -> int:
        return self.rounds * self.k

    @property
    def size(self) -> int:
        return self.steps * self.k * self.machines


def lower_bound(f: FunctionClass, depth: int, size: int, prox: bool = False) -> Term:
    """Theorem 1, or Theorem 2 with `prox`: every algorithm has a problem on which it expects this gap.

    The terms come from different problems, so the bound is the larger of them and not their sum.

    >>> lower_bound(FunctionClass(L=1, H=math.inf, B=1), depth=15, size=100)
    Term(value=0.0625, regime='non-smooth')
    """
    check_count("depth", depth, most=MAX_NODES)
    check_count("size", size, least=depth, most=MAX_NODES)
    if prox:
        divisor = 512 * depth**3 / (3 * depth - 1)
        of_depth = min(f.non_smooth(divisor / (2 * depth)), f.smooth(divisor))
    else:
        of_depth = min(f.non_smooth(4 * math.sqrt(depth + 1)), f.smooth(40 * (depth + 1) ** 2))
    return max(of_depth, f.statistical(64 * size))


def lower_rate(f: FunctionClass, depth: int, size: int, prox: bool = False) -> Rate:
    """The same theorem without its constants, on the scale of `upper_rates`."""
    formula = f"max(min(LB/{'D' if prox else '√D'}, HB²/D²), LB/√N)"
    return _rate(_theorem(prox), formula, max(f.optimal(depth, prox), f.statistical(size)))


def upper_rates(f: FunctionClass, graph: Graph, prox: bool = False) -> list[Rate]:
    """The guarantees that Table 1 draws on, best first, by the spec names of their algorithms."""
    noise, delayed = f.statistical(graph.size), graph.kind == "delay"
    S = "(T/τ)" if delayed else "T"
    if graph.kind == "path":
        return [_rate("averaged-sgd", "LB/√T", noise)]
    rates = []
    if graph.kind == "intermittent":
        rates.append(_rate("one-machine-sgd", "LB/√(TK)", f.statistical(graph.depth)))
    name = "wait-and-collect" if delayed else "accelerated-sgd"
    rates.append(_rate(name, f"min(LB/√{S}, HB²/{S}²) + LB/√N", f.optimal(graph.rounds, False), noise))
    if prox:
        formula = f"min(LB/{S}, HB²/{S}²) + LB/√N"
        rates.append(_rate("smoothed-sgd", formula, f.optimal(graph.rounds, True), noise))
    if delayed:
        rates.append(_rate("delayed-sgd", "HB²τ²/T + LB/√N", f.smooth(graph.steps / graph.tau**2), noise))
    if graph.kind == "intermittent":
        stages = max(1.0, math.log(graph.size) - math.log(f.L) - math.log(f.B))
        svrg = _rate("svrg", "(HB²/(TK) + LB/√N) log(N/(LB))", f.smooth(graph.depth), noise)
        rates.append(svrg._replace(value=svrg.value * stages))
    return sorted((rate for rate in rates if rate.value < math.inf), key=lambda rate: rate.value)


def best(f: FunctionClass, graph: Graph, prox: bool = False) -> Rate:
    """The entry of Table 1: the method with the best guarantee. A tie goes to the simpler one."""
    return upper_rates(f, graph, prox)[0]


def free_delay(f: FunctionClass, size: int, prox: bool = False, accelerated: bool = True) -> int:
    """The largest delay whose term, over `size` calls, stays within the statistical one.

    It grows as size^(3/4) for the best method, and as size^(1/4) for plain delayed SGD.

    >>> free_delay(FunctionClass(L=1, H=1, B=1), 10_000)
    1000
    """
    smooth = math.sqrt(f.L / f.H / f.B) * size ** (0.75 if accelerated else 0.25) if f.H else math.inf
    non_smooth = math.sqrt(size) if prox and accelerated else 1
    return int(min(max(smooth, non_smooth) * (1 + 1e-12), size))  # a whole power may round just short


def for_run(
    constants: Mapping[str, Any], depth: int, size: int, floor: float | None, prox: bool
) -> dict[str, Any] | None:
    """The bound to show beside a run, or None if the theory does not cover its problem.

    Its `kind` is "instance" for a floor under this very problem, and "class" for the worst case over all
    problems with these constants, which a run on an easier one may well beat.
    """
    if floor is not None:
        source = f"floor of this instance at depth {depth}, for methods that stay in the span of the answers"
        return {"value": floor, "kind": "instance", "source": source}
    L, H, B = constants.get("L"), constants.get("H", math.inf), constants.get("B")
    if not (constants.get("convex") and L and B and depth):
        return None
    value, regime = lower_bound(FunctionClass(L, H, B), depth, size, prox)
    source = f"{_theorem(prox)}, {regime} term: the worst case of the class, not a floor for this problem"
    return {"value": value, "kind": "class", "source": source}


def of_same_kind(
    bound: Mapping[str, Any], constants: Mapping[str, Any], depth: int, size: int
) -> dict[str, Any] | None:
    """A bound that `for_run` gave, for another depth and size."""
    floor = bound["value"] if bound.get("kind") == "instance" else None
    return for_run(constants, depth, size, floor, str(bound.get("source")).startswith(_theorem(prox=True)))


def _theorem(prox: bool) -> str:
    return "Theorem 2" if prox else "Theorem 1"


def _rate(method: str, formula: str, *terms: Term) -> Rate:
    return Rate(method, sum(term.value for term in terms), max(terms).regime, formula)
