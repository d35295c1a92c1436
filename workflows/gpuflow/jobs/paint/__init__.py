"""Region labelling, and painting line art from keys."""

from pathlib import Path
from typing import Any

from gpuflow.jobs._family import Family, Handlers
from gpuflow.jobs.paint.commands import add_commands


def _plots() -> Handlers:
    from gpuflow.jobs.paint import plots

    return {"paint": plots.plot_cels, "label": plots.plot_labels}


def _exports() -> Handlers:
    from gpuflow.jobs.paint import exports, label_exports

    return {"paint": exports.export_cels, "label": label_exports.export_regions}


def _demo(folder: Path, **options: Any) -> tuple[Path, Path]:
    from gpuflow.jobs.paint.demo import demo

    return demo(folder, **options)


FAMILY = Family(
    workflows=("label", "paint"),
    add_commands=add_commands,
    plots=_plots,
    exports=_exports,
    demos={"paint": _demo},
    rank=5,
)
