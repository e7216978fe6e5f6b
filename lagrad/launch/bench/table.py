"""The benchmark's results as a Markdown table, a line at a time."""

from typing import Any

from lagrad.launch.bench.rows import Figure, Measured

_WIDTHS = {"row": 44, "lagrad": 26, "peer": 35, "ratio": 6, "target": 8, "met": 3}


def heading(machine: dict[str, Any], repeats: int, compared: bool = True) -> str:
    facts = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in machine.items())
    spread = (
        f"Medians of {repeats}, with half the range as ±."
        if repeats > 1
        else "One measurement each: a check, not a result."
    )
    rule = _line(["-" * width for width in _WIDTHS.values()], compared)
    return f"{facts}\n{spread}\n\n{_line(list(_WIDTHS), compared)}\n{rule}"


def line(row: Measured, compared: bool = True) -> str:
    sign, times = "≤" if row.bound == "at most" else "≥", "x" if row.judged == "ratio" else ""
    cells = [
        row.title,
        f"{_figure(row.lagrad)} {row.unit}" if row.lagrad else "not measured",
        f"{_figure(row.peer)} {row.peer_name}" if row.peer else "",
        "" if row.ratio is None else f"{row.ratio:.2f}x",
        "" if row.target is None else f"{sign} {row.target:,g}{times}",
        {True: "yes", False: "NO", None: ""}[row.met],
    ]
    return _line(cells, compared)


def notes(rows: list[Measured]) -> str:
    return "".join(f"\n- {row.title}: {row.note}" for row in rows if row.note)


def number(value: float) -> str:
    """
    >>> number(14250.3), number(9.876)
    ('14,250', '9.88')
    """
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _figure(figure: Figure) -> str:
    spread = f" ± {number((figure.most - figure.least) / 2)}" if len(figure.values) > 1 else ""
    return number(figure.median) + spread


def _line(cells: list[str], compared: bool) -> str:
    """Rows that are not `compared` have no peer and no target."""
    return f"| {' | '.join(map(str.ljust, cells if compared else cells[:2], _WIDTHS.values()))} |"
