"""The S-curve fit on a GPU, against all CPU cores.

It is timed from pageable host memory to a map on the host, and with its input on the GPU.
Compilation is excluded.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from _harness import Contender, Report, argument_parser, describe_machine, gpu_or_exit, race

from gpukernels.device import Backend
from gpukernels.device.arrays import Array, load_cupy, to_host
from gpukernels.histogram import fit_scurves
from gpukernels.histogram.scan_simulation import CountingDetector

CPU = "CPU, all cores"
CHECK_SIZES = {"rows": 3, "cols": 13, "steps": 40, "repeats": 1}

# Simulating is slower than fitting, so further rows are copies.
_SIMULATED_ROWS = 16


def fitting(frames: Array, values: Any, device: Backend) -> Contender:
    """`fit_scurves`."""
    fitted = {}

    def run() -> None:
        fitted["threshold"] = to_host(fit_scurves(frames, values, device=device).threshold)

    return Contender(run, answer=lambda: fitted["threshold"])


def nearly_equal(first: Any, second: Any) -> bool:
    """Fits may stop an iteration apart, which is a few hundredths of their error."""
    return bool(np.allclose(first, second, rtol=0, atol=0.05, equal_nan=True))


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, rows=512, cols=1024, steps=100, repeats=3)
    parser.add_argument("--check", action="store_true", help="compare tiny results; give no rates")
    settings = vars(parser.parse_args(argv))
    json_path, is_check = settings.pop("json"), settings.pop("check")
    gpu = gpu_or_exit(parser, is_check)
    settings = CHECK_SIZES if is_check else settings
    report = Report(
        "S-curve fits on the GPU" + (": a check, with no rates" if is_check else ""),
        {"gpu": gpu.name, **describe_machine()},
        settings,
    )
    values = np.linspace(30, 80, settings["steps"])
    frames = CountingDetector(_SIMULATED_ROWS, settings["cols"]).scan(values)
    frames = frames.take(np.arange(settings["rows"]) % _SIMULATED_ROWS, axis=1)
    contenders = {
        CPU: fitting(frames, values, "cpu"),
        "GPU, from the host": fitting(frames, values, "gpu"),
        "GPU, input on the GPU": fitting(load_cupy().asarray(frames), values, "gpu"),
    }
    timings = race(contenders, settings["repeats"], nearly_equal)
    if is_check:
        report.add_row("results agree", task="fit", peer="the CPU")
    else:
        for name, timing in timings.items():
            rate, speed_up = frames[0].size / timing.median, timings[CPU].median / timing.median
            report.add_row(
                "fit", contender=name, pixels_per_s=rate, speed_up=speed_up, **timing.figures()
            )
    report.publish(json_path)


if __name__ == "__main__":
    main()
