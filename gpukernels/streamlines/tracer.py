"""`Tracer`: batches of seeds on one field, on either back end."""

from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpukernels._checks import positive_number, whole_number
from gpukernels._closing import Closing
from gpukernels._needs import Needs
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, HostArray, is_device_array, to_host
from gpukernels.device.threads import thread_count
from gpukernels.streamlines import layout
from gpukernels.streamlines.checks import as_seeds
from gpukernels.streamlines.cuda import CudaEngine
from gpukernels.streamlines.field import (
    BUILDING_BYTES_PER_CELL,
    FIELD_BYTES_PER_CELL,
    FlowField,
    LazyField,
)
from gpukernels.streamlines.layout import HALO, LARGEST_WINDOW, REACH, LineStatus
from gpukernels.streamlines.lines import (
    BYTES_PER_SEED,
    RESULT_LAYOUT,
    SUMS_BYTES_PER_CELL,
    Lines,
    Measure,
    finish_lines,
    length_unit,
    raster_scales,
    rasters_from_sums,
    start_lines,
)
from gpukernels.streamlines.paths import UNITS_PER_PIXEL, Paths
from gpukernels.streamlines.settings import TraceSettings
from gpukernels.streamlines.tiles import visits

if TYPE_CHECKING:
    from gpukernels.streamlines.cpu import CpuEngine

#: Takes the sums that one visit to a tile left, and their first row and column in the raster.
SumsSink: TypeAlias = Callable[[int, int, HostArray], object]
#: Takes the number of lines that have ended since the last call. It may raise, to cancel.
Progress: TypeAlias = Callable[[int], object]

_SMALLEST_TILE = 2


def memory_needed(
    shape: tuple[int, int],
    n_seeds: int,
    *,
    sums: bool,
    tile_size: int | None,
    backend: Backend,
    threads: int,
) -> Needs:
    """What a `Tracer` on a `LazyField` needs for batches of `n_seeds`, without touching a GPU.

    In tiles, that is if the sums go to a function.
    """
    cells = _window_cells(shape, tile_size)
    field = "a tile of the field" if tile_size else "the field"
    one_sums = sums_bytes(shape, tile_size) if sums else 0
    lines = n_seeds * BYTES_PER_SEED
    building = _window_cells(shape, tile_size, HALO + REACH) * BUILDING_BYTES_PER_CELL
    # The sums come only once the field is built, and take the room that building it did.
    host = {field: max(cells * FIELD_BYTES_PER_CELL, building - one_sums)}
    if sums:
        host["sums"] = one_sums * threads if backend == "cpu" else one_sums
    host["lines"] = 2 * lines if tile_size else lines  # A tile works on a copy of its lines.
    gpu = {field: cells * FIELD_BYTES_PER_CELL + one_sums, "lines": lines}
    return Needs(host, gpu if backend == "gpu" else {})


def sums_bytes(shape: tuple[int, int], tile_size: int | None = None) -> int:
    """The most that one copy of the sums of a raster, or of one of its tiles, takes."""
    return _window_cells(shape, tile_size) * SUMS_BYTES_PER_CELL


def _window_cells(shape: tuple[int, int], tile_size: int | None, halo: int = HALO) -> int:
    return prod(min(n, tile_size or n) + 2 * halo for n in shape)


def _ignore(count: int) -> None:
    pass


