import html
import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from xml.etree import ElementTree

import numpy as np
import pytest

import lagrad
from lagrad.analysis import figures, plots
from lagrad.analysis.report import report
from lagrad.errors import BadInput

NAMES = ["<script>document.title='ran'</script>", "=1+1", "_costs $x^{$ & 学习\x01"]


def run(folder, problem="spectrum", algorithm="delayed-sgd:lr=0.1", schedule="delay:tau=3", **options):
    lagrad.run(problem, algorithm, schedule, **{"steps": 24, "backend": "inline", "out": folder, **options})
    return folder


def texts(svg):
    return ["".join(text.itertext()) for text in ElementTree.parse(svg).findall(".//{*}text")]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    folders = [
        run(root / "a", name=NAMES[0], backend="process", workers=2),
        run(root / "b", "max-chain:depth=8", "averaged-sgd", name=NAMES[1]),
        run(root / "c", "toy", "aux-mom:lr=0.1,a=0.5", "helpers:k=3", name=NAMES[2]),
    ]
    return report(*folders, out=root / "out" / "runs.html")


def test_the_figures_are_files_and_names_in_them_stay_text(page):
    gallery = page.with_name("runs-figures")
    own = {f"run-{run}-{kind}.svg" for run in (1, 2, 3) for kind in ("timeline", "staleness", "graph")}
    assert {file.name for file in gallery.iterdir()} == {"gap.svg", "time.svg", *own}
    for name in ("gap.svg", "time.svg"):
        assert {name.replace("\x01", " ") for name in NAMES} <= set(texts(gallery / name))
    assert {"calls", "depth", "seconds", "lower bound"} <= set(texts(gallery / "gap.svg"))


def test_the_page_refers_to_nothing_outside_itself(page):
    links = re.findall(r'(?:src|href)="([^"]*)"', page.read_text())
    assert len(links) > 10
    assert all(link.startswith(("data:image/", "#")) for link in links)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_every_figure_and_runs_no_name(page, tmp_path):
    shutil.copy(page, tmp_path / "report.html")  # without its folder of figures
    (tmp_path / "probe.html").write_text("""<pre></pre><iframe src="report.html" width=1200 onload="
        const page = this.contentDocument, all = (css, f) => [...page.querySelectorAll(css)].map(f);
        document.querySelector('pre').textContent = JSON.stringify({
            title: page.title, scripts: page.scripts.length, width: page.documentElement.scrollWidth,
            names: all('#results a', e => e.textContent), images: all('img', e => e.naturalWidth),
            audits: all('.badge', e => e.innerText)})"></iframe>""")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    dom = subprocess.run(
        [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True
    ).stdout
    seen = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1]))
    assert (seen["title"], seen["scripts"], seen["names"]) == ("3 runs · lagrad", 0, NAMES)
    assert seen["audits"] == ["passed"] * 3
    assert len(seen["images"]) == 11
    assert min(seen["images"]) > 300
    assert seen["width"] <= 1200


def test_the_bound_is_drawn_for_the_graph_at_each_evaluation(tmp_path, monkeypatch):
    drawn = {}
    monkeypatch.setattr(figures, "progress", lambda path, metric, runs: drawn.update(runs) or path.touch())
    report(run(tmp_path, "coin", "averaged-sgd", name="coin", eval_every=6))
    depth, bound = (drawn["coin"][name][drawn["coin"]["depth"] > 0] for name in ("depth", "bound"))
    assert len(set(depth)) > 2
    np.testing.assert_allclose(bound, 1 / (4 * np.sqrt(depth + 1)))  # Theorem 1 with L = B = 1


@pytest.fixture
def timeline_of(monkeypatch):
    """Makes the report of a folder, and returns the two panels of its timeline."""
    panels = {}

    @contextmanager
    def kept(path, *arguments, **options):
        with plots.figure(path, *arguments, **options) as panels[path.name]:
            yield panels[path.name]

    monkeypatch.setattr(figures, "figure", kept)
    return lambda folder: report(folder) and panels["run-1-timeline.svg"]


