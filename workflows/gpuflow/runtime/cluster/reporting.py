"""What a run tells its user about where it runs and where the time went."""

import getpass
import html
import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from gpuflow.io.paths import PathLike
from gpuflow.runtime.execution.tasks import ACTIVITIES
from gpuflow.runtime.planning.resources import Resources

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger("gpuflow")

_LIMITS = {
    "reading": "storage and decoding",
    "copying": "the link to the GPU",
    "writing": "writing the result",
}


def announcement(resources: Resources, client: "Client | None") -> Iterator[str]:
    """The lines that open a run. A fall-back to the CPU is logged as well."""
    if resources.fallback:
        level = logging.WARNING if resources.gpu_passed_over else logging.INFO
        logger.log(level, "Using the CPU: %s.", resources.fallback)
    unremarkable = resources.fallback and not resources.gpu_passed_over
    yield f"Running on {resources}{f', as {resources.fallback}' if unremarkable else ''}."
    if client is None:
        return
    from gpuflow.runtime.cluster.gate import dashboard_link

    if link := dashboard_link(client):
        yield f"Dashboard: {link}"
        if tunnel := tunnel_command(link):
            yield f"To see it from your own computer: {tunnel}"


def tunnel_command(link: str) -> str | None:
    """The SSH command that brings a dashboard to the user, if this is a remote session."""
    submitted_from = os.environ.get("SLURM_SUBMIT_HOST") or os.environ.get("PBS_O_HOST")
    url, here = urlsplit(link), socket.gethostname()
    if not (submitted_from or "SSH_CONNECTION" in os.environ) or url.port is None:
        return None
    user = ""
    with suppress(OSError, KeyError):  # A container's user may have no name.
        user = f"{getpass.getuser()}@"
    jump = f" -J {user}{submitted_from}" if submitted_from not in (None, here) else ""
    return (
        f"ssh -N -L {url.port}:{url.hostname}:{url.port}{jump} {user}{here}, "
        f"then open http://localhost:{url.port}{url.path}"
    )


def verdict(seconds: Mapping[str, float], resources: Resources) -> str:
    """Which activity held the tasks up most, with each one's share."""
    total = sum(seconds.values())
    if not total:
        return ""
    limit = _LIMITS.get(max(seconds, key=seconds.__getitem__), f"the {resources.backend.upper()}")
    shares = (f"{name} {seconds[name] / total:.0%}" for name in ACTIVITIES if seconds.get(name))
    return f"The limit was {limit} ({', '.join(shares)})."


def html_report(client: "Client", path: PathLike, heading: str) -> AbstractContextManager[None]:
    """Save Dask's performance report of the block, under `heading`."""
    from gpuflow.runtime.cluster.dask_internals import performance_report_with

    return performance_report_with(client, os.fspath(path), html.escape(heading))
