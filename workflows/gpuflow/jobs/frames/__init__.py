"""Copying frames into a store, and a user's own function over frames."""

from gpuflow.jobs._family import Family, Handlers
from gpuflow.jobs.frames.commands import add_commands


def _plots() -> Handlers:
    from gpuflow.jobs.frames import plots

    return {"ingest": plots.plot_frames}


FAMILY = Family(
    workflows=("ingest",),
    add_commands=add_commands,
    plots=_plots,
    rank=0,
)
