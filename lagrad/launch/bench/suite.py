"""Choose rows, and say on what machine they run."""

import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import zmq

import lagrad
from lagrad.errors import check_choice
from lagrad.launch.bench import accuracy, algorithms, costs, link, saturation, simulator, throughput
from lagrad.launch.bench.rows import Row
from lagrad.launch.process_state import usable_cores

_PARTS = (throughput, accuracy, link, costs, algorithms, simulator, saturation)
ROWS: tuple[Row, ...] = tuple(row for part in _PARTS for row in part.ROWS)


def chosen(names: Sequence[str]) -> list[Row]:
    """The rows with these names or in these groups. No name means all of them."""
    for name in names:
        check_choice(
            "row or group", name, dict.fromkeys(key for row in ROWS for key in (row.group, row.name))
        )
    return [row for row in ROWS if not names or {row.name, row.group} & {*names}]


def machine() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": usable_cores(),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "load": round(os.getloadavg()[0], 2),
        "system": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "libzmq": zmq.zmq_version(),
        "lagrad": lagrad.__version__,
    }
