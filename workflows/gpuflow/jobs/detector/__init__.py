"""From a detector's frames to its calibration, and from that to energies and single photons."""

from pathlib import Path
from typing import Any

from gpuflow.jobs._family import Family, Handlers
from gpuflow.jobs.detector.commands import add_commands


def _plots() -> Handlers:
    from gpuflow.jobs.detector.plots import counts, fit, pedestal, photons, scurves

    return {
        "pedestal": pedestal.plot_pedestal,
        "histogram": counts.plot_histogram,
        "fit-peaks": fit.plot_fit,
        "fit-scurves": scurves.plot_scurves,
        "calibrate": photons.plot_calibrated,
        "clusters": photons.plot_clusters,
    }


def _exports() -> Handlers:
    from gpuflow.jobs.detector.exports import export_clusters

    return {"clusters": export_clusters}


def _demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    from gpuflow.jobs.detector.demo import demo

    return demo(folder, **options)


def _scan_demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    from gpuflow.jobs.detector.scan_demo import demo

    return demo(folder, **options)


def _photon_demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    from gpuflow.jobs.detector.photon_demo import demo

    return demo(folder, **options)


FAMILY = Family(
    workflows=("pedestal", "histogram", "fit-peaks", "fit-scurves", "calibrate", "clusters"),
    add_commands=add_commands,
    plots=_plots,
    exports=_exports,
    demos={"histogram": _demo, "scurves": _scan_demo, "photons": _photon_demo},
    rank=1,
)
