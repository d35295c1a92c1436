"""The ``hillslopes`` workflow: channels, ridges, and the length of the slope between them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np

from gpuflow.errors import as_input_errors
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.jobs._closing import status_line
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.terrain.conditioning import Conditioning
from gpuflow.jobs.terrain.elevation import Preparation
from gpuflow.jobs.terrain.inputs import open_dem, open_mask
from gpuflow.jobs.terrain.seeds import Cells, SeedsJob
from gpuflow.jobs.terrain.terrain import (
    SPREADING_BYTES_PER_CELL,
    BandJob,
    Stops,
    Terrain,
    raster_output,
    spans,
)
from gpuflow.jobs.terrain.tiled import conduct_tracing
from gpuflow.jobs.terrain.tracing import Tracing
from gpuflow.jobs.terrain.workflow import Division, TracingWorkflow
from gpuflow.runtime import (
    Job,
    Output,
    Plan,
    ResultStore,
    Stages,
    flag_attributes,
    run,
)
from gpuflow.runtime.api.foresight import foresee
from gpukernels._checks import positive_number
from gpukernels.drainage.gaps import DEFAULT_MAX_VOID, GapRules
from gpukernels.streamlines import Direction, LineStatus, TraceSettings
from gpukernels.streamlines.channels import channel_ends

if TYPE_CHECKING:
    import xarray as xr

_NO_STOPS: dict[Direction, Stops] = {"down": (), "up": ()}
_STOPS: dict[Direction, Stops] = {"down": ("channel", "lake"), "up": ("ridge", "lake")}
# Bands of sca, the heights and masks, with their copies in the codecs.
_MASKING_BYTES_PER_CELL = 32
# The other three spread bands, the reasons for a status, and the length.
_JOINING_BYTES_PER_CELL = 24


class HillslopeStatus(IntEnum):
    """What a cell's hillslope length is. Without a channel or a divide, it is a lower bound."""

    COMPLETE = 0
    CHANNEL = 1
    NO_CHANNEL = 2
    NO_DIVIDE = 3
    OUTSIDE = 4
    LAKE = 5


