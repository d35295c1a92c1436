"""Run a job in the background, so that a notebook stays free."""

import atexit
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Generic, ParamSpec, TypeVar

from gpuflow.runtime.execution.interruption import Interruption
from gpuflow.runtime.execution.progress import Progress

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class Controls:
    """What a run shares with the `Submission` or the command that started it.

    Attributes
    ----------
    opens_result
        A command has no use for the dataset, and importing xarray is a third of a small job.
    other_files
        Inputs that a command has read itself.
    """

    interruption: Interruption = field(default_factory=Interruption)
    progress: Progress | None = None
    opens_result: bool = True
    other_files: Sequence[str] = ()


CURRENT: ContextVar[Controls | None] = ContextVar("gpuflow_controls", default=None)


class Submission(Generic[T]):
    """A job that `submit` has started."""

    def __init__(self, name: str, call: Callable[[], T]) -> None:
        self._name = name
        self._outcome: Future[T] = Future()
        self._controls = Controls()
        # The copy keeps a notebook's output in the cell that submitted the job.
        self._thread = threading.Thread(
            target=copy_context().run, args=(self._run, call), name="gpuflow-job", daemon=True
        )
        atexit.register(self.cancel)
        self._thread.start()

    @property
    def status(self) -> str:
        """``"running"``, ``"finished"``, ``"cancelled"`` or ``"failed"``."""
        if not self.done():
            return "running"
        error = self._outcome.exception()
        if error is None:
            return "finished"
        return "cancelled" if isinstance(error, CancelledError) else "failed"

    @property
    def progress(self) -> float:
        """How far the present stage is, from 0 to 1."""
        if self.status == "finished":
            return 1.0
        return 0.0 if self._controls.progress is None else self._controls.progress.share_done

    def done(self) -> bool:
        """Whether it has ended, in whatever way."""
        return self._outcome.done()

    def result(self, timeout: float | None = None) -> T:
        """Wait, and return what the job returned or raise what it raised.

        Raises `TimeoutError` after `timeout` seconds, and `concurrent.futures.CancelledError`
        if the job was cancelled.
        """
        return self._outcome.result(timeout)

    def cancel(self) -> bool:
        """Stop the job and wait until its work is saved. False if it ended in another way first.

        Running the same job again resumes it.
        """
        self._controls.interruption.stop(
            CancelledError(f"{self._name} was cancelled; run it again to resume.")
        )
        self._thread.join()
        return self.status == "cancelled"

    def __repr__(self) -> str:
        return f"<Submission of {self._name}: {self.status}>"

    def _run(self, call: Callable[[], T]) -> None:
        CURRENT.set(self._controls)
        try:
            self._outcome.set_result(call())
        except BaseException as error:
            self._outcome.set_exception(error)
        finally:
            atexit.unregister(self.cancel)


def submit(job: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> Submission[T]:
    """Start ``job(*arguments, **options)`` in a thread, and return at once.

    `job` is any of gpuflow's job functions, or a function of yours that calls some. A job that
    is still running when Python exits is cancelled.
    """
    return Submission(getattr(job, "__name__", "a job"), lambda: job(*arguments, **options))
