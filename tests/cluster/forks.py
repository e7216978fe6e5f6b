"""Start Python by forking, since a new interpreter spends over a second importing torch.

`Fork` is a `Popen`. It takes the place of `Popen` in its children, so that torchrun's ranks and lagrad's
fork server are as cheap. Each is still a process of its own, with its own environment and signals.
"""

import faulthandler
import gc
import inspect
import itertools
import logging
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

from lagrad.runtime import wire

Popen = subprocess.Popen


class Fork(Popen):
    """`Fork([sys.executable, ...])` as usual, or `Fork([sys.executable, function])`."""

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        if given["args"][0] != sys.executable:
            return super()._execute_child(*arguments)
        sys.stdout.flush()
        self.pid = os.fork()
        if not self.pid:
            status = 1
            try:
                _start_afresh(**given)
                status = _interpret([word for word in given["args"][1:] if word != "-u"])
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        self._child_created = True
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        return self._close_pipe_fds(*(given[name] for name in pipes))


def _start_afresh(*, p2cread, c2pwrite, errwrite, pass_fds, cwd, env, start_new_session, preexec_fn, **_):
    gc.freeze()  # the parent's garbage must not close descriptors that are ours by then
    faulthandler.disable()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGALRM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for standard, given in enumerate((p2cread, c2pwrite, errwrite)):
        if given != -1:
            os.dup2(given, standard)
    kept = [2, *sorted(pass_fds), os.sysconf("SC_OPEN_MAX")]
    pipes = [fd for fd in map(int, os.listdir("/dev/fd")) if fd > 2 and Path(f"/dev/fd/{fd}").is_fifo()]
    for low, high in itertools.pairwise(kept):
        os.closerange(low + 1, high)
    # At every fork, the libuv in torchrun's store closes the numbers that its pipe had: keep them taken.
    for number in set(pipes) - set(pass_fds):
        os.dup2(0, number)
    _inherited.extend([sys.stdout, sys.stderr])
    sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        _inherited.append(getattr(logger, "handlers", None))  # they write to descriptors that are closed
        logger.handlers = []
    warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
    if start_new_session:
        os.setsid()
    if cwd:
        os.chdir(cwd)
    if env is not None:
        env = dict(env)
        os.environ.clear()
        os.environ.update(env)
    if preexec_fn:
        preexec_fn()
    tempfile.tempdir = None
    wire._host.cache_clear()
    subprocess.Popen = Fork
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.distributed.elastic") and vars(module).get("Popen") is Popen:
            module.Popen = Fork


_inherited = []  # kept alive, for the same reason


def _interpret(words):
    first, *rest = words
    try:
        if callable(first):
            first()
        elif first == "-c":
            exec(rest[0], {})
        elif first == "-m":
            sys.argv = rest
            sys.modules.pop(f"{rest[0]}.__main__", None)
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = list(map(str, words))
            runpy.run_path(str(first), run_name="__main__")
    except SystemExit as ending:
        return ending.code or 0
    finally:
        sys.stdout.flush()
    return 0
