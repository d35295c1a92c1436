"""The interface through which a stage runs its tasks, and how this process does so itself."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial, reduce
from typing import Any, Protocol, Self

from gpuflow.runtime.api.equipment import Statement
from gpuflow.runtime.execution.tasks import Assignment, StoppedError, Tasks
from gpuflow.runtime.planning.plan import Bundle

Report = Callable[[str, float], None]


class Executor(Protocol):
    """Calls methods of `Tasks`. What `submit` returns can be an argument of a later call."""

    def submit(self, method: str, *arguments: Any) -> Any:
        """Start a task, first waiting for room. Raises the error of any earlier one."""

    def reduce(self, bundle: Bundle) -> Any:
        """Submit the bundle's leaves and their merges, and return the last."""

    def gather(self, handles: Sequence[Any]) -> list[Any]:
        """Wait for small results."""

    def statements(self) -> list[Statement]:
        """What each worker has done."""

    def request_stop(self) -> None:
        """Make tasks save their work and raise `StoppedError`. Safe in a signal handler."""

    def __enter__(self) -> Self: ...

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """After an error or a stop, save what the tasks have done."""


class InProcess:
    """Runs each task as it is submitted."""

    def __init__(self, assignment: Assignment, report: Report) -> None:
        self._tasks = Tasks(assignment, report)

    def submit(self, method: str, *arguments: Any) -> Any:
        """Run a task and return its result."""
        if method == "audit" and self._tasks.stop.is_set():
            raise StoppedError
        return getattr(self._tasks, method)(*arguments)

    def reduce(self, bundle: Bundle) -> Any:
        """With nothing running side by side, a chain holds fewer partials than a tree."""
        return reduce(self._tasks.merge, map(leaf_maker(self, bundle), bundle.leaves))

    def gather(self, handles: Sequence[Any]) -> list[Any]:
        """The results are at hand."""
        return list(handles)

    def statements(self) -> list[Statement]:
        """This process is the only worker."""
        return [self._tasks.statement()]

    def request_stop(self) -> None:
        """Stop at the next batch."""
        self._tasks.stop.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with closing(self._tasks):
            if kind is not None:
                self._tasks.save_waiting()


def leaf_maker(executor: Executor, bundle: Bundle) -> Callable[[range], Any]:
    """Submits the task for some steps."""
    return partial(executor.submit, "reduce", bundle.group, bundle.parts, bundle.setting)
