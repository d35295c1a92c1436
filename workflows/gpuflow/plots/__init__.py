"""Pictures of results. Figures are made without pyplot, so they need no display."""

import os
from collections.abc import Sequence
from pathlib import Path

import xarray as xr
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from gpuflow.errors import InputError
from gpuflow.plots.frames import plot_frames
from gpuflow.plots.histogram import plot_histogram

__all__ = ["plot", "plot_frames", "plot_histogram"]

_PLOTTERS = {"histogram": plot_histogram, "ingest": plot_frames}
_DOTS_PER_INCH = 150


def plot(
    result: xr.Dataset,
    path: str | os.PathLike[str] | None = None,
    *,
    pixels: Sequence[tuple[int, int]] | None = None,
) -> Figure:
    """Draw the picture that suits a result.

    Parameters
    ----------
    result
        What a job returned, or its store opened with `xarray.open_zarr`.
    path
        Where to save the picture. Its suffix chooses the format, such as .png, .pdf or .svg.
    pixels
        ``(row, col)`` of pixels to mark. For a histogram, their spectra are drawn.

    Raises
    ------
    InputError
        If the result has no picture, a pixel is outside the frame or `path` cannot be written.
    """
    workflow = result.attrs.get("workflow")
    if workflow not in _PLOTTERS:
        found = f"a result of {workflow!r}" if workflow else "a dataset that names no workflow"
        raise InputError(f"Cannot plot {found}; give a result of {' or '.join(_PLOTTERS)}.")
    target = None if path is None else _picture_path(path)  # before the long pass over the result
    figure = _PLOTTERS[workflow](result, pixels)
    if target is not None:
        try:
            figure.savefig(target, dpi=_DOTS_PER_INCH)
        except OSError as error:
            cause = error.strerror or error
            raise InputError(f"Cannot write {target} ({cause}); choose another path.") from error
    return figure


def _picture_path(path: str | os.PathLike[str]) -> Path:
    target = Path(path).expanduser()
    formats = FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}  # PGF needs LaTeX
    if target.suffix[1:].lower() not in formats:
        suffixes = ", ".join(f".{name}" for name in sorted(formats))
        raise InputError(f"{target} names no picture format; end it with one of {suffixes}.")
    if not target.parent.is_dir():
        raise InputError(f"The folder {target.parent} does not exist; create it or choose another.")
    return target
