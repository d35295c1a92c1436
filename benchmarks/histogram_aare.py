"""Filling, drift tracking and peak fitting on one core, against PSI's aare.

aare needs Python 3.12 or later: pip install aare. It counts in a thread of its own, so it is also
timed with a second core for the thread that feeds it, and the better time counts. It gets its
frames and spectra ready converted to the float64 that it wants, and fits without computing errors.
"fitting" is one formula on both sides; "default fit" is described in histogram_gain.py.
Compilation and the allocation of counts are excluded.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import histogram_gain
import numpy as np
from _harness import (
    CAN_PIN,
    Contender,
    Report,
    Timing,
    argument_parser,
    describe_machine,
    one_core,
    race,
)
from _histogram import KINDS, FrameMaker, photon_spectra
from numpy.typing import NDArray

from gpukernels.histogram import Axis, Corrections, Drift, PixelHistogram, fit_peaks

OURS, AARE = "gpukernels", "aare"
TARGETS = {"filling": 3.0, "tracking": 4.0, "fitting": 2.0}

_N_DARKS = 1000  # aare takes no other number
_FIT_BINS = 100
_SOLVERS = ("VarPro", "LevenbergMarquardt", "Fumili", "Migrad")
_TRIAL_PIXELS = 500
# aare finds a residual's bin in float32, so one that lies on an edge may go to the other side.
_MOVED_SHARE = 1e-4


def our_counting(frames: NDArray[Any], axis: Axis, corrections: Corrections | None) -> Contender:
    """`PixelHistogram` on one core."""
    histogram = PixelHistogram(
        *frames.shape[1:], **vars(axis), corrections=corrections, device="cpu", threads=1
    )

    @one_core()
    def run() -> None:
        histogram.fill_histogram(frames)
        histogram.values(copy=False)  # counts any frames still waiting for a full batch

    return Contender(run, answer=partial(histogram.values, copy=False), prepare=histogram.reset)


def aare_counting(create: Callable[[], Any], frames: NDArray[Any], pinned: bool) -> Contender:
    """It cannot be reset, so each run gets a new histogram, whose threads inherit the pinning."""
    cores = one_core if pinned else nullcontext
    current: list[Any] = []

    def prepare() -> None:
        current.clear()
        with cores():
            current.append(create())

    def run() -> None:
        with cores():
            for frame in frames:
                current[0].fill_async(frame)
            current[0].flush()

    return Contender(run, answer=lambda: current[0].values(), prepare=prepare, warm_ups=0)


def speed_up_over_the_best(timings: Mapping[str, Timing]) -> float:
    """Over whichever way of running aare was quickest."""
    return min(t.median for name, t in timings.items() if name != OURS) / timings[OURS].median


def race_counting(
    report: Report,
    title: str,
    ours: Contender,
    create: Callable[[], Any],
    frames: NDArray[Any],
    agree: Callable[[Any, Any], bool],
) -> None:
    """Add one table and its target. `title` starts with a key of `TARGETS`."""
    contenders = {
        OURS: ours,
        AARE: aare_counting(create, frames, pinned=True),
        f"{AARE}, two cores": aare_counting(create, frames, pinned=False),
    }
    timings = race(contenders, report.settings["repeats"], agree)
    for name, timing in timings.items():
        report.add_row(
            title,
            contender=name,
            ns_per_sample=timing.median / frames.size * 1e9,
            time_over_ours=timing.median / timings[OURS].median,
            **timing.figures(),
        )
    speed_up = speed_up_over_the_best(timings)
    report.at_least(f"{title}, speed-up over aare", speed_up, TARGETS[title.partition(",")[0]])


def measure_filling(report: Report, aare: Any, frames: NDArray[np.uint16], n_bins: int) -> None:
    """Plain counts of each kind of data."""
    _, rows, cols = frames.shape
    axis = Axis(n_bins, -0.5, n_bins - 0.5)
    create = partial(aare.PixelHistogram_u32, rows=rows, cols=cols, **vars(axis), n_threads=1)
    for kind in KINDS:
        FrameMaker(kind, rows, cols, n_bins).fill(frames)
        ours, widened = our_counting(frames, axis, None), frames.astype(np.float64)
        race_counting(report, f"filling, {kind}", ours, create, widened, np.array_equal)


def measure_tracking(report: Report, aare: Any, frames: NDArray[np.uint16], n_bins: int) -> None:
    """Residuals of a pedestal that starts from the same darks."""
    _, rows, cols = frames.shape
    axis, maker = (
        Axis(n_bins, -0.1 * n_bins, 0.9 * n_bins),
        FrameMaker("narrow", rows, cols, n_bins),
    )
    darks = maker.fill(np.empty((_N_DARKS, rows, cols), np.uint16))
    maker.fill(frames)

    def create() -> Any:
        histogram = aare.PedestalTrackingPixelHistogram(rows=rows, cols=cols, **vars(axis))
        for dark in darks:
            histogram.push_pedestal_no_update(dark)
        histogram.update_mean()
        return histogram

    def nearly_equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
        moved = sum(
            np.abs(a.astype(np.int64) - b).sum() for a, b in zip(first, second, strict=True)
        )
        report.settings["tracked_samples_binned_differently"] = int(moved) // 2
        return bool(moved / 2 <= _MOVED_SHARE * frames.size)

    ours = our_counting(frames, axis, Corrections(drift=Drift.from_darks(darks, device="cpu")))
    race_counting(report, "tracking", ours, create, frames, nearly_equal)


def aare_fitting(aare: Any, counts: NDArray[Any], solver: str, weighted: bool) -> Contender:
    """The same model, by least squares. Its answer is each peak's position."""
    model = aare.GaussianChargeSharing(minimizer=getattr(aare.Minimizer, solver))
    y = counts[None].astype(np.float64)
    arguments = (np.arange(_FIT_BINS, dtype=float), y, np.sqrt(y.clip(1)) if weighted else None)
    fitted: dict[str, Any] = {}
    run = one_core()(lambda: fitted.update(model.fit(*arguments, n_threads=1)))
    return Contender(run, answer=lambda: fitted["par"][0, :, model.GetParNames().index("mu")])


