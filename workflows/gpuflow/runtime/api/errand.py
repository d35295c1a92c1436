"""Calls of a function where the tasks run."""

from collections.abc import Callable, Iterable
from typing import Any

from gpuflow.io.source import Source, Stamp
from gpuflow.runtime.api.job import Context, Memory, Setting
from gpuflow.runtime.api.mapping import MapJob


class Errand(MapJob):
    """A job without steps. As a job, it reaches only workers that are fit for it."""

    n_steps = 0

    def __init__(self, name: str, function: Callable[[Any], Any], reads: Source | None) -> None:
        self.name, self.function, self._reads = name, function, reads

    def parameters(self) -> dict[str, Any]:
        """Nothing of it is stored."""
        return {}

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """Nothing of it is reused."""
        return ()

    def memory(self, parts: range, setting: Setting) -> Memory:
        """It repeats work that has been planned, or reads no frames."""
        return Memory()

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        """There are no steps."""
        raise NotImplementedError
