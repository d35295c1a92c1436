"""Learn a workflow's stages without running them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, NoReturn, TypeVar

from gpuflow.io.pieces import Pieces
from gpuflow.io.result import ResultStore

AnyJob = TypeVar("AnyJob")


class _NotYet(BaseException):
    """Ends a rehearsal. It is no error, so no ``except Exception`` of a workflow's may take it."""


def _not_yet(*arguments: Any, **options: Any) -> NoReturn:
    raise _NotYet


class _PendingPieces(Pieces):
    load = layout = _not_yet


class _PendingStore(ResultStore):
    array = attributes = _not_yet

    def __init__(self) -> None:
        super().__init__("memory://pending")
        self.pieces = _PendingPieces(self.pieces.folder)


#: For `Workflow.outline`: the store of a stage that has not run.
PENDING: ResultStore = _PendingStore()


class _Rehearsal(Generic[AnyJob]):
    """`Stages` that only take note of the jobs."""

    def __init__(self, fits: Callable[[AnyJob], bool]) -> None:
        self.fits = fits
        self.jobs: list[AnyJob] = []

    def compute(self, job: AnyJob) -> ResultStore:
        self.jobs.append(job)
        return PENDING

    def ignore(self, *arguments: Any, **facts: Any) -> None:
        pass

    scratch = compute
    store = summarise = say = warn = ignore


def foresee(conduct: Callable[[Any], None], fits: Callable[[AnyJob], bool]) -> list[AnyJob]:
    """The jobs that `conduct` starts before it needs what one of them has found."""
    rehearsal = _Rehearsal(fits)
    with suppress(_NotYet):
        conduct(rehearsal)
    return rehearsal.jobs
