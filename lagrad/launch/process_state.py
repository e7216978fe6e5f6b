"""The process-wide state that a run borrows, and gives back."""

import gc
import os
import random
import resource
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from lagrad.errors import Interrupted


@contextmanager
def borrowed(threads: int, device: torch.device) -> Iterator[None]:
    """Compute with `threads`, and leave the caller's thread count and global generators as they were."""
    before, python, numpy = torch.get_num_threads(), random.getstate(), np.random.get_state()
    torch.set_num_threads(threads)
    # A full collection walks all of torch's objects, and would put 0.2 seconds into a measured run.
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, 1000))
    try:
        gpus = [device] if device.type == "cuda" else []
        current = torch.cuda.device(device) if gpus else nullcontext()  # or pinned memory would open GPU 0
        with current, torch.random.fork_rng(gpus), torch.inference_mode(False):
            yield
    finally:
        gc.set_threshold(young, middle, old)
        torch.set_num_threads(before)
        random.setstate(python)
        np.random.set_state(numpy)


def usable_cores() -> int:
    """Those that this process may run on, within its container's quota."""
    import joblib

    return int(joblib.cpu_count())


def allow_descriptors(count: int) -> None:
    """Each worker costs the coordinator a socket, pipes and memory maps, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 512 if hard == resource.RLIM_INFINITY else min(count + 512, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextmanager
def signals_to(handler: Callable[[int], None], *, unless_handled: bool = False) -> Iterator[None]:
    """Hand the first SIGINT or SIGTERM to `handler`. A second Ctrl-C raises at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    seen: list[int] = []
    pid = os.getpid()

    def handle(number: int, _frame: object) -> None:
        if os.getpid() != pid:  # a child that the user's code forked meanwhile
            signal.signal(number, before[number])
            signal.raise_signal(number)
        elif not seen:
            handler(number)
        elif number == signal.SIGINT:
            raise Interrupted(number, "stopped by a second signal")
        seen.append(number)

    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    taken = [number for number in usual if not unless_handled or signal.getsignal(number) is usual[number]]
    before: dict[int, Any] = {number: signal.signal(number, handle) for number in taken}
    try:
        yield
    finally:
        for number, previous in before.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, previous)
