"""Pictures of results. Figures are made without pyplot, so they need no display."""

from pathlib import Path
from typing import Any

import xarray as xr
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from gpuflow._families import handler
from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike
from gpuflow.io.result import as_dataset, naming_damage

__all__ = ["plot"]

_DOTS_PER_INCH = 150


def plot(result: xr.Dataset | PathLike, path: PathLike | None = None, **options: Any) -> Figure:
    """Draw the picture that suits a result.

    Parameters
    ----------
    result
        What a job returned, or the path of its store.
    path
        Where to save the picture. Its suffix chooses the format, such as .png, .pdf or .svg.
    options
        Where the workflow has them: ``pixels``, the ``(row, col)`` whose spectra are drawn;
        ``frames``, the frames to show; ``source``, the job's input, if it has moved or was an
        array in memory.

    Raises
    ------
    InputError
        If the result has no picture, an option does not suit it or `path` cannot be written.
    """
    dataset = as_dataset(result)
    options = {name: value for name, value in options.items() if value is not None}
    plotter = handler("plot", "gpuflow.presenting.{family}:PLOTTERS", dataset.attrs, options)
    target = None if path is None else _picture_path(path)  # before the long pass over the result
    with naming_damage(dataset):
        figure: Figure = plotter(dataset, **options)
    if target is not None:
        try:
            figure.savefig(target, dpi=_DOTS_PER_INCH)
        except OSError as error:
            cause = error.strerror or error
            raise InputError(f"Cannot write {target} ({cause}); choose another path.") from error
    return figure


def _picture_path(path: PathLike) -> Path:
    target = Path(path).expanduser()
    formats = FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}  # PGF needs LaTeX
    if target.suffix[1:].lower() not in formats:
        suffixes = ", ".join(f".{name}" for name in sorted(formats))
        raise InputError(f"{target} names no picture format; end it with one of {suffixes}.")
    if not target.parent.is_dir():
        raise InputError(f"The folder {target.parent} does not exist; create it or choose another.")
    return target
