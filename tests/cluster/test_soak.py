"""The short version of soak.py."""

from collections import Counter

from lagrad.launch.bench import hosts
from tests.cluster.soak import trial


def test_random_faults_change_nothing():
    fired = Counter()
    for number in range(0, 200, 5):  # more than 8 only if some kind of fault has yet to be noticed
        fired += trial(seed=0, number=number)
        kinds = ["kill", "freeze", "coordinator", *(["cut", "cut_in_transfer"] if hosts.available() else [])]
        if fired["runs"] >= 8 and all(fired[kind] for kind in kinds):
            return
    raise AssertionError(f"some faults never fired: {fired}")
