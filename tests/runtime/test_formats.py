"""A run folder of each released format opens whole. The samples were written by the releases themselves."""

import shutil
from pathlib import Path

import pytest
import torch

import lagrad
from lagrad.analysis.audit import audit
from lagrad.analysis.report import report
from tests.runtime.formats import pieces

FOLDERS = Path(__file__).parent / "formats"
SAMPLES = sorted(FOLDERS.glob("*[0-9]"))


def test_the_current_format_has_a_sample():
    assert str(lagrad.records.FORMAT) in [sample.name for sample in SAMPLES]


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_a_released_folder_is_audited_replayed_and_extended(sample, tmp_path):
    """Its checkpoint holds machine state and unreleased results."""
    folder = shutil.copytree(sample, tmp_path / "run")
    settings = lagrad.Record(folder).settings

    def anew(steps):
        specs = settings.problem, settings.algorithm, settings.schedule
        return lagrad.run(*specs, steps=steps, backend="inline").x

    assert audit(folder).passed
    torch.testing.assert_close(lagrad.replay(folder).x, anew(settings.steps))
    torch.testing.assert_close(lagrad.resume(folder, steps=9).x, anew(9))
    resumed = [event["step"] for event in lagrad.Record(folder).events() if event["event"] == "resumed"]
    assert resumed == [settings.steps]


def test_a_released_free_run_that_ended_with_its_stragglers_stays_as_it_is_and_goes_on(tmp_path):
    """Its steps counted grants, and its checkpoint is from before its last releases."""
    folder = shutil.copytree(FOLDERS / "1-free", tmp_path / "run")
    recorded = lagrad.Record(folder).summary
    assert audit(folder).passed
    report(folder, out=tmp_path / "report.html")
    assert lagrad.replay(folder).summary["replay"]["distance"] < 1e-6
    assert lagrad.resume(folder).summary == recorded
    longer = lagrad.resume(folder, steps=12)
    assert (longer.summary["steps"], longer.summary["calls"]["f"]) == (12, 12)
    assert longer.metrics == lagrad.Record(folder).metrics()
    assert audit(folder).passed
    assert lagrad.replay(folder).summary["digest"] == longer.summary["digest"]


@pytest.mark.parametrize("sample", sorted(FOLDERS.glob("*-buffers")), ids=lambda sample: sample.name)
def test_a_released_model_with_buffers_is_replayed_and_extended_twice(sample, tmp_path):
    folder = shutil.copytree(sample, tmp_path / "run")
    assert audit(folder).passed
    report(folder, out=tmp_path / "report.html")
    assert lagrad.replay(folder, pieces.problem()).summary["replay"]["distance"] < 1e-5
    for steps in (4, 6, 9):
        resumed = pieces.run(steps, out=folder, resume=True).model
        torch.testing.assert_close(
            resumed.state_dict(), pieces.run(steps, backend="inline").model.state_dict()
        )
    assert [e["step"] for e in lagrad.Record(folder).events() if e["event"] == "resumed"] == [4, 6]


@pytest.mark.parametrize("sample", sorted(FOLDERS.glob("*-attach")), ids=lambda sample: sample.name)
def test_a_released_folder_of_attach_goes_on(sample, tmp_path):
    folder = shutil.copytree(sample, tmp_path / "run")
    assert audit(folder).passed
    report(folder, out=tmp_path / "report.html")
    resumed = pieces.loop(10, out=folder, resume=True)
    torch.testing.assert_close(resumed.state_dict(), pieces.loop(10).state_dict())
    assert lagrad.Record(folder).summary["calls"]["f"] == 10
    assert [event["step"] > 0 for event in lagrad.Record(folder).events() if event["event"] == "resumed"] == [
        True
    ]