class Tracer(Closing):
    """Traces batch after batch of seeds on one field, which goes to the GPU once.

    `trace` is the simpler way in. Batches, tiles, threads and the back end change no bit of any
    result. Use a tracer from one thread at a time.

    Parameters
    ----------
    field, settings
        Where and how to trace.
    sums
        False skips the sums behind `rasters`. A function gets them instead, after each visit to
        a tile, as ``(row, col, sums)``; they are not kept, so nothing grows with the raster.
    tile_size
        The longest side of the part of the field that is held at once. By default the whole
        field is, if no side is over 32,760.
    device
        ``"gpu"`` for CuPy's current GPU, ``"cpu"``, or ``"auto"`` for a GPU if one works.
    threads
        CPU threads. The default is ``NUMBA_NUM_THREADS``.
    gpu_memory_share
        The share of free device memory that a batch of seeds may take.
    """

    def __init__(
        self,
        field: FlowField | LazyField,
        settings: TraceSettings,
        *,
        sums: bool | SumsSink = True,
        tile_size: int | None = None,
        device: Device = "auto",
        threads: int | None = None,
        gpu_memory_share: float = 0.25,
    ) -> None:
        if not isinstance(field, FlowField | LazyField):
            raise TypeError(
                f"field must be a FlowField, not {type(field).__name__}; see FlowField.from_dem."
            )
        self._rules = rules = settings.rules(field.row_sides, field.has_heights)
        threads = thread_count(threads)
        if positive_number("gpu_memory_share", gpu_memory_share) > 1:
            raise ValueError(f"gpu_memory_share must be at most 1, not {gpu_memory_share}.")
        if tile_size is None:
            tile_size = LARGEST_WINDOW
        self._tile_size = min(whole_number("tile_size", tile_size, _SMALLEST_TILE), LARGEST_WINDOW)
        self._field, self._deposits = field, bool(sums)
        self._sink = sums if callable(sums) else self._add_to_totals
        self._is_tiled = max(field.shape) > self._tile_size or callable(sums)
        self._totals: HostArray | None = None
        self._results_on_device = False
        unit = length_unit(field.pixel_size)
        self._measure = Measure(*field.shape, unit, settings.max_length or np.inf)
        self.device: Backend = select_backend(device)
        self._open_engine: CpuEngine | CudaEngine | None
        if self.device == "gpu":
            self._open_engine = CudaEngine(rules, gpu_memory_share)
        else:
            from gpukernels.streamlines import cpu  # Numba takes a while to import.

            self._open_engine = cpu.CpuEngine(rules, threads)
        if not self._is_tiled:
            self._engine.load(field.window(slice(0, field.shape[0]), slice(0, field.shape[1])))

    def trace(self, seeds: Any, first_index: int = 0, progress: Progress | None = None) -> Lines:
        """Trace ``(n, 2)`` columns and rows, and add their lines to the sums.

        `first_index` is the number of the first seed among all, which keys the jitter. Results
        are CuPy arrays if the seeds are.
        """
        seeds, engine, progress = as_seeds(seeds), self._engine, progress or _ignore
        first_index = whole_number("first_index", first_index, 0)
        self._results_on_device = is_device_array(seeds)
        if self._results_on_device:
            select_backend(self.device, seeds)
        if isinstance(engine, CudaEngine) and not self._is_tiled:
            return engine.trace(seeds, first_index, self._measure, self._deposits, progress)

        seeds = to_host(seeds)
        out = Lines(*(np.empty((len(seeds), *shape), dtype) for dtype, shape in RESULT_LAYOUT))
        # Every batch loads its tiles anew, so tiles take all seeds at once.
        size = max(1, len(seeds)) if self._is_tiled else engine.batch_size
        for start in range(0, len(seeds), size):
            part = slice(start, start + size)
            indices = first_index + start + np.arange(len(seeds[part]))
            lines = start_lines(seeds[part], indices, self._measure)
            self._advance(lines, self._deposits, None, progress)
            finish_lines(lines, seeds[part], self._measure, Lines(*out.columns(part)))
        return Lines(*map(self._as_result, out.columns()))

    def paths(self, seeds: Any, indices: Any, steps: Any = None) -> Paths:
        """Retrace some seeds and keep every step. The sums are left alone.

        `indices` are the seeds' numbers among all. Their `steps`, from `trace`, save a pass.
        """
        seeds, indices = to_host(as_seeds(seeds)), np.asarray(indices, np.int64)
        if indices.shape != (len(seeds),) or (steps is not None and len(steps) != len(seeds)):
            raise ValueError(f"{len(seeds)} seeds need as many indices and step counts.")
        lines = start_lines(seeds, indices, self._measure)
        rounded = lines[:, : layout.Y + 1] + (1 << layout.PATH_SHIFT - 1) >> layout.PATH_SHIFT
        start = rounded / UNITS_PER_PIXEL - 0.5
        if steps is None:
            counted = lines.copy()
            self._advance(counted, False, None, _ignore)
            steps = counted[:, layout.STEPS]
        offsets = np.concatenate([[0], np.cumsum(to_host(steps), dtype=np.int64)])
        lines[:, layout.PATH], lines[:, layout.PATH_END] = offsets[:-1], offsets[1:]
        deltas = np.zeros((offsets[-1], 2), np.int8)
        self._advance(lines, False, deltas, _ignore)
        if not np.array_equal(lines[:, layout.STEPS], np.diff(offsets)):
            raise ValueError("These steps are not those of these seeds; leave them out.")
        bad = lines[:, layout.STATUS] == LineStatus.BAD_SEED
        start[bad] = seeds[bad]
        return Paths(indices, start, offsets, deltas)

    def sums(self) -> NDArray[np.uint64]:
        """``(rows, cols, 2)`` in fixed point: line length, and its moment about the seed.

        Those of several tracers add exactly. The array is valid until the next `trace`.
        """
        if not self._deposits or self._sink != self._add_to_totals:
            raise ValueError("This tracer keeps no sums; create one with sums=True.")
        if not self._is_tiled:
            return self._engine.sums()[HALO:-HALO, HALO:-HALO]
        if self._totals is None:
            self._totals = np.zeros((*self._field.shape, 2), np.uint64)
        return self._totals

    def rasters(self, area_per_seed: float) -> tuple[Array, Array]:
        """Specific catchment area and mean length so far: CuPy arrays if the latest seeds were."""
        field, engine = self._field, self._engine
        scales = raster_scales(field.row_sides, positive_number("area_per_seed", area_per_seed))
        stays = self._results_on_device and self._deposits and not self._is_tiled
        if stays and isinstance(engine, CudaEngine):
            return engine.rasters(*scales)
        inside = (field if isinstance(field, FlowField) else field.load()).inside
        sca, mean_length = rasters_from_sums(self.sums(), inside, *scales)
        return self._as_result(sca), self._as_result(mean_length)

    def close(self) -> None:
        """Release the sums and all device memory."""
        engine, self._open_engine, self._totals = self._open_engine, None, None
        if engine is not None:
            engine.close()

    @property
    def _engine(self) -> "CpuEngine | CudaEngine":
        if self._open_engine is None:
            raise ValueError("This tracer is closed; read its results before closing it.")
        return self._open_engine

    def _as_result(self, array: HostArray) -> Array:
        engine = self._engine
        on_device = self._results_on_device and isinstance(engine, CudaEngine)
        return engine.as_result(array) if on_device else array  # type: ignore[union-attr]

    def _advance(
        self, lines: HostArray, deposit: bool, deltas: HostArray | None, progress: Progress
    ) -> None:
        engine = self._engine
        if not self._is_tiled:
            engine.advance(lines, deposit, deltas, progress)
            return
        ended = np.count_nonzero(lines[:, layout.STATUS] != layout.RUNNING)
        progress(int(ended))
        shape, sides = self._field.shape, self._field.row_sides
        least = sides.min(axis=0) / sides.max()
        for rows, cols, waiting in visits(lines, shape, self._tile_size, self._rules, least):
            engine.load(self._field.window(rows, cols))
            some = lines[waiting]
            engine.advance(some, deposit, deltas, lambda left_tile: progress(0))
            lines[waiting] = some
            if deposit:
                self._hand_in(rows, cols, engine.sums())
            engine.unload()
            progress(int(np.count_nonzero(some[:, layout.STATUS] != layout.RUNNING)))

    def _hand_in(self, rows: slice, cols: slice, sums: HostArray) -> None:
        """The halo's sums go too, as far as it lies on the raster."""
        top, left = rows.start - HALO, cols.start - HALO
        n_rows, n_cols = self._field.shape
        on_raster = sums[max(0, -top) : n_rows - top, max(0, -left) : n_cols - left]
        self._sink(max(0, top), max(0, left), on_raster)

    def _add_to_totals(self, row: int, col: int, sums: HostArray) -> None:
        self.sums()[row : row + sums.shape[0], col : col + sums.shape[1]] += sums
