"""Apply a transform to each frame of a stack."""

import os
from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.lazy_files import files_behind
from gpuflow.io.passing_on import frame_attributes
from gpuflow.io.paths import PathLike, absolute
from gpuflow.io.readers import SourceLike
from gpuflow.io.readers.interpreting import require_one_channel
from gpuflow.io.result import as_dataset, naming_damage, values_of
from gpuflow.io.source import CHUNK_BYTES, COPIES_IN_CODECS, MAX_CHUNK_BYTES, Source
from gpuflow.io.text import is_table
from gpuflow.jobs._digest import digest
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.alignment.detection import detection_step, open_stack
from gpuflow.jobs.alignment.exports import MATRIX_COLUMNS
from gpuflow.runtime import Context, FrameMap, Memory, Output, Plan, Setting, run
from gpuflow.runtime.api.frames import frames_worth_a_file
from gpukernels._checks import whole_number
from gpukernels.device.arrays import Array
from gpukernels.device.transfers import to_device
from gpukernels.sift import checks, warp, warp_batch
from gpukernels.sift.warping import checked_matrices, fill_value

if TYPE_CHECKING:
    import xarray as xr

_SECONDS_PER_SAMPLE = 10e-9
_MATRIX_BYTES = np.eye(3).nbytes
# One frame's lost pixels as float32, the same warped, and where that is above zero.
_MARKING_BYTES_PER_SAMPLE = 4 + 4 + 1
# With these, xarray would rescale or mask the stack, and so change its dtype.


