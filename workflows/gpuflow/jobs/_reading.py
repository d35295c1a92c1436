"""The options that say how any job reads its source."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

from numpy.typing import DTypeLike

from gpuflow.io.readers import open_frames
from gpuflow.io.source import Source
from gpuflow.runtime import RunOptions

T = TypeVar("T")


class JobOptions(RunOptions, total=False):
    """`RunOptions`, and the keywords of `open_frames` for the job's source."""

    channel: int | str | None
    frame_shape: Sequence[int] | None
    dtype: DTypeLike | None
    offset: int
    frame_header: int


def opened(source: T, options: JobOptions) -> tuple[T | Source, RunOptions]:
    """The source, opened if any option concerns it, and the options that are left."""
    rest: dict[str, Any] = dict(options)
    names = JobOptions.__annotations__.keys() - RunOptions.__annotations__.keys()
    reading = {name: rest.pop(name) for name in names & rest.keys()}
    is_plain = all(value is None for value in reading.values())
    return source if is_plain else open_frames(cast(Any, source), **reading), cast(RunOptions, rest)
