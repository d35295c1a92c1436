"""The ``streamlines`` workflow."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.io.source import Source
from gpuflow.jobs._closing import status_line
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.terrain.conditioning import Conditioning
from gpuflow.jobs.terrain.elevation import Preparation
from gpuflow.jobs.terrain.inputs import open_dem, open_mask
from gpuflow.jobs.terrain.paths import MOST_PATHS, PathsJob
from gpuflow.jobs.terrain.seeds import SeedsJob, open_seeds
from gpuflow.jobs.terrain.statistics import measures, status_counts
from gpuflow.jobs.terrain.terrain import SPREADING_BYTES_PER_CELL, BandJob, Terrain, raster_output
from gpuflow.jobs.terrain.tiled import conduct_tracing, outline_tracing
from gpuflow.jobs.terrain.tracing import Tracing
from gpuflow.jobs.terrain.workflow import Division, TracingWorkflow
from gpuflow.runtime import PENDING, Job, Output, Plan, ResultStore, Stages, run
from gpukernels._checks import whole_number
from gpukernels.drainage.gaps import DEFAULT_MAX_VOID, GapRules
from gpukernels.streamlines import Direction, TraceSettings

if TYPE_CHECKING:
    import xarray as xr

_DIRECTIONS: dict[str, tuple[Direction, ...]] = {
    "down": ("down",),
    "up": ("up",),
    "both": ("down", "up"),
}
# The longest line is usually within this many times the guess for the mean.
_LONGEST_PER_MEAN = 4


def trace_streamlines(
    source: SourceLike,
    out: PathLike,
    *,
    direction: Literal["down", "up", "both"] = "both",
    fill: bool = True,
    step: float = 0.5,
    max_length: float | None = None,
    density: int = 1,
    seeds: Any = None,
    n_seeds: int | None = None,
    n_paths: int | Literal["all"] = 1000,
    jitter: float = 0.0,
    rng_seed: int = 1,
    max_void: int = DEFAULT_MAX_VOID,
    sea_level: float | Literal["none"] | None = 0.0,
    mask: SourceLike | None = None,
    stop_mask: SourceLike | None = None,
    transform: Sequence[float] | None = None,
    pixel_size: float | Sequence[float] | None = None,
    crs: Any = None,
    nodata: float | None = None,
    seed_chunk: int | None = None,
    tile_size: int | None = None,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Trace flow lines down and up a DEM from every cell, or from seeds of your own.

    Parameters
    ----------
    source
        The DEM: a raster that GDAL reads, a folder or list of tiles, Zarr, or an array.
    out
        Where the result goes.
    direction
        ``"down"``, ``"up"`` or ``"both"``.
    fill
        Fill depressions first, so that every downslope line reaches the outside.
    step
        In pixels, from 0.001 to 0.5.
    max_length
        Like all lengths: in map units, or in metres on the ground if the DEM is in degrees or
        its projection distorts, as Web Mercator does.
    density
        ``density x density`` seeds in each valid cell.
    seeds
        In place of those: ``(n, 2)`` map x and y, as an array or in Zarr or npy; or a CSV file
        with columns x and y, or col and row.
    n_seeds
        Trace only this many of the seeds, chosen at random.
    n_paths
        How many lines to keep in full, chosen at random, or ``"all"``.
    jitter
        Adds ``jitter * uniform(-0.5, 0.5)`` to each component of each sample of the field.
    rng_seed
        Decides all that is random.
    max_void, sea_level
        As for `measure_drainage`. Without `fill`, lines end at every void.
    mask, stop_mask
        Rasters on the DEM's grid. Cells where `mask` is zero are outside, and lines end as they
        enter a cell where `stop_mask` is not.
    transform, pixel_size, crs, nodata
        In place of what the DEM says about itself. `transform` is a rasterio ``Affine``. With
        `pixel_size`, one number or ``(dx, dy)``, the first cell's centre is at 0, 0.
    seed_chunk, tile_size
        Seeds per work unit, and the longest side of the part of the DEM that a worker holds.
        Both are chosen for you, and change no bit of the result.
    options
        See `RunOptions`, and `open_frames` for ``channel`` and headerless binary.

    Returns
    -------
    xarray.Dataset
        ``seeds`` (seed, xy); ``length``, ``steps``, ``end`` and ``status`` (direction, seed);
        ``sca``, ``mean_length`` and, with one seed in each cell, ``flow_length`` (direction, y, x);
        ``elevation``; and the kept lines, which `streamline_paths` decodes. `streamline_summary`
        gives the summary table. With ``dry_run=True``, the `Plan`.
    """
    source, running = opened(source, options)
    if not isinstance(direction, str) or direction not in _DIRECTIONS:
        raise InputError(f"direction must be 'down', 'up' or 'both', not {direction!r}.")
    if seeds is not None and density != 1:
        raise InputError("Give either seeds or a density, not both.")
    with as_input_errors():
        how = TraceSettings("down", max_length, step, jitter, rng_seed)
        division = Division.checked(density, seed_chunk, tile_size)
        rules = GapRules.checked(max_void, sea_level)
        n_seeds = None if n_seeds is None else whole_number("n_seeds", n_seeds)
        kept = None if n_paths == "all" else whole_number("n_paths", n_paths, 0, MOST_PATHS)
    dem = open_dem(source, transform=transform, pixel_size=pixel_size, crs=crs, nodata=nodata)
    basin = None if mask is None else open_mask(mask, dem, "mask")
    stops = None if stop_mask is None else open_mask(stop_mask, dem, "stop mask")
    given = None if seeds is None else open_seeds(seeds, dem.grid)
    preparation = Preparation(Conditioning(dem, basin, rules), stops, fill, division.tile_size)
    workflow = StreamlinesWorkflow(preparation, how, division, direction, given, n_seeds, kept)
    return run(workflow, out, **running)


