"""An S-curve in every pixel of a threshold scan, and from it threshold, noise and bad pixels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from math import isclose, prod
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.lazy_files import files_behind
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike
from gpuflow.io.source import Source, Stamp
from gpuflow.jobs._digest import digest
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.detector.faults import fault_counts, fault_line, faults_output
from gpuflow.jobs.detector.maps import PIXELS
from gpuflow.jobs.detector.scans import PoolJob, Scan, open_scan
from gpuflow.jobs.detector.spectra import sample_pixels
from gpuflow.runtime import (
    Context,
    Job,
    MapJob,
    Memory,
    Output,
    Plan,
    ResultStore,
    Setting,
    Stages,
    Workflow,
    flag_attributes,
    run,
)
from gpukernels import histogram
from gpukernels._arithmetic import ceil_div
from gpukernels._checks import require_choice, whole_number
from gpukernels.histogram import ScurveFit, ScurveStatus
from gpukernels.histogram.bad_pixels import Limits, find_bad_pixels
from gpukernels.histogram.noise_edges import (
    NoiseEdge,
    SecondEdge,
    find_noise_edge,
    judge_second_edge,
    steps_past_the_first_edge,
    without_noise_edges,
)
from gpukernels.histogram.scurve_shape import FREE_PARAMETERS, MIN_STEPS, N_OUTPUTS
from gpukernels.histogram.scurves import ScurveModel, fitting_memory, gpu_batch_size

if TYPE_CHECKING:
    import xarray as xr

_NEARLY_TWICE = 0.1
_CPU_SECONDS_PER_SAMPLE = 6e-8
# A mean and its number of samples, for the tile, the one before, and while they are decoded.
_BYTES_PER_SAMPLE = 3 * (8 + 4)
# While noise edges are looked for: the maps of one step, and a second copy of the fit.
_WORKING_MAPS = 12
_BYTES_PER_PIXEL = 8 * (N_OUTPUTS + _WORKING_MAPS)
_MAPS = {
    "threshold": "scan value that equals the whole signal",
    "noise": "width of the edge",
    "plateau": "counts per frame with the whole signal",
    "slope": "counts per frame and unit of the scan, from shared charge",
    "bend": "1 if shared counts grow as from a charge cloud, 0 if linearly",
    "background": "counts per frame before the edge",
    "direction": "1 if the counts rise with the scan value, -1 if they fall",
    **{
        f"{name}_error": f"standard error of {name}"
        for name in ("threshold", "noise", "plateau", "slope")
    },
    "chi2": "Pearson's chi-squared",
    "dof": "expected chi-squared",
}


def fit_scurves(
    source: "SourceLike | xr.Dataset",
    out: PathLike,
    *,
    values: Sequence[float] | None = None,
    repeats: int = 1,
    window: tuple[float, float] | None = None,
    model: ScurveModel = "cloud",
    dead_below: float = 0.1,
    hot_above: float = 3.0,
    noisy_above: float = 2.0,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Fit an S-curve in each pixel of a counting detector's threshold scan.

    Frames of the same value are pooled. The scan is read a piece at a time, so it may be larger
    than memory.

    Parameters
    ----------
    source
        A stack of frames, or a result of `measure_pedestal` with ``by="scan_step"``.
    out
        Where the result goes.
    values
        ``(start, step)``, or a number for each step. By default, the source's ``scan_value``.
    repeats
        With `values`: the frames in each step, unless the source has a ``scan_step``.
    window
        ``(low, high)``: only these values are fitted. The noise edge is left out without it.
    model
        See `gpukernels.histogram.fit_scurves`.
    dead_below, hot_above
        Limits on a pixel's counts, as multiples of the median of the 5 x 5 pixels around it.
    noisy_above
        A limit on ``noise``, as a multiple of the median.
    options
        See `JobOptions`.

    Returns
    -------
    xarray.Dataset
        Maps (row, col): the fields of `gpukernels.histogram.ScurveFit`, such as ``threshold``,
        ``noise`` and ``status``, and ``bad_pixels`` (`BadPixel` flags). ``mean`` and ``n_samples``
        are (scan_value, row, col). With ``dry_run=True``, the `Plan`.
    """
    with as_input_errors():
        limits = Limits(dead_below, hot_above, noisy_above)
        repeats = whole_number("repeats", repeats)
        require_choice("model", model, FREE_PARAMETERS)
    source, running = opened(source, options)
    workflow = FitScurvesWorkflow(open_scan(source, values, repeats), window, model, limits)
    workflow.other_files = files_behind(source)
    return run(workflow, out, **running)


