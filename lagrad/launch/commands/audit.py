"""`lagrad audit`."""

from pathlib import Path

from lagrad.errors import printable


def audit(folder: Path, /, *, json: bool = False) -> int:
    """Rebuild a run's graph from its trace, and check that no node used what it could not have seen.

    The exit status is 1 if a check fails.

    Args:
        folder: The run's folder.
        json: Print one JSON object.
    """
    import dataclasses

    import msgspec

    from lagrad.analysis.audit import audit

    found = audit(folder)
    if json:
        print(msgspec.json.encode({"passed": found.passed, **dataclasses.asdict(found)}).decode())
        return int(not found.passed)
    shape = "" if found.depth is None else f", depth {found.depth:,}, size {found.size:,}"
    print(f"audit {'passed' if found.passed else 'FAILED'}: {found.tasks:,} tasks{shape}")
    for finding in found.findings:
        print(f"  {printable(finding)}")
    if not found.declared:
        print("note: the scheduler is not a built-in one, so only the rules of every graph were checked")
    if not found.ended:
        print("note: the run is under way or was killed, so there is no summary to compare")
    return int(not found.passed)
