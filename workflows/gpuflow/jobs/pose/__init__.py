"""Score candidate poses against depth frames, and track an animal through a video."""

from pathlib import Path
from typing import Any

from gpuflow.jobs._family import Family, Handlers
from gpuflow.jobs.pose.commands import add_commands


def _plots() -> Handlers:
    from gpuflow.jobs.pose import plots

    return {"score-poses": plots.plot_scores, "track-pose": plots.plot_track}


def _exports() -> Handlers:
    from gpuflow.jobs.pose import exports

    return {"score-poses": exports.export_scores, "track-pose": exports.export_track}


def _demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    from gpuflow.jobs.pose.demo import demo

    return demo(folder, **options)


FAMILY = Family(
    workflows=("score-poses", "track-pose"),
    add_commands=add_commands,
    plots=_plots,
    exports=_exports,
    demos={"pose": _demo},
    rank=2,
)