class FitScurvesWorkflow(Workflow):
    """Workers pool the frames, then fit the means. Bad pixels are found in the client."""

    name = "fit-scurves"

    def __init__(
        self, scan: Scan, window: tuple[float, float] | None, model: ScurveModel, limits: Limits
    ) -> None:
        self.source, self._scan, self._limits = scan.frames, scan, limits
        self._pool = PoolJob(scan)
        self._fit = ScurveJob(self._pool, window, model)

    def parameters(self) -> dict[str, Any]:
        pixels = digest(np.concatenate([self._scan.rows, self._scan.cols]))
        return {**self._fit.parameters(), **vars(self._limits), "pixels": pixels}

    def other_sources(self) -> Mapping[str, Source]:
        return {} if self._scan.n_samples is None else {"n_samples": self._scan.n_samples}

    def outline(self, fits: Callable[[Job], bool]) -> Sequence[Job]:
        """The fit is planned without the noise edge."""
        return [self._pool, self._fit]

    def conduct(self, stages: Stages) -> None:
        job = copy(self._fit)  # The survey may narrow its window, which is no parameter of ours.
        _remark_on(job.survey(stages.compute(self._pool)), stages)
        result = stages.compute(job)
        status, threshold, noise = map(result.read, ("status", "threshold", "noise"))
        is_valid, is_fitted = status != ScurveStatus.TOO_FEW_STEPS, status == ScurveStatus.OK
        # On the plateau, where a pixel's own threshold matters least.
        counts = result.read("plateau") + 3 * noise * result.read("slope")
        typical = np.median(counts[is_fitted]) if is_fitted.any() else 1.0
        is_unlit = np.isin(status, (ScurveStatus.TOO_FEW_COUNTS, ScurveStatus.NOISE_ONLY))
        counts = np.where(is_fitted, counts, typical * ~is_unlit)
        # The fit has judged their significance already.
        many = 1e6 * is_valid
        bad = find_bad_pixels(counts / typical * many, many, noise, ~is_fitted, self._limits)
        stages.store(
            faults_output(bad),
            Output.coordinate("scan_value", self._pool.values),
            Output.coordinate("row", self._scan.rows, units="pixel"),
            Output.coordinate("col", self._scan.cols, units="pixel"),
        )
        good = bad == 0
        stages.summarise(**fault_counts(bad))
        stages.say(fault_line(bad))
        if good.any():
            stages.summarise(
                median_threshold=float(np.median(threshold[good])),
                threshold_dispersion=float(np.std(threshold[good])),
                median_noise=float(np.median(noise[good])),
            )
        failures = status[~is_fitted & is_valid] if is_valid.any() else status.ravel()
        if 2 * len(failures) > np.count_nonzero(is_valid):
            commonest = ScurveStatus(int(np.bincount(failures).argmax())).name.lower()
            stages.warn(
                f"The fit failed in {len(failures):,} of {status.size:,} pixels, mostly with "
                f"'{commonest}'; plot the result, and check that the scan spans the edge."
            )


