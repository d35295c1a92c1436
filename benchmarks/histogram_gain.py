"""The bias, scatter and speed of the default peak fit, and aare's on the same spectra.

The frames are simulated carrier by carrier: photons land anywhere, 12% are K-beta, they pile up,
and the pedestal is 3 ADU above the dark run's and drifts by 8 more. aare needs Python 3.12; without
it, its rows are left out. It fits 90 to 210 ADU, and a Gaussian to the zero peak;
its gain is given both from that peak and from the pedestal.

For speed the spectra are repeated to a detector's size, and fitted on one core. Our time includes
the survey and both peaks with their errors. aare's is for the photon peak alone, without errors.
"""

import importlib
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from _harness import Report, argument_parser, describe_machine, one_core
from numpy.typing import NDArray

from gpukernels.histogram import Axis, Corrections, PixelHistogram
from gpukernels.histogram.lines import second_ratio
from gpukernels.histogram.spectra import PixelFacts, SecondLine, fit_spectra, survey_spectra
from tests.gpukernels.histogram.photons import K_ALPHA, Sensor

CLOUDS = (0.05, 0.1, 0.15, 0.2)
MAX_BIAS_PERCENT, MAX_SCATTER_OVER_ERRORS, MIN_SPEED_UP = 0.3, 1.3, 2.0

_AXIS = Axis(200, -50, 350)
_PHOTON_BINS, _ZERO_BINS = slice(70, 130), slice(18, 40)
_SURVEYED_PIXELS = 2048
_SOLVERS = ("VarPro", "LevenbergMarquardt", "Fumili", "Migrad")
_TRIAL_PIXELS = 500

Floats = NDArray[np.float64]


