"""Results in the formats that other programs read."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuflow._families import handler
from gpuflow.io.exporters.target import Target
from gpuflow.io.paths import PathLike
from gpuflow.io.result import as_dataset, naming_damage

if TYPE_CHECKING:
    import xarray as xr

__all__ = ["export"]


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
        Replace files that exist. Otherwise they are refused, and nothing is written.
    options
        ``arrays`` (names) and ``format`` (for the files of a folder), where the workflow has them.
    """
    dataset = as_dataset(result)
    options = {name: value for name, value in options.items() if value is not None}
    exporter = handler("export", "gpuflow.io.exporters.{family}:EXPORTERS", dataset.attrs, options)
    with naming_damage(dataset), Target(dest, overwrite) as target:
        exporter(dataset, target, **options)
    return target.files
