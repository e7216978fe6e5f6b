"""Users' data files: LIBSVM, CSV and TSV, npz and IDX. Errors name the file, the row and the cause."""

import bz2
import gzip
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lagrad.errors import BadInput, check_type, shown
from lagrad.problems.idx import find_pairs, is_idx, parse_idx
from lagrad.problems.public import public_file

MAX_BYTES = 2**31  # of a file once it is decompressed
MAX_FEATURES = 10**8

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ARRAY_NAMES = (("x_train", "y_train"), ("x", "y"), ("features", "labels"), ("data", "target"))


Column = str | int
"""A column's name, or its position from 0."""


class Table(NamedTuple):
    features: Any
    """Finite floats, a row an example: a numpy array, or for LIBSVM a scipy CSR matrix."""
    labels: NDArray[Any]
    """As the file has them: numbers or text."""
    held_out: int = 0
    """How many of the last rows the file itself sets aside for testing."""


def read_table(
    data: str | PathLike[str],
    label: Column | None = None,
    ignore: Sequence[Column] = (),
    header: bool | None = None,
) -> Table:
    """Read the examples of a file, of a folder of IDX files, or of the public set `mushrooms`.

    A file is npz or CSV/TSV if its suffix says so, IDX if it starts like one, CSV/TSV if `label` is given,
    and else LIBSVM. It may be compressed as .gz, .bz2 or .xz. `label` and the columns to `ignore` are
    names, or positions from 0 with -1 for the last. `header` says whether the first row holds names,
    where the file itself leaves that open.
    """
    check_type("label", label, Column, "a column's name or position")
    check_type("ignore", ignore, Sequence | Column, "a list of columns")
    check_type("header", header, bool, "true or false")
    path = _path_of(data)
    if path.is_dir():
        return read_idx(path)[0]
    suffix = path.suffix.lower()
    kind = Path(path.stem).suffix.lower() if suffix in _OPENERS else suffix
    label = None if label is None else str(label)
    if kind == ".npz":
        with _reading(path):
            return _npz(path, label)
    content = _content(path)
    if is_idx(content):
        return read_idx(path)[0]
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text: save it as UTF-8 (CSV, TSV or LIBSVM)") from None
    del content
    if label is None and kind not in (".csv", ".tsv"):
        return _libsvm(path, text)

    from lagrad.problems.delimited import read_delimited

    ignored = [ignore] if isinstance(ignore, Column) else ignore or ()
    return Table(*read_delimited(path, text, label, list(map(str, ignored)), header))


def read_idx(data: str | PathLike[str]) -> tuple[Table, tuple[int, ...]]:
    """Read the IDX files in a folder, or those that go with a file of images, and give an image's shape."""
    path = _path_of(data)
    with _reading(path):
        pairs = find_pairs(path)
    tables, shapes = [], []
    for pair in pairs:
        x, y = (parse_idx(file, _content(file)) for file in pair)
        arrays = {pair[0].name: x, pair[1].name: y}
        tables.append(_examples(pair[0].parent, arrays, *arrays))
        shapes.append(x.shape[1:])
    if shapes[0] != shapes[-1]:
        raise BadInput(f"{path}: the training images have shape {shapes[0]}, and the test images {shapes[1]}")
    return _joined(*tables), shapes[0]


def _path_of(data: str | PathLike[str]) -> Path:
    if not isinstance(data, str | PathLike):
        raise BadInput(f"data must be the path of a file, not {shown(data)}")
    path = Path(os.path.expanduser(data))
    if data == "mushrooms" and not path.is_file():
        return public_file("libsvm/mushrooms")
    with _reading(path):
        if not (path.is_file() or path.is_dir()):
            raise BadInput(f"no such file: {path}")
    return path


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
        raise BadInput(f"cannot read {path}: {error}") from None


