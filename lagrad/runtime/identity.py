"""Compare the facts that hosts, or a run and its resume, must agree on."""

UNUSED = "not used here"
"""Stands for a fact that cannot affect a host's tasks, and so agrees with anything."""


def difference(ours: dict[str, str], theirs: dict[str, str], we: str, they: str) -> str | None:
    """One line on the first fact that differs."""
    for fact in [*ours, *theirs]:
        if theirs.get(fact) not in (ours.get(fact), UNUSED):
            return f"{fact} differs: {we} has {ours.get(fact, 'none')}, {they} has {theirs.get(fact, 'none')}"
    return None
