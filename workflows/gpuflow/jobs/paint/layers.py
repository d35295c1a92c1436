"""A cel's layers: a matte for each colour, and an OpenRaster file."""

import io
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import import_extra
from gpukernels.paint.cel import Cel
from gpukernels.paint.ink import CLEAR, packed
from gpukernels.paint.palettes import nearest_entries

_THUMBNAIL_SIDE = 256


def as_image(pixels: NDArray[Any]) -> Any:
    """For Pillow."""
    return import_extra("PIL.Image", "images", "Writing pictures").fromarray(pixels)


def mattes(
    paint: NDArray[np.uint8], paints: NDArray[np.uint32]
) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    """Some of `paints` with their pixels. The stray shades of a key go with the nearest."""
    values = packed(paint)
    distinct = np.unique(values)
    owners = np.where(distinct == CLEAR, -1, nearest_entries(distinct, paints, within=255))
    entries = owners[np.searchsorted(distinct, values)]
    for entry in np.unique(owners[owners >= 0]).tolist():
        yield int(paints[entry]), entries == entry


def write_openraster(
    path: Path, cel: Cel, paints: Iterable[tuple[str, NDArray[np.bool_]]], dpi: NDArray[Any]
) -> None:
    """The lines, over a group with a layer for each of the named `paints`."""
    rows, cols = cel.painted.shape[:2]
    image = ElementTree.Element("image", version="0.0.5", w=str(cols), h=str(rows))
    if np.isfinite(dpi).all():
        image.attrib |= {"xres": str(round(dpi[0])), "yres": str(round(dpi[1]))}
    stack = ElementTree.SubElement(image, "stack")
    with zipfile.ZipFile(path, "w") as archive:

        def add(name: str, picture: Any) -> None:
            encoded = io.BytesIO()
            picture.save(encoded, "PNG")
            archive.writestr(name, encoded.getvalue())

        def add_layer(
            parent: ElementTree.Element, name: str, pixels: NDArray[Any], x: int = 0, y: int = 0
        ) -> None:
            source = f"data/{len(archive.namelist())}.png"
            add(source, as_image(pixels))
            shown = "".join(letter for letter in name if letter.isprintable())
            ElementTree.SubElement(parent, "layer", name=shown, src=source, x=str(x), y=str(y))

        archive.writestr("mimetype", "image/openraster")  # It must come first, and uncompressed.
        add_layer(stack, "lines", cel.lines)
        group = ElementTree.SubElement(stack, "stack", name="paint")
        for name, matte in paints:
            ys, xs = (np.flatnonzero(matte.any(axis=axis)) for axis in (1, 0))
            box = np.s_[ys[0] : ys[-1] + 1, xs[0] : xs[-1] + 1]
            add_layer(group, name, cel.paint[box] * matte[box][..., None], xs[0], ys[0])
        if cel.painted[..., 3].max(where=(cel.paint[..., 3] | cel.lines[..., 3]) == 0, initial=0):
            add_layer(stack, "paper", np.full_like(cel.painted, 255))
        archive.writestr("stack.xml", ElementTree.tostring(image, "UTF-8", xml_declaration=True))
        merged = as_image(cel.painted)
        add("mergedimage.png", merged)
        merged.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        add("Thumbnails/thumbnail.png", merged)
