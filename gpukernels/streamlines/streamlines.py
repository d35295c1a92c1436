"""`trace`: everything about one set of seeds, in one call."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gpukernels._checks import positive_number, whole_number
from gpukernels.device import Device, select_backend
from gpukernels.device.arrays import Array, to_host
from gpukernels.streamlines.checks import as_seeds
from gpukernels.streamlines.field import FlowField
from gpukernels.streamlines.lines import Lines
from gpukernels.streamlines.paths import Paths
from gpukernels.streamlines.seeds import choose, grid_seeds
from gpukernels.streamlines.settings import Direction, TraceSettings
from gpukernels.streamlines.tracer import Progress, Tracer


@dataclass(frozen=True, eq=False)
class Streamlines(Lines):
    """What `trace` returns: `Lines`, and what they add up to.

    Attributes
    ----------
    sca
        ``(rows, cols)`` float32 in map units: specific catchment area, which is `area_per_seed`
        x the length of line in a cell / the cell's area. NaN outside.
    mean_length
        The distance from the seed, averaged over that length. NaN where no line passed.
    area_per_seed
        In square map units.
    paths
        The lines kept in full.
    """

    sca: Array | None
    mean_length: Array | None
    area_per_seed: float
    paths: Paths


def trace(
    field: FlowField,
    seeds: Any = None,
    direction: Direction = "down",
    max_length: float | None = None,
    *,
    step: float = 0.5,
    stop_mask: Any = None,
    jitter: float = 0.0,
    rng_seed: int = 1,
    n_paths: int | Literal["all"] = 0,
    sums: bool = True,
    area_per_seed: float | None = None,
    tile_size: int | None = None,
    progress: Progress | None = None,
    device: Device = "auto",
    threads: int | None = None,
    gpu_memory_share: float = 0.25,
) -> Streamlines:
    """Trace a line from each seed, by Heun's method with a fixed step.

    On a valley's floor, where it turns sharply, or if it is no lower after three pixels, a line
    takes shortcuts along the path of steepest neighbours. So none zigzags, and every line on a DEM
    ends. A last step is cut where it
    would leave the data, enter `stop_mask` or pass `max_length`. Both back ends give the same bits.

    Parameters
    ----------
    field
        From `FlowField.from_dem` or `FlowField.from_vectors`.
    seeds
        ``(n, 2)``: column and row, with pixel centres at whole numbers. By default, the centre
        of every valid cell; `grid_seeds` makes denser ones. CuPy seeds give CuPy results.
    direction
        ``"down"`` or ``"up"``.
    max_length
        In map units. Required on a field of vectors.
    step
        In pixels, from 0.001 to 0.5.
    stop_mask
        ``(rows, cols)``. Lines end as they enter a true cell, or at once if seeded in one.
    jitter
        Adds ``jitter * uniform(-0.5, 0.5)`` to each component of each sample of the field.
    rng_seed
        Decides the jitter, with a seed's index and the step, and which paths are kept.
    n_paths
        How many lines to keep in full, or ``"all"``.
    sums
        False leaves out `sca` and `mean_length`.
    area_per_seed
        The area that a seed drains, in a cell of the field's `pixel_size`; in smaller cells it
        drains as much less. By default the seeds share the valid cells equally.
    progress
        Called every so often with the number of lines that have ended since. It may raise.
    tile_size, device, threads, gpu_memory_share
        As for `Tracer`.

    Returns
    -------
    Streamlines
        Each line's length, steps, end and status, and the rasters that the lines add up to.

    Examples
    --------
    >>> slope = np.tile(-np.arange(10.0), (4, 1))
    >>> lines = trace(FlowField.from_dem(slope, pixel_size=2.0), [[3, 1]])
    >>> lines.length, lines.steps, lines.end
    (array([13.]), array([13], dtype=uint32), array([[9.5, 1. ]]))
    """
    if not isinstance(field, FlowField):
        raise TypeError(f"field must be a FlowField, not {type(field).__name__}; see from_dem.")
    settings, inside = TraceSettings(direction, max_length, step, jitter, rng_seed), field.inside
    seeds = grid_seeds(inside) if seeds is None else as_seeds(seeds)
    count = len(seeds) if n_paths == "all" else whole_number("n_paths", n_paths, 0)
    if area_per_seed is None:
        area_per_seed = np.count_nonzero(inside) / max(1, len(seeds)) * np.prod(field.pixel_size)
    area = positive_number("area_per_seed", area_per_seed)
    with Tracer(
        field if stop_mask is None else field.with_stop_mask(stop_mask),
        settings,
        sums=bool(sums),
        tile_size=tile_size,
        device=select_backend(device, seeds),
        threads=threads,
        gpu_memory_share=gpu_memory_share,
    ) as tracer:
        lines = tracer.trace(seeds, progress=progress)
        sca, mean_length = tracer.rasters(area) if sums else (None, None)
        kept = choose(len(seeds), count, rng_seed)
        if len(kept):
            paths = tracer.paths(to_host(seeds)[kept], kept, to_host(lines.steps)[kept])
        else:
            paths = Paths(kept, np.empty((0, 2)), np.zeros(1, np.int64), np.empty((0, 2), np.int8))
    length, steps, end, status = lines.columns()
    return Streamlines(length, steps, end, status, sca, mean_length, area, paths)
