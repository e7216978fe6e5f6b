"""A host that joins is held to the coordinator's problem, at the coordinator's first point."""

import pytest

from tests.launch.test_identity import make, run

SCRIPT = """
import os, sys
from tests.launch.test_identity import make, nn, run

rank = int(os.environ.get("RANK", "LAGRAD_CONNECT" in os.environ))
problem = make(getattr(nn, sys.argv[1] if rank else "ReLU"), start=rank)
meant = "--meant" in sys.argv
print(run(problem, 4, backend=sys.argv[2], out=sys.argv[3], accept_changes=meant).summary["digest"])
"""


def test_a_host_with_another_model_is_refused_and_one_with_other_first_values_joins(rig):
    script = rig.script(SCRIPT)
    leader = rig.python(script, "ReLU", "process", rig.out, env={"LAGRAD_LISTEN": rig.address})
    other = rig.python(script, "Tanh", "process", rig.out, env={"LAGRAD_CONNECT": rig.address})
    assert "another model, loss or data than the coordinator" in other.ends(1).err
    rig.sees("refused")
    same = rig.python(script, "ReLU", "process", rig.out, env={"LAGRAD_CONNECT": rig.address})
    assert leader.ends().out == same.ends().out == run(make(), 4).summary["digest"] + "\n"


def test_a_host_may_say_that_its_difference_is_meant(rig):
    script = rig.script(SCRIPT)
    leader = rig.python(script, "ReLU", "process", rig.out, env={"LAGRAD_LISTEN": rig.address})
    other = rig.python(script, "Tanh", "process", rig.out, "--meant", env={"LAGRAD_CONNECT": rig.address})
    assert leader.ends().out == other.ends().out != run(make(), 4).summary["digest"] + "\n"


@pytest.mark.parametrize("backend", ["process", "gloo"])
def test_a_rank_with_another_model_ends_the_job(rig, backend):
    job = rig.torchrun(rig.script(SCRIPT), "Tanh", backend, rig.out)
    assert "another model, loss or data than" in job.ends(1).err
