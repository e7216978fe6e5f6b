"""`attach`, and the job that it gives to the user's loop."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Any

import torch
from torch import nn

from lagrad.algos import Algorithm
from lagrad.errors import Interrupted, RunFailed, check_number
from lagrad.launch import hosting
from lagrad.launch.attach import unentered
from lagrad.launch.attach.lead import Lead
from lagrad.launch.attach.rank import LAST_WORDS_SECONDS, Rank, Stateful
from lagrad.launch.attach.settings import check_loop, launch_of, saved_objects, seat_of
from lagrad.launch.checked import Launch
from lagrad.launch.process_state import signals_to
from lagrad.launch.sessions import limits_of
from lagrad.launch.torchrun import Ranks
from lagrad.problems import flat
from lagrad.runtime.messages import Welcome, Wish
from lagrad.runtime.security import Keys
from lagrad.runtime.uplink import Uplink
from lagrad.schedulers import Scheduler
from lagrad.workers.pool import Pool


class _Over(BaseException):
    """Takes the user's loop to the end of its block, past any `except Exception`."""


class Job:
    """One rank's view of an attached run. Ranks need not call its methods together."""

    def __init__(self, rank: Rank, model: nn.Module, ranks: int, batch_size: float) -> None:
        self.rank = rank.number
        self.ranks = ranks
        self.synced = False
        """Whether the last step ended a round."""
        self.summary: dict[str, Any] = {}
        """After the block: what `lagrad.run` would report."""
        self.batch_size = batch_size
        self._rank = rank
        self._model = model
        self._stopping = False
        self._signal = 0

    @property
    def batch_size(self) -> float:
        """The samples behind each step from now on. A round's weight is their sum."""
        return self._batch_size

    @batch_size.setter
    def batch_size(self, samples: float) -> None:
        check_number("batch_size", 0 if samples is None else samples)
        self._batch_size = samples

    @property
    def steps(self) -> int:
        """The steps that this rank has taken, those before a resume included."""
        return self._rank.steps

    @property
    def rounds(self) -> int:
        """The rounds that this rank has handed in, likewise."""
        return self._rank.rounds

    @property
    def over(self) -> bool:
        """Whether the run has been stopped, so that the next step would leave the block."""
        return self._stopping or bool(self._signal) or self._rank.round is None

    def global_model(self) -> nn.Module:
        """A new copy of the model, in evaluation mode, at the latest global point that this rank has."""
        return flat.unflatten(self._model, *self._rank.point).eval()

    def log(self, **metrics: float) -> None:
        """Add a row to the run's metrics, such as `loss` and `accuracy` for its report."""
        self._rank.wish(Wish("log", {name: float(value) for name, value in metrics.items()}))

    def checkpoint(self) -> None:
        """Ask for a checkpoint at the end of this round, beside those that `checkpoint_seconds` brings."""
        self._rank.wish(Wish("checkpoint"))

    def stop(self) -> None:
        """End the run. This rank takes no further step, and the others finish the rounds that they have."""
        self._stopping = True
        self._rank.wish(Wish("stop"))

    def _on_signal(self, number: int) -> None:
        self._signal = number

    def _leave(self) -> None:
        if self._signal and self.rank == 0:
            self._rank.wish(Wish("signal"))
        self.summary = self._rank.leave()

    def _before_step(self, *_: object) -> None:
        # Not at the end of the last step, which the user's schedule and scaler had yet to follow.
        if self._rank.recalled:
            self._rank.answer_recall()
        if self.over:
            raise _Over

    def _after_step(self, *_: object) -> None:
        rank, now = self._rank, self._rank.round
        assert now is not None
        rank.steps += 1
        now.samples += self._batch_size
        now.oracle.calls += 1
        self.synced = now.oracle.calls == now.job.slot.k
        if self.synced:
            rank.exchange()