class StreamlinesWorkflow(TracingWorkflow):
    """Fill, seed, trace, and retrace the lines that are kept."""

    name = "streamlines"

    def __init__(
        self,
        preparation: Preparation,
        how: TraceSettings,
        division: Division,
        direction: str,
        given: Source | None,
        n_seeds: int | None,
        n_paths: int | None,
    ) -> None:
        super().__init__(preparation, how, division)
        self._direction, self._given = direction, given
        self._n_seeds, self._n_paths = n_seeds, n_paths
        stop = ("stop_mask",) if "stop_mask" in preparation.masks else ()
        self._stops = dict.fromkeys(_DIRECTIONS[direction], stop)

    def parameters(self) -> dict[str, Any]:
        n_paths = "all" if self._n_paths is None else self._n_paths
        ours = {"direction": self._direction, "n_seeds": self._n_seeds, "n_paths": n_paths}
        return ours | super().parameters()

    def other_sources(self) -> Mapping[str, Source]:
        masks = super().other_sources()
        return masks if self._given is None else {**masks, "seeds": self._given}

    def outline(self, fits: Callable[[Job], bool]) -> Sequence[Job]:
        """As if every cell were valid."""
        terrain = self._preparation.foreseen()
        seeding = self._seeding(terrain)
        tracing = self._tracing(terrain, seeding.stored_in(PENDING), self._stops, fits)
        jobs = [*self._preparation.outline(fits), seeding, *outline_tracing(tracing)]
        if seeding.one_per_cell:
            jobs.append(FlowLengthJob(tracing, PENDING))
        if kept := self._kept(seeding):
            longest = int(_LONGEST_PER_MEAN * terrain.steps_per_line(self._how))
            jobs.append(PathsJob(tracing, PENDING, min(kept, MOST_PATHS), longest))
        return jobs

    def conduct(self, stages: Stages) -> None:
        terrain = self._preparation.conduct(stages)
        seeding = self._seeding(terrain)
        if (kept := self._kept(seeding)) > MOST_PATHS:
            raise InputError(f"At most {MOST_PATHS:,} lines can be kept; give a smaller n_paths.")
        seeds = seeding.stored_in(stages.compute(seeding))
        tracing = self._tracing(terrain, seeds, self._stops, stages.fits)
        lines, _ = conduct_tracing(tracing, stages.compute)
        longest = self._summarise(stages, tracing, lines)
        if kept:
            PathsJob(tracing, lines, kept, longest).conduct_with(stages)
        terrain.release()
        if seeding.one_per_cell:
            stages.compute(FlowLengthJob(tracing, lines))

    def _seeding(self, terrain: Terrain) -> SeedsJob:
        density, chunk = self._division.density, self._division.seed_chunk
        return SeedsJob(terrain, self._how, chunk, density, self._given, self._n_seeds)

    def _kept(self, seeding: SeedsJob) -> int:
        return seeding.count if self._n_paths is None else min(self._n_paths, seeding.count)

    def _summarise(self, stages: Stages, tracing: Tracing, lines: ResultStore) -> int:
        """Returns the steps of the longest line."""
        pixel = float(tracing.terrain.row_sides.max())
        rows, endings = [], []
        for direction in tracing.directions:
            statistics = lines.pieces.load(direction)
            rows += [{"direction": direction} | row for row in measures(statistics, pixel)]
            endings.append({"direction": direction, **status_counts(statistics)})
            counts = status_counts(statistics)
            stages.say(status_line(f"{counts.pop('lines'):,} lines {direction}", counts))
        stages.summarise(area_per_seed=tracing.area_per_seed, measures=rows, endings=endings)
        if "down" in tracing.directions:
            self._warn_of_dead_ends(stages, tracing.terrain, lines)
        if bad := endings[0]["bad_seed"]:
            stages.warn(
                f"{bad:,} of {tracing.seeds.count:,} seeds are outside the DEM and have no line; "
                "seeds are x and y in the DEM's coordinates."
            )
        return max(int(row["max"] or 0) for row in rows if row["quantity"] == "steps")


class FlowLengthJob(BandJob):
    """Puts the length of each cell's own line on the map."""

    name = "flow length"
    bytes_per_cell = SPREADING_BYTES_PER_CELL

    def __init__(self, tracing: Tracing, lines: ResultStore) -> None:
        super().__init__(tracing.terrain)
        self._lines = lines
        self._n_directions = len(tracing.stops)

    def outputs(self) -> Sequence[Output]:
        grid, units = self.terrain.grid, self.terrain.units
        attrs = {"long_name": "length of the line from the cell's centre", "units": units}
        return [raster_output("flow_length", grid, "float32", self._n_directions, **attrs)]

    def fill_band(self, rows: slice, result: ResultStore) -> None:
        for part in range(self._n_directions):
            band = self.spread(self._lines, "length", part, rows)
            result.write("flow_length", (slice(part, part + 1), rows), band[None])
