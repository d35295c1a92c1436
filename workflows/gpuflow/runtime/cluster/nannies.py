"""The nannies of a cluster that gpuflow starts, which keep each worker's log and cause of death."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from distributed import Client

from gpuflow.runtime.cluster import logs, losses
from gpuflow.runtime.cluster.dask_internals import Exit, OwnNanny
from gpuflow.runtime.cluster.hosts import CpuWorker, GpuWorker


class WatchfulNanny(OwnNanny):
    """Collects the address and the cause of each of its workers' `deaths`."""

    def __init__(self, *arguments: Any, log_folder: Path, name: object, **settings: Any) -> None:
        self.deaths: list[tuple[str, str]] = []
        self._log = log_folder / f"{logs.ROUTINE}{os.getpid()}-{name}.log".replace("/", "-")
        super().__init__(*arguments, name=name, log=str(self._log), **settings)

    def on_death(self, exit: Exit) -> None:
        """Keep the log under a name that no tidying removes."""
        kept = None
        with suppress(OSError):
            name = f"{logs.OF_A_LOSS}{time.strftime('%Y%m%d-%H%M%S')}-{exit.process}.log"
            kept = self._log.replace(self._log.with_name(name))
        cause = losses.described(
            exit.code, exit.memory, exit.limit, was_over_limit=exit.was_over_limit, log=kept
        )
        self.deaths.append((exit.address or f"process {exit.process}", cause))

    def end_process(self) -> None:
        """Kill the worker, if it is still there."""
        with suppress(psutil.Error):
            if process := self.pid:
                psutil.Process(process).kill()


class CpuNanny(WatchfulNanny):
    """For a `LocalCluster`."""

    worker_class = CpuWorker


class GpuNanny(WatchfulNanny):
    """For a ``LocalCUDACluster``."""

    worker_class = GpuWorker


def take_deaths(client: Client) -> list[tuple[str, str]] | None:
    """The address and the cause of each since the last call, or None if we have no nanny there."""
    nannies = of(client.cluster)
    taken = [nanny.deaths.pop(0) for nanny in nannies for _ in range(len(nanny.deaths))]
    return taken if nannies else None


def of(cluster: Any) -> list[WatchfulNanny]:
    """The nannies of ours in a cluster."""
    members = list(getattr(cluster, "workers", {}).values())
    return [member for member in members if isinstance(member, WatchfulNanny)]
