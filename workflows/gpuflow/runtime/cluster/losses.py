"""Why a worker was lost, in words."""

import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuflow.runtime.planning.resources import in_bytes

OVER_LIMIT = "it was ended for exceeding its memory limit"

_LAST_LINES, _LONGEST_LINE, _MOST_RECORDED = 4, 200, 20
_CRASH = "Fatal Python error"


def cause_of_exit(code: int) -> str:
    """For the exit code of a process, which is negative for a signal."""
    if code >= 0:
        return f"it exited with status {code}" if code else "it closed itself"
    name = ""
    with suppress(ValueError):
        name = f"{signal.Signals(-code).name}, "
    return f"it was killed by signal {-code} ({name}{signal.strsignal(-code)})"


def described(
    code: int, memory: int, limit: int | None, *, was_over_limit: bool, log: Path | None
) -> str:
    """All that the nanny of a local worker knows of its end."""
    cause = cause_of_exit(code)
    if was_over_limit:
        cause = OVER_LIMIT
    elif code == -signal.SIGKILL:
        cause += ", which the system sends when it is out of memory"
    if memory:
        within = f" of {in_bytes(limit)}" if limit else ""
        cause += f"; it was last seen using {in_bytes(memory)}{within}"
    if log is None:
        return cause
    lines = [line.strip() for line in log.read_text(errors="replace").splitlines() if line.strip()]
    lines = [line for line in lines if " INFO " not in line or "Reason: " in line]
    # A crash prints the innermost call first, and a list of modules last.
    if crash := [at for at, line in enumerate(lines) if line.startswith(_CRASH)]:
        lines = [line for line in lines[: crash[-1] + _LAST_LINES] if "recent call" not in line]
    elif not code and (reasons := [at for at, line in enumerate(lines) if "Reason: " in line]):
        lines = lines[: reasons[0] + 1]  # What follows is the noise of Dask's shutdown.
    if last := " | ".join(line[:_LONGEST_LINE] for line in lines[-_LAST_LINES:]):
        return f"{cause}; its log, {log}, ends: {last}"
    return f"{cause}; its log is {log}"


def summed_up(losses: Sequence[str]) -> list[str]:
    """For a result's warnings. A cluster of pre-emptible nodes may lose thousands."""
    more = len(losses) - _MOST_RECORDED
    return [*losses[:_MOST_RECORDED], *([f"{more:,} more workers were lost."] if more > 0 else [])]
