"""The stage of ``fit-peaks`` that reads the counts, a tile at a time."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from math import prod
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.source import Source
from gpuflow.jobs.detector.maps import PIXELS
from gpuflow.jobs.detector.spectra import pixel_facts
from gpuflow.runtime import Context, FrameMap, Memory, Output, Setting, flag_attributes
from gpukernels._needs import Needs
from gpukernels.device.arrays import Array, to_host
from gpukernels.histogram import Axis, FitStatus, PeakFit, fit_peaks
from gpukernels.histogram.peaks import Model, fitting_memory, gpu_batch_size, window_bins
from gpukernels.histogram.spectra import SpectrumFit, Survey, fit_spectra, spectra_memory

AnyModel = Literal["cloud", "charge-sharing", "gaussian"]
Fitted = dict[str, NDArray[Any]]

_STEP_BYTES = 64 << 20
_MAX_STEP_PIXELS = 1 << 16
_MIN_STEPS = 16
_CPU_SECONDS_PER_BIN = 1e-7
# The shifted mu and p0, the sums of counts, and the copies that are made to store them.
_DERIVED_MAPS = 14
_PARAMETERS = {
    "mu": ("peak position", "{}"),
    "sigma": ("peak width", "{}"),
    "amplitude": ("peak height", "count"),
    "sharing": ("height of the charge-sharing step over the peak's", "1"),
    "p0": ("background at zero", "count"),
    "p1": ("fall of the background", "count/{}"),
}
_WITH_A_SURVEY = {
    "zero": ("position of the zero peak", "{}"),
    "zero_error": ("standard error of zero", "{}"),
    "zero_sigma": ("width of the zero peak", "{}"),
    "distance": ("from zero to the photon peak, by the cloud model", "{}"),
    "relative_rate": ("rate of photons over the typical pixel's", "1"),
    "window_low": ("lower edge of the fitted bins", "{}"),
    "window_high": ("upper edge of the fitted bins", "{}"),
}
_TOTALS = ("hits", "n_samples")
_FEWEST_BINS = 8
_FOR_WORKERS = ("underflow", "overflow", "bin_offset", "bin_offset_error")
_FOR_A_SURVEY = ("pedestal", "applied_pedestal", "applied_gain")


class FitJob(FrameMap):
    """The source is the counts, so a "frame" is a row of pixels and a tile a run of columns.

    With a `survey`, it finds and fits both peaks. A model other than "cloud" then fits the photon
    peak again.
    """

    name = "fit"
    item = "rows"

    def __init__(
        self,
        counts: Source,
        axis: Axis,
        window: tuple[float, float] | None,
        model: AnyModel,
        unit: str,
        maps: Mapping[str, NDArray[np.float64]],
        survey: Survey | None,
        is_whole: bool,
    ) -> None:
        self.axis, self.model, self._unit = axis, model, unit
        self.survey, self._is_whole, self._has_window = survey, is_whole, window is not None
        self.bins = window_bins(axis, window, "gaussian" if model == "cloud" else model)
        needed = (*_FOR_WORKERS, *_FOR_A_SURVEY) if survey else _FOR_WORKERS
        self._maps = {name: maps[name] for name in needed if name in maps}
        self._n_bins = self.bins.stop - self.bins.start
        n_rows, n_cols, _ = counts.shape
        rows, cols = min(n_rows, counts.chunks[0]), min(n_cols, counts.chunks[1])
        most_pixels = min(_MAX_STEP_PIXELS, _STEP_BYTES // (axis.n_bins * counts.dtype.itemsize))
        rows *= max(1, min(most_pixels // (rows * cols), n_rows // (rows * _MIN_STEPS)))
        self._chunk = (rows, cols)
        # Float counts would round in another order when a GPU sums them.
        self.takes_gpu_frames = counts.dtype.kind != "f"
        super().__init__(counts, step_frames=rows, tile=(cols, axis.n_bins))

    @property
    def window(self) -> tuple[float, float]:
        """The outer edges of the bins that are fitted."""
        edges = self.axis.edges()
        return float(edges[self.bins.start]), float(edges[self.bins.stop])

    def options(self) -> dict[str, Any]:
        """What the user chose."""
        window = list(self.window) if self._has_window else None
        chosen = {**vars(self.axis), "window": window, "model": self.model}
        return chosen | ({"zero_peak": True} if self.survey else {})

    def parameters(self) -> dict[str, Any]:
        if self.survey is None:
            return self.options()
        # Roughly, so that a run may resume on a machine that rounds otherwise.
        found = (*self.survey.search, *asdict(self.survey.response).values())
        return self.options() | {"survey": [round(float(value), 4) for value in found]}

    def cpu_seconds(self) -> float:
        fitting: float = prod(self.source.shape[:2]) * self._n_bins * _CPU_SECONDS_PER_BIN
        return super().cpu_seconds() + fitting

    def outputs(self) -> list[Output]:
        """A map for each parameter and error, and what the search for bad pixels needs."""
        described: dict[str, dict[str, Any]] = {}
        for name, (text, units) in _PARAMETERS.items():
            unit = {"units": units.format(self._unit)}
            described[name] = {"long_name": text, **unit}
            described[f"{name}_error"] = {"long_name": f"standard error of {name}", **unit}
        along = {"units": self._unit}
        described |= {
            "chi2": {"long_name": "likelihood-ratio chi-squared"},
            "status": {"long_name": "how the fit ended", **flag_attributes(FitStatus)},
            "bin_offset": {"long_name": "where values lie in a bin, from its centre", **along},
            "hits": {"long_name": "samples in or above the window", "units": "count"},
            "n_samples": {"long_name": "valid samples", "units": "count"},
        }
        if self.survey:
            for name, (text, units) in _WITH_A_SURVEY.items():
                described[name] = {"long_name": text, "units": units.format(self._unit)}
        dtypes = {"status": "uint8", "hits": "uint64", "n_samples": "uint64"}
        layout = self.source.shape[:2]
        return [
            Output(name, PIXELS, layout, dtypes.get(name, "float64"), self._chunk, attrs)
            for name, attrs in described.items()
        ]

    def memory(self, parts: range, setting: Setting) -> Memory:
        n_pixels = self.batch_frames(setting) * self.frame_shape(parts)[0]
        how: dict[str, Any] = {"backend": setting.backend, "threads": setting.threads}
        dtype, kernel = self.source.dtype, Needs({}, {})
        if self.survey:
            batch = gpu_batch_size(self.axis.n_bins, setting.gpu_share)
            kernel = spectra_memory(
                n_pixels, self.axis.n_bins, dtype, self.survey, batch_size=batch, **how
            )
        if self.model != "cloud":
            batch = gpu_batch_size(self._n_bins, setting.gpu_share)
            again = fitting_memory(n_pixels, self._n_bins, dtype, batch_size=batch, **how)
            kernel = Needs(
                *(
                    {k: a.get(k, 0) + b.get(k, 0) for k in a | b}
                    for a, b in zip(kernel, again, strict=True)
                )
            )
            if not self._has_window:
                kernel.host["own windows"] = n_pixels * self._n_bins * (2 * dtype.itemsize + 8)
        host = {
            **kernel.host,
            **self.reading_memory(parts, setting),
            "derived maps": 8 * n_pixels * _DERIVED_MAPS,
            "maps": sum(values.nbytes for values in self._maps.values()),
        }
        return Memory(host, kernel.gpu)

    def mapper(self, parts: range, context: Context) -> Callable[[range, Array], None]:

        def fit(steps: range, counts: Array) -> None:
            tile = self.region(parts, steps)[:2]
            if self.survey is None:
                fitted = self._totals(counts, tile) | self._fit_formula(counts, tile, context)
            else:
                both = fit_spectra(
                    counts,
                    self.axis,
                    self.survey,
                    facts=pixel_facts(self._maps, self._is_whole, tile),
                    **_how(context, self.axis.n_bins),
                )
                fitted = {name: getattr(both, name) for name in (*_WITH_A_SURVEY, *_TOTALS)}
                fitted |= both.peak._asdict()
                if not self._is_whole:  # Otherwise the kernel has placed the whole numbers itself.
                    fitted |= _moved(both, self._maps["bin_offset"][tile])
                if self.model != "cloud":
                    fitted |= self._fit_formula(counts, tile, context, both)
            if (doubt := self._maps.get("bin_offset_error")) is not None:
                for name in fitted.keys() & {"mu_error", "zero_error"}:
                    fitted[name] = np.hypot(fitted[name], doubt[tile])
            fitted |= {name: _as_counts(fitted[name]) for name in _TOTALS}
            for name, values in {**fitted, "bin_offset": self._maps["bin_offset"][tile]}.items():
                context.result.write(name, tile, values)

        return fit

    def _totals(self, counts: Array, tile: tuple[slice, ...]) -> Fitted:
        below, above = (
            to_host(counts[..., bins].sum(axis=2, dtype=np.float64))
            for bins in (slice(self.bins.start), slice(self.bins.start, None))
        )
        hits = above + self._maps["overflow"][tile]
        return {"hits": hits, "n_samples": hits + below + self._maps["underflow"][tile]}

    def _fit_formula(
        self, counts: Array, tile: tuple[slice, ...], context: Context,
        found: SpectrumFit | None = None,
    ) -> Fitted:  # fmt: skip
        """The fit of `peak_model`, in the window or else where each pixel's peak was `found`."""
        axis, offset = self.axis, self._maps["bin_offset"][tile]
        window: tuple[float, float] | None = self.window
        edges = [np.full(offset.shape, end) for end in self.window]
        if found and self.survey and not self._has_window:
            width = (axis.xmax - axis.xmin) / axis.n_bins
            n_bins = min(axis.n_bins, max(_FEWEST_BINS, round(self.survey.window_bins)))
            first = np.nan_to_num((found.window_low - axis.xmin) / width).round().astype(np.intp)
            first = first.clip(0, axis.n_bins - n_bins)
            counts = np.take_along_axis(to_host(counts), first[..., None] + np.arange(n_bins), 2)
            edges = [axis.xmin + (first + end) * width for end in (0, n_bins)]
            axis, window, offset = Axis(n_bins, 0, n_bins * width), None, offset + edges[0]
        model = cast("Model", self.model)
        fitted = fit_peaks(counts, axis, window, model=model, **_how(context, self._n_bins))
        fitted = PeakFit._make(map(to_host, fitted))
        fitted = fitted._replace(mu=fitted.mu + offset, p0=fitted.p0 + fitted.p1 * offset)
        return fitted._asdict() | (
            {"window_low": edges[0], "window_high": edges[1]} if found else {}
        )


def _moved(fit: SpectrumFit, offset: NDArray[np.float64]) -> Fitted:
    """The positions, for values that lie `offset` above the centres of their bins."""
    distance = fit.distance + np.where(np.isnan(fit.zero), offset, 0)
    return {"mu": fit.peak.mu + offset, "zero": fit.zero + offset, "distance": distance}


def _how(context: Context, n_bins: int) -> dict[str, Any]:
    batch_size = gpu_batch_size(n_bins, context.gpu_share)
    return {"device": context.backend, "threads": context.threads, "batch_size": batch_size}


def _as_counts(sums: NDArray[np.float64]) -> NDArray[np.uint64]:
    """A spectrum that the user has edited may hold anything; nonsense counts as nothing."""
    return np.where((sums > 0) & (sums < 2.0**64), sums.round(), 0).astype(np.uint64)
