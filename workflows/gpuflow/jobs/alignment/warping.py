"""Apply a transform to each frame of a stack."""

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.lazy_files import files_behind
from gpuflow.io.passing_on import frame_attributes
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.io.result import ResultStore, values_of
from gpuflow.io.source import CHUNK_BYTES, COPIES_IN_CODECS, MAX_CHUNK_BYTES, Source
from gpuflow.jobs._digest import digest
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.alignment.detection import detection_step, open_stack
from gpuflow.jobs.alignment.transforms import Bend, read_transforms
from gpuflow.runtime import Context, FrameMap, Memory, Output, Plan, Setting, run
from gpuflow.runtime.api.frames import frames_worth_a_file
from gpukernels._checks import require_choice, whole_number
from gpukernels.device.arrays import Array
from gpukernels.device.transfers import to_device
from gpukernels.sift import checks, warp_batch
from gpukernels.sift.resampling import HAIR, Interpolation, may_graze_the_edge
from gpukernels.sift.warping import (
    INTERPOLATIONS,
    fill_value,
    frame_shape,
    spline_bytes,
    warp_with_lost,
)

if TYPE_CHECKING:
    import xarray as xr

_SECONDS_PER_SAMPLE = {"nearest": 10e-9, "linear": 10e-9, "cubic": 25e-9}
_MATRIX_BYTES = np.eye(3).nbytes
_NODE_BYTES = 2 * 4
# Of one frame: which pixels are lost, that as floats, the same warped, and which it has reached.
_MARKING_BYTES_PER_SAMPLE = {"nearest": 0, "linear": 1 + 4 + 4 + 1, "cubic": 1 + 2 * 8 + 8 + 3}


