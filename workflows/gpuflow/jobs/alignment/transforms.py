"""The transforms that ``warp`` is given: in a result, in a table, or as an array."""

import hashlib
import os
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.exporters.arrays import blocks
from gpuflow.io.paths import PathLike, absolute
from gpuflow.io.readers.ordering import by_digits
from gpuflow.io.result import as_dataset, naming_damage, values_of
from gpuflow.io.source import Source
from gpuflow.io.text import is_table
from gpukernels.sift.warping import checked_field, checked_matrices

if TYPE_CHECKING:
    import xarray as xr

MATRIX_COLUMNS = [f"m{row}{column}" for row in range(3) for column in range(3)]
#: These are the same in every row, so that the table survives being sorted in a spreadsheet.
SIZE_COLUMNS, MARGIN_COLUMN, BEND_COLUMN = ("frame_rows", "frame_cols"), "margin", "bend_left_out"
_FIELD_DIMS = ("frame", "node_row", "node_col", "xy")


class Bend(NamedTuple):
    """A ``field`` with (rows, columns) of `nodes`, which lie `spacing` pixels apart.

    `values` may be lazy. Without them, the field is in the store that has the matrices.
    """

    nodes: tuple[int, int]
    spacing: float
    values: "xr.DataArray | None" = None
    digest: str | None = None


class Transforms(NamedTuple):
    """`sides` are the rows and columns of the frames that they were found on, where known."""

    matrices: NDArray[Any]
    sides: tuple[int, ...] | None = None
    margin: int = 0
    bend: Bend | None = None
    warnings: tuple[str, ...] = ()


def read_transforms(given: Any, stack: Source) -> Transforms:
    """Those for each frame of `stack`, if they suit it."""
    if is_table(given):
        found = _in_table(given)
    elif isinstance(given, str | os.PathLike) or hasattr(given, "data_vars"):
        found = _in_result(as_dataset(given), stack)
    else:
        with as_input_errors():
            found = Transforms(np.asarray(given, float))
    if found.sides not in (None, stack.shape[1:3]):
        raise InputError(
            f"The transforms are for frames of {found.sides} pixels and {stack.location} has "
            f"{stack.shape[1:3]}; give a stack of the same size, or scaled matrices."
        )
    if found.matrices.ndim == 3 and len(found.matrices) != stack.shape[0]:
        raise InputError(
            f"There are {len(found.matrices):,} transforms for the {stack.shape[0]:,} frames of "
            f"{stack.location}; give a stack with a frame for each."
        )
    with as_input_errors():
        return found._replace(matrices=checked_matrices(found.matrices, stack.shape[0]))


def sides_of(result: "xr.Dataset") -> tuple[int, ...] | None:
    """The rows and columns of the frames that a result was made from."""
    return tuple(result.attrs.get("input", {}).get("shape", ())[1:3]) or None


def margin_of(result: "xr.Dataset") -> int:
    """What was added on every side of its frames."""
    return int(result.attrs.get("parameters", {}).get("margin", 0))


def node_spacing_of(result: "xr.Dataset") -> float:
    """In pixels, of a result that has a ``field``."""
    places = [result[name].to_numpy() for name in _FIELD_DIMS[1:3] if name in result.coords]
    spacing = float(next((each[1] for each in places if len(each) > 1), 1))
    is_even = all(np.allclose(each, spacing * np.arange(len(each))) for each in places)
    if len(places) < 2 or not is_even or spacing <= 0:
        raise InputError(
            "The nodes of the field do not lie at even steps from 0 in node_row and node_col; "
            "give the result with all its nodes."
        )
    return spacing


def _in_result(result: "xr.Dataset", stack: Source) -> Transforms:
    if "matrix" not in result:
        raise InputError("The transforms are in a result with no matrix; give that of align.")
    with naming_damage(result):
        matrices = values_of(result["matrix"])
        bend = _bend_in(result) if "field" in result and matrices.ndim == 3 else None
    warnings = []
    # Only version 0.1 stored a status without a score.
    is_of_earlier_files = "score" not in result and "files" in result.attrs.get("input", {})
    if (
        is_of_earlier_files
        and "status" in result
        and (files := stack.local_paths()) != by_digits(files)
    ):
        warnings.append(
            f"The transforms are from version 0.1, which read files like those of {stack.location} "
            "in another order; if it did so for these transforms, align again."
        )
    return Transforms(matrices, sides_of(result), margin_of(result), bend, tuple(warnings))


def _bend_in(result: "xr.Dataset") -> Bend:
    """The field stays where it is stored. It passes through here once, to be hashed."""
    field = result["field"].reset_coords(drop=True)
    if field.dims != _FIELD_DIMS:
        raise InputError(f"The field has the axes {field.dims}; give it {_FIELD_DIMS}.")
    hashed = hashlib.sha256(repr(field.shape).encode())
    whole_frames = field.chunk(dict.fromkeys(_FIELD_DIMS[1:], -1)) if field.chunks else field
    for _, block in blocks(whole_frames):
        with as_input_errors():
            hashed.update(checked_field(block, len(block)).tobytes())
    nodes = (field.shape[1], field.shape[2])
    return Bend(nodes, node_spacing_of(result), field, hashed.hexdigest()[:32])


def _in_table(path: PathLike) -> Transforms:
    """In the order of their ``frame`` column, if there is one."""
    from gpuflow.io.tables import column_names, read_table

    names = {name.replace(" ", "_"): name for name in column_names(path, MATRIX_COLUMNS) or ()}
    if BEND_COLUMN in names:
        raise InputError(
            f"{absolute(path)} is from an alignment with --patch, and a CSV cannot hold its bend; "
            f"give the result itself, or delete the column {BEND_COLUMN} to do without the bend."
        )
    shared = [MARGIN_COLUMN] if MARGIN_COLUMN in names else []
    if names.keys() & set(SIZE_COLUMNS):  # Then a missing margin has been lost, and is not 0.
        shared = [*SIZE_COLUMNS, MARGIN_COLUMN]
    numbered = ["frame"] if "frame" in names else []
    wanted = [*numbered, *shared, *MATRIX_COLUMNS]
    table = read_table(path, [names.get(name, name) for name in wanted]).set_axis(wanted, axis=1)
    if numbered:
        table = table.sort_values("frame")
        _require_every_frame(path, table["frame"].to_numpy())
    said = {name: _one_count(path, name, table[name].to_numpy()) for name in shared if len(table)}
    return Transforms(
        np.asarray(table[MATRIX_COLUMNS].to_numpy().reshape(-1, 3, 3)),
        tuple(said[name] for name in SIZE_COLUMNS if name in said) or None,
        said.get(MARGIN_COLUMN, 0),
    )


def _require_every_frame(path: PathLike, numbers: NDArray[Any]) -> None:
    # Counting from 1 is as plain, since there must be a row for every frame.
    expected = np.arange(len(numbers)) + (numbers[:1] == 1)
    if (wrong := np.flatnonzero(numbers != expected)).size:
        raise InputError(
            f"The frame column of {absolute(path)} has {numbers[wrong[0]]:g} where "
            f"{expected[wrong[0]]} is due; give each frame one row, in any order."
        )


def _one_count(path: PathLike, name: str, column: NDArray[Any]) -> int:
    first, *others = np.unique(column).tolist()
    if others or first < 0 or not first.is_integer():
        held = " and ".join(f"{value:g}" for value in (first, *others[:1]))
        raise InputError(
            f"The {name} column of {absolute(path)} has {held}; give the same whole number of "
            "pixels in every row."
        )
    return int(first)
