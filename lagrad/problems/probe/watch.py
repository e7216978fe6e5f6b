"""Hold a worker's replica to the probe: at its start, and again whenever its Python state has changed."""

from lagrad.errors import BadInput
from lagrad.problems import generators
from lagrad.problems.probe.calls import Probe, Readings, hidden_state, repeat_tolerance
from lagrad.problems.probe.replica import Replica
from lagrad.problems.snapshot import Snapshot, restored

SHORTEST_INTERVAL, LONGEST_INTERVAL = 8, 256
"""Calls between two looks at the state. The interval grows with the run."""
_CHEAP_SNAPSHOT = 5000  # values; a larger state is looked at less often


class Watch:
    """Raises `BadInput` if the replica's calls are not, or are no longer, those that the probe made."""

    def __init__(self, replica: Replica, probe: Probe) -> None:
        self._replica, self._probe = replica, probe
        self._calls, self._due = 0, SHORTEST_INTERVAL
        self._snapshot: Snapshot | None = None
        if probe.readings is None:
            return
        for address in probe.addresses:
            replica.part(*address)
        self._first = self._read()
        if difference := probe.difference(replica, self._first, probe.readings):
            raise BadInput(
                f"a worker would train something other than your model ({difference}). Something that was "
                "set in this process did not reach it, such as a setting or a patch of an installed package, "
                'or a global hook: make it inside the loss or the model, or pass backend="inline"'
            )

    def count(self, calls: int) -> None:
        """Note a task's calls. Now and then, look for changes, and repeat the probe if there are any."""
        self._calls += calls
        if self._calls < self._due or self._snapshot is None:
            return
        interval = min(max(self._calls // 4, SHORTEST_INTERVAL), LONGEST_INTERVAL)
        self._due = self._calls + interval * (1 + self._snapshot.size // _CHEAP_SNAPSHOT)
        if changes := list(self._snapshot.changes()):
            self._check(changes)

    def _check(self, changes: list[str]) -> None:
        tolerance = repeat_tolerance(self._replica.device)
        for first, again in zip(self._first.parts.values(), self._read().parts.values(), strict=True):
            difference = first.difference(again, tolerance)
            if difference and again.is_finite:  # the run itself reports NaN, and names its node
                symptom = f"after {self._calls} calls, the first gives another result ({difference})"
                raise hidden_state(symptom, changes)
        assert self._snapshot is not None
        graph = self._snapshot.graph
        late = [generator for generator in generators.within(graph) if not self._replica.knows(generator)]
        if late and not self._probe.start.makes_generators:
            raise BadInput(
                f"the generator {graph.name(late[0])} was made during the run, so its numbers depend on the "
                "worker: make it before the run"
            )

    def _read(self) -> Readings:
        with restored(self._replica.problem) as self._snapshot:
            return self._probe.read(self._replica)
