"""Painted cels as pictures or in layers, and their doubts as CSV."""

import re
import warnings
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from gpuflow.errors import GpuflowWarning, InputError
from gpuflow.io.exporters.tables import write_table
from gpuflow.io.exporters.target import Target
from gpuflow.io.paths import PathLike, absolute
from gpuflow.io.result import flag_names, values_of
from gpuflow.jobs.paint.corrections import has_corrections
from gpuflow.jobs.paint.layers import as_image, mattes, write_openraster
from gpuflow.jobs.paint.palette import Palette, code, read_palette
from gpuflow.jobs.paint.results import box_columns, palette_of
from gpukernels.paint.cel import Cel, flatten
from gpukernels.paint.ink import packed
from gpukernels.paint.palettes import exchange

_PICTURES = {"png": {}, "tga": {"compression": "tga_rle"}}
_LAYERED = ("layers", "ora")
_NAMES_LISTED = 6
_LIST = "doubts.csv"


def export_cels(
    result: xr.Dataset, target: Target, format: str | None = None, palette: PathLike | None = None
) -> None:
    """A folder gets each cel under its drawing's name, and ``doubts.csv``, which can go alone."""
    if target.suffix not in ("", ".csv"):
        raise target.unknown_format("", ".csv")
    kind = format and format.lower()
    if kind is not None and kind not in (*_PICTURES, *_LAYERED):
        raise InputError(f"Cels cannot be written as {format!r}; choose png, tga, layers or ora.")
    if (kind in _LAYERED or palette is not None) and "paint" not in result:
        raise InputError(
            "This result is from version 0.1, and has no layers; paint it again with --overwrite."
        )
    own = palette_of(result)
    other = own if palette is None else _counterpart(own, palette)
    if target.suffix:
        write_table(target.file(), _doubts(result, own))
        return
    list_name = _free_list_name(target.path)
    write_table(target.file(list_name), _doubts(result, own))
    cuts, files = result["cut"].values.tolist(), result["file"].values.tolist()
    sides = np.column_stack([result["height"].values, result["width"].values])
    dpis = result["dpi"].values if "dpi" in result else np.full((len(files), 2), np.nan)
    for frame, (cut, file) in enumerate(zip(cuts, files, strict=True)):

        def read(name: str, frame: int = frame) -> NDArray[np.uint8]:
            return values_of(result[name][(frame, *map(slice, sides[frame]))])

        def path_of(name: str, cut: str = cut) -> Path:
            return target.file(f"{cut}/{name}" if cut else name)

        if kind not in _LAYERED and palette is None:
            _save(path_of(_cel_name(Path(file), kind)), read("painted"), dpis[frame])
            continue
        cel = Cel(*map(read, Cel._fields))
        paints = (
            [(own.name_of(colour), matte) for colour, matte in mattes(cel.paint, own.colours)]
            if kind in _LAYERED
            else []
        )
        cel = cel if palette is None else _recoloured(cel, own, other)
        name = _cel_name(Path(file), "png" if kind == "layers" else kind)
        if kind == "ora":
            write_openraster(path_of(name), cel, paints, dpis[frame])
        elif kind == "layers":
            for folder, pixels in _layers(cel, paints, own):
                _save(path_of(f"{folder}/{name}"), pixels, dpis[frame], keep_alpha=True)
        else:
            _save(path_of(name), cel.painted, dpis[frame])
    if list_name != _LIST:
        kept = target.path / _LIST
        print(f"{kept} holds corrections and is kept; the new doubts are in {list_name}.")


def _free_list_name(folder: Path) -> str:
    """A list that the painter has filled in is kept, whether or not it has been used yet."""
    names = (f"doubts-{number}.csv" if number > 1 else _LIST for number in count(1))
    return next(
        name for name in names if not ((folder / name).is_file() and has_corrections(folder / name))
    )


