"""A sweep's settings from a TOML file."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec

from lagrad.errors import BadInput, check_choice, check_finite
from lagrad.launch.options import check_folder
from lagrad.launch.sweep.plan import BUDGETS, RUN_OPTIONS, TARGETS, Arm
from lagrad.launch.toml import read_toml

_KEYS = ["problem", "arms", "seeds", *BUDGETS, *TARGETS, "out", "jobs", *RUN_OPTIONS]


class _Required(msgspec.Struct):
    problem: str
    arms: dict[str, dict[str, Any]]
    out: str | None = None


def read_sweep(file: Path) -> dict[str, Any]:
    """The arguments of `lagrad.sweep` that `file` gives."""
    table = read_toml(file)
    for key in table:
        check_choice(f"key in {file.name}", key, _KEYS)
    try:
        arms = msgspec.convert(table, _Required).arms
    except msgspec.ValidationError as error:
        raise BadInput(f"{file}: {error}") from None
    check_folder("out", table.get("out"))
    for key in TARGETS:
        check_finite(key, table.get(key))
    return {**table, "arms": {name: _arm(name, arm) for name, arm in arms.items()}}


def _arm(name: str, table: dict[str, Any]) -> Arm:
    own = [field.name for field in fields(Arm) if field.name != "options"]
    for key in table:
        check_choice(f"key in arm {name!r}", key, [*own, *RUN_OPTIONS])
    for key in ("algo", "schedule"):
        if not isinstance(table.get(key), str):
            raise BadInput(f'arm {name!r} needs {key} = "SPEC"')
    rest = {key: value for key, value in table.items() if key not in own}
    return Arm(**{key: value for key, value in table.items() if key in own}, options=rest)