def warp_stack(
    source: SourceLike,
    out: PathLike,
    *,
    transforms: "xr.Dataset | PathLike | ArrayLike",
    fill: float = 0,
    margin: int | None = None,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Apply stored transforms to a stack, such as the second channel of one that was aligned.

    Parameters
    ----------
    source
        Anything that `open_frames` reads, with a frame for each transform.
    out
        Where the result goes.
    transforms
        A result of `align_stack` or its path, a CSV file exported from one, or (n, 3, 3) matrices.
    fill
        The value of pixels that fall outside their frame.
    margin
        Pixels to add on every side. By default that of the alignment, so that the two overlay.
    options
        See `RunOptions`, and `open_frames` for ``channel`` and headerless binary.

    Returns
    -------
    xarray.Dataset
        ``aligned`` (frame, row, col) in the source's dtype, and ``matrix``. With ``dry_run=True``,
        the `Plan`.
    """
    source, running = opened(source, options)
    stack = open_stack(source)
    matrices, stored_margin = _read_transforms(transforms, stack)
    if matrices.ndim == 3 and len(matrices) != stack.shape[0]:
        raise InputError(
            f"There are {len(matrices):,} transforms for the {stack.shape[0]:,} frames of "
            f"{stack.location}; give a stack with a frame for each."
        )
    with as_input_errors():
        matrices = checked_matrices(matrices, stack.shape[0])
    job = WarpJob(stack, matrices, fill, stored_margin if margin is None else margin)
    job.other_files = files_behind(transforms)
    return run(job, out, **running)


class WarpJob(FrameMap):
    """Writes ``aligned`` and ``matrix``. Without `matrices` it can only be planned."""

    name = "warp"

    def __init__(
        self, source: Source, matrices: NDArray[Any] | None, fill: float, margin: int
    ) -> None:
        if source.shape[3:] not in ((), (3,), (4,)):
            require_one_channel(source)
        with as_input_errors():
            rows, cols, *colours = checks.image_shape(source.shape[1:])
            self.fill = fill_value(fill, checks.real_dtype(source.dtype)).item()
            self.margin = whole_number("margin", margin, 0)
        self._matrices = np.empty((0, 3, 3)) if matrices is None else matrices
        self._shape = (rows + 2 * self.margin, cols + 2 * self.margin, *colours)
        self._out_bytes = prod(self._shape) * source.dtype.itemsize
        if self._out_bytes > MAX_CHUNK_BYTES:
            raise InputError(f"A frame of {self._shape} exceeds 2 GiB; use a smaller margin.")
        frames = detection_step(source)
        if frames_worth_a_file(source) > source.chunks[0]:
            frames = frames_worth_a_file(source)
        frames = min(frames, max(1, 2 * CHUNK_BYTES // self._out_bytes))
        super().__init__(source, step_frames=frames)
        self.takes_gpu_frames = source.invalid_value is None  # Lost pixels are marked on the host.

    def parameters(self) -> dict[str, Any]:
        return {"transforms": digest(self._matrices), "fill": self.fill, "margin": self.margin}

    def cpu_seconds(self) -> float:
        return _SECONDS_PER_SAMPLE * self.source.shape[0] * prod(self._shape)

    def outputs(self) -> Sequence[Output]:
        """The stack keeps the source's attributes, and its coordinates are the reference's."""
        shape = (self.source.shape[0], *self._shape)
        dims = ("frame", "row", "col", "channel")[: len(shape)]
        chunks = (self.step_frames, *self._shape)
        rows, cols = (np.arange(size) - self.margin for size in self._shape[:2])
        return [
            Output("aligned", dims, shape, self.source.dtype, chunks, _attributes(self.source)),
            *matrix_outputs(self._matrices),
            Output.coordinate("row", rows, units="pixel"),
            Output.coordinate("col", cols, units="pixel"),
        ]

    def memory(self, parts: range, setting: Setting) -> Memory:
        """A batch of output, with its copies while it is encoded."""
        frames = self.batch_frames(setting)
        host = {
            **self.reading_memory(parts, setting),
            "warping and encoding": (1 + COPIES_IN_CODECS) * frames * self._out_bytes,
            "the matrices": _MATRIX_BYTES * self.source.shape[0],
        }
        if self.source.invalid_value is not None:
            host["marking lost pixels"] = (_MARKING_BYTES_PER_SAMPLE + frames) * prod(self._shape)
        on_gpu = {"frames": frames * (self._out_bytes + self.frame_bytes(parts))}
        return Memory(host, on_gpu if setting.backend == "gpu" else {})

    def mapper(self, parts: range, context: Context) -> Callable[[range, Array], None]:
        """A pixel that takes anything from a lost one is lost too."""
        how: dict[str, Any] = {"margin": self.margin, "device": context.backend}
        lost = self.source.invalid_value

        def resample(steps: range, frames: Array) -> None:
            place = self.region(parts, steps)[0]
            matrices = self._matrices[place]
            if context.backend == "gpu" and lost is None:
                frames = to_device(frames)  # so that the output stays there until it is written
            aligned = warp_batch(frames, matrices, fill=self.fill, threads=context.threads, **how)
            if lost is not None:
                for is_lost, matrix, target in zip(frames == lost, matrices, aligned, strict=True):
                    if is_lost.any():
                        reached = warp(is_lost.astype(np.float32), matrix, threads=1, **how)
                        target[reached > 0] = lost
            context.result.write("aligned", (place,), aligned, copy=False)

        return resample


def matrix_outputs(matrices: NDArray[Any]) -> list[Output]:
    """``matrix``, and the coordinate ``frame``."""
    meaning = "maps (x, y, 1) of the reference to the frame"
    return [
        Output.of("matrix", ("frame", "matrix_row", "matrix_col"), matrices, long_name=meaning),
        Output.coordinate("frame", np.arange(len(matrices))),
    ]


def _attributes(source: Source) -> dict[str, Any]:
    """The pixels have moved, so a mask no longer holds. What it hid is marked in each frame."""
    attrs = frame_attributes(source)
    return {name: attrs[name] for name in attrs if name not in ("pixel_mask_applied", "transform")}


def _matrices_in_table(path: PathLike) -> NDArray[Any]:
    """In the order of their ``frame`` column, if there is one."""
    from gpuflow.io.tables import column_names, read_table

    if "frame" not in (column_names(path, MATRIX_COLUMNS) or ()):
        return np.asarray(read_table(path, MATRIX_COLUMNS).to_numpy().reshape(-1, 3, 3))
    table = read_table(path, ["frame", *MATRIX_COLUMNS]).sort_values("frame")
    numbers = table.pop("frame").to_numpy()
    # Counting from 1 is as plain, since there must be a row for every frame.
    expected = np.arange(len(numbers)) + (numbers[:1] == 1)
    if (wrong := np.flatnonzero(numbers != expected)).size:
        raise InputError(
            f"The frame column of {absolute(path)} has {numbers[wrong[0]]:g} where "
            f"{expected[wrong[0]]} is due; give each frame one row, in any order."
        )
    return np.asarray(table.to_numpy().reshape(-1, 3, 3))


def _read_transforms(transforms: Any, stack: Source) -> tuple[NDArray[Any], int]:
    """The matrices, and the margin that goes with them."""
    if is_table(transforms):
        return _matrices_in_table(transforms), 0
    if not isinstance(transforms, str | os.PathLike) and not hasattr(transforms, "data_vars"):
        with as_input_errors():
            return np.asarray(transforms, float), 0
    result = as_dataset(transforms)
    if "matrix" not in result:
        raise InputError("The transforms are in a result with no matrix; give that of align.")
    sides = tuple(result.attrs.get("input", {}).get("shape", stack.shape)[1:3])
    if sides != stack.shape[1:3]:
        raise InputError(
            f"The transforms are for frames of {sides} pixels and {stack.location} has "
            f"{stack.shape[1:3]}; give a stack of the same size, or scaled matrices."
        )
    with naming_damage(result):
        matrices = values_of(result["matrix"])
    return matrices, result.attrs.get("parameters", {}).get("margin", 0)