@pytest.mark.parametrize("straggler_ms", [700, 5000])
def test_workers_that_never_rest_are_drawn_busy_to_the_end(tmp_path, timeline_of, straggler_ms):
    """The straggler's second task is abandoned, or even its first."""
    inject = ["slow:ms=10", f"slow:machine=1,ms={straggler_ms}"]
    run(tmp_path, "echo", schedule="async:machines=3", steps=None, max_seconds=1, inject=inject)
    first, whole = timeline_of(tmp_path)
    assert [label.get_text() for label in whole.get_yticklabels()] == ["0", "1", "2"]
    assert np.asarray(whole.images[0].get_array()).mean(1).min() > 0.9
    until, covered = first.get_xlim()[1], np.zeros(3)
    for bar in first.patches:
        covered[round(bar.get_center()[1])] += min(bar.get_x() + bar.get_width(), until) - bar.get_x()
    assert covered.min() > 0.9 * until


def test_workers_that_wait_at_a_barrier_are_drawn_idle(tmp_path, timeline_of):
    inject = ["slow:ms=10", "slow:machine=1,ms=90"]
    _, whole = timeline_of(run(tmp_path, "echo", "minibatch-sgd", "layer:machines=2", inject=inject))
    fast, slow = np.asarray(whole.images[0].get_array()).mean(1)
    assert (fast < 0.15, slow > 0.95) == (True, True)


def test_a_run_that_diverged_leaves_the_loss_on_a_logarithmic_axis(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(figures, "curves", lambda *_, logy, **__: asked.append(logy) or {})
    x = np.arange(3.0)
    columns = {"calls": x, "depth": x, "seconds": x, "loss": np.array([1, 1e30, np.nan])}
    figures.progress(tmp_path / "loss.svg", "loss", {"a": columns})
    assert asked == [True] * 3


def test_events_show_their_date_and_time(tmp_path):
    event = {"event": "joined", "time": 1799000000.25, "pid": 12345}
    (run(tmp_path) / "events.jsonl").write_text(json.dumps(event) + "\n")
    cells = re.findall(r"<td[^>]*>([^<]*)</td>", report(tmp_path).read_text())
    assert cells[-3:] == ["2027-01-03 18:13:20.250", "joined", "pid: 12345"]


def test_cheating_killed_and_empty_runs_are_shown_as_such(tmp_path):
    cheat, empty = run(tmp_path / "cheat", name="same"), run(tmp_path / "empty", name="same")
    trace = cheat / "trace.jsonl"
    trace.write_text(trace.read_text().split("\n", 1)[1])
    (empty / "summary.json").unlink()
    for name in ("trace.jsonl", "metrics.jsonl"):
        (empty / name).write_text("")
    text = report(cheat, empty, out=tmp_path).read_text()
    assert "task 1 follows task 0, which is missing" in text
    assert "under way, or was killed" in text
    assert "same (1)" in text
    assert "same (2)" in text


def test_the_page_stays_small_with_many_tasks_and_machines(tmp_path):
    page = report(run(tmp_path, schedule="async:machines=500", algorithm="delayed-sgd:lr=1e-4", steps=5000))
    assert page == tmp_path / "report.html"
    assert page.stat().st_size < 600_000
    assert "First layers of the graph, on 8 of 500 machines" in texts(
        tmp_path / "report-figures/run-1-graph.svg"
    )


def test_bad_input_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(BadInput, match="is not a run folder"):
        report(tmp_path)
    with pytest.raises(BadInput, match="from 1 to 200 run folders, not 0"):
        report()
    assert not list(tmp_path.iterdir())
    with pytest.raises(BadInput, match="cannot write the report"):
        report(run(tmp_path), out=tmp_path / "run.json" / "report.html")


def test_a_long_curve_is_thinned_but_keeps_its_ends(tmp_path):
    x = np.arange(1, 10**6 + 1)
    with plots.figure(tmp_path / "curve.png") as [axes]:
        line = plots.curves(axes, {"a": (x, 1 / x)}, logx=True, logy=True)["a"]
    assert len(line.get_xdata()) <= plots.MOST_POINTS
    assert list(line.get_xdata()[[0, 1, -1]]) == [1, 2, 10**6]
    np.testing.assert_allclose(line.get_ydata(), 1 / line.get_xdata())
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
