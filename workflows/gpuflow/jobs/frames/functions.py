"""Run a user's own function over frames, with the runtime's planning, merging and resuming."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Unpack, get_args

import numpy as np

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike, open_frames
from gpuflow.io.readers.interpreting import with_nan
from gpuflow.io.source import Source
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.frames.blocks import FILES, TrialJob
from gpuflow.jobs.frames.code import Code, Combine, Entry, Function, wide
from gpuflow.jobs.frames.mapping import MapFramesJob
from gpuflow.jobs.frames.reduction import ReduceFramesJob
from gpuflow.jobs.frames.spot_check import FunctionCheck
from gpuflow.runtime import Job, Plan, Stages, Workflow, run, step_length
from gpuflow.runtime.api.user_code import code_digest, files_used_by

if TYPE_CHECKING:
    import xarray as xr

Invalid: TypeAlias = Literal["refuse", "nan", "keep"]


def map_frames(
    source: SourceLike,
    out: PathLike,
    function: Function,
    *,
    block_frames: int | None = None,
    invalid: Invalid = "refuse",
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Apply a function to a stack, block by block, and store what it gives for each frame.

    Parameters
    ----------
    function
        Gets a block ``(frame, row, col)``: a CuPy array on a GPU, otherwise a NumPy array. Give
        ``device="cpu"`` if it cannot take CuPy. It returns an array with an entry for each frame,
        stored as ``result``, or a dict of such arrays. It may be called twice for a block.
    block_frames
        Frames per block. By default, those of one chunk of the source.
    invalid
        What the function gets for whole numbers that are not data, such as a detector's gaps:
        ``"nan"`` makes the blocks floats, and ``"keep"`` leaves the source's ``invalid_value``.
        By default the job stops at the first. Floats have NaN in any case.

    Notes
    -----
    A result is refused as stale if the function's code, or a value that it refers to, changes,
    or if it now gives other values for a few blocks that are tried again.
    """
    source, running = opened(source, options)
    return run(
        CustomWorkflow(open_frames(source), function, None, block_frames, invalid), out, **running
    )


def reduce_frames(
    source: SourceLike,
    out: PathLike,
    function: Function,
    combine: Combine | Mapping[str, Combine] = np.add,
    *,
    block_frames: int | None = None,
    invalid: Invalid = "refuse",
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Reduce each block of a stack with a function, and combine the outcomes as a tree.

    Parameters
    ----------
    function, block_frames, invalid
        As for `map_frames`, but what the function returns has the same shape for every block.
    combine
        Makes one NumPy array of two, the earlier first, without changing them; or a dict of such
        functions by name. It must be associative. Floats meet in a fixed tree, so their rounding
        depends on `block_frames` but not on the workers. By default outcomes are added, integers
        and booleans in 64 bits.

    Examples
    --------
    >>> import tempfile
    >>> frames = np.arange(24).reshape(6, 2, 2)
    >>> with tempfile.TemporaryDirectory() as out:
    ...     top = reduce_frames(frames, out, lambda f: f.max(axis=0), np.maximum, quiet=True)
    ...     top.result.values
    array([[20, 21],
           [22, 23]])
    """
    source, running = opened(source, options)
    if combine is None:
        raise InputError("combine must be callable, such as np.add.")
    frames = open_frames(source)
    if not frames.shape[0]:
        raise InputError(f"{frames.location} has no frames to reduce; give at least one.")
    return run(CustomWorkflow(frames, function, combine, block_frames, invalid), out, **running)


class CustomWorkflow(Workflow):
    """A worker first tries the function on one block, to learn the shape of the result."""

    def __init__(
        self,
        source: Source,
        function: Function,
        combine: Combine | Mapping[str, Combine] | None,
        block_frames: int | None,
        invalid: Invalid = "refuse",
    ) -> None:
        if invalid not in get_args(Invalid):
            raise InputError(f"invalid must be 'refuse', 'nan' or 'keep', not {invalid!r}.")
        source = with_nan(source) if invalid == "nan" else source
        functions: list[object] = [function]
        if isinstance(combine, Mapping):
            functions += combine.values()
        elif combine is not None:
            functions.append(combine)
        if not all(map(callable, functions)):
            raise InputError("function and combine must be callable, such as np.add.")
        if block_frames is not None and not (
            isinstance(block_frames, Integral) and block_frames >= 1
        ):
            raise InputError(f"block_frames must be a whole number from 1, not {block_frames!r}.")
        self.name = "map-frames" if combine is None else "reduce-frames"
        self.source = source
        label = getattr(function, "__name__", "function").strip("<>")
        block_frames = min(int(block_frames or step_length(source)), max(1, source.shape[0]))
        self._code = Code(
            label,
            function,
            combine,
            block_frames,
            source.invalid_value if invalid == "refuse" else None,
        )
        self._digest = code_digest((function, combine))
        self.other_files = files_used_by((function, combine))
        self.spot_check = FunctionCheck(source, self._code)

    def parameters(self) -> dict[str, Any]:
        code = self._code
        return {"function": code.label, "code": self._digest, "block_frames": code.block_frames}

    def outline(self, fits: Callable[[Job], bool]) -> Sequence[Job]:
        """As if the function gave arrays like the frames."""
        guess = {"result": Entry(self.source.shape[1:], self.source.dtype)}
        return [TrialJob(self.source, self._code), self._main(guess)]

    def conduct(self, stages: Stages) -> None:
        """Try the function, then run it on all blocks."""
        found = stages.scratch(TrialJob(self.source, self._code)).pieces.load("entries")
        gathers = FILES in found  # A run of version 0.1 goes on with a chunk for each block.
        self.other_files = [*self.other_files, *map(str, found.pop(FILES, ()))]
        entries = {name: Entry(empty.shape[1:], empty.dtype) for name, empty in found.items()}
        for name in filter(self._code.adds, entries):  # The trial may be one of version 0.1.
            entries[name] = Entry(entries[name].shape, wide(entries[name].dtype))
        if isinstance(combine := self._code.combine, Mapping) and set(combine) != set(entries):
            raise InputError(
                f"combine has {sorted(combine)} and the function gives {sorted(entries)}; "
                "give one function for each name."
            )
        stages.compute(self._main(entries, gathers))

    def _main(self, entries: Mapping[str, Entry], gathers: bool = True) -> Job:
        if self._code.combine is None:
            return MapFramesJob(self.source, self._code, entries, gathers)
        return ReduceFramesJob(self.source, self._code, entries)
