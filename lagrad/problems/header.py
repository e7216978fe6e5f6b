"""Find where the table in a delimited text starts, and whether its first row holds names or data."""

import csv
import io
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from lagrad.errors import BadInput, shortened, unknown

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?", "-")

_SEPARATORS = ",\t;|"
_TITLE_ROWS = 20
_COMPARED_CELLS = 200_000
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")

Row = tuple[int, list[str]]
Sign = Literal["name", "new", "number", "repeated"]
"""A cell is of another type than its column, text that is new among categories, a number, or known text."""


class Start(NamedTuple):
    """The first row of a table."""

    separator: str
    number: int
    cells: list[str]
    is_header: bool


def rows_of(path: Path, text: str, separator: str) -> Iterator[Row]:
    """Yield the rows that are not blank, each with the number of the line where it starts."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{path}, row {number}: {error}; is a quote left open?") from None


def width_of(cells: Sequence[str]) -> int:
    """Count the cells up to the last one that is filled."""
    return next((place for place in range(len(cells), 0, -1) if cells[place - 1].strip()), 0)


def folded(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def whole_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"\s*-?\d{1,18}\s*", text) else None


def find_start(path: Path, text: str, label: str | None, header: bool | None) -> Start:
    """Find the table's first row. Unless `header` says what it holds, the rows below it must show that."""
    text = text[: 2**24]
    tops = {each: _top(path, text, each) for each in _SEPARATORS}
    if not any(width_of(cells) > 1 for rows in tops.values() for _, cells in rows[-1:]):
        tops[" "] = _top(path, text, " ")
    separator, (number, cells) = _first_full_row(path, tops)
    position = whole_number(label or "")
    by_position = position is not None and -len(cells) <= position < len(cells)
    named = None if label is None or by_position or header is False else _row_naming(label, tops)
    if named:
        separator, (number, cells) = named
    if header is None:
        below = (row for at, row in rows_of(path, text, separator) if at > number and row != cells)
        compared = list(islice(below, _COMPARED_CELLS // len(cells) + 1))
        signs = [_sign(cell, _column(compared, place)) for place, cell in enumerate(cells)]
        header = _confirms_label(cells, signs, label or "") if named else _is_header(cells, signs, compared)
    start = Start(separator, number, cells, bool(header))
    if not (by_position or named):
        raise _no_label(path, start, label, header)
    if header is None:
        raise BadInput(
            f"{path}, row {number}: it is ambiguous whether {shortened(separator.join(cells))!r} is a header "
            "or data. Say header=true, or header=false with a position as label (0 is the first, -1 the last)"
        )
    if not header:
        _check_titles(path, start, tops[separator])
    return start


def _top(path: Path, text: str, separator: str) -> list[Row]:
    rows = []
    with suppress(BadInput):  # under the wrong separator, a long row is one cell that is too long
        for row in islice(rows_of(path, text, separator), 2 * _TITLE_ROWS):
            rows.append(row)
    return rows


def _first_full_row(path: Path, tops: dict[str, list[Row]]) -> tuple[str, Row]:
    """Choose the separator that splits the rows most evenly, and the first row that is not a title."""
    found = []
    for separator, rows in tops.items():
        widths = Counter(width_of(cells) for _, cells in rows if len(cells) > 1)
        usual = max(widths, key=lambda width: (widths[width], width), default=0)
        full = [row for row in rows if len(row[1]) >= usual and not _is_title(row[1])]
        if usual > 1 and full:
            # Commas come last among equals, since they also stand in decimals and in text.
            found.append(((min(len(full) / len(rows), 0.8), separator != ","), separator, full[0]))
    if not found:
        raise BadInput(f"{path} has no header or rows separated by commas, tabs, semicolons, bars or spaces")
    return max(found, key=lambda each: each[0])[1:]


def _is_title(cells: list[str]) -> bool:
    return width_of(cells) == 1 and not _NUMBER.fullmatch(cells[0].strip())


def _row_naming(label: str, tops: dict[str, list[Row]]) -> tuple[str, Row] | None:
    """Find the separator and the row in which `label` is a cell. Only shorter rows may precede it."""
    for separator, rows in tops.items():
        title_width = 1
        for number, cells in rows[:_TITLE_ROWS]:
            names = [folded(cell) for cell in cells if cell.strip()]
            if len(names) > title_width:
                if folded(label) in names:
                    return separator, (number, cells)
                title_width = len(names)
    return None


def _column(rows: list[list[str]], place: int) -> list[str]:
    cells = (row[place].strip() for row in rows if place < len(row))
    return [cell for cell in cells if cell.lower() not in MISSING]


def _sign(cell: str, column: list[str]) -> Sign | None:
    """Say what a cell of the first row suggests, given the values below it."""
    cell, counts = cell.strip(), Counter(column)
    if cell.lower() in MISSING or not column:
        return None
    numbers = sum(count for value, count in counts.items() if _NUMBER.fullmatch(value))
    if _NUMBER.fullmatch(cell):
        return "number" if numbers else "name"
    if cell in counts:
        return "repeated"
    if numbers > len(column) / 2:
        return "name"
    return "new" if len(counts) <= len(column) / 2 else None


def _confirms_label(cells: list[str], signs: list[Sign | None], label: str) -> bool | None:
    """Take the row in which `label` stands for a header, or return None if it could well be an example."""
    if "name" in signs:
        return True
    if signs[[folded(cell) for cell in cells].index(folded(label))] in ("number", "repeated"):
        return None
    numbers = [
        float(cell.replace(",", ".")) for cell, sign in zip(cells, signs, strict=True) if sign == "number"
    ]
    rising = sorted(set(numbers))
    like_years = numbers == rising and all(number.is_integer() for number in numbers)
    like_wavelengths = len(numbers) > 5 and rising in (numbers, numbers[::-1])
    return like_years or like_wavelengths or None


def _is_header(cells: list[str], signs: list[Sign | None], below: list[list[str]]) -> bool | None:
    """Say whether the first row is a header, or None if the signs disagree or are too weak."""
    if [cell.strip() for cell in cells if cell.strip()] == [str(i) for i in range(sum(map(bool, cells)))]:
        # pandas numbers the columns of an array. Data could do so only above other whole numbers.
        columns = (_column(below, place) for place, cell in enumerate(cells) if cell)
        return (
            any(column and all(whole_number(each) is None for each in column) for column in columns) or None
        )
    if not {"number", "repeated"} & set(signs):
        return "name" in signs or None
    if {"name", "new"} & set(signs):
        return None
    wholes = [whole for cell in cells if (whole := whole_number(cell)) is not None]
    steps = {second - first for first, second in pairwise(wholes)}
    like_years = len(wholes) == signs.count("number") > 2 and len(steps) == 1 and steps != {0}
    return None if like_years and "repeated" not in signs else False


def _no_label(path: Path, start: Start, label: str | None, header: bool | None) -> BadInput:
    names = [cell.strip()[:30] for cell in start.cells if cell.strip()][:30]
    positions = f"a position from 0 to {width_of(start.cells) - 1}, or -1 for the last"
    if header is False:
        return BadInput(f"{path} has no header, so label= must give the column to predict as {positions}")
    if label is not None:
        return BadInput(f"{unknown(f'column of {path}', label, names)}; label= also takes {positions}")
    if header:
        return BadInput(f"{path}: say which column to predict, as label=NAME (columns: {', '.join(names)})")
    return BadInput(
        f"{path}: say which column to predict, as label=NAME or {positions}. It is ambiguous whether "
        f"row {start.number} is a header or data ({', '.join(names)}): with a position, add "
        "header=true or header=false"
    )


def _check_titles(path: Path, start: Start, rows: list[Row]) -> None:
    """Without a header, a short row at the top may be an example, so none is skipped in silence."""
    for number, cells in rows:
        if number >= start.number:
            return
        if not _is_title(cells):
            raise BadInput(
                f"{path}, row {number}: {len(cells)} values in a table of {len(start.cells)} columns"
            )
        logging.getLogger("lagrad").warning("%s, row %d is taken for a title, and left out", path, number)
