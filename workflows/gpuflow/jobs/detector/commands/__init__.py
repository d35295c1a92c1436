"""The commands for detector frames."""

from gpuflow.jobs._arguments import Commands
from gpuflow.jobs.detector.commands import frames, peaks, photons, scurves


def add_commands(commands: Commands) -> None:
    """Add those of the whole family."""
    for module in (frames, peaks, scurves, photons):
        module.add_commands(commands)
