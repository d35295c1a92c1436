"""A DEM's drainage and flow lines, and the channels and hillslopes that they reveal."""

from pathlib import Path
from typing import Any

from gpuflow.jobs._family import Family, Handlers
from gpuflow.jobs.terrain.commands import add_commands


def _plots() -> Handlers:
    from gpuflow.jobs.terrain import drainage_plots, plots

    return {
        "drainage": drainage_plots.plot_drainage,
        "streamlines": plots.plot_streamlines,
        "hillslopes": plots.plot_hillslopes,
    }


def _exports() -> Handlers:
    from gpuflow.jobs.terrain import drainage_exports, exports

    return {
        "drainage": drainage_exports.export_drainage,
        "streamlines": exports.export_streamlines,
        "hillslopes": exports.export_streamlines,
    }


def _drainage_demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    from gpuflow.jobs.terrain.drainage_demo import demo

    return demo(folder, **options)


def _streamlines_demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    from gpuflow.jobs.terrain.demo import demo

    return demo(folder, **options)


FAMILY = Family(
    workflows=("drainage", "streamlines", "hillslopes"),
    add_commands=add_commands,
    plots=_plots,
    exports=_exports,
    demos={"drainage": _drainage_demo, "streamlines": _streamlines_demo},
    rank=3,
)
