"""How much more memory this process may take, by the machine, its cgroup and its rlimit."""

import math
import re
import resource
from pathlib import Path
from typing import NamedTuple

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


class Room(NamedTuple):
    size: float
    """In bytes."""
    limit: str
    """What sets it, in words."""


def room() -> Room:
    """Return the tightest limit, less what this process holds. Others' use is left out: it may end."""
    machine, own = _sizes(PROC / "meminfo"), _sizes(PROC / "self/status")
    swap, held = machine.get("SwapTotal", 0), own.get("RssAnon", 0)
    addresses, _ = resource.getrlimit(resource.RLIMIT_AS)
    rooms = [
        Room(machine.get("MemTotal", math.inf) + swap - held, "this machine"),
        Room(_cgroup_limit(swap) - held, "the cgroup's memory limit"),
    ]
    if addresses != resource.RLIM_INFINITY:
        rooms.append(Room(addresses - own.get("VmSize", 0), "`ulimit -v`"))
    return min(rooms)


def _cgroup_limit(swap: float) -> float:
    """Return the memory and swap that this process's cgroup and all those above it allow."""
    memory = both = math.inf
    for controllers, name in re.findall(r"^\d+:([^:]*):/(.*)$", _text(PROC / "self/cgroup"), re.MULTILINE):
        if controllers and "memory" not in controllers.split(","):
            continue
        for group in (Path(name), *Path(name).parents):
            folder = CGROUPS / controllers / group  # version 2 names no controllers
            memory = min(memory, _limit(folder / "memory.max"), _limit(folder / "memory.limit_in_bytes"))
            swap = min(swap, _limit(folder / "memory.swap.max"))
            both = min(both, _limit(folder / "memory.memsw.limit_in_bytes"))
    return min(memory + swap, both)


def _limit(file: Path) -> float:
    text = _text(file).strip()
    return int(text) if text.isdigit() else math.inf


def _sizes(file: Path) -> dict[str, int]:
    return {name: int(size) * 1024 for name, size in re.findall(r"(\w+):\s+(\d+) kB", _text(file))}


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:  # no such limit on this system
        return ""
