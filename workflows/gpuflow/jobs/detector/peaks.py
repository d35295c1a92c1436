"""A peak in every pixel's histogram, and from it gain, noise and bad pixels."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.description import Description, PixelSize
from gpuflow.io.lazy_files import files_behind
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import open_frames
from gpuflow.io.readers.zarr_store import open_zarr
from gpuflow.io.result import ResultStore, as_dataset, naming_damage, open_result
from gpuflow.io.source import Source
from gpuflow.jobs._digest import digest
from gpuflow.jobs.detector.fitting import FitJob
from gpuflow.jobs.detector.maps import (
    PIXELS,
    MapLike,
    MapReader,
    require_room_for_maps,
    standard_error,
)
from gpuflow.runtime import Output, Plan, RunOptions, Stages, Workflow, run
from gpukernels.histogram import Axis, FitStatus
from gpukernels.histogram.bad_pixels import BadPixel as BadPixel
from gpukernels.histogram.bad_pixels import Limits, find_bad_pixels
from gpukernels.histogram.peaks import Model

if TYPE_CHECKING:
    import xarray as xr

SILICON_PAIR_ENERGY = 0.00362

_OF_HISTOGRAM = (
    "underflow",
    "overflow",
    "dark_noise",
    "pedestal_error",
    "applied_pedestal",
    "applied_gain",
)
# In bins wider than this, one whole number more or less makes little difference.
_WIDEST_UNEVEN_BIN = 10

Maps = dict[str, NDArray[np.float64]]


def fit_peaks(
    source: "xr.Dataset | PathLike",
    out: PathLike,
    *,
    window: tuple[float, float] | None = None,
    model: Model = "charge-sharing",
    energy: float | None = None,
    pedestal: "MapLike | None" = None,
    noise: "MapLike | None" = None,
    pair_energy: float = SILICON_PAIR_ENERGY,
    dead_below: float = 0.1,
    hot_above: float = 3.0,
    noisy_above: float = 2.0,
    **options: Unpack[RunOptions],
) -> "xr.Dataset | Plan":
    """Fit a photon peak in each pixel's histogram, and derive gain, noise and bad pixels.

    The counts are read a tile at a time, so they may be larger than memory.

    Parameters
    ----------
    source
        A result of `pixel_histogram`, or its path.
    out
        Where the result goes.
    window, model
        See `gpukernels.histogram.fit_peaks`. The window is on the histogram's own axis.
    energy
        The line's energy in keV, such as 8.048 for Cu K-alpha. It is needed for the gain.
    pedestal, noise
        Maps, as for `pixel_histogram`, where the histogram was made without them. A pedestal
        is never subtracted twice.
    pair_energy
        The energy of an electron-hole pair in keV. The default is silicon's.
    dead_below, hot_above
        Limits on a pixel's rate of hits, as multiples of the median of the 5 x 5 pixels around it.
    noisy_above
        A limit on the dark noise, or without one on ``sigma``, as a multiple of the median.
    options
        See `RunOptions`.

    Returns
    -------
    xarray.Dataset
        Maps (row, col): the fields of `gpukernels.histogram.PeakFit`, such as ``mu``, ``sigma``
        and ``status``, and ``bad_pixels`` (`BadPixel` flags). With `energy`, ``gain`` and
        ``gain_error`` in ADU/keV, and ``noise_electrons`` if the dark noise is known. With
        ``dry_run=True``, the `Plan`.
    """
    if energy is not None:
        _require_energy("energy", energy)
    _require_energy("pair_energy", pair_energy)
    with as_input_errors():
        limits = Limits(dead_below, hot_above, noisy_above)
    histogram = as_dataset(source)
    axis = _axis_of(histogram)
    maps, sources = _read_maps(histogram, pedestal, noise)
    if "applied_pedestal" in maps:
        maps.pop("pedestal", None)
    elif energy is not None and "pedestal" not in maps:
        raise InputError(
            "No pedestal was subtracted in this histogram, and the gain needs one; "
            "give --pedestal, which may be 0."
        )
    unit = histogram["bin"].attrs.get("units", "ADU")
    maps["bin_offset"], doubts = _bin_offsets(histogram, axis, maps)
    with as_input_errors():
        job = FitJob(_counts_of(histogram), axis, window, model, unit, maps)
    pixels = {dim: histogram[dim].to_numpy() for dim in PIXELS}
    energies = None if energy is None else (float(energy), float(pair_energy))
    workflow = FitPeaksWorkflow(job, pixels, maps, sources, energies, limits, doubts)
    workflow.other_files = files_behind(histogram, pedestal, noise)
    return run(workflow, out, **options)


class FitPeaksWorkflow(Workflow):
    """Workers fit the counts. What follows needs only maps, and is done in the client."""

    name = "fit-peaks"

    def __init__(
        self,
        job: FitJob,
        pixels: Mapping[str, NDArray[Any]],
        maps: Maps,
        sources: Mapping[str, Source],
        energies: tuple[float, float] | None,
        limits: Limits,
        doubts: Sequence[str],
    ) -> None:
        self.source = job.source
        self._job, self._pixels, self._maps, self._sources = job, pixels, maps, sources
        self._energies, self._limits, self._doubts = energies, limits, doubts

    def parameters(self) -> dict[str, Any]:
        energy, pair_energy = self._energies or (None, None)
        arrays = {**self._maps, **self._pixels}
        return {
            **self._job.parameters(),
            "energy": energy,
            "pair_energy": pair_energy,
            **vars(self._limits),
            "maps": digest(np.array([f"{k} {digest(v)}" for k, v in sorted(arrays.items())])),
        }

    def other_sources(self) -> Mapping[str, Source]:
        return self._sources

    def conduct(self, stages: Stages) -> None:
        for doubt in self._doubts:
            stages.warn(doubt)
        result = stages.compute(self._job)
        status = result.read("status")
        noise = self._maps["dark_noise"] if "dark_noise" in self._maps else result.read("sigma")
        hits, n_samples = (result.read(name).astype(np.float64) for name in ("hits", "n_samples"))
        bad = find_bad_pixels(hits, n_samples, noise, status != 0, self._limits)
        flags = {
            "flag_masks": [int(flag) for flag in BadPixel],
            "flag_meanings": " ".join(str(flag.name).lower() for flag in BadPixel),
        }
        calibrated = self._calibrated(result)
        stages.store(
            Output.of("bad_pixels", PIXELS, bad, long_name="what is wrong with it", **flags),
            *calibrated,
            *(Output.coordinate(dim, at, units="pixel") for dim, at in self._pixels.items()),
        )

        good = bad == 0
        maps = {"mu": result.read("mu")} | {o.name: np.asarray(o.values) for o in calibrated}
        stages.summarise(
            good_pixels=int(good.sum()),
            **{f"{flag.name}_pixels".lower(): int((bad & flag != 0).sum()) for flag in BadPixel},
            **{f"median_{name}": float(np.median(maps[name][good])) for name in maps if good.any()},
        )
        failures = status[(status != 0) & (n_samples > 0)]
        if 2 * len(failures) > np.count_nonzero(n_samples):
            commonest = FitStatus(int(np.bincount(failures).argmax())).name.lower()
            stages.warn(
                f"The fit failed in {len(failures):,} of {status.size:,} pixels, mostly with "
                f"'{commonest}'; plot the histogram and check the window."
            )
        if self._energies and "dark_noise" not in self._maps:
            stages.warn(
                "There is no noise in electrons without the dark noise; give --noise, or a "
                "result of 'gpuflow pedestal' as --pedestal."
            )

    def _calibrated(self, result: ResultStore) -> list[Output]:
        if self._energies is None:
            return []
        (energy, pair_energy), maps = self._energies, self._maps
        to_adu = maps.get("applied_gain", 1.0)
        with np.errstate(divide="ignore", invalid="ignore"):
            gain = (result.read("mu") * to_adu - maps.get("pedestal", 0.0)) / energy
            error = np.hypot(result.read("mu_error") * to_adu, maps.get("pedestal_error", 0.0))
            described = {
                "gain": (gain, "gain", "ADU/keV"),
                "gain_error": (error / energy, "standard error of the gain", "ADU/keV"),
            }
            if "dark_noise" in maps:
                electrons = maps["dark_noise"] / np.abs(gain) / pair_energy
                described["noise_electrons"] = (electrons, "equivalent noise charge", "electron")
        return [
            Output.of(name, PIXELS, values, long_name=text, units=units)
            for name, (values, text, units) in described.items()
        ]


def _require_energy(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"{name} must be a positive number of keV, not {value!r}.")


def _axis_of(histogram: "xr.Dataset") -> Axis:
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


def _bin_offsets(
    histogram: "xr.Dataset", axis: Axis, maps: Maps
) -> tuple[NDArray[np.float64], list[str]]:
    """How far the values in each pixel's bins lie above the bins' centres, and any warning.

    Whole numbers less a pedestal sit at the same place in every bin of a whole width. Taking
    them to be at its centre would move the peak by up to half an ADU, differently in each pixel.
    """
    none = np.zeros_like(maps["overflow"])
    if histogram["counts"].attrs.get("sample_step") != 1:
        return none, []
    width = (axis.xmax - axis.xmin) / axis.n_bins
    if abs(width - round(width)) * axis.n_bins < 1e-6:
        lowest = axis.xmin + maps.get("applied_pedestal", none)
        return np.nan_to_num(np.ceil(lowest) - lowest - 0.5), []
    uneven = (
        f"Bins {width:.4g} ADU wide hold uneven shares of whole-numbered samples, which distorts "
        "the peaks; histogram again with bins a whole number of ADU wide."
    )
    return none, [uneven] if width < _WIDEST_UNEVEN_BIN else []


def _counts_of(histogram: "xr.Dataset") -> Source:
    """The stored counts, unless the user has cut or changed them since they were opened."""
    counts, location = histogram["counts"].data, histogram.encoding.get("source")
    if location and hasattr(counts, "dask") and ResultStore(location).attributes():
        stored = open_result(location)
        if "counts" in stored and counts.name == stored["counts"].data.name:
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


def _read_maps(
    histogram: "xr.Dataset", pedestal: "MapLike | None", noise: "MapLike | None"
) -> tuple[Maps, Mapping[str, Source]]:
    """Stage 0's maps: those that the histogram carries, and over them those of the options."""
    require_room_for_maps(*histogram["counts"].shape[:2])
    with naming_damage(histogram):
        maps = {k: np.array(histogram[k], np.float64) for k in _OF_HISTOGRAM if k in histogram}
    rows, cols = (histogram[dim].to_numpy() for dim in PIXELS)
    whole = histogram.attrs.get("input", {}).get("shape", (0, rows.max() + 1, cols.max() + 1))
    reader = MapReader(rows, cols, tuple(whole[1:]))
    darks = reader.result("pedestal", pedestal)
    if darks is not None and {"noise", "n_samples"} <= set(darks):
        maps["dark_noise"] = reader.from_result("pedestal", darks, "noise")[0]
        n_samples = reader.from_result("pedestal", darks, "n_samples")[0]
        maps.setdefault("pedestal_error", standard_error(maps["dark_noise"], n_samples))
    if (planes := reader.read("pedestal", pedestal)) is not None:
        maps["pedestal"] = planes[0]
    if (planes := reader.read("noise", noise)) is not None:
        maps["dark_noise"] = planes[0]
    return maps, reader.sources
