"""The passes of `gpukernels.drainage`, each run as a stage."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuflow.io.grids import Grid
from gpuflow.io.source import Region, Source, Stamp
from gpuflow.jobs.terrain.terrain import CHUNK, raster_output
from gpuflow.runtime import Context, Job, MapJob, Memory, Output, ResultStore, Setting, Stages
from gpuflow.runtime.api.job import Share
from gpukernels.device import Backend
from gpukernels.device.arrays import Array, HostArray
from gpukernels.drainage.board import Pass, Piece
from gpukernels.drainage.engine import engine_for
from gpukernels.drainage.tiling import Tile, Tiling

# Larger tiles have fewer seams, but leave workers idle and fall out of the cache.
_TILE_SIZES = (4 * CHUNK, 2 * CHUNK, CHUNK)
# A single tile has no seams, which halves the work. At this size it takes about 800 MB.
_MOST_CELLS_IN_ONE_TILE = 12_000_000
_MOST_TILES_AT_ONCE = 8
_CPU_SECONDS_PER_CELL = 5e-8


def choose_tiling(
    shape: tuple[int, int], size: int | None, fits: Callable[[Tiling], bool]
) -> Tiling:
    """Tiles of whole chunks, as near to the user's `size` as may be, or the largest that fit."""
    if size is not None:
        return Tiling(shape, size if size < CHUNK else size - size % CHUNK)
    sizes = list(_TILE_SIZES)
    if shape[0] * shape[1] <= _MOST_CELLS_IN_ONE_TILE and max(shape) <= 8 * sizes[0]:
        sizes.insert(0, 8 * sizes[0])
    tilings = [Tiling(shape, size) for size in sizes]
    return next(filter(fits, tilings[:-1]), tilings[-1])


@dataclass(frozen=True)
class StoreShelf:
    """A stage's store, as a `Shelf`."""

    store: ResultStore

    def read(self, name: str, rows: slice, cols: slice) -> HostArray:
        return self.store.read(name, (rows, cols))

    def write(self, name: str, tile: Tile, values: Array) -> None:
        self.store.write(name, (tile.rows, tile.cols), values)

    def load(self, name: object, *keys: str) -> Piece:
        return self.store.pieces.load(str(name), lambda key: not keys or key in keys)

    def save(self, name: object, piece: Piece) -> None:
        self.store.pieces.save(str(name), piece)


@dataclass(frozen=True)
class _SharedShelf(StoreShelf):
    """For the threads of one task, whose store takes one write at a time."""

    lock: threading.Lock = field(default_factory=threading.Lock)

    def write(self, name: str, tile: Tile, values: Array) -> None:
        with self.lock:
            super().write(name, tile, values)


class TileJob(MapJob):
    """Steps that each make a tile of some rasters. A worker's threads take one each."""

    item = "tiles"

    def __init__(self, source: Source, tiling: Tiling, numbers: Sequence[int]) -> None:
        self.source, self._tiling, self._numbers = source, tiling, numbers
        self.n_steps = len(numbers)

    def parameters(self) -> dict[str, Any]:
        """The workflow's parameters decide the rest."""
        return {"tile_size": self._tiling.size}

    def cpu_seconds(self) -> float:
        return self.n_steps * self._tiling.most_places(0) * _CPU_SECONDS_PER_CELL

    def batch_steps(self, parts: range, backend: Backend) -> int:
        return 1 if backend == "gpu" else min(_MOST_TILES_AT_ONCE, max(1, self.n_steps // 4))

    def units_behind(self, output: Output, chunk: Region) -> Share:
        if output.dims[-2:] != ("y", "x") or self.n_steps != len(self._tiling):
            return super().units_behind(output, chunk)
        corner = np.array(chunk[-2].start * self._tiling.shape[1] + chunk[-1].start)
        number = int(self._tiling.owners(corner))
        return Share(range(1), range(number, number + 1))

    def steps_behind(self, piece: str) -> range:
        return (
            super().steps_behind(piece)
            if self.n_steps == len(self._tiling)
            else range(self.n_steps)
        )

    def _at_once(self, setting: Setting) -> int:
        return min(setting.threads, setting.batch_steps)

    def _for_each(
        self, do: Callable[[int, StoreShelf], None], context: Context
    ) -> Callable[[range, Any], None]:
        out = _SharedShelf(context.result)
        threads = ThreadPoolExecutor(self._at_once(context), thread_name_prefix="gpuflow-tiles")
        context.resources.enter_context(threads)

        def run(steps: range, batch: None) -> None:
            # A lone tile stays in this thread, which is the one that has the GPU.
            each = map if len(steps) == 1 or context.threads == 1 else threads.map
            list(each(lambda step: do(self._numbers[step], out), steps))

        return run

    def _raster(self, name: str, grid: Grid, dtype: str, **attrs: Any) -> Output:
        side = min(CHUNK, self._tiling.size)
        chunks = tuple(min(side, length) for length in grid.shape)
        raster = raster_output(name, grid, dtype, **attrs)
        is_flat = name == "fill_depth" or np.dtype(dtype).kind != "f"
        return replace(raster, chunks=chunks, shuffled=not is_flat)


class PassJob(TileJob):
    """One pass. It reads earlier stages, and the workflow watches the inputs."""

    def __init__(self, board: "StageBoard", work: Pass) -> None:
        super().__init__(board.source, work.tiling, work.steps())
        self.name, self.uses_gpu, self._work = work.name, work.gpu_bytes() > 0, work
        self._outputs = [
            self._raster(name, board.grid, dtype, **board.kept.get(name, {}))
            for name, dtype in work.rasters().items()
        ]

    def __getstate__(self) -> dict[str, Any]:
        # A DEM given as an array must not travel with each stage.
        return vars(self) | {"source": None}

    def outputs(self) -> Sequence[Output]:
        return self._outputs

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        return ()

    def memory(self, parts: range, setting: Setting) -> Memory:
        host = {"tiles" if self._work.host_bytes_per_cell else self.name: self._work.host_bytes()}
        host = {purpose: size * self._at_once(setting) for purpose, size in host.items()}
        return Memory(host, {"a tile": self._work.gpu_bytes()} if setting.backend == "gpu" else {})

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        engine = engine_for(context.backend)
        return self._for_each(lambda step, out: self._work(step, out, engine), context)


@dataclass(frozen=True)
class StageBoard:
    """Runs passes as stages.

    Attributes
    ----------
    kept
        The attributes of each raster that belongs in the result. A pass that writes one of those
        puts all its rasters there.
    """

    stages: Stages | None
    source: Source
    grid: Grid
    kept: Mapping[str, Mapping[str, Any]]

    def job(self, work: Pass) -> Job:
        """The stage for a pass. Planning needs no `stages`."""
        return PassJob(self, work)

    def run(self, work: Pass) -> StoreShelf:
        assert self.stages is not None
        is_kept = not self.kept.keys().isdisjoint(work.rasters())
        return StoreShelf((self.stages.compute if is_kept else self.stages.scratch)(self.job(work)))
