"""A run's evaluations as columns."""

import msgspec
import numpy as np

from lagrad import records
from lagrad.analysis.graph import Floats
from lagrad.errors import BadInput

METRICS = ("gap", "loss", "accuracy")


class _Row(msgspec.Struct):
    calls: dict[str, int]
    depth: int
    size: int
    seconds: float
    steps: int = msgspec.field(default=0, name="step")
    gap: float | None = None
    loss: float | None = None
    accuracy: float | None = None


def evaluations(record: records.Record) -> dict[str, Floats]:
    """Calls to all oracles, depth, size, seconds, steps and `METRICS`, with NaN where one does not apply."""
    try:
        rows = msgspec.convert(record.metrics(), list[_Row])
    except msgspec.ValidationError as error:
        raise BadInput(f"{record.folder / records.METRICS} is damaged: {error}") from None
    columns = {name: [getattr(row, name) for row in rows] for name in _Row.__struct_fields__}
    columns["calls"] = [sum(row.calls.values()) for row in rows]
    return {name: np.array(column, dtype=float) for name, column in columns.items()}
