"""The command line: a thin skin on the Python interface. Nothing here imports torch."""

import errno
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

import lagrad
from lagrad.errors import BadInput, Interrupted, RunFailed, printable
from lagrad.launch.commands import audit, bench, bounds, demo, listing, report, reproduce, runs, sweep, worker

app = App(
    name="lagrad",
    help=lagrad.__doc__,
    version=lagrad.__version__,
    default_parameter=Parameter(negative=""),
    help_format="markdown",
)
_COMMANDS = {
    "demo": demo.demo,
    "run": runs.run,
    "list": listing.list_choices,
    "resume": runs.resume,
    "replay": runs.replay,
    "worker": worker.worker,
    "sweep": sweep.sweep,
    "reproduce": reproduce.reproduce,
    "report": report.report,
    "audit": audit.audit,
    "bounds": bounds.bounds,
    "bench": bench.bench,
}
for place, (name, command) in enumerate(_COMMANDS.items()):
    app.command(command, name=name, sort_key=place)  # type: ignore[call-overload]


def invoke(arguments: Sequence[str]) -> int:
    """Run a command. Status 0 is done, 2 bad input, 1 a failed run, and 128 + n signal n."""
    try:
        command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        return command(*bound.args, **bound.kwargs) or 0
    except (CycloptsError, BadInput) as error:
        return _complain(" ".join(str(error).split("\n")), 2)
    except RunFailed as error:
        # A task on the inline back end fails in this process, and its traceback would explain nothing.
        return _complain(_out_of_memory(error.__context__) or str(error), 1)
    except Interrupted as error:
        return _complain(str(error), 128 + error.signal)
    except KeyboardInterrupt:
        return _complain("interrupted", 128 + signal.SIGINT)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return _complain(_out_of_memory(error) or printable(cause), 1)
    except (MemoryError, RuntimeError) as error:
        if message := _out_of_memory(error):
            return _complain(message, 1)
        raise


def main() -> None:
    logger = logging.getLogger("lagrad")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    formatted = warnings.formatwarning  # other libraries quote the user's text too
    warnings.formatwarning = lambda *parts, **more: printable(formatted(*parts, **more), keep="\n")
    signal.signal(signal.SIGTERM, _terminate)
    sys.exit(invoke(sys.argv[1:]))


def _terminate(number: int, _frame: object) -> None:
    raise Interrupted.by(number)


def _out_of_memory(error: BaseException | None) -> str | None:
    """Describe `error` in one line if it is a failed allocation."""
    # torch has no type for one on the CPU: it raises a RuntimeError that quotes ENOMEM.
    from_torch = type(error) is RuntimeError and os.strerror(errno.ENOMEM) in str(error)
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM or from_torch:
        return "out of memory: use a smaller model or data set, fewer tasks in flight, or a higher limit"
    return None


def _complain(message: str, status: int) -> int:
    print("lagrad:", printable(message, keep="\n\t"), file=sys.stderr)
    return status
