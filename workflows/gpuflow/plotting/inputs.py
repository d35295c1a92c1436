"""The frames that a result was made from."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import xarray as xr

from gpuflow.errors import GpuflowError, InputError
from gpuflow.io.readers import SourceLike, open_frames
from gpuflow.io.readers.interpreting import one_channel
from gpuflow.io.source import Source

_FILES = "files_sha256"


def find_input(result: xr.Dataset, source: SourceLike | None) -> Source | None:
    """`source`, or else the recorded input; None if that is no longer where it was."""
    recorded = result.attrs["input"]
    try:
        stack = _reopened(recorded, recorded["location"] if source is None else source)
        if "channel" in recorded and len(stack.shape) == 4:
            stack = one_channel(stack, recorded["channel"])
        if stack.shape != (shape := tuple(recorded["shape"])):
            raise InputError(f"{stack.location} has shape {stack.shape}; give the input, {shape}.")
        if source is None and stack.fingerprint().get(_FILES) != recorded.get(_FILES):
            return None  # The folder has other files now, or they are read in another order.
    except GpuflowError:
        if source is None:
            return None
        raise
    return stack


def _reopened(recorded: Mapping[str, Any], source: SourceLike) -> Source:
    """Headerless binary is read as the job was told to read it."""
    try:
        return open_frames(source)
    except InputError:
        if "stored_dtype" not in recorded:
            raise
    header = recorded.get("frame_header", 0)
    return open_frames(
        source,
        frame_shape=recorded["shape"][1:],
        dtype=recorded["stored_dtype"],
        offset=recorded["offset"] - header,
        frame_header=header,
    )


def checked_frames(frames: Sequence[int], n_frames: int, most: int) -> list[int]:
    """The frames that a user has asked to see."""
    chosen = list(frames) if hasattr(frames, "__len__") else []
    known = all(isinstance(frame, Integral) and 0 <= frame < n_frames for frame in chosen)
    if not (known and 1 <= len(chosen) <= most):
        raise InputError(
            f"Cannot show the frames {frames!r}; give a list of 1 to {most} numbers from 0 to "
            f"{n_frames - 1}."
        )
    return [int(frame) for frame in chosen]