class ScurveJob(MapJob):
    """Each step fits some rows of the means that `PoolJob` has stored in the result."""

    name = "fit"
    item = "tiles"

    def __init__(
        self, pool: PoolJob, window: tuple[float, float] | None, model: ScurveModel
    ) -> None:
        self.source, self._pool, self._model = pool.source, pool, model
        self._steps = _steps_within(pool.values, window)
        self._values = pool.values[self._steps]
        self._chunk = (pool.tile_rows, self.source.shape[2])
        self.n_steps = ceil_div(self.source.shape[1], pool.tile_rows)
        self._noise_edge: NoiseEdge | None = None

    def parameters(self) -> dict[str, Any]:
        window = self._values[[0, -1]].tolist()
        chosen = {"window": window, "model": self._model, "noise_check": 2}
        return {**self._pool.parameters(), **chosen}

    def survey(self, pooled: ResultStore) -> SecondEdge | None:
        """Leave out an edge of pile-up, and learn where that of noise lies, from some pixels."""
        _, n_rows, n_cols = self.source.shape
        rows, cols = sample_pixels(n_rows, n_cols, len(self._values))
        tiles = np.split(rows, np.flatnonzero(np.diff(rows // self._chunk[0])) + 1)

        def sample(name: str, rows: NDArray[np.intp]) -> NDArray[Any]:
            tile = pooled.read(name, (self._steps, slice(int(rows[0]), int(rows[-1]) + 1)))
            return tile[:, rows[:, None] - rows[0], cols]

        counts, n_frames = (
            np.concatenate([sample(name, each) for each in tiles], axis=1)
            for name in ("mean", "n_samples")
        )
        fitted, second = self._fitted(counts, self._values, n_frames, device="cpu"), None
        if steps := steps_past_the_first_edge(counts, self._values, n_frames, fitted):
            beyond = counts[steps], self._values[steps], n_frames[steps]
            refitted = self._fitted(*beyond, device="cpu")
            second = judge_second_edge(fitted, refitted)
            if second and second.is_signal:
                (counts, self._values, n_frames), fitted = beyond, refitted
                self._steps = slice(self._steps.start + steps.start, self._steps.start + steps.stop)
        self._noise_edge = find_noise_edge(counts, self._values, n_frames, fitted)
        return second

    def cpu_seconds(self) -> float:
        return float(prod(self.source.shape[1:]) * len(self._values) * _CPU_SECONDS_PER_SAMPLE)

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """The stage before has those of the source."""
        return ()

    def outputs(self) -> list[Output]:
        shape = self.source.shape[1:]
        status = {"long_name": "how the fit ended", **flag_attributes(ScurveStatus)}
        maps = [
            Output(name, PIXELS, shape, "float64", self._chunk, {"long_name": text})
            for name, text in _MAPS.items()
        ]
        return [*maps, Output("status", PIXELS, shape, "uint8", self._chunk, status)]

    def memory(self, parts: range, setting: Setting) -> Memory:
        n_pixels, n_values = prod(self._chunk), len(self._values)
        kernel = fitting_memory(
            n_pixels,
            n_values,
            batch_size=gpu_batch_size(n_values, setting.gpu_share),
            backend=setting.backend,
            threads=setting.threads,
        )
        tiles = n_pixels * len(self._pool.values) * _BYTES_PER_SAMPLE
        own = {"tiles of means": tiles, "finding noise edges": n_pixels * _BYTES_PER_PIXEL}
        return Memory({**kernel.host, **own}, kernel.gpu)

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        def fit(steps: range, _: None) -> None:
            for step in steps:
                top = step * self._chunk[0]
                rows = slice(top, min(top + self._chunk[0], self.source.shape[1]))
                counts, n_frames = (
                    context.result.read(name, (self._steps, rows)) for name in ("mean", "n_samples")
                )
                fitted = self._fitted(
                    counts,
                    self._values,
                    n_frames,
                    device=context.backend,
                    threads=context.threads,
                    batch_size=gpu_batch_size(len(self._values), context.gpu_share),
                )
                fitted = without_noise_edges(
                    counts, self._values, n_frames, fitted, self._noise_edge
                )
                for name, values in fitted._asdict().items():
                    context.result.write(name, (rows,), values, copy=False)

        return fit

    def _fitted(
        self, counts: NDArray[Any], values: NDArray[Any], n_frames: NDArray[Any], **how: Any
    ) -> ScurveFit:
        options = {"model": self._model, "saturation": self._pool.saturation, **how}
        return histogram.fit_scurves(counts, values, n_frames, **options)


def _remark_on(edges: SecondEdge | None, stages: Stages) -> None:
    if edges and edges.is_signal:
        stages.summarise(edge_left_out=edges.first)
        stages.say(f"A faint edge at {edges.first:.4g} was left out, as pile-up's or a harmonic's.")
    elif edges and isclose(edges.first, 2 * edges.second, rel_tol=_NEARLY_TWICE):
        stages.warn(
            f"The edge at {edges.first:.4g} was fitted, and one at {edges.second:.4g} taken for "
            "that of noise. If the second is the photons' and the first is pile-up's, give a "
            "--window about the second."
        )


def _steps_within(values: np.ndarray[Any, Any], window: tuple[float, float] | None) -> slice:
    try:
        low, high = map(float, values[[0, -1]] if window is None else window)
    except (TypeError, ValueError):
        raise InputError(f"window must be two numbers, low and high, not {window!r}.") from None
    inside = np.flatnonzero((low <= values) & (values <= high))
    if len(inside) < MIN_STEPS:
        raise InputError(
            f"The window {low:g} to {high:g} holds {len(inside)} of the scan's values, which run "
            f"from {values[0]:g} to {values[-1]:g}; give one with {MIN_STEPS}, low end first."
        )
    return slice(int(inside[0]), int(inside[-1]) + 1)
