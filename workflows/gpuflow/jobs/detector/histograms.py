"""A histogram result as the input of a fit: its axis, its counts and its maps."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.description import Description, PixelSize
from gpuflow.io.readers import open_frames
from gpuflow.io.readers.zarr_store import open_zarr
from gpuflow.io.result import naming_damage
from gpuflow.io.source import Source
from gpuflow.jobs.detector.maps import (
    PIXELS,
    MapLike,
    MapReader,
    require_room_for_maps,
    standard_error,
    unchanged_at,
)
from gpuflow.jobs.detector.spectra import Maps
from gpukernels.histogram import Axis

if TYPE_CHECKING:
    import xarray as xr

_OF_A_RUN = ("dark_noise", "pedestal_error", "applied_pedestal", "applied_gain")


def axis_of(histogram: "xr.Dataset") -> Axis:
    """Refuses what is no whole histogram."""
    needed = {"counts", "bin_edges", "underflow", "overflow"}
    if not needed <= set(getattr(histogram, "variables", ())):
        name = getattr(histogram, "encoding", {}).get("source", f"This {type(histogram).__name__}")
        raise InputError(f"{name} holds no histograms; give a result of 'gpuflow histogram'.")
    counts, edges = histogram["counts"], histogram["bin_edges"].to_numpy()
    if counts.dims != (*PIXELS, "bin") or not counts.size or counts.shape[2] != len(edges) - 1:
        raise InputError(
            "The counts must keep their dimensions (row, col, bin) and all their bins; "
            "choose bins with the window."
        )
    with as_input_errors():
        return Axis(len(edges) - 1, edges[0], edges[-1])


def counts_of(histogram: "xr.Dataset") -> Source:
    """The stored counts, unless the user has cut or changed them since they were opened."""
    if location := unchanged_at(histogram, "counts"):
        return _with_pixel_size(open_zarr(location, "counts", as_stored=True), histogram)
    by_row = histogram["counts"].rename(row="frame", col="row", bin="col")
    return _with_pixel_size(open_frames(by_row.drop_attrs().drop_vars(by_row.coords)), histogram)


def _with_pixel_size(counts: Source, histogram: "xr.Dataset") -> Source:
    """Its frames are rows of pixels, so nothing else of the description holds for it."""
    attrs = histogram["counts"].attrs
    if "pixel_size_unit" in attrs:
        rows, cols = attrs["pixel_size"]
        counts.description = Description(pixel_size=PixelSize(rows, cols, attrs["pixel_size_unit"]))
    return counts


def read_maps(
    histogram: "xr.Dataset", pedestal: "MapLike | None", noise: "MapLike | None", n_runs: int = 1
) -> tuple[Maps, Mapping[str, Source]]:
    """Stage 0's maps: those that the histogram carries, and over them those of the options."""
    require_room_for_maps(*histogram["counts"].shape[:2])
    with naming_damage(histogram):
        names = ("underflow", "overflow", "n_runs", *_OF_A_RUN)
        maps = {k: np.array(histogram[k], np.float64) for k in names if k in histogram}
    # Adding histograms in xarray adds their maps too, but not their coordinates.
    runs = maps.pop("n_runs", n_runs)
    for name in set(_OF_A_RUN) & set(histogram.data_vars):
        maps[name] = maps[name] / runs
    reader = MapReader.for_result(histogram)
    darks = reader.result("pedestal", pedestal)
    if darks is not None and {"noise", "n_samples"} <= set(darks):
        maps["dark_noise"] = reader.from_result("pedestal", darks, "noise")[0]
        n_samples = reader.from_result("pedestal", darks, "n_samples")[0]
        maps.setdefault("pedestal_error", standard_error(maps["dark_noise"], n_samples))
    if (planes := reader.read("pedestal", pedestal)) is not None and "applied_pedestal" not in maps:
        maps["pedestal"] = planes[0]
    if (planes := reader.read("noise", noise)) is not None:
        maps["dark_noise"] = planes[0]
    return maps, reader.sources
