"""Whether a worker can take part in a run."""

import os
import time
from dataclasses import dataclass
from typing import Self

import gpukernels
from gpuflow.errors import GpuflowError
from gpuflow.io.paths import is_local
from gpuflow.io.result import ResultStore
from gpuflow.io.source import Source
from gpuflow.runtime.api.job import sources_of
from gpuflow.runtime.execution.tasks import Assignment
from gpukernels.device import Backend, GpuUnavailableError, probe_gpu

# A network file system can take a moment to show a new folder on other nodes.
_SECONDS_TO_APPEAR = 5.0


@dataclass(frozen=True)
class Requirements:
    """What a worker must have in common with the client."""

    version: str
    backend: Backend
    sources: tuple[Source, ...]
    result: ResultStore | None

    @classmethod
    def of(cls, assignment: Assignment, backend: Backend, *, writes: bool = True) -> Self:
        """As the client sees things."""
        visible = tuple(filter(is_visible, dict.fromkeys(sources_of(assignment.job))))
        return cls(gpukernels.__version__, backend, visible, assignment.result if writes else None)

    def problem(self) -> str | None:
        """Why this process cannot take part, or None."""
        if gpukernels.__version__ != self.version:
            return f"it has gpuflow {gpukernels.__version__} and the client has {self.version}"
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while problem := self._storage_problem():
            if time.monotonic() > deadline:
                return f"{problem}; use storage that every worker shares"
            time.sleep(0.2)
        try:
            if self.backend == "gpu":
                probe_gpu()
        except GpuUnavailableError as error:
            return str(error)
        return None

    def _storage_problem(self) -> str | None:
        for source in self.sources:
            if not is_visible(source):
                return f"it cannot read {source.location}"
        if self.result is None:
            return None
        location = self.result.location
        try:
            if self.result.attributes() and (
                not is_local(location) or os.access(location, os.W_OK)
            ):
                return None
        except (OSError, GpuflowError):
            pass
        return f"it cannot write {location}"


def is_visible(source: Source) -> bool:
    """Whether the first stored object is there."""
    try:
        first = next(source.stamps(tuple(slice(0, min(1, n)) for n in source.shape)), None)
    except (OSError, GpuflowError):
        return False
    return first is None or first.version is not None
