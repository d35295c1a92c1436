"""Keypoints of every frame, and the alignment of stacks."""

from pathlib import Path
from typing import Any

from gpuflow.jobs._family import Family, Handlers
from gpuflow.jobs.alignment.commands import add_commands


def _plots() -> Handlers:
    from gpuflow.jobs.alignment import plots

    return {
        "keypoints": plots.plot_keypoints,
        "align": plots.plot_alignment,
        "warp": plots.plot_alignment,
    }


def _exports() -> Handlers:
    from gpuflow.jobs.alignment import exports

    return {
        "keypoints": exports.export_keypoints,
        "align": exports.export_alignment,
        "warp": exports.export_alignment,
    }


def _demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    from gpuflow.jobs.alignment.demo import demo

    return demo(folder, "correlated", **options)


def _sift_demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    from gpuflow.jobs.alignment.demo import demo

    return demo(folder, "aligned", method="features", polish=True, **options)


FAMILY = Family(
    workflows=("keypoints", "align", "warp"),
    add_commands=add_commands,
    plots=_plots,
    exports=_exports,
    demos={"align": _demo, "sift": _sift_demo},
    rank=4,
)
