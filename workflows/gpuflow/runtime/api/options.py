"""The options that every job takes."""

from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, get_args

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike
from gpukernels.device import Device

if TYPE_CHECKING:
    from distributed import Client


class RunOptions(TypedDict, total=False):
    """The options that every job takes. None of them changes the values in a result.

    Attributes
    ----------
    device
        ``"gpu"`` uses GPUs or fails. ``"auto"``, the default, takes them if they work.
    workers
        Start a local cluster with this many workers; 0 runs in this process. By default a job
        uses the current Dask client, or else a worker per GPU unless the input is small.
    client, scheduler, scheduler_file
        Use an existing cluster.
    memory_limit
        Host memory per worker, in bytes or as text such as ``"8GB"``.
    tls
        Encrypt and authenticate a local cluster, with throw-away credentials. On by default.
    dashboard
        Give a local cluster Dask's dashboard, behind a link that only this run prints. On by
        default, unless `quiet` is.
    checkpoint_every
        Seconds between saves of a task's partial result. The default is 60.
    dry_run
        Return the `Plan`, and neither start nor write anything.
    overwrite
        Start afresh, replacing an earlier gpuflow result.
    report
        Save Dask's performance report to this HTML file.
    quiet
        Print nothing.
    """

    device: Device
    workers: int | None
    client: "Client | None"
    scheduler: str | None
    scheduler_file: PathLike | None
    memory_limit: int | str | None
    tls: bool
    dashboard: bool
    checkpoint_every: float
    dry_run: bool
    overwrite: bool
    report: PathLike | None
    quiet: bool


@dataclass(frozen=True)
class Options:
    """`RunOptions` with their defaults, checked."""

    device: Device = "auto"
    workers: int | None = None
    client: "Client | None" = None
    scheduler: str | None = None
    scheduler_file: PathLike | None = None
    memory_limit: int | str | None = None
    tls: bool = True
    dashboard: bool = True
    checkpoint_every: float = 60.0
    dry_run: bool = False
    overwrite: bool = False
    report: PathLike | None = None
    quiet: bool = False

    def __post_init__(self) -> None:
        if self.device not in get_args(Device):
            raise InputError(f"device must be auto, gpu or cpu, not {self.device!r}.")
        if self.workers is not None and not (
            isinstance(self.workers, Integral) and self.workers >= 0
        ):
            raise InputError(f"workers must be a whole number from 0, not {self.workers!r}.")
        if not (isinstance(self.checkpoint_every, Real) and self.checkpoint_every >= 0):
            raise InputError(
                f"checkpoint_every must be 0 or more seconds, not {self.checkpoint_every!r}."
            )
        places = ("workers", "client", "scheduler", "scheduler_file")
        if len(given := [name for name in places if getattr(self, name) is not None]) > 1:
            raise InputError(f"{' and '.join(given)} each say where the job runs; give only one.")
        if self.memory_bytes is not None and self.memory_bytes <= 0:
            raise InputError(f"memory_limit must be a size such as 8GB, not {self.memory_limit!r}.")
        if self.report is not None:
            if self.workers == 0:
                raise InputError("A report describes a cluster; ask for at least one worker.")
            # A report is replaced by each run, so it must not be able to name an input.
            file = Path(self.report)
            if file.suffix.lower() != ".html" or file.is_dir() or not file.parent.is_dir():
                raise InputError(
                    f"Cannot save a report as {file}; name an .html file in a folder that exists."
                )

    @property
    def names_a_cluster(self) -> bool:
        """Whether the job is to run on one that exists."""
        return any(each is not None for each in (self.client, self.scheduler, self.scheduler_file))

    @property
    def memory_bytes(self) -> int | None:
        """`memory_limit` in bytes; 0 if it is not a size."""
        limit = self.memory_limit
        if limit is None:
            return None
        from dask.utils import parse_bytes

        try:
            return parse_bytes(limit) if isinstance(limit, str) else int(limit)
        except (ValueError, OverflowError, TypeError):
            return 0
