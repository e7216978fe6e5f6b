"""CSV and TSV text as features and labels."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lagrad.errors import BadInput, unknown
from lagrad.problems.header import MISSING, Start, find_start, folded, rows_of, whole_number, width_of

MAX_CATEGORIES = 1000  # each one becomes a feature
MAX_CELLS = 2**28

_FEW_LEVELS = 12  # as of "36 months" and "60 months", which do serve as categories
_MANY_SINGLES = 100
_DECIMAL_COMMA = r"[+-]?\d+,(?:\d{1,2}|\d{4,})"  # with three digits it could mark thousands
_NUMBER_LIKE = r"\W{0,3}\d[\d\W]*"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_QUANTITY = "|".join(
    (
        r"^\W{0,3}\d(?!\d*(?:st|nd|rd|th)$)",  # 63.70 mm, 2024-01-31T09:30, 5 Jan 2024, but not 1st
        r"^\D{1,8}\d+[.,]\d+\D{0,8}$",  # USD 12.50
        r"\d:\d\d|\d[-/.]\d\d?[-/.]\d",  # a time or a date after other text
        rf"\b{_MONTH}\W{{1,2}}\d",
    )
)

_log = logging.getLogger("lagrad")


def read_delimited(
    path: Path, text: str, label: str | None, ignore: Sequence[str], header: bool | None
) -> tuple[NDArray[np.float64], NDArray[Any]]:
    """Features by column name, a text column giving one for each value. Gaps are filled, and logged."""
    text = unicodedata.normalize("NFKC", text)  # one spelling for accents and full-width letters
    start = find_start(path, text, label, header)
    frame, names = _frame(path, text, start)
    if not (label := _named(path, names, label or "")):
        raise BadInput(f"{path}, row {start.number}: the label's column has no name; give it one")
    frame = frame.drop(columns=list({_named(path, names, asked) for asked in ignore} - {label, ""}))
    unlabelled = frame[label].isna()
    if unlabelled.all() or len(frame.columns) < 2:
        raise BadInput(f"{path} has no row with both {label} and a feature")
    _note(path, unlabelled, label, "those rows are left out")
    frame = frame[~unlabelled]
    comma = start.separator != "," and any(frame[name].str.fullmatch(_DECIMAL_COMMA).any() for name in frame)
    order = sorted(frame, key=folded) if start.is_header else list(frame)
    columns = {name: _typed(path, frame[name], comma) for name in order}
    labels = np.array(columns.pop(label).tolist())
    for column in columns.values():
        if column.dtype != float:
            _check_categories(path, column)
    width = sum(1 if column.dtype == float else column.nunique() for column in columns.values())
    if width * len(frame) > MAX_CELLS:
        raise BadInput(f"{path} makes {len(frame):,} x {width:,} features, more than {MAX_CELLS:,}")
    if width == 0:
        raise BadInput(f"{path} has no values beside {label}")
    return np.column_stack([_encoded(path, column) for column in columns.values()]), labels


def _frame(path: Path, text: str, start: Start) -> tuple[pd.DataFrame, list[str]]:
    """Read the cells as text, by row number and with NaN for the missing ones, and the columns' names."""
    found = [row for row in rows_of(path, text, start.separator) if row[0] >= start.number + start.is_header]
    if start.is_header:
        names = [name.strip() for name in start.cells[: width_of(start.cells)]]
    else:
        width = max(width_of(cells[: len(start.cells)]) for _, cells in found)
        names = [f"column {place}" for place in range(width)]
    rows, odd_quotes = {}, text.count('"') % 2
    for number, cells in found:
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            wanted = f"under {len(names)} column names" if start.is_header else f"in {len(names)} columns"
            raise BadInput(f"{path}, row {number}: {len(cells)} values {wanted}")
        if "\n" in "".join(cells) and odd_quotes:
            raise BadInput(f"{path}, row {number}: a quote is left open")
        if start.is_header and cells == start.cells:
            raise BadInput(f"{path}, row {number}: the header comes again")
        rows[number] = cells[: len(names)]
    frame = pd.DataFrame(list(rows.values()), list(rows), names, dtype=str)
    if "" in names:  # such as the row numbers that pandas and R write
        unnamed = names.index("")
        _log.warning("%s, row %d: column %d has no name, and is left out", path, start.number, unnamed)
        frame = frame.drop(columns="")
    if len(twice := frame.columns[frame.columns.duplicated()]):
        raise BadInput(f"{path}, row {start.number}: two columns are named {twice[0]!r}")
    stripped = {name: frame[name].str.strip() for name in frame}
    return pd.DataFrame({name: c.mask(c.str.lower().isin(MISSING)) for name, c in stripped.items()}), names


