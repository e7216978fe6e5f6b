"""The coordinator, as a thread of rank 0. It sets no thread count, seed or signal handler."""

import shutil
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

from lagrad.launch import backends, origins
from lagrad.launch.attach.roster import Roster
from lagrad.launch.attach.rounds import Rounds
from lagrad.launch.checked import Launch
from lagrad.launch.crew import private_directory
from lagrad.launch.hosting import reserve_descriptors
from lagrad.launch.probing import reference, with_probe
from lagrad.launch.run import finish
from lagrad.launch.sessions import limits_of
from lagrad.launch.torchrun import Ranks
from lagrad.runtime.evaluation import Evaluator
from lagrad.runtime.hub import Hub
from lagrad.runtime.journal import Journal
from lagrad.runtime.messages import Finish
from lagrad.runtime.monitor import Monitor
from lagrad.runtime.security import Keys
from lagrad.workers.pool import CPU, Pool
from lagrad.workers.tree import Packed, pack


class Lead(threading.Thread):
    """Rank 0 reaches it at `endpoint`, as any worker on the coordinator's host would."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(name="lagrad-coordinator", daemon=True)
        self.error: Exception | None = None
        self._began = time.monotonic()
        self._journal, options = Journal(), launch.options
        self._keys = Keys.load() if launch.workers > 1 else None
        reserve_descriptors(launch.workers, 1)
        with ExitStack() as stack:
            if options.out is None:
                self._origin = origins.fresh(launch)
            else:
                self._journal, self._origin = origins.open_folder(launch, Path(options.out), None)
            stack.enter_context(closing(self._journal))
            self._launch = with_probe(launch, self._origin.start)
            self._directory = stack.enter_context(ExitStack())
            private = private_directory()
            self._directory.callback(shutil.rmtree, private, ignore_errors=True)
            self._hub = Hub(Pool(), launch.host_identity, options.liveness_timeout, self._journal.event)
            self._hub.reference = reference(self._launch)
            self.endpoint = self._hub.bind(f"ipc://{private}/hub")
            self._stack = stack.pop_all()

    def run(self) -> None:
        with self._stack:
            try:
                result = self._coordinate()
            except Exception as error:
                self.error = error
                cause = (str(error) or type(error).__name__).splitlines()[-1]
                self._hub.close(Finish(None, cause), {})
                self._journal.event("failed", cause=cause)
            else:
                for peer in list(self._hub.workers.values()):
                    self._hub.send(peer, Finish(result.skeleton), {})
                self._hub.close(Finish(None), {})

    def _coordinate(self) -> Packed:
        """Returns the summary."""
        launch, options, plan, journal = self._launch, self._launch.options, self._launch.plan, self._journal
        roster = Roster(self._hub, launch.workers, options, journal.event)
        roster.muster({0})  # before the port opens, so that nobody else takes its seat
        self._directory.close()  # no file is left if this process is killed
        if self._keys:
            check_ranks = backends.listen(launch, self._hub, self._keys, Ranks.here(), journal)
            roster.muster(set(range(launch.workers)), check_ranks)
        session = Rounds(
            plan,
            roster,
            journal,
            Monitor(Evaluator(plan, CPU, threaded=False), journal, 0, None, optional=False),
            limits_of(options),
            CPU,
            self._origin.start,
            plan.setting.scheduler.program,
            fallback=self._origin.checkpoint,
        )
        return pack(finish(launch, session, self._began).summary)
