"""The axes that a TIFF's pages run along, as ImageJ, tifffile and MetaMorph record them."""

import json
from math import prod
from typing import Any, NamedTuple

from gpuflow.io.readers.layout import MAX_CHANNELS
from gpuflow.io.readers.tiff_labels import is_placed
from gpuflow.io.readers.tiff_pages import Form, is_grey

_METAMORPH_PLANES_TAG = 33629
_TIFFFILE_AS_IMAGEJ = "1.11a"
_NAMES = {"S": "rgb", "Q": "", "I": ""}
COLOUR = "rgb"


class Axis(NamedTuple):
    """Its name is empty if the file gives none."""

    name: str
    length: int


def declared_axes(tiff: Any, first: Any) -> list[Axis]:
    """Those that the pages run along, if the writer recorded them."""
    if tiff.is_imagej:
        said = tiff.imagej_metadata
        frames, slices, channels = (said.get(n, 1) for n in ("frames", "slices", "channels"))
        if channels == first.samplesperpixel and said.get("images") == frames * slices:
            channels = 1
        if frames * slices * channels > 1:
            return [Axis("t", frames), Axis("z", slices), Axis("c", channels)]
        return [Axis("", said.get("images", 1))]
    if _METAMORPH_PLANES_TAG in first.tags:
        return [Axis("", first.tags[_METAMORPH_PLANES_TAG].count)]
    return _shaped(first)[0]


def _shaped(first: Any) -> tuple[list[Axis], list[Axis]]:
    """The axes in tifffile's own description: those of the pages, and those within one."""
    if not (first.shaped_description or "").startswith("{"):
        return [], []
    said = json.loads(first.shaped_description)
    letters = str(said.get("axes", ""))
    letters = letters if len(letters) == len(said["shape"]) else "Q" * len(said["shape"])
    pairs = zip(letters, said["shape"], strict=True)
    outer = [Axis(_NAMES.get(letter.upper(), letter.lower()), int(n)) for letter, n in pairs]
    inner: list[Axis] = []
    while outer and prod(axis.length for axis in inner) < first.size:
        inner.insert(0, outer.pop())
    return (outer, inner) if prod(axis.length for axis in inner) == first.size else ([], [])


def plain_page_axes(first: Any, form: Form, *, has_bands: bool = False) -> list[Axis]:
    """Those within a page, by its tags alone. Grey planes are frames, unless they are bands."""
    names = ("" if is_grey(first) and not has_bands else COLOUR, "", "row", "col", COLOUR)
    axes = map(Axis, names, form.shape)
    return [axis for axis in axes if axis.length > 1 or axis.name in ("row", "col")]


def page_axes(tiff: Any, first: Any, form: Form) -> list[Axis]:
    """Those within a page, by the names that its writer gave them, if any."""
    plain = plain_page_axes(first, form, has_bands=tiff.is_ome or is_placed(first))
    outer, inner = _shaped(first)
    named = [axis for axis in inner if axis.length > 1]
    pixels = sorted(a.name for a in (*outer, *named) if a.name in ("y", "x") and a.length > 1)
    is_named = pixels == ["x", "y"] and [a.length for a in named] == [a.length for a in plain]
    return named if is_named and not tiff.is_imagej else plain


def imagej_names_no_channels(tiff: Any) -> bool:
    """Whether tifffile wrote an ImageJ file with nothing that speaks of real channels."""
    said = tiff.imagej_metadata if tiff.is_imagej else {}
    is_bare = said.get("mode", "grayscale") == "grayscale" and not {"Labels", "LUTs"} & set(said)
    return is_bare and said.get("ImageJ") == _TIFFFILE_AS_IMAGEJ


def is_stack_called_channels(axes: list[Axis], first: Any) -> bool:
    """For ImageJ and OME, tifffile calls the pages of any 3-D array channels unless told not to.

    A few grey pages are taken at its word. Many, or coloured ones, are frames.
    """
    long = [axis for axis in axes if axis.length > 1]
    if [axis.name for axis in long] != ["c"]:
        return False
    return bool(long[0].length > MAX_CHANNELS or first.samplesperpixel > 1)