def _named(path: Path, names: list[str], asked: str) -> str:
    """Find the column with the name `asked`, or else the one at that position."""
    matches = [asked] if asked in names else [name for name in names if folded(name) == folded(asked)]
    if not matches and (position := whole_number(asked)) is not None:
        matches = [name for name in names if whole_number(name) == position]  # a spec turns 01 into 1
        if not matches and not -len(names) <= position < len(names):
            raise BadInput(f"{path} has no column {position}: the positions are 0 to {len(names) - 1}")
        matches = matches or [names[position]]
    if len(matches) != 1:
        raise unknown(f"column of {path}", asked, matches or names)
    return matches[0]


def _ignoring(name: str) -> str:
    return f"pass ignore=[{re.sub(r'^column (?=[0-9]+$)', '', name)}]"


def _typed(path: Path, column: pd.Series, decimal_comma: bool) -> pd.Series:
    """The column as numbers or as text. One that is nearly one or the other is refused, not guessed."""
    present = column.dropna()
    spelled = present.str.translate(str.maketrans(",.", ".,")) if decimal_comma else present
    numbers = pd.to_numeric(spelled, errors="coerce").astype(float)
    bad = present[~np.isfinite(numbers)]
    if bad.empty:
        return numbers.reindex(column.index)
    words = bad[~bad.str.fullmatch(_NUMBER_LIKE)]
    if len(words) <= len(present) / 2:
        raise BadInput(
            f"{path}, row {bad.index[0]}: {column.name} holds numbers, but {bad.iloc[0][:40]!r} is not a "
            f"plain one like 1234{',' if decimal_comma else '.'}5; correct it, or {_ignoring(column.name)}"
        )
    spellings = present.drop_duplicates()
    plain = spellings.str.casefold().str.rstrip(".")
    if len(again := plain[plain.duplicated()]):
        row, first = again.index[0], plain.index[plain == again.iloc[0]][0]
        raise BadInput(
            f"{path}, row {row}: {column.name} is {column[row][:40]!r} here and {column[first][:40]!r} in "
            f"row {first}; spell them alike, or clearly apart"
        )
    return column


def _check_categories(path: Path, column: pd.Series) -> None:
    """Refuse text whose values are not categories, since a feature for each would teach nothing."""
    values, counts = column.dropna().drop_duplicates(), column.value_counts()
    singles, remedy = int((counts == 1).sum()), _ignoring(column.name)
    mostly_single = singles > column.count() / 2
    quantities = values[values.str.contains(_QUANTITY, case=False)]
    if len(quantities) > len(values) / 2 and (len(values) > _FEW_LEVELS or mostly_single):
        raise BadInput(
            f"{path}, row {quantities.index[0]}: {column.name} holds amounts or times as text, such as "
            f"{quantities.iloc[0][:40]!r}; write plain numbers (no units, times in seconds), or {remedy}"
        )
    if len(values) > MAX_CATEGORIES or (mostly_single and singles > _MANY_SINGLES):
        raise BadInput(
            f"{path}: {column.name} has {len(values):,} different texts in {len(column):,} rows, too many "
            f"for categories; write them as numbers, or {remedy}"
        )


def _encoded(path: Path, column: pd.Series) -> NDArray[np.float64]:
    if column.isna().all():
        _note(path, column.isna(), column.name, "the column is left out")
        return np.empty((len(column), 0))
    if column.dtype == float:
        _note(path, column.isna(), column.name, "its median stands in")
        return np.asarray(column.fillna(column.median()), dtype=np.float64)
    _note(path, column.isna(), column.name, "no value's feature is set there")
    codes, values = pd.factorize(column.str.casefold(), sort=True)
    return np.asarray(codes[:, None] == np.arange(len(values)), dtype=np.float64)


def _note(path: Path, missing: pd.Series, name: str, remedy: str) -> None:
    if count := int(missing.sum()):
        _log.warning("%s, row %d: %s is missing (%d in all); %s", path, missing.idxmax(), name, count, remedy)
