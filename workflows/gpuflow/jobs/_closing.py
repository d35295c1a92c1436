"""The line with which a job counts its statuses."""

from collections.abc import Mapping


def status_line(items: str, counts: Mapping[str, int]) -> str:
    """The first status, which is the good one, and any others that occurred.

    Examples
    --------
    >>> status_line("Frames", {"tracked": 1499, "lost": 0, "jumped": 1})
    'Frames: 1,499 tracked, 1 jumped.'
    """
    shown = [f"{n:,} {name}" for at, (name, n) in enumerate(counts.items()) if n or at == 0]
    return f"{items}: {', '.join(shown)}."
