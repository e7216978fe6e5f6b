"""Compare default step sizes with tuned ones: python -m tests.algos.default_steps PROBLEM [NAME ...]."""

import logging
import math
import sys
from typing import NamedTuple

import lagrad
from lagrad import specs
from lagrad.launch import catalog
from lagrad.launch.prepare import prepare

FREE = "async:machines={}", 4000
LAYERS = "layer:machines={}", 60
ROUNDS = "intermittent:machines={},k=8", 20
HELPED = "helpers:k=8,sample=4", 60
GRAPHS = {
    **dict.fromkeys(["delayed-sgd", "delay-adaptive-sgd", "ringmaster-asgd", "rennala-sgd", "fedbuff"], FREE),
    **dict.fromkeys(["minibatch-sgd", "averaged-sgd", "accelerated-sgd", "smoothed-sgd"], LAYERS),
    "wait-and-collect": ("delay:tau={}", 4000),
    **dict.fromkeys(["local-sgd", "scaffold", "diloco", "svrg"], ROUNDS),
    **dict.fromkeys(["one-machine-sgd", "one-machine-accelerated-sgd"], ROUNDS),
    **dict.fromkeys(["naive", "fine-tuning", "auxmom", "auxmom-v0", "auxmvr"], HELPED),
}


class Trial(NamedTuple):
    step: float
    error: float  # the gap, or else the share of test rows that it gets wrong


def error(problem, algorithm, schedule, steps):
    try:
        result = lagrad.run(
            problem, algorithm, schedule, steps=steps, backend="inline", inject="exponential:ms=1"
        )
    except lagrad.Diverged:
        return math.inf
    return 1 - result.summary["accuracy"] if result.summary["gap"] is None else result.summary["gap"]


def default_and_tuned(problem, name, schedule, steps):
    """The grid doubles from a quarter of the default to 4 times it, and on while its end is the best."""
    fitted = prepare(problem, name, schedule, steps=steps, backend="inline").plan.algorithm
    field = "gamma" if hasattr(fitted, "gamma") else "lr"
    trials, wanted = {}, range(-2, 3)
    while untried := [power for power in wanted if power not in trials]:
        for power in untried:
            step = getattr(fitted, field) * 2.0**power
            algorithm = specs.with_fields(name, {field: step}) if power else name
            trials[power] = Trial(step, error(problem, algorithm, schedule, steps))
        best = min(trials, key=lambda power: (trials[power].error, abs(power)))
        wanted = best - 1, best + 1
    return trials[0], trials[best]


def main(spec, *names):
    logging.getLogger("lagrad").setLevel(logging.ERROR)
    plain = catalog.problem(spec)
    convex = plain.constants.convex
    for name in names or GRAPHS:
        (schedule, steps), helped = GRAPHS[name], GRAPHS[name] is HELPED
        if (helped and convex) or (name == "smoothed-sgd" and "prox" not in plain.offers):
            continue
        cells = []
        for machines in 4, 32, 256:
            problem = catalog.problem(specs.with_fields(spec, {"helpers": machines})) if helped else plain
            default, tuned = default_and_tuned(problem, name, schedule.format(machines), steps)
            loss = default.error / tuned.error if convex else 100 * (default.error - tuned.error)
            cells.append(f"{loss:.1f} ({default.error:.2g}; {default.step:.2g} for {tuned.step:.2g})")
        print(name, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
