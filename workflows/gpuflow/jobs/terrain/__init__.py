"""Flow lines on a DEM, and the channels and hillslopes that they reveal."""

from pathlib import Path
from typing import Any

from gpuflow.jobs._family import Family, Handlers
from gpuflow.jobs.terrain.commands import add_commands


def _plots() -> Handlers:
    from gpuflow.jobs.terrain import plots

    return {"streamlines": plots.plot_streamlines, "hillslopes": plots.plot_hillslopes}


def _exports() -> Handlers:
    from gpuflow.jobs.terrain import exports

    return {"streamlines": exports.export_streamlines, "hillslopes": exports.export_streamlines}


def _demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    from gpuflow.jobs.terrain.demo import demo

    return demo(folder, **options)


FAMILY = Family(
    workflows=("drainage", "streamlines", "hillslopes"),
    add_commands=add_commands,
    plots=_plots,
    exports=_exports,
    demos={"streamlines": _demo},
    rank=3,
)
