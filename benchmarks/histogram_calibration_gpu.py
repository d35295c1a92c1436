"""Dark runs, corrected and tracked histograms, and the peak fit on a GPU, against all CPU cores.

Each is timed from pageable host memory to a result on the host, and with its input on the GPU.
The counts stay on the GPU. Compilation and tuning are excluded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from _harness import (
    Contender,
    Report,
    argument_parser,
    describe_machine,
    gpu_or_exit,
    race,
)
from _histogram import FrameMaker, photon_spectra

from gpukernels.device import Backend
from gpukernels.device.arrays import Array, load_cupy, to_host
from gpukernels.histogram import Axis, Corrections, Drift, Pedestal, PixelHistogram, fit_peaks

CPU = "CPU, all cores"
CHECK_SIZES = {"frames": 11, "rows": 3, "cols": 13, "bins": 20, "repeats": 1}

_FIT_BINS = 100
# The tuner tries up to four launch shapes twice each, for every length of batch.
_TUNING_RUNS = 10

Work = Callable[[Array, Backend], Contender]


def summing(frames: Array, device: Backend) -> Contender:
    """`Pedestal`, whose sums grow alike in each contender."""
    pedestal = Pedestal(*frames.shape[1:], device=device)

    def run() -> None:
        pedestal.add(frames)
        pedestal.sums()

    return Contender(run, answer=lambda: to_host(pedestal.mean()))


def counting(axis: Axis, corrections: Corrections, tuning_runs: int) -> Work:
    """`PixelHistogram` with these corrections."""

    def work(frames: Array, device: Backend) -> Contender:
        histogram = PixelHistogram(
            *frames.shape[1:], **vars(axis), corrections=corrections, device=device
        )

        def run() -> None:
            histogram.fill_histogram(frames)
            to_host(histogram.underflow())  # the cheapest read that waits for the last batch

        def prepare() -> None:
            histogram.reset()
            to_host(histogram.underflow())

        warm_ups = tuning_runs if device == "gpu" else 1
        return Contender(run, lambda: to_host(histogram.values()), prepare, warm_ups)

    return work


def fitting(counts: Array, device: Backend) -> Contender:
    """`fit_peaks`."""
    axis, fitted = Axis(_FIT_BINS, 0, _FIT_BINS), {}
    return Contender(
        lambda: fitted.update(mu=to_host(fit_peaks(counts, axis, device=device).mu)),
        answer=lambda: fitted["mu"],
    )


def nearly_equal(first: Any, second: Any) -> bool:
    """Fits may stop an iteration apart, which is a few hundredths of their error."""
    return bool(np.allclose(first, second, rtol=0, atol=0.02, equal_nan=True))


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, frames=2000, rows=400, cols=400, bins=500, repeats=3)
    parser.add_argument("--check", action="store_true", help="compare tiny results; give no rates")
    settings = vars(parser.parse_args(argv))
    json_path, is_check = settings.pop("json"), settings.pop("check")
    gpu = gpu_or_exit(parser, is_check)
    settings = CHECK_SIZES if is_check else settings
    report = Report(
        "Detector calibration on the GPU" + (": a check, with no rates" if is_check else ""),
        {"gpu": gpu.name, **describe_machine()},
        {**settings, "dtype": "uint16", "fit_bins": _FIT_BINS},
    )
    rows, cols, n_bins = settings["rows"], settings["cols"], settings["bins"]
    frames = np.empty((settings["frames"], rows, cols), np.uint16)
    FrameMaker("narrow", rows, cols, n_bins).fill(frames)
    darks, axis = frames[:100], Axis(n_bins, -0.1 * n_bins, 0.9 * n_bins)
    static = Corrections(darks.mean(axis=0), np.full((rows, cols), 1.1))
    tracked = Corrections(drift=Drift.from_darks(darks, device="cpu"))
    tuning_runs = 1 if is_check else _TUNING_RUNS
    tasks: dict[str, tuple[Work, Any, str]] = {
        "pedestal": (summing, frames, "frames"),
        "pedestal and gain": (counting(axis, static, tuning_runs), frames, "frames"),
        "drift tracking": (counting(axis, tracked, tuning_runs), frames, "frames"),
        "fit": (fitting, photon_spectra(rows * cols, _FIT_BINS)[0], "pixels"),
    }
    for title, (work, data, item) in tasks.items():
        contenders = {
            CPU: work(data, "cpu"),
            "GPU, from the host": work(data, "gpu"),
            "GPU, input on the GPU": work(load_cupy().asarray(data), "gpu"),
        }
        agree = nearly_equal if work is fitting else np.array_equal
        timings = race(contenders, settings["repeats"], agree)
        if is_check:
            report.add_row("results agree", task=title, peer="the CPU")
            continue
        for name, timing in timings.items():
            rate = {f"{item}_per_s": len(data) / timing.median}
            speed_up = timings[CPU].median / timing.median
            report.add_row(title, contender=name, **rate, speed_up=speed_up, **timing.figures())
    report.publish(json_path)


if __name__ == "__main__":
    main()
