"""From a detector's frames to its pedestal, histograms, gain, threshold, noise and bad pixels."""

from pathlib import Path
from typing import Any

from gpuflow.jobs._family import Family, Handlers
from gpuflow.jobs.detector.commands import add_commands


def _plots() -> Handlers:
    from gpuflow.jobs.detector.plots import counts, fit, pedestal, scurves

    return {
        "pedestal": pedestal.plot_pedestal,
        "histogram": counts.plot_histogram,
        "fit-peaks": fit.plot_fit,
        "fit-scurves": scurves.plot_scurves,
    }


def _demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    from gpuflow.jobs.detector.demo import demo

    return demo(folder, **options)


def _scan_demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    from gpuflow.jobs.detector.scan_demo import demo

    return demo(folder, **options)


FAMILY = Family(
    workflows=("pedestal", "histogram", "fit-peaks", "fit-scurves"),
    add_commands=add_commands,
    plots=_plots,
    demos={"histogram": _demo, "scurves": _scan_demo},
    rank=1,
)