def _content(path: Path) -> bytes:
    """Read a file in pieces, since one `read` with the limit as its size would allocate all of that."""
    content = io.BytesIO()
    with _reading(path), _OPENERS.get(path.suffix.lower(), open)(path, "rb") as stream:
        while piece := stream.read(2**20):
            _check_size(path, content.tell() + len(piece))
            content.write(piece)
    return content.getvalue()


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise BadInput(f"{path} holds more than {MAX_BYTES:,} bytes: give Supervised a data set instead")


def _libsvm(path: Path, text: str) -> Table:
    try:
        table = _parsed_libsvm(text)
    except ValueError:
        row, line, cause = _first_bad_row(text.split("\n"))
        form = "rows are LABEL INDEX:VALUE ..., and a CSV file needs label=NAME or label=POSITION"
        raise BadInput(f"{path}, row {row}: cannot read {line[:40]!r} as LIBSVM: {cause} ({form})") from None
    if table.features.nnz == 0:
        raise BadInput(f"{path} has no rows with features")
    return table


def _parsed_libsvm(text: str) -> Table:
    from sklearn.datasets import load_svmlight_file

    try:
        features, labels = load_svmlight_file(io.BytesIO(text.encode()))
    except OverflowError:
        features = None
    if features is None or features.shape[1] > MAX_FEATURES:
        raise ValueError(f"an index is above {MAX_FEATURES:,}")
    if not (np.isfinite(features.data).all() and np.isfinite(labels).all()):
        raise ValueError("a value is not finite")
    return Table(features, labels)


def _first_bad_row(lines: list[str]) -> tuple[int, str, str]:
    """By bisection, since the parser does not say where it stopped."""

    def fault(start: int, stop: int) -> str:
        try:
            _parsed_libsvm("\n".join(lines[start:stop]))
        except ValueError as error:
            return str(error)[:100].rstrip(".")
        return ""

    start, stop = 0, len(lines)
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (start, middle) if fault(start, middle) else (middle, stop)
    return start + 1, lines[start], fault(start, stop)


def _npz(path: Path, label: str | None) -> Table:
    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(member.file_size for member in archive.infolist()))
    try:
        with np.load(path) as loaded:
            arrays = {name.lower(): np.asarray(loaded[name]) for name in loaded.files}
    except ValueError as error:
        raise BadInput(f"{path} must hold plain arrays of numbers or text: {error}") from None
    pairs = _ARRAY_NAMES if label is None else [(x, label.lower()) for x in arrays if len(arrays) == 2]
    found = [(x, y) for x, y in pairs if x != y and x in arrays and y in arrays]
    if not found:
        wanted = "x and y, or x_train and y_train, or two arrays of which label= names one"
        raise BadInput(f"{path} has the arrays {', '.join(arrays)}; it needs {wanted}")
    train = _examples(path, arrays, *found[0])
    if not {"x_test", "y_test"} <= arrays.keys():
        return train
    test = _examples(path, arrays, "x_test", "y_test")
    if test.features.shape[1] != train.features.shape[1]:
        raise BadInput(f"{path}: the examples of x_test and of {found[0][0]} differ in size")
    return _joined(train, test)


def _joined(train: Table, test: Table | None = None) -> Table:
    if test is None:
        return train
    features, labels = (np.concatenate(pair) for pair in zip(train[:2], test[:2], strict=True))
    return Table(features, labels, held_out=len(test.labels))


def _examples(path: Path, arrays: dict[str, NDArray[Any]], x_name: str, y_name: str) -> Table:
    x, y = arrays[x_name], arrays[y_name]
    if x.dtype.kind not in "biuf" or x.ndim == 0 or x.size == 0:
        raise BadInput(f"{path}: {x_name} must be an array of numbers with a row an example")
    if y.shape not in ((len(x),), (len(x), 1)):
        raise BadInput(f"{path}: {y_name} has shape {y.shape}, but needs a label for each of {len(x)} rows")
    x, y = x.reshape(len(x), -1).astype(np.promote_types(x.dtype, np.float32), copy=False), y.ravel()
    for name, values in ((x_name, x), (y_name, y)):
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            raise BadInput(f"{path}: {name}[{np.argwhere(~finite)[0, 0]}] is not finite")
    return Table(x, y)
