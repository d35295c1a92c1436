"""The stage of ``fit-peaks`` that reads the counts, a tile at a time."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.source import Source
from gpuflow.jobs.detector.maps import PIXELS
from gpuflow.runtime import Context, FrameMap, Memory, Output, Setting, flag_attributes
from gpukernels.device.arrays import Array, to_host
from gpukernels.histogram import Axis, FitStatus, PeakFit, fit_peaks
from gpukernels.histogram.peaks import Model, fitting_memory, gpu_batch_size, window_bins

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


class FitJob(FrameMap):
    """The source is the counts, so a "frame" is a row of pixels and a tile a run of columns."""

    name = "fit"
    item = "rows"

    def __init__(
        self,
        counts: Source,
        axis: Axis,
        window: tuple[float, float] | None,
        model: Model,
        unit: str,
        maps: Mapping[str, NDArray[np.float64]],
    ) -> None:
        self.axis, self.model, self._unit = axis, model, unit
        self.bins = window_bins(axis, window, model)
        self._maps = {name: maps[name] for name in ("underflow", "overflow", "bin_offset")}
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

    def parameters(self) -> dict[str, Any]:
        return {**vars(self.axis), "window": list(self.window), "model": self.model}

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
        dtypes = {"status": "uint8", "hits": "uint64", "n_samples": "uint64"}
        layout = self.source.shape[:2]
        return [
            Output(name, PIXELS, layout, dtypes.get(name, "float64"), self._chunk, attrs)
            for name, attrs in described.items()
        ]

    def memory(self, parts: range, setting: Setting) -> Memory:
        n_pixels = self.batch_frames(setting) * self.frame_shape(parts)[0]
        kernel = fitting_memory(
            n_pixels,
            self._n_bins,
            self.source.dtype,
            batch_size=gpu_batch_size(self._n_bins, setting.gpu_share),
            backend=setting.backend,
            threads=setting.threads,
        )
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
            fitted = fit_peaks(
                counts,
                self.axis,
                self.window,
                model=self.model,
                device=context.backend,
                threads=context.threads,
                batch_size=gpu_batch_size(self._n_bins, context.gpu_share),
            )
            fitted = PeakFit._make(map(to_host, fitted))
            below, above = (
                to_host(counts[..., bins].sum(axis=2, dtype=np.float64))
                for bins in (slice(self.bins.start), slice(self.bins.start, None))
            )
            offset = self._maps["bin_offset"][tile]
            fitted = fitted._replace(mu=fitted.mu + offset, p0=fitted.p0 + fitted.p1 * offset)
            hits = above + self._maps["overflow"][tile]
            totals = {"hits": hits, "n_samples": hits + below + self._maps["underflow"][tile]}
            for name, values in {**fitted._asdict(), "bin_offset": offset}.items():
                context.result.write(name, tile, values)
            for name, values in totals.items():
                context.result.write(name, tile, _as_counts(values))

        return fit


def _as_counts(sums: NDArray[np.float64]) -> NDArray[np.uint64]:
    """A spectrum that the user has edited may hold anything; nonsense counts as nothing."""
    return np.where((sums > 0) & (sums < 2.0**64), sums.round(), 0).astype(np.uint64)
