"""`lagrad sweep`."""

import math
import shlex
from pathlib import Path

from lagrad.errors import printable


def sweep(file: Path, /, *, out: Path | None = None, jobs: int | None = None) -> None:
    """Tune several methods over grids and seeds at an equal budget, and compare each at its best.

    Run it again to resume: finished runs are kept unless their settings, code or data have changed.

    Args:
        file: A TOML file with the problem, the budget, and a table for each arm.
        out: The folder for the runs and the CSV files. Default: runs/ and the file's name.
        jobs: Runs at a time, where timing is not being measured. Default: one for each core.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from lagrad.launch.sweep import sweep
    from lagrad.launch.sweep.file import read_sweep

    settings = read_sweep(file)
    settings["out"] = folder = out or Path(settings.get("out", Path("runs", file.stem)))
    if jobs is not None:
        settings["jobs"] = jobs
    found = sweep(**settings, progress=True)

    results = found.best.loc[:, :"depth"]  # the grids' fields follow, and the settings show them
    names = [name for name in results if not name.endswith("_std") and name != "seeds"]
    table = Table(*(name.replace("_", " ") for name in names), box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in found.best.to_dict("records"):
        table.add_row(*(Text(_cell(row[name], row.get(f"{name}_std"), row["seeds"])) for name in names))
    Console().print(table)
    files = "best.csv, settings.csv, runs.csv, curves.csv and curves.svg"
    print(f"\n{printable(folder)} holds {files}. To see the best runs:")
    print(printable(shlex.join(["lagrad", "report", *map(str, found.best_folders), "--out", str(folder)])))


def _cell(value: str | float, spread: float | None, seeds: int) -> str:
    if isinstance(value, str):
        return printable(value)
    if spread is None:
        return f"{value}/{seeds}" if isinstance(value, int) else f"{value:,.0f}"
    mean, std = (f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}" for number in (value, spread))
    return "-" if math.isnan(value) else mean if math.isnan(spread) else f"{mean} ± {std}"
