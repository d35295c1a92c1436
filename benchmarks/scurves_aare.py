"""The S-curve fit on one core against PSI's aare, with both fits' accuracy on the same scans.

aare needs Python 3.12 or later: pip install aare. It gets its scans ready converted to the float64
and the layout that it wants, is told that they fall, and fits without computing errors. The scans
stop short of the noise edge, which it does not look for. Times are CPU time, without compilation.
"""

import importlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from _harness import Report, argument_parser, describe_machine, one_core
from numpy.typing import NDArray

from gpukernels.histogram import fit_scurves
from gpukernels.histogram.scan_simulation import CountingDetector

OURS = "gpukernels"
TARGET = 2.0

_SOLVERS = ("VarPro", "LevenbergMarquardt", "Fumili", "Migrad")
_TRIAL_PIXELS = 300
_SPAN = (30, 80)

# Returns each pixel's threshold and noise.
Fit = Callable[[], tuple[Any, Any]]


def timed(fit: Fit, repeats: int) -> tuple[float, tuple[Any, Any]]:
    """The median CPU seconds after a run to warm up, and the answer."""
    seconds = []
    with one_core():
        for _ in range(repeats + 1):
            start = time.process_time()
            answer = fit()
            seconds.append(time.process_time() - start)
    return float(np.median(seconds[1:])), answer


def aare_fit(aare: Any, frames: NDArray[Any], x: NDArray[Any], solver: str, weighted: bool) -> Fit:
    """Its own model, by least squares."""
    model = aare.FallingScurve(minimizer=getattr(aare.Minimizer, solver))
    y = np.moveaxis(frames, 0, -1).astype(np.float64, order="C")
    errors = np.sqrt(y.clip(1)) if weighted else None

    def fit() -> tuple[Any, Any]:
        found = model.fit(x, y, errors, n_threads=1)["par"]
        return found[..., model.par_names.index("mu")], found[..., model.par_names.index("sigma")]

    return fit


def compare(
    report: Report, title: str, aare: Any, detector: CountingDetector, frames: NDArray[Any]
) -> None:
    """Against the quickest of aare's solvers on a few pixels, with weights and without."""
    x = np.linspace(*_SPAN, len(frames))
    fits: dict[str, Fit] = {OURS: lambda: fit_scurves(frames, x, device="cpu", threads=1)[:2]}
    for weighted in (False, True):
        few = frames[:, :, :_TRIAL_PIXELS]
        solver = min(_SOLVERS, key=lambda s: timed(aare_fit(aare, few, x, s, weighted), 1)[0])
        name = f"aare, {solver}, {'weighted' if weighted else 'unweighted'}"
        fits[name] = aare_fit(aare, frames, x, solver, weighted)
    seconds = {}
    for name, fit in fits.items():
        seconds[name], (threshold, noise) = timed(fit, report.settings["repeats"])
        miss = (threshold - detector.threshold) / detector.noise
        is_near = np.abs(miss) < 2
        report.add_row(
            title,
            contender=name,
            us_per_pixel=seconds[name] / miss.size * 1e6,
            failed_pixels=int(np.count_nonzero(~is_near)),
            threshold_bias_in_sigma=float(miss[is_near].mean()),
            threshold_scatter_in_sigma=float(miss[is_near].std()),
            noise_bias=float((noise / detector.noise)[is_near].mean() - 1),
        )
    ours = seconds.pop(OURS)
    report.at_least(f"{title}, speed-up over aare's fastest", min(seconds.values()) / ours, TARGET)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, pixels=10_000, steps=100, photons=1000, repeats=3)
    settings = vars(parser.parse_args(argv))
    json_path = settings.pop("json")
    try:
        aare = importlib.import_module("aare")
    except ImportError:
        parser.exit(2, "No figures: aare is missing; on Python 3.12 or later, pip install aare.\n")
    report = Report("S-curve fits against aare", describe_machine("aare"), settings)
    x = np.linspace(*_SPAN, settings["steps"])
    for cloud in (0.05, 0.1):
        detector = CountingDetector(1, settings["pixels"], cloud=cloud)
        frames = detector.scan(x, settings["photons"])
        compare(report, f"S-curves, a cloud of {cloud} pixels", aare, detector, frames)
    compare(report, "S-curves, 100 test pulses", aare, detector, detector.pulse_scan(x))
    report.publish(json_path)


if __name__ == "__main__":
    main()
