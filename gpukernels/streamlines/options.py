"""Now in `gpukernels.streamlines`."""

from gpukernels.streamlines.settings import Direction

__all__ = ["Direction"]
