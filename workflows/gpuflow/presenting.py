"""A picture and an export for every result: its family's own, or else the default."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from gpuflow.errors import GpuflowError, InputError
from gpuflow.io.exporters.datasets import export_arrays
from gpuflow.io.exporters.target import Target
from gpuflow.io.lazy_files import files_behind
from gpuflow.io.origins import Origins
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import open_frames
from gpuflow.io.result import naming_damage, open_briefly
from gpuflow.jobs import families
from gpuflow.jobs._family import Family

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

_DOTS_PER_INCH = 150


def plot(
    result: "xr.Dataset | PathLike",
    path: PathLike | None = None,
    *,
    overwrite: bool = False,
    **options: Any,
) -> "Figure":
    """Draw the picture that suits a result. It is made without pyplot, so it needs no display.

    Parameters
    ----------
    result
        What a job returned, or the path of its store.
    path
        Where to save the picture. Its suffix chooses the format, such as .png, .pdf or .svg.
    overwrite
        Replace the file if it exists, unless the result was made from it.
    options
        Where the workflow has them: ``pixels``, the ``(row, col)`` whose spectra are drawn;
        ``frames``, the frames to show; ``source``, the job's input, if it has moved or was an
        array in memory.

    Raises
    ------
    InputError
        If an option does not suit the result, or `path` cannot be written.
    """
    from gpuflow.plotting.overview import plot_overview  # An export needs no Matplotlib.

    dataset = open_briefly(result)
    workflow, family = _origin("plot", dataset)
    plotter = (family.plots() if family else {}).get(workflow, plot_overview)
    options = _checked(f"plot a {workflow} result", plotter, options)
    if path is None:
        with naming_damage(dataset):
            return cast("Figure", plotter(dataset, **options))
    origins = _origins(dataset, options.get("source"))
    with naming_damage(dataset), Target(_picture_path(path), overwrite, origins) as target:
        draft = target.file()  # before the long pass over the result
        figure: Figure = plotter(dataset, **options)
        try:
            figure.savefig(draft, dpi=_DOTS_PER_INCH)
        except OSError as error:
            cause = error.strerror or error
            raise InputError(f"Cannot write {path} ({cause}); choose another path.") from error
    return figure


def export(
    result: "xr.Dataset | PathLike", dest: PathLike, *, overwrite: bool = False, **options: Any
) -> list[Path]:
    """Write a result in another format, and return the files.

    Parameters
    ----------
    result
        What a job returned, or the path of its store.
    dest
        A file, whose suffix chooses the format, or a folder for all that the workflow exports.
        Each workflow's page lists its formats.
    overwrite
        Replace files that exist, other than the result's inputs. If one is refused, nothing is
        written.
    options
        Where the workflow has them: ``arrays`` (names); ``format``, for the files of a folder or
        the kind of a table; ``source``, the job's input, if it has moved or was an array in memory;
        ``palette``, to recolour painted cels.
    """
    dataset = open_briefly(result)
    workflow, family = _origin("export", dataset)
    exporter = (family.exports() if family else {}).get(workflow, export_arrays)
    options = _checked(f"export a {workflow} result", exporter, options)
    origins = _origins(dataset, options.get("source"), files_behind(options.get("palette")))
    with naming_damage(dataset), Target(dest, overwrite, origins) as target:
        exporter(dataset, target, **options)
    return target.files


def _origin(verb: str, result: "xr.Dataset") -> tuple[str, Family | None]:
    """The result's workflow, and its family unless it is a user's own."""
    workflow = result.attrs.get("workflow")
    if not (workflow and result.data_vars):
        found = "holds no array" if workflow else "names no workflow"
        raise InputError(
            f"Cannot {verb} a dataset that {found}; give the result of a gpuflow command."
        )
    if result.attrs.get("complete") is False:
        raise InputError(f"Cannot {verb} an unfinished result; run its command again to resume it.")
    return workflow, next((each for each in families() if workflow in each.workflows), None)


def _origins(
    result: "xr.Dataset", moved_input: Any = None, also_read: Sequence[str] = ()
) -> Origins:
    others = list(also_read)
    if moved_input is not None:
        with suppress(GpuflowError):  # The plot says what is wrong with it.
            others += open_frames(moved_input).local_paths()
    return Origins(result.attrs, result.encoding.get("source"), others)


def _checked(aim: str, function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, if `function` takes them."""
    given = {name: value for name, value in options.items() if value is not None}
    parameters = inspect.signature(function).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.default is not parameter.empty]
    if unknown := sorted(given.keys() - set(known)):
        remedy = f"it takes {', '.join(known)}" if known else "leave it out"
        raise InputError(f"To {aim} there is no option {unknown[0]}; {remedy}.")
    return given


def _picture_path(path: PathLike) -> Path:
    from matplotlib.backend_bases import FigureCanvasBase

    target = Path(path).expanduser()
    formats = FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}  # PGF needs LaTeX
    if target.suffix[1:].lower() not in formats:
        suffixes = ", ".join(f".{name}" for name in sorted(formats))
        raise InputError(f"{target} names no picture format; end it with one of {suffixes}.")
    if target.is_dir():
        raise InputError(f"Cannot write {target} (it is a folder); choose another path.")
    if not target.parent.is_dir():
        raise InputError(f"The folder {target.parent} does not exist; create it or choose another.")
    return target
