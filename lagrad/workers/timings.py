"""Read recorded call times."""

import csv
import io
import math
import re
from collections import defaultdict
from pathlib import Path

from lagrad.errors import BadInput
from lagrad.records import Record


def read_timings(file: str) -> dict[int, list[float]]:
    """Seconds of each machine's calls, in order, from a run folder or a CSV file."""
    path = Path(file).expanduser()
    if not path.exists():
        raise BadInput(f"no such file or run folder: {path}")
    try:
        table = _from_run(path) if path.is_dir() else _from_csv(path)
    except (OSError, csv.Error) as error:
        raise BadInput(f"cannot read {path}: {error}") from None
    if not table:
        raise BadInput(f"{path} holds no timings")
    return dict(table)


def _from_run(folder: Path) -> dict[int, list[float]]:
    table: dict[int, list[float]] = defaultdict(list)
    end = 0.0
    for entry in Record(folder).trace():
        end = max(end, entry.released)
        if entry.calls:
            table[entry.machine] += [(entry.finished - entry.started) / entry.calls] * entry.calls
        elif entry.outcome == "abandoned" and entry.nodes and entry.machine not in table:
            # A straggler that never came back took at least this long.
            table[entry.machine] = [max(end - entry.granted, 0) / entry.nodes]
    return table


def _from_csv(path: Path) -> dict[int, list[float]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    separator = re.search(r"[,;\t|]", text)
    reader = csv.reader(
        io.StringIO(text), delimiter=separator[0] if separator else ",", skipinitialspace=True
    )
    rows = ([cell.strip().lower() for cell in row] for row in reader)
    filled = (row for row in rows if any(row))
    header = next(filled, [])
    if header.count("machine") != 1 or header.count("ms") != 1:
        raise BadInput(
            f"{path}, line {reader.line_num}: the header must name the columns machine and ms, once each"
        )
    table = defaultdict(list)
    for row in filled:
        cells = dict(zip(header, row, strict=False))
        try:
            machine, ms = int(cells["machine"].removesuffix(".0")), float(cells["ms"])
            if not 0 <= ms < math.inf or any(row[len(header) :]):
                raise ValueError
        except (KeyError, ValueError):
            raise BadInput(
                f"{path}, line {reader.line_num}: expected a machine and milliseconds such as 12.5, not {row}"
            ) from None
        table[machine].append(ms / 1e3)
    return table
