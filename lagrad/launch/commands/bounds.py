"""`lagrad bounds`: what the theory says about a graph, before anything runs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter
from rich.console import Console
from rich.table import Table

from lagrad import schedulers, specs
from lagrad.analysis import bounds as theory
from lagrad.errors import BadInput, check_count

MAX_UNEVEN_STEPS = 10**7


def bounds(
    *,
    schedule: str | None = None,
    steps: int | None = None,
    depth: int | None = None,
    size: int | None = None,
    L: Annotated[float | None, Parameter(name="--L")] = None,
    H: Annotated[float | None, Parameter(name="--H")] = None,
    B: Annotated[float | None, Parameter(name="--B")] = None,
    problem: str | None = None,
    json: bool = False,
) -> None:
    """Print the lower and upper bounds of a graph, its best method and the largest delay that is free.

    Args:
        schedule: A path, layer, delay or intermittent schedule, such as delay:tau=8.
        steps: How many steps of it.
        depth: With --size, in place of a schedule: any graph, for the lower bounds alone.
        size: The nodes of that graph.
        L: The Lipschitz constant. 1 unless given.
        H: The smoothness constant. Infinite, which means not smooth, unless given.
        B: The radius of the ball. 1 unless given.
        problem: A convex problem to take L, H and B from, such as logistic:data=mushrooms.
        json: Print one JSON object.
    """
    graph = None
    if schedule is not None and steps is not None and depth is None and size is None:
        graph, depth, size = _graph(schedule, steps)
    elif schedule is not None or steps is not None or depth is None or size is None:
        raise BadInput("give either --schedule and --steps, or --depth and --size")
    check_count("depth", depth, most=theory.MAX_NODES)
    known, floor = _of_problem(problem, depth, size) if problem else ({"L": 1.0, "B": 1.0}, None)
    L, H, B = (
        known.get(name) if given is None else given for name, given in {"L": L, "H": H, "B": B}.items()
    )
    if L is None or B is None:
        raise BadInput(f"{problem} does not know its {'L' if L is None else 'B'}: give --L and --B")
    f = theory.FunctionClass(L, math.inf if H is None else H, B)
    oracles = {name: _of_oracle(f, graph, depth, size, name == "prox") for name in ("gradient", "prox")}
    if json:
        facts = {"depth": depth, "size": size, "constants": f, "floor": floor, **oracles}
        print(msgspec.json.encode(facts).decode())  # an infinite H becomes null
    else:
        _show(f, depth, size, floor, oracles)


def _graph(schedule: str, steps: int) -> tuple[theory.Graph, int, int]:
    """The graph of Table 1 whose methods run under `schedule`, and the schedule's own depth and size."""
    match specs.build("schedule", schedule, schedulers.BUILTIN, schedulers.Scheduler):
        case schedulers.Path():
            graph = theory.Graph("path", steps)
        case schedulers.Layer(machines):
            graph = theory.Graph("layer", steps, machines)
        case schedulers.Delay(int(tau)):
            graph = theory.Graph("delay", steps, tau=tau)
        case schedulers.Delay() as uneven:
            return theory.Graph("delay", steps, tau=uneven.lag), _depth(uneven.delays, steps), steps
        case schedulers.Intermittent(machines, int(k), None, False):
            graph = theory.Graph("intermittent", steps, machines, k)
        case _:
            raise BadInput(f"{schedule} is not a graph of Table 1: give the --depth and --size of its run")
    return graph, graph.depth, graph.size


def _depth(delays: Sequence[int], steps: int) -> int:
    """The longest chain when each node has its own delay, in a cycle."""
    check_count("with a list of delays, steps", steps, most=MAX_UNEVEN_STEPS)
    waits = list(delays)  # from a node, until it or any later node is seen
    for node in [*reversed(range(len(waits)))] * 2:
        waits[node] = min(waits[node], 1 + waits[(node + 1) % len(waits)])
    depth = node = 0
    while node < steps:
        depth, node = depth + 1, node + waits[node % len(waits)]
    return depth


def _of_problem(spec: str, depth: int, size: int) -> tuple[dict[str, Any], float | None]:
    from lagrad import problems

    problem = specs.build("problem", spec, problems.BUILTIN, problems.Problem)
    if not problem.constants.convex:
        raise BadInput(f"{spec} is not known to be convex, so these bounds do not apply to it")
    return dataclasses.asdict(problem.constants), problem.floor(depth, size)


def _of_oracle(
    f: theory.FunctionClass, graph: theory.Graph | None, depth: int, size: int, prox: bool
) -> dict[str, Any]:
    lower = theory.lower_bound(f, depth, size, prox)
    upper = theory.upper_rates(f, graph, prox) if graph else []
    return {
        "lower_bound": lower._asdict(),
        "lower_rate": theory.lower_rate(f, depth, size, prox)._asdict(),
        "upper_rates": [rate._asdict() for rate in upper],
        "best": upper[0].method if upper else None,
        "free_delay": theory.free_delay(f, size, prox),
        "free_delay_of_delayed_sgd": theory.free_delay(f, size, accelerated=False),
    }


def _show(
    f: theory.FunctionClass, depth: int, size: int, floor: float | None, oracles: dict[str, dict[str, Any]]
) -> None:
    console = Console(highlight=False, markup=False)
    console.print(f"depth D = {depth:,}, size N = {size:,}, L = {f.L:g}, H = {f.H:g}, B = {f.B:g}")
    for oracle, found in oracles.items():
        table = Table(box=None, pad_edge=False)
        for heading in (f"{oracle} oracle", "order", "decided by", "formula"):
            table.add_column(heading, no_wrap=heading != "formula")
        for rate in (found["lower_rate"], *found["upper_rates"]):
            style = "bold" if rate["method"] == found["best"] else None
            table.add_row(
                rate["method"], f"{rate['value']:.2e}", rate["regime"], rate["formula"], style=style
            )
        console.print("", table, sep="")
        lower = found["lower_bound"]
        console.print(f"lower bound with its constants: {lower['value']:.2e} ({lower['regime']} term)")
        if found["best"]:
            console.print(f"best method: {found['best']}")
        delays = f"{found['free_delay']:,} ({found['free_delay_of_delayed_sgd']:,} for delayed-sgd)"
        console.print(f"largest delay that costs nothing: {delays}")
    if floor is not None:
        console.print(f"\nfloor of this very problem at depth {depth:,}: {floor:.3e}")