def warp_stack(
    source: SourceLike,
    out: PathLike,
    *,
    transforms: "xr.Dataset | PathLike | ArrayLike",
    fill: float = 0,
    margin: int | None = None,
    interpolation: Interpolation = "linear",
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
        A result's ``field`` is applied too.
    fill
        The value of pixels that fall outside their frame.
    margin
        Pixels to add on every side. By default that of the alignment, so that the two overlay.
    interpolation
        ``"nearest"`` for labels, ``"linear"``, or ``"cubic"`` to keep fine detail and noise.
    options
        See `RunOptions`, and `open_frames` for ``channel`` and headerless binary.

    Returns
    -------
    xarray.Dataset
        ``aligned`` (frame, row, col) and any channels, in the source's dtype, ``matrix`` and any
        ``field``. With ``dry_run=True``, the `Plan`.
    """
    source, running = opened(source, options)
    stack = open_stack(source)
    found = read_transforms(transforms, stack)
    margin = found.margin if margin is None else margin
    job = WarpJob(stack, found.matrices, fill, margin, interpolation, found.bend)
    job.warnings = found.warnings
    job.other_files = files_behind(transforms)
    return run(job, out, **running)


class WarpJob(FrameMap):
    """Writes ``aligned``, with every channel moved alike.

    Parameters
    ----------
    matrices
        An array, which is stored as ``matrix``. Or the store of an earlier stage, from whose
        ``matrix`` and ``field`` each worker reads its frames' part; neither is copied. With None
        the job can only be planned.
    """

    name = "warp"
    warnings: Sequence[str] = ()

    def __init__(
        self,
        source: Source,
        matrices: NDArray[Any] | ResultStore | None,
        fill: float,
        margin: int,
        interpolation: Interpolation = "linear",
        bend: Bend | None = None,
    ) -> None:
        with as_input_errors():
            rows, cols, *channels = frame_shape(source.shape[1:])
            self.fill = fill_value(fill, checks.real_dtype(source.dtype)).item()
            self.margin = whole_number("margin", margin, 0)
            require_choice("interpolation", interpolation, INTERPOLATIONS)
        self.interpolation, self._bend = interpolation, bend
        self._matrices = np.empty((0, 3, 3)) if matrices is None else matrices
        self._shape = (rows + 2 * self.margin, cols + 2 * self.margin, *channels)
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
        """Transforms in a store are known by the stages that made them."""
        parameters: dict[str, Any] = {"fill": self.fill, "margin": self.margin}
        if not isinstance(self._matrices, ResultStore):
            parameters["transforms"] = digest(self._matrices)
            if self._bend or may_graze_the_edge(self._matrices):
                parameters["edge_tolerance"] = HAIR
        if self.interpolation != "linear":
            parameters["interpolation"] = self.interpolation
        if self._bend:
            parameters |= {"field": self._bend.digest, "node_spacing": self._bend.spacing}
        return parameters

    def cpu_seconds(self) -> float:
        samples = self.source.shape[0] * prod(self._shape)
        return _SECONDS_PER_SAMPLE[self.interpolation] * samples

    def outputs(self) -> Sequence[Output]:
        """The stack keeps the source's attributes, and its coordinates are the reference's."""
        shape = (self.source.shape[0], *self._shape)
        dims = ("frame", "row", "col", "channel")[: len(shape)]
        chunks = (self.step_frames, *self._shape)
        rows, cols = (np.arange(size) - self.margin for size in self._shape[:2])
        outputs = [
            Output("aligned", dims, shape, self.source.dtype, chunks, _attributes(self.source))
        ]
        if not isinstance(self._matrices, ResultStore):
            outputs += matrix_outputs(self._matrices)
        if self._bend and self._bend.values is not None:
            outputs += field_outputs(self._bend, shape[0], self.step_frames)
        return [
            *outputs,
            Output.coordinate("row", rows, units="pixel"),
            Output.coordinate("col", cols, units="pixel"),
        ]

    def memory(self, parts: range, setting: Setting) -> Memory:
        """A batch of output, with its copies while it is encoded."""
        frames, n_frames = self.batch_frames(setting), self.source.shape[0]
        host = {
            **self.reading_memory(parts, setting),
            "warping and encoding": (1 + COPIES_IN_CODECS) * frames * self._out_bytes,
            "the matrices": _MATRIX_BYTES * n_frames,
        }
        if isinstance(self._matrices, ResultStore):
            host["the matrices"] = COPIES_IN_CODECS * min(host["the matrices"], CHUNK_BYTES)
        on_gpu = {"frames": frames * (self._out_bytes + self.frame_bytes(parts))}
        if self._bend:
            each = _NODE_BYTES * prod(self._bend.nodes)
            on_gpu["the field"] = frames * each
            host["the field"] = COPIES_IN_CODECS * (
                frames * each + min(n_frames * each, CHUNK_BYTES)
            )
        if self.interpolation == "cubic":
            where = on_gpu if setting.backend == "gpu" else host
            where["splines"] = spline_bytes(self.source.shape[1:], setting.backend)
        if self.source.invalid_value is not None:
            marking = _MARKING_BYTES_PER_SAMPLE[self.interpolation] * prod(self._shape)
            host["marking lost pixels"] = marking
            on_gpu["marking lost pixels"] = marking
        return Memory(host, on_gpu if setting.backend == "gpu" else {})

    def mapper(self, parts: range, context: Context) -> Callable[[range, Array], None]:
        how: dict[str, Any] = {
            "interpolation": self.interpolation,
            "node_spacing": self._bend.spacing if self._bend else None,
            "fill": self.fill,
            "margin": self.margin,
            "device": context.backend,
            "threads": context.threads,
        }

        def resample(steps: range, frames: Array) -> None:
            place = self.region(parts, steps)[0]
            matrices, field = self._transforms(place)
            if (lost := self.source.invalid_value) is not None:
                aligned = warp_with_lost(frames, matrices, lost, field=field, **how)
            else:
                if context.backend == "gpu":
                    frames = to_device(frames)  # so that the output stays there until it is written
                aligned = warp_batch(frames, matrices, field=field, **how)
            context.result.write("aligned", (place,), aligned, copy=False)
            if self._bend and self._bend.values is not None:
                context.result.write("field", (place,), field, copy=False)

        return resample

    def finish(self, result: ResultStore) -> Sequence[str]:
        return self.warnings

    def _transforms(self, frames: slice) -> tuple[NDArray[Any], Any]:
        """The matrices of some frames, and their field or None."""
        if isinstance(self._matrices, ResultStore):
            field = self._matrices.read("field", (frames,)) if self._bend else None
            return self._matrices.read("matrix", (frames,)), field
        if self._bend and self._bend.values is not None:
            return self._matrices[frames], values_of(self._bend.values[frames]).astype(np.float32)
        return self._matrices[frames], None


def field_outputs(bend: Bend, n_frames: int, chunk_frames: int) -> list[Output]:
    """``field``, which a job is yet to fill, and the coordinates of its nodes."""
    nodes = dict(zip(("node_row", "node_col"), bend.nodes, strict=True))
    attrs = {"long_name": "added to (x, y) of the reference, before the matrix", "units": "pixel"}
    return [
        Output.per_frame("field", "f4", n_frames, chunk_frames, nodes | {"xy": 2}, **attrs),
        *(
            Output.coordinate(name, np.arange(count) * float(bend.spacing), units="pixel")
            for name, count in nodes.items()
        ),
    ]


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