def simulate(cloud: float, pixels: int, frames: int) -> tuple[NDArray[Any], PixelFacts, Floats]:
    """The counts (pixel, bin), what else is known of the pixels, and their true peaks in ADU."""
    sensor = Sensor(max(3, pixels // 32), 32, cloud)
    corrections = Corrections(pedestal=sensor.pedestal)
    with PixelHistogram(
        *sensor.gain.shape, **vars(_AXIS), corrections=corrections, device="cpu"
    ) as histogram:
        histogram.fill_histogram(sensor.frames(frames, shift=3, drift=8))
        outside = (histogram.underflow().ravel(), histogram.overflow().ravel())
        facts = PixelFacts(*outside, 0.0, sensor.pedestal.ravel(), 1.0)
        return histogram.values().reshape(-1, _AXIS.n_bins), facts, sensor.gain.ravel() * K_ALPHA


def ours(counts: NDArray[Any], facts: PixelFacts) -> tuple[Floats, Floats]:
    """From zero to the photon peak, and its error, as ``fit-peaks --energy 8.048`` finds them."""
    some = slice(_SURVEYED_PIXELS)
    of_some = PixelFacts._make(np.broadcast_to(fact, len(counts))[some] for fact in facts)
    second = SecondLine(second_ratio(K_ALPHA))
    survey = survey_spectra(counts[some], _AXIS, facts=of_some, second=second)
    fit = fit_spectra(counts, _AXIS, survey, facts=facts, device="cpu", threads=1)
    return fit.distance, np.hypot(fit.peak.mu_error, fit.zero_error)


def aare_fit(
    kind: Any, counts: NDArray[Any], bins: slice, weighted: bool, **how: Any
) -> Callable[[], Any]:
    """A call that fits `bins`, which are converted beforehand."""
    model, y = kind(**how), counts[None, :, bins].astype(np.float64)
    errors = np.sqrt(y.clip(1)) if weighted else None
    return lambda: (model, model.fit(_AXIS.centers()[bins], y, errors, n_threads=1))


def aare_peaks(kind: Any, counts: NDArray[Any], bins: slice) -> tuple[Floats, Floats]:
    """Positions and their errors, by its default solver with Poisson weights."""
    model, fitted = aare_fit(kind, counts, bins, True, compute_errors=True)()
    mu = model.GetParNames().index("mu")
    return fitted["par"][0, :, mu], fitted["par_err"][0, :, mu]


def accuracy(found: Floats, errors: Floats, truth: Floats) -> dict[str, Any]:
    """Scatter is about the truth, so it includes the bias. A fit 20% off has failed."""
    good = (np.abs(found / truth - 1) < 0.2) & (errors > 0)
    misses = (found - truth)[good]
    return {
        "bias_percent": float(100 * np.mean(misses / truth[good])),
        "rms_percent": float(100 * np.sqrt(np.mean((misses / truth[good]) ** 2))),
        "scatter_over_errors": float(np.sqrt(np.mean((misses / errors[good]) ** 2))),
        "failed_pixels": int(np.count_nonzero(~good)),
    }


def cpu_seconds(call: Callable[[], Any], repeats: int) -> float:
    """The median on one core."""
    seconds = []
    for _ in range(repeats):
        with one_core():
            start = time.process_time()
            call()
            seconds.append(time.process_time() - start)
    return float(np.median(seconds))


def measure_speed(report: Report, aare: Any, counts: NDArray[Any], facts: PixelFacts) -> None:
    """Against the quickest of aare's solvers, with weights or without."""
    pixels, repeats = report.settings["timed_pixels"], report.settings["repeats"]
    again = np.arange(pixels) % len(counts)
    facts = PixelFacts._make(np.broadcast_to(fact, len(counts))[again] for fact in facts)
    counts = counts[again]
    ours(counts, facts)  # Loads the kernels and SciPy.
    seconds = cpu_seconds(lambda: ours(counts, facts), repeats)
    report.add_row("default fit", contender="gpukernels", us_per_pixel=seconds / pixels * 1e6)
    if aare is None:
        return

    def theirs(choice: tuple[str, bool], n_pixels: int) -> float:
        minimizer, kind = getattr(aare.Minimizer, choice[0]), aare.GaussianChargeSharing
        call = aare_fit(kind, counts[:n_pixels], _PHOTON_BINS, choice[1], minimizer=minimizer)
        return cpu_seconds(call, repeats)

    choices = [(solver, weighted) for solver in _SOLVERS for weighted in (False, True)]
    best = min(choices, key=lambda choice: theirs(choice, _TRIAL_PIXELS))
    slower = theirs(best, pixels)
    name = f"aare, {best[0]}, {'weighted' if best[1] else 'unweighted'}"
    report.add_row("default fit", contender=name, us_per_pixel=slower / pixels * 1e6)
    report.at_least(
        "default fit, speed-up over aare's fastest solver", slower / seconds, MIN_SPEED_UP
    )


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, pixels=512, frames=40_000, timed_pixels=160_000, repeats=3)
    settings = vars(parser.parse_args(argv))
    json_path, aare = settings.pop("json"), None
    with suppress(ImportError):
        aare = importlib.import_module("aare")
    machine = describe_machine(*(["aare"] if aare else []))
    report = Report("Gains of a simulated sensor", machine, settings)
    for cloud in CLOUDS:
        counts, facts, truth = simulate(cloud, settings["pixels"], settings["frames"])
        figures = accuracy(*ours(counts, facts), truth)
        report.add_row("accuracy", cloud=cloud, contender="gpukernels", **figures)
        report.at_most(f"cloud {cloud}, bias", abs(figures["bias_percent"]), MAX_BIAS_PERCENT)
        scatter = figures["scatter_over_errors"]
        report.at_most(f"cloud {cloud}, scatter over errors", scatter, MAX_SCATTER_OVER_ERRORS)
        if aare:
            zero, zero_error = aare_peaks(aare.Gaussian, counts, _ZERO_BINS)
            for name in ("GaussianChargeSharing", "GaussianChargeSharingKb"):
                mu, error = aare_peaks(getattr(aare, name), counts, _PHOTON_BINS)
                for start, (at, its_error) in {
                    "pedestal": (0, 0),
                    "zero": (zero, zero_error),
                }.items():
                    figures = accuracy(mu - at, np.hypot(error, its_error), truth)
                    contender = f"aare, {name}, from {start}"
                    report.add_row("accuracy", cloud=cloud, contender=contender, **figures)
        if cloud == CLOUDS[1]:
            measure_speed(report, aare, counts, facts)
    report.publish(json_path)


if __name__ == "__main__":
    main()