def measure_fitting(report: Report, aare: Any, pixels: int) -> None:
    """Against the quickest of aare's solvers on a few pixels, with weights and without."""
    counts, mu = photon_spectra(pixels, _FIT_BINS)
    axis, fitted = Axis(_FIT_BINS, -0.5, _FIT_BINS - 0.5), {}
    run = one_core()(lambda: fitted.update(mu=fit_peaks(counts, axis, device="cpu", threads=1).mu))
    contenders = {OURS: Contender(run, answer=lambda: fitted["mu"])}
    for weighted in (False, True):
        few = {s: aare_fitting(aare, counts[:_TRIAL_PIXELS], s, weighted) for s in _SOLVERS}
        trials = race(few, 2, agree=lambda first, second: True)
        solver = min(_SOLVERS, key=lambda name: min(trials[name].seconds))
        name = f"{AARE}, {solver}, {'weighted' if weighted else 'unweighted'}"
        contenders[name] = aare_fitting(aare, counts, solver, weighted)

    def within_a_bin(first: NDArray[Any], second: NDArray[Any]) -> bool:
        return bool(np.median(np.abs(first - second)) < 1)

    timings = race(contenders, report.settings["repeats"], within_a_bin)
    for name, timing in timings.items():
        found = np.nan_to_num(contenders[name].answer())  # type: ignore[misc]
        is_near = np.abs(found - mu) < 0.1 * _FIT_BINS
        report.add_row(
            "fitting",
            contender=name,
            us_per_pixel=timing.median / pixels * 1e6,
            time_over_ours=timing.median / timings[OURS].median,
            failed_pixels=int(np.count_nonzero(~is_near)),
            rms_miss_in_bins=float(np.sqrt(np.mean((found - mu)[is_near] ** 2))),
            **timing.figures(),
        )
    speed_up = speed_up_over_the_best(timings)
    report.at_least("fitting, speed-up over aare's fastest solver", speed_up, TARGETS["fitting"])


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(
        __doc__,
        frames=2000,
        rows=100,
        cols=400,
        bins=1000,
        fit_pixels=20_000,
        timed_pixels=160_000,
        repeats=3,
    )
    settings = vars(parser.parse_args(argv))
    json_path = settings.pop("json")
    try:
        aare = importlib.import_module("aare")
    except ImportError:
        parser.exit(2, "No figures: aare is missing; on Python 3.12 or later, pip install aare.\n")
    report = Report(
        "Histograms, drift tracking and fits against aare",
        describe_machine("aare"),
        {**settings, "dtype": "uint16", "fit_bins": _FIT_BINS, "pinned": CAN_PIN},
    )
    frames = np.empty((settings["frames"], settings["rows"], settings["cols"]), np.uint16)
    measure_filling(report, aare, frames, settings["bins"])
    measure_tracking(report, aare, frames, settings["bins"])
    measure_fitting(report, aare, settings["fit_pixels"])
    counts, facts, _ = histogram_gain.simulate(cloud=0.1, pixels=512, frames=10_000)
    histogram_gain.measure_speed(report, aare, counts, facts)
    report.publish(json_path)


if __name__ == "__main__":
    main()