def attach(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    algorithm: Algorithm | str,
    scheduler: Scheduler | str,
    *,
    batch_size: float = 1,
    state: Mapping[str, Stateful] | None = None,
    rank: int | None = None,
    **options: Any,
) -> AbstractContextManager[Job]:
    """Make the training loop in the block one machine of a run: each k-th `optimizer.step()` ends a round.

    Every rank enters the block with rank 0's weights, and leaves it with the final global model. The run
    ends when all have come to the end of their blocks. After `job.stop()`, `steps` rounds or `max_seconds`,
    the next `optimizer.step()` leaves the block. The others go on without a lost rank, unless it is rank 0.
    With `out`, SIGINT and SIGTERM also end the block, write a checkpoint and raise `Interrupted`.

    - `batch_size`: the samples behind each step of this rank, by which the ranks are weighted;
    - `state`: named objects with a `state_dict`, which checkpoints hold beside the optimizer;
    - `rank`: that of a process which connects. Also LAGRAD_RANK; by default the order of joining;
    - as in `lagrad.run`: `steps`, `max_seconds`, `compress`, `out`, `resume`, `name`, `seed`, `listen`,
      `connect`, `checkpoint_seconds`, the three timeouts, and `on_lost_data`, here "continue" by default.

    >>> model = nn.Linear(2, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with attach(model, optimizer, "diloco", "intermittent:machines=1,k=4") as job:
    ...     for _ in range(10):
    ...         optimizer.zero_grad()
    ...         model(torch.ones(2)).square().sum().backward()
    ...         optimizer.step()
    >>> job.summary["calls"]["f"], job.summary["updates"]
    (10, 3)
    """
    check_loop(model, optimizer)
    check_number("batch_size", batch_size)
    launch = launch_of(model, algorithm, scheduler, options)
    objects = saved_objects(launch, optimizer, state or {})
    block = _block(launch, model, optimizer, objects, seat_of(launch, rank), batch_size)
    unentered.refuse_next_step(optimizer)
    return block


@contextmanager
def _block(
    launch: Launch,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    objects: Mapping[str, Stateful],
    seat: int | None,
    batch_size: float,
) -> Iterator[Job]:
    unentered.allow_steps(optimizer)
    cause = None
    with _joined(launch, model, objects, seat) as worker, ExitStack() as signals:
        job = Job(worker, model, launch.workers, batch_size)
        worker.next_round()
        before = optimizer.register_step_pre_hook(job._before_step)
        after = optimizer.register_step_post_hook(job._after_step)
        # Without torchrun, a signal to another rank than 0 concerns that rank alone.
        if limits_of(launch.options).keeps and not launch.options.connect:
            signals.enter_context(signals_to(job._on_signal, unless_handled=True))
        try:
            yield job
        except _Over:
            pass
        except Exception as error:
            if not job._signal:  # a signal also ends the workers of a DataLoader, which then raises
                raise
            cause = error
        finally:
            before.remove()
            after.remove()
        if not job._signal:
            signals.close()
        job._leave()
    if job._signal:
        raise Interrupted.by(job._signal, f" at step {job.steps}; resume=True goes on from there") from cause
    if job.summary["stopped"] == "signal":
        raise RunFailed("a signal stopped rank 0; resume=True goes on from its checkpoint")


@contextmanager
def _joined(
    launch: Launch, model: nn.Module, objects: Mapping[str, Stateful], seat: int | None
) -> Iterator[Rank]:
    """This process as a rank, and on rank 0 the coordinator too."""
    with ExitStack() as stack:
        if seat == 0:
            endpoint, keys = stack.enter_context(_leading(launch)), None
        else:
            endpoint = stack.enter_context(hosting.coordinator_endpoint(launch, Ranks.here()))
            keys = Keys.load()
        pool = Pool()
        contact = hosting.contact_of(launch, endpoint, keys, launch.host_identity, None)
        uplink = stack.enter_context(closing(Uplink(contact, pool)))
        welcome = uplink.join(is_worker=True, seat=seat, needs_reference=True)
        if not isinstance(welcome, Welcome):
            raise RunFailed("the run ended before this rank joined")
        rank = Rank(launch.plan, model, objects, uplink, pool, welcome.number)
        try:
            yield rank
        except BaseException as error:
            rank.fail(error)
            raise


@contextmanager
def _leading(launch: Launch) -> Iterator[str]:
    lead = Lead(launch)
    lead.start()
    try:
        yield lead.endpoint
    except BaseException as error:
        lead.join(LAST_WORDS_SECONDS)
        if isinstance(error, RunFailed) and lead.error:  # the cause itself, and not the news of it
            raise lead.error from None
        raise
    lead.join()
