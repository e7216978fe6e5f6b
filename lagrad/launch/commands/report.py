"""`lagrad report`."""

from pathlib import Path

from lagrad.errors import printable


def report(*folders: Path, out: Path | None = None) -> None:
    """Write one self-contained HTML page about runs: curves and bounds, staleness, workers, graph, time.

    The figures are also saved as SVG files, in a folder beside the page.

    Args:
        folders: The run folders to show and compare.
        out: The HTML file, or a folder for report.html. Default: the run's folder, or for several runs
            the current one.
    """
    from lagrad.analysis.report import report

    print(printable(report(*folders, out=out)))