def measure_hillslopes(
    source: SourceLike,
    out: PathLike,
    *,
    threshold: float,
    ridge_threshold: float | None = None,
    fill: bool = True,
    step: float = 0.5,
    max_length: float | None = None,
    density: int = 1,
    jitter: float = 0.0,
    rng_seed: int = 1,
    max_void: int = DEFAULT_MAX_VOID,
    sea_level: float | Literal["none"] | None = 0.0,
    mask: SourceLike | None = None,
    transform: Sequence[float] | None = None,
    pixel_size: float | Sequence[float] | None = None,
    crs: Any = None,
    nodata: float | None = None,
    seed_chunk: int | None = None,
    tile_size: int | None = None,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Map channels, then measure the hillslope through every cell from divide to channel.

    Channels begin where downslope lines gather, and run on to the outside. Ridges are where
    upslope lines gather. A cell's hillslope runs from it down to the first channel or lake, and up
    to the first ridge or a peak.

    Parameters
    ----------
    threshold
        Cells whose downslope ``sca`` is at least this are channel. It is a length, in the units
        of `max_length`.
    ridge_threshold
        The same for upslope ``sca`` and ridges. By default, `threshold`.
    density
        Of the seeds behind ``sca``. Lengths are measured from each cell's centre.
    max_length
        Of a slope's two lines. It also bounds the cost of ``sca``, which a sample of lines that go
        on then estimates: a random half go on and count double, and so again at each doubling.
    source, out, fill, step, jitter, rng_seed, max_void, sea_level, mask, transform, pixel_size, \
crs, nodata, seed_chunk, tile_size, options
        As for `trace_streamlines`.

    Returns
    -------
    xarray.Dataset
        ``channel``, ``ridge``, ``lake``, ``hillslope_length``, ``distance_to_channel``,
        ``distance_to_divide``, ``status`` and ``elevation`` (y, x), and ``sca`` (direction, y, x).
        With ``dry_run=True``, the `Plan`.
    """
    source, running = opened(source, options)
    with as_input_errors():
        how = TraceSettings("down", max_length, step, jitter, rng_seed)
        division = Division.checked(density, seed_chunk, tile_size)
        rules = GapRules.checked(max_void, sea_level)
        threshold = positive_number("threshold", threshold)
        ridges = threshold if ridge_threshold is None else ridge_threshold
        thresholds = threshold, positive_number("ridge_threshold", ridges)
    dem = open_dem(source, transform=transform, pixel_size=pixel_size, crs=crs, nodata=nodata)
    basin = None if mask is None else open_mask(mask, dem, "mask")
    conditioning = Conditioning(dem, basin, rules)
    preparation = Preparation(conditioning, None, fill, division.tile_size, with_lakes=True)
    return run(HillslopesWorkflow(preparation, how, division, thresholds), out, **running)


class HillslopesWorkflow(TracingWorkflow):
    """Trace for the sums, carry the channels on, and trace again as far as the masks."""

    name = "hillslopes"

    def __init__(
        self,
        preparation: Preparation,
        how: TraceSettings,
        division: Division,
        thresholds: tuple[float, float],
    ) -> None:
        super().__init__(preparation, how, division)
        self._thresholds = thresholds

    def parameters(self) -> dict[str, Any]:
        channels, ridges = self._thresholds
        return {"threshold": channels, "ridge_threshold": ridges} | super().parameters()

    def outline(self, fits: Callable[[Job], bool]) -> Sequence[Job]:
        """As if every cell were valid."""
        measure = partial(self._measure, self._preparation.foreseen())
        return [*self._preparation.outline(fits), *foresee(measure, fits)]

    def conduct(self, stages: Stages) -> None:
        self._measure(self._preparation.conduct(stages), stages)

    def _measure(self, terrain: Terrain, stages: Stages) -> None:
        chunk = self._division.seed_chunk
        seeding = SeedsJob(terrain, self._how, chunk, self._division.density)
        seeds = seeding.stored_in(stages.scratch(seeding))
        thinned = replace(self._how, thin=self._how.max_length is not None)
        tracing = self._tracing(terrain, seeds, _NO_STOPS, stages.fits, how=thinned)
        lines, rasters = conduct_tracing(tracing, stages.scratch)
        self._warn_of_dead_ends(stages, terrain, lines)
        carried = self._carry_channels_on(terrain, rasters, stages)
        terrain.release()
        stages.compute(MasksJob(tracing, rasters, carried, self._thresholds))

        if not seeding.one_per_cell:
            seeding = SeedsJob(terrain, self._how, chunk)
            seeds = seeding.stored_in(stages.scratch(seeding))
        tracing = self._tracing(terrain, seeds, _STOPS, stages.fits, sums=False)
        lines, _ = conduct_tracing(tracing, stages.scratch)
        terrain.release()
        lengths = stages.compute(LengthsJob(terrain, lines))
        self._summarise(terrain, lengths, stages)

    def _carry_channels_on(
        self, terrain: Terrain, rasters: ResultStore, stages: Stages
    ) -> ResultStore | None:
        """The ``sca`` of uncut lines from where channels end, if there are any."""
        ends = stages.scratch(ChannelEndsJob(terrain, rasters, self._thresholds[0]))
        bands = [ends.pieces.load(str(band.start)) for band in spans(terrain.grid.shape[0])]
        before = np.concatenate([[0], *(band["counts"] for band in bands)]).cumsum()
        if not before[-1]:
            stages.warn(f"No cell has an sca of {self._thresholds[0]:g}; lower the threshold.")
            return None
        uncut = replace(self._how, max_length=None)
        seeding = SeedsJob(terrain, uncut, self._division.seed_chunk, cells=Cells(ends, before))
        seeds = seeding.stored_in(stages.scratch(seeding))
        tracing = self._tracing(terrain, seeds, {"down": ()}, stages.fits, how=uncut)
        return conduct_tracing(tracing, stages.scratch)[1]

    def _summarise(self, terrain: Terrain, lengths: ResultStore, stages: Stages) -> None:
        bands = [lengths.pieces.load(str(band.start)) for band in spans(terrain.grid.shape[0])]
        counts = np.sum([band["counts"] for band in bands], axis=0)
        cells = {status.name.lower(): int(counts[status]) for status in HillslopeStatus}
        stages.summarise(cells=cells)
        stages.say(status_line("Cells", cells))
        if cells["complete"]:
            least, total, most = np.array([band["lengths"] for band in bands]).T
            mean = total.sum() / cells["complete"]
            stages.summarise(hillslope_length={"min": least.min(), "mean": mean, "max": most.max()})


class ChannelEndsJob(BandJob):
    """Marks the ``cells`` that reach the threshold and have no lower neighbour that does."""

    name = "channel ends"
    bytes_per_cell = _MASKING_BYTES_PER_CELL

    def __init__(self, terrain: Terrain, rasters: ResultStore, threshold: float) -> None:
        super().__init__(terrain)
        self._rasters, self._threshold = rasters, threshold

    def outputs(self) -> Sequence[Output]:
        return [raster_output("cells", self.terrain.grid, bool)]

    def fill_band(self, rows: slice, result: ResultStore) -> None:
        around = slice(max(0, rows.start - 1), min(self.terrain.grid.shape[0], rows.stop + 1))
        is_channel = self._rasters.read("sca", (slice(0, 1), around))[0] >= self._threshold
        ends = channel_ends(is_channel, self.terrain.store.read("elevation", (around,)))
        ends = ends[rows.start - around.start : rows.stop - around.start]
        result.write("cells", (rows,), ends)
        result.pieces.save(str(rows.start), {"counts": np.count_nonzero(ends, axis=1)})


class MasksJob(BandJob):
    """Keeps ``sca``, and marks where it reaches the thresholds or a channel was `carried` on."""

    name = "channels"
    bytes_per_cell = _MASKING_BYTES_PER_CELL

    def __init__(
        self,
        tracing: Tracing,
        rasters: ResultStore,
        carried: ResultStore | None,
        thresholds: tuple[float, float],
    ) -> None:
        super().__init__(tracing.terrain)
        self._sca, self._rasters = tracing.raster_outputs()[0], rasters
        self._carried, self._thresholds = carried, thresholds

    def outputs(self) -> Sequence[Output]:
        grid, (channels, ridges) = self.terrain.grid, self._thresholds
        return [
            Output.coordinate("direction", np.array(list(_STOPS))),
            self._sca,
            raster_output(
                "channel", grid, bool, long_name=f"downslope sca >= {channels:g}, and on from there"
            ),
            raster_output("ridge", grid, bool, long_name=f"upslope sca >= {ridges:g}"),
        ]

    def fill_band(self, rows: slice, result: ResultStore) -> None:
        sca = self._rasters.read("sca", (slice(0, 2), rows))
        result.write("sca", (slice(0, 2), rows), sca)
        channel, ridge = (way >= least for way, least in zip(sca, self._thresholds, strict=True))
        if self._carried is not None:
            channel |= self._carried.read("sca", (slice(0, 1), rows))[0] > 0
        result.write("channel", (rows,), channel)
        result.write("ridge", (rows,), ridge & ~result.read("lake", (rows,)))


class LengthsJob(BandJob):
    """Joins each cell's two lines. Each band leaves its statistics as a piece."""

    name = "hillslope length"
    bytes_per_cell = SPREADING_BYTES_PER_CELL + _JOINING_BYTES_PER_CELL

    def __init__(self, terrain: Terrain, lines: ResultStore) -> None:
        super().__init__(terrain)
        self._lines = lines

    def outputs(self) -> Sequence[Output]:
        grid = self.terrain.grid
        described = {
            "hillslope_length": "length of the flow line through the cell, from divide to channel",
            "distance_to_channel": "length of the line down to a channel or lake",
            "distance_to_divide": "length of the line up to a ridge or peak",
        }
        return [
            *(
                raster_output(name, grid, "float32", long_name=text, units=self.terrain.units)
                for name, text in described.items()
            ),
            raster_output("status", grid, "uint8", **flag_attributes(HillslopeStatus)),
        ]

    def fill_band(self, rows: slice, result: ResultStore) -> None:
        down, up = (self.spread(self._lines, "length", part, rows) for part in range(2))
        down_end, up_end = (self.spread(self._lines, "status", part, rows) for part in range(2))
        at_divide = (up_end == LineStatus.STOP_MASK) | (up_end == LineStatus.PEAK)
        reasons = {
            HillslopeStatus.OUTSIDE: np.isnan(down),
            HillslopeStatus.LAKE: result.read("lake", (rows,)),
            HillslopeStatus.CHANNEL: result.read("channel", (rows,)),
            HillslopeStatus.NO_CHANNEL: down_end != LineStatus.STOP_MASK,
            HillslopeStatus.NO_DIVIDE: ~at_divide,
        }
        status = np.select(list(reasons.values()), np.array(list(reasons), np.uint8), np.uint8(0))
        is_water = (status == HillslopeStatus.CHANNEL) | (status == HillslopeStatus.LAKE)
        length = np.where(is_water, np.float32(np.nan), down + up)
        result.write("hillslope_length", (rows,), length)
        result.write("distance_to_channel", (rows,), down)
        result.write("distance_to_divide", (rows,), up)
        result.write("status", (rows,), status)

        complete = length[status == HillslopeStatus.COMPLETE]
        lengths = complete.min(initial=np.inf), complete.sum(dtype=float), complete.max(initial=0)
        counts = np.bincount(status.ravel(), minlength=len(HillslopeStatus))
        result.pieces.save(str(rows.start), {"counts": counts, "lengths": np.array(lengths)})