def _layers(
    cel: Cel, paints: list[tuple[str, NDArray[np.bool_]]], palette: Palette
) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    """Each with its folder. Those of mattes are numbered, as two names may be spelt alike there."""
    yield "paint", cel.paint
    yield "lines", cel.lines
    for name, matte in paints:
        spelt = re.sub(r"[^\w-]+", "_", name).strip("_")[:64]
        yield f"mattes/{palette.names.index(name) + 1:02d}_{spelt}", matte * np.uint8(255)


def _save(
    path: Path, pixels: NDArray[np.uint8], dpi: NDArray[Any], keep_alpha: bool = False
) -> None:
    # Where white stands for paper, painting programs expect no alpha channel.
    if not keep_alpha and pixels[..., 3].min() == 255:
        pixels = pixels[..., :3]
    resolution = {"dpi": tuple(dpi)} if np.isfinite(dpi).all() else {}
    as_image(pixels).save(path, **_PICTURES[path.suffix[1:].lower()], **resolution)


def _counterpart(own: Palette, path: PathLike) -> Palette:
    """`own` in the colours that another palette has under the same names."""
    given = read_palette(path)
    theirs = dict(zip(map(str.casefold, given.names), given.colours.tolist(), strict=True))
    lacking = [name for name in own.names if name.casefold() not in theirs]
    if len(lacking) == len(own.names):
        raise InputError(
            f"The palette {absolute(path)} shares no name with the result; paint with --palette, "
            "and use that one's names."
        )
    if lacking:
        listed = ", ".join(lacking[:_NAMES_LISTED]) + (", ..." if lacking[_NAMES_LISTED:] else "")
        message = f"The palette {absolute(path)} lacks {listed}; those colours stay as they are."
        warnings.warn(message, GpuflowWarning, stacklevel=4)
    colours = [
        theirs.get(n.casefold(), c) for n, c in zip(own.names, own.colours.tolist(), strict=True)
    ]
    return own._replace(colours=np.array(colours, np.uint32))


def _recoloured(cel: Cel, own: Palette, other: Palette) -> Cel:
    paint, lines = (exchange(layer, own.colours, other.colours) for layer in (cel.paint, cel.lines))
    is_bare = (paint[..., 3] | lines[..., 3]) == 0
    paper = np.array([255, 255, 255, cel.painted[..., 3].max(where=is_bare, initial=0)], np.uint8)
    return Cel(
        np.where(is_bare[..., None], cel.painted, flatten(paint, lines, paper)), paint, lines
    )


def _cel_name(drawing: Path, format: str | None) -> str:
    own = drawing.suffix[1:].lower()
    chosen = format or (own if own in _PICTURES else "png")
    return drawing.name if chosen == own else f"{drawing.stem}.{chosen}"


def _doubts(result: xr.Dataset, palette: Palette) -> pd.DataFrame:
    spell = palette.name_of if "palette" in result.attrs["parameters"] else code

    def spelt(name: str) -> list[str]:
        return [spell(colour) for colour in packed(result[name].values).tolist()]

    frames = result["doubt_index"].values
    columns = {
        "cut": result["cut"].values[frames].tolist(),
        "frame": result["doubt_frame"].values,
        "file": result["file"].values[frames].tolist(),
        **box_columns(result["doubt_box"]),
        "area": result["doubt_area"].values,
        "reason": flag_names(result["doubt_reason"]),
        "confidence": result["doubt_confidence"].values.astype(np.float64).round(3),
        "guess": spelt("doubt_guess"),
        "painted": np.full(len(frames), int(not result.attrs["parameters"]["strict"])),
    }
    if "doubt_point" in result:
        x, y = result["doubt_point"].values.T
        second = spelt("doubt_second")
        # Once a painter has filled in the last column, this is a table of corrections.
        columns |= {
            "second": second,
            "doubt": np.arange(len(frames)) + 1,
            "x": x,
            "y": y,
            "colour": [None] * len(frames),
        }
    return pd.DataFrame(columns)
