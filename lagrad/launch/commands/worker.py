"""`lagrad worker`."""

import lagrad
from lagrad.launch.options import Options


def worker(
    *,
    connect: str,
    workers: int = 1,
    machines: str | None = None,
    problem: str | None = None,
    algo: str | None = None,
    device: str | None = None,
    wait_timeout: float = Options.wait_timeout,
    accept_changes: bool = False,
) -> None:
    """Lend this host's workers to a run that listens elsewhere, until it ends. Either may start first.

    The run's settings come from its coordinator. The problem is built here, from this host's own files.

    Args:
        connect: HOST:PORT of `lagrad run --listen`.
        workers: Worker processes to start.
        machines: The machines whose data this host holds, such as 0-24. By default any.
        problem: The problem, if this host builds it otherwise than the coordinator, as FILE.py:NAME.
        algo: Likewise the algorithm.
        device: cpu, cuda or cuda:N. By default as the run says.
        wait_timeout: Seconds to wait for the coordinator.
        accept_changes: Join although the model's code, the loss or the data differ from the coordinator's.
    """
    own = {"connect": connect, "local_workers": workers, "machines": machines, "wait_timeout": wait_timeout}
    own["accept_changes"] = accept_changes
    Options.of(own)
    with lagrad.warm():
        from lagrad.launch.again import rebuild
        from lagrad.launch.hosting import ask_settings, follow

        settings = ask_settings(connect, wait_timeout)
        here = {"listen": None, "device": device or settings.device, "coordinator_device": None}
        follow(rebuild(settings, problem, algo, own | here))
