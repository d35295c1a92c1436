"""Copy frames into a chunked, checksummed Zarr store."""

from collections.abc import Callable, Sequence
from math import prod
from numbers import Integral
from typing import TYPE_CHECKING, Any, Unpack

from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.passing_on import frame_attributes, mask_outputs
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike, open_frames
from gpuflow.io.source import CHUNK_BYTES, COPIES_IN_CODECS, MAX_CHUNK_BYTES, Source
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.runtime import (
    Context,
    FrameMap,
    Memory,
    Output,
    Plan,
    Setting,
    run,
    step_length,
)
from gpukernels.device import Backend

if TYPE_CHECKING:
    import xarray as xr

_BATCH_BYTES = 64 << 20
_MAX_STEP_BYTES = 256 << 20


def ingest(
    source: SourceLike,
    out: PathLike,
    *,
    chunks: int | Sequence[int] | None = None,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Copy a stack of frames, of any size, into a Zarr store that jobs read quickly.

    Parameters
    ----------
    source
        Anything that `open_frames` reads, or what it returned.
    out
        Where the store goes.
    chunks
        Frames per chunk, or ``(frames, rows, cols)``. By default, whole frames of about 16 MB.
    options
        See `RunOptions`, and `open_frames` for ``channel`` and headerless binary.

    Returns
    -------
    xarray.Dataset
        ``frames`` (frame, row, col), with a last dimension ``channel`` if there are several.
        Values and dtype are the source's, once unpacked, and so is the description. With
        ``dry_run=True``, the `Plan`.
    """
    source, running = opened(source, options)
    stack = open_frames(source)
    # Whole numbers keep their own marks, which may tell a gap from a bad pixel.
    stack = stack if stack.dtype.kind == "f" else stack.with_stored_marks()
    return run(IngestJob(stack, chunks), out, **running)


class IngestJob(FrameMap):
    """Steps and bands end on the borders of the output's chunks, so each chunk has one writer."""

    name = "ingest"
    uses_gpu = False

    def __init__(self, source: Source, chunks: int | Sequence[int] | None) -> None:
        self._chunks = _chunk_shape(source, chunks)
        frames, rows = self._chunks[:2]
        chunk_bytes = frames * source.frame_nbytes
        longest = frames * max(1, _MAX_STEP_BYTES // chunk_bytes)
        step_frames = min(step_length(source, multiple_of=frames), longest)
        super().__init__(source, step_frames=step_frames, band_rows=rows)

    def parameters(self) -> dict[str, Any]:
        return {"chunks": list(self._chunks)}

    def outputs(self) -> list[Output]:
        shape = self.source.shape
        dims = ("frame", "row", "col", "channel")[: len(shape)]
        attrs = frame_attributes(self.source)
        frames = Output("frames", dims, shape, self.source.dtype, self._chunks, attrs)
        return [frames, *self.pixel_coordinates(), *mask_outputs(self.source)]

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """Enough chunks to keep the encoding threads busy."""
        return self.steps_within(parts, _BATCH_BYTES)

    def memory(self, parts: range, setting: Setting) -> Memory:
        """Reading and encoding one batch each."""
        frames = max(self.batch_frames(setting), self._chunks[0])
        encoding = COPIES_IN_CODECS * frames * self.frame_bytes(parts)
        return Memory({**self.reading_memory(parts, setting), "encoding": encoding})

    def mapper(self, parts: range, context: Context) -> Callable[[range, NDArray[Any]], None]:
        return lambda steps, batch: context.result.write("frames", self.region(parts, steps), batch)


def _chunk_shape(source: Source, chunks: int | Sequence[int] | None) -> tuple[int, ...]:
    if chunks is None:
        chunks = max(1, CHUNK_BYTES // source.frame_nbytes)
    sizes = list(chunks) if isinstance(chunks, Sequence) else [chunks]
    if len(sizes) not in (1, 3) or not all(isinstance(n, Integral) and n >= 1 for n in sizes):
        raise InputError(
            f"chunks must be FRAMES or FRAMES ROWS COLS, each at least 1, not {chunks!r}."
        )
    sizes += source.shape[len(sizes) :]
    shape = tuple(max(1, min(int(size), n)) for size, n in zip(sizes, source.shape, strict=True))
    if prod(shape) * source.dtype.itemsize > MAX_CHUNK_BYTES:
        raise InputError(f"A chunk of {shape} {source.dtype} exceeds 2 GiB; give smaller chunks.")
    return shape
