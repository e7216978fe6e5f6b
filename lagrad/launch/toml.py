"""Settings files."""

import tomllib
from pathlib import Path
from typing import Any

from lagrad.errors import BadInput, shown

MAX_NESTING = 16


def read_toml(path: str | Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:  # also an endless number, or endless brackets
        raise BadInput(f"{path} is not valid TOML: {error}") from None
    for key, value in table.items():
        if _nests_deeper(value, MAX_NESTING):
            raise BadInput(f"{path}: {shown(key)} holds lists or tables nested over {MAX_NESTING} deep")
    return table


def _nests_deeper(value: object, depth: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(depth == 0 or _nests_deeper(item, depth - 1) for item in items)
