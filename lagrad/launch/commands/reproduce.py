"""`lagrad reproduce`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from lagrad.errors import BadInput, check_choice, check_count, printable
from lagrad.launch.reproduce import EXPERIMENTS

MAX_FULL_BUDGETS = 100
MAX_SEEDS = 1000
_FORMATS = {"accuracy": ".1f", "late mean": ".1f", "published": ".1f", "slope": ".2f"}


def reproduce(
    name: str | None = None,
    /,
    *,
    quick: bool = False,
    budget: int | None = None,
    only: Sequence[str] = (),
    seeds: int = 1,
    out: Path = Path("runs/reproduce"),
    json: bool = False,
) -> None:
    """Run an experiment of the two papers, show it beside the published figures, and draw it.

    Run it again to go on: the runs that have finished in the folder are kept.

    Args:
        name: The experiment. Leave it out to list them.
        quick: Take under a minute, on a reduced budget.
        budget: In place of the full budget, in the unit that the list shows.
        only: Keep to a part, such as angle=90 or method=naive,auxmom-v0. It may be repeated.
        seeds: Make each run this many times, with other samples, and show the means.
        out: The folder for the runs, the CSV files and the figure.
        json: Print one JSON object.
    """
    if name is None:
        if quick or only or budget is not None:
            raise BadInput(f"name an experiment (choices: {', '.join(EXPERIMENTS)})")
        return _list(json)
    check_choice("experiment", name, EXPERIMENTS)
    experiment = EXPERIMENTS[name]
    if quick and budget is not None:
        raise BadInput("give --quick or --budget, not both")
    if budget is None:
        budget = experiment.quick if quick else experiment.full
    check_count(
        f"the budget of {name}", budget, least=experiment.least, most=MAX_FULL_BUDGETS * experiment.full
    )
    check_count("seeds", seeds, most=MAX_SEEDS)
    part = {**(experiment.quick_part if quick else {}), **_part(only)}

    from lagrad.launch.reproduce import driver

    runs = driver.chosen(experiment, budget, part)
    taken = 1 + max(run.seed for run in runs)
    repeated = [replace(run, seed=run.seed + turn * taken) for run in runs for turn in range(seeds)]
    found = driver.perform(experiment, repeated, out)
    rows, reduced = found.table.to_dict("records"), budget < experiment.full
    if json:
        spent = {
            "budget": budget,
            "full_budget": experiment.full,
            "unit": experiment.unit,
            "reduced": reduced,
        }
        made = {"runs": found.runs, "reused": found.reused, "table": rows, "files": found.files}
        return print(
            msgspec.json.encode({"name": name, **spent, "only": part, **made}, enc_hook=str).decode()
        )
    print(f"{name}: {experiment.about}")
    print(f"{experiment.unit}: {budget:,}" + f", a reduced budget (in full {experiment.full:,})" * reduced)
    if part:
        print("only:", *(printable(f"{label}={','.join(values)}") for label, values in part.items()))
    print()
    _show(found.table.columns, ([_cell(*entry) for entry in row.items()] for row in rows))
    print(f"\n{experiment.note}\n" if experiment.note else "")
    print(f"{found.runs} runs, of which {found.reused} had finished before, in {printable(out / 'runs')}")
    return print(*(f"{kind}: {printable(file)}" for kind, file in found.files.items()), sep="\n")


def _part(only: Sequence[str]) -> dict[str, list[str]]:
    part: dict[str, list[str]] = {}
    for given in only:
        label, equals, values = given.partition("=")
        if not equals:
            raise BadInput(f"--only takes LABEL=VALUE, such as angle=90, not {given!r}")
        part.setdefault(label, []).extend(values.split(","))
    return part


def _list(json: bool) -> None:
    if json:
        fields = ("about", "unit", "full", "quick")
        listed = {name: {field: getattr(one, field) for field in fields} for name, one in EXPERIMENTS.items()}
        print(msgspec.json.encode(listed).decode())
    else:
        rows = ([one.name, f"{one.full:,} {one.unit}", one.about] for one in EXPERIMENTS.values())
        _show(["experiment", "full budget", ""], rows)


def _show(headings: Iterable[str], rows: Iterable[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(width=None if Console().is_terminal else 140).print(table)


def _cell(column: str, value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return "-"
    if math.isinf(value):
        return "diverged"
    return format(value, _FORMATS.get(column, ".4g"))
