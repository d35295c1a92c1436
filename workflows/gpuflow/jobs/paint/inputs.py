"""Numbered drawings and their keys, read as 8-bit RGBA."""

import copy
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import GpuflowError, InputError, import_extra
from gpuflow.io.description import Description
from gpuflow.io.lazy_files import ZARR_METADATA
from gpuflow.io.paths import PathLike, absolute
from gpuflow.io.readers import SourceLike, open_frames
from gpuflow.io.readers.files import open_file
from gpuflow.io.readers.formats import format_by_name
from gpuflow.io.readers.interpreting import require_one_channel
from gpuflow.io.readers.listing import (
    entries,
    is_pattern,
    kind_of,
    listed_files,
    matches,
    name_of,
    not_found,
)
from gpuflow.io.source import Region, Source, Stamp

KeysLike: TypeAlias = PathLike | Sequence[PathLike] | Mapping[int, Any] | Mapping[str, Any]

_PICTURES = ("PNG", "TGA", "TIFF", "BMP", "JPEG")
_HAVE_DPI = ("PNG", "TIFF", "BMP", "JPEG")
# A single letter after the number marks an in-between, as in 2, 2a, 3.
_LAST_NUMBER = re.compile(r"([0-9]+)([a-z](?![a-z]))?[^0-9]*$", re.IGNORECASE)
_MOST_DIGITS = 18


@dataclass(frozen=True)
class Drawing:
    """One picture: a file, or a frame of a stack. `cut` is its sub-folder, or "" without one."""

    cut: str
    number: int
    name: str
    source: Source
    frame: int = 0
    letter: str = ""

    @property
    def place(self) -> tuple[str, int, str]:
        """Drawings are sorted by this."""
        return self.cut, self.number, self.letter

    @property
    def dpi(self) -> tuple[float, float]:
        """Across and down, or NaN if the file does not say."""
        if format_by_name(self.source.location) in _HAVE_DPI:
            pillow = import_extra("PIL.Image", "images", "Reading pictures")
            with suppress(OSError, GpuflowError), open_file(self.source.location) as file:
                across, down = pillow.open(file, formats=_HAVE_DPI).info.get("dpi", (0, 0))
                if min(across, down) > 1:  # TIFF has 1 for none.
                    return float(across), float(down)
        return np.nan, np.nan

    @property
    def shape(self) -> tuple[int, ...]:
        """Rows and columns."""
        return self.source.shape[1:3]

    @property
    def stem(self) -> str:
        """The name without its suffix."""
        return self.name.rpartition(".")[0] or self.name

    def __str__(self) -> str:
        is_file = format_by_name(self.source.location) in _PICTURES and self.source.shape[0] == 1
        return self.source.location if is_file else f"{self.source.location} (number {self.number})"

    def read(self) -> NDArray[np.uint8]:
        """(rows, cols, 4) RGBA."""
        pixels = np.atleast_3d(self.source.frame(self.frame))
        if pixels.dtype not in (np.uint8, np.uint16, np.bool_):
            pixels = self._narrowed(pixels)
        if pixels.dtype != np.uint8:
            pixels = np.rint(pixels * np.float32(255 if pixels.dtype == bool else 1 / 257))
        if pixels.shape[2] == 4:
            return pixels.astype(np.uint8, copy=False)
        rgba = np.empty((*self.shape, 4), np.uint8)
        rgba[..., :3] = pixels[..., : 3 if pixels.shape[2] == 3 else 1]
        rgba[..., 3] = pixels[..., 1] if pixels.shape[2] == 2 else 255
        return rgba

    def _narrowed(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Whole numbers as 8 bits if they fit, or else as 16."""
        top = pixels.max()
        with np.errstate(invalid="ignore"):
            narrow = pixels.astype(np.uint8 if top < 1 << 8 else np.uint16)
        may_be_fractions = pixels.dtype.kind == "f" and top == 1
        if may_be_fractions or not np.array_equal(narrow, pixels):
            raise InputError(
                f"{self} holds {pixels.dtype} values from {pixels.min()} to {top}; convert it to "
                "whole numbers of 8 or 16 bits, with white at 255 or 65535."
            )
        return narrow


class Drawings(Source):
    """Drawings in order of cut and number. Those of a smaller cut are padded with zeros."""

    def __init__(self, location: str, items: Sequence[Drawing]) -> None:
        self.location = location
        self.items = sorted(items, key=lambda item: item.place)
        for before, item in zip(self.items, self.items[1:], strict=False):
            if item.place == before.place:
                raise InputError(
                    f"{before} and {item} both have the number {item.number}{item.letter}; keep "
                    "one, or put each sequence in a sub-folder of its own."
                )
            if item.cut == before.cut:
                _require_same_size(item, before)
        rows, cols = (max(item.shape[axis] for item in self.items) for axis in (0, 1))
        self.shape, self.dtype = (len(self.items), rows, cols, 4), np.dtype(np.uint8)
        self.chunks = (1, *self.shape[1:])
        first = self.items[0].source
        is_one_stack = len(self._sources()) == 1 and first.shape[0] == len(self.items)
        self.description = (
            first.description
            if is_one_stack
            else Description(pixel_size=first.description.pixel_size)
        )

    def cuts(self) -> dict[str, range]:
        """The frames of each cut."""
        names = [item.cut for item in self.items]
        return {n: range(names.index(n), names.index(n) + names.count(n)) for n in sorted({*names})}

    def find(self, cut: str, number: int, letter: str) -> int | None:
        """A drawing's position. A letter that all of a cut's names share tells nothing."""
        frames = [n for n, item in enumerate(self.items) if item.place[:2] == (cut, number)]
        is_plain = len({item.letter for item in self.items if item.cut == cut}) == 1
        return next((n for n in frames if is_plain or self.items[n].letter == letter), None)

    def read(self, region: Region, out: NDArray[Any]) -> None:
        """Fill `out` with `region`."""
        for item, target in zip(self.items[region[0]], out, strict=True):
            pixels = item.read()[region[1:]]
            target[...] = 0
            target[: len(pixels), : pixels.shape[1]] = pixels

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """The state of each drawing."""
        for item in self.items[region[0]]:
            yield from item.source.frame_stamps(item.frame)

    def fingerprint(self) -> dict[str, Any]:
        """Adds a hash of the numbers and of where each drawing comes from."""
        numbers = [(item.cut, item.number, item.name) for item in self.items]
        described = json.dumps([numbers, [source.fingerprint() for source in self._sources()]])
        digest = hashlib.sha256(described.encode()).hexdigest()
        return super().fingerprint() | {"drawings_sha256": digest}

    def local_paths(self) -> list[str]:
        """The files that are local."""
        return [path for source in self._sources() for path in source.local_paths()]

    def shared_through(self, folder: str) -> "Drawings":
        """Drawings held in memory are written to `folder`."""
        readable = {source: source.shared_through(folder) for source in self._sources()}
        shared = copy.copy(self)
        shared.items = [replace(item, source=readable[item.source]) for item in self.items]
        return shared

    def _sources(self) -> list[Source]:
        return list(dict.fromkeys(item.source for item in self.items))


def open_drawings(lines: SourceLike, channel: int | str | None = None) -> Drawings:
    """Numbered pictures; a folder with such a folder for each cut; or a stack, numbered from 1."""
    if isinstance(lines, Drawings):
        return lines
    if files := _picture_files(lines):
        return Drawings(_location(lines), [_open_picture(*each, channel) for each in files])
    stack = _checked(open_frames(lines, channel=channel))
    if not stack.shape[0]:
        raise InputError(f"{stack.location} holds no drawings; give at least one.")
    items = [Drawing("", n + 1, f"{n + 1:04d}", stack, n) for n in range(stack.shape[0])]
    return Drawings(stack.location, items)


def open_painted(given: KeysLike, drawings: Drawings, role: str = "key") -> Drawings:
    """Pictures that go with some of `drawings`: numbered ones, or ``{number: picture}``.

    With several cuts, a picture belongs to the cut that its folder is named after.
    """
    cuts = drawings.cuts()
    if isinstance(given, Mapping):
        location, items = f"{role}s by number", [_numbered_key(*entry) for entry in given.items()]
    else:
        location = _location(given)
        items = [_open_picture(cut, file) for cut, file in _picture_files(given)]
    if not items:
        raise InputError(
            f"There is no {role} in {location}; give a painted picture that has its drawing's "
            "number in its name."
        )
    for index, item in enumerate(items):
        folder = name_of(item.source.location.rpartition("/")[0])
        cut = next(iter(cuts)) if len(cuts) == 1 and not item.cut else folder
        cut = "" if "" in cuts else cut
        if (frame := drawings.find(cut, item.number, item.letter)) is None:
            where = f" in a cut named {cut}" if cut else ""
            raise InputError(
                f"The {role} {item} has no drawing numbered {item.number}{item.letter}{where}; "
                "rename it or leave it out."
            )
        items[index] = replace(item, cut=cut, letter=drawings.items[frame].letter)
        _require_same_size(item, drawings.items[frame])
    return Drawings(location, items)


def open_sheet(picture: Any) -> Drawings:
    """A single picture that belongs to no drawing, from a path or an array."""
    source = _numbered_key(0, picture).source
    return Drawings(source.location, [Drawing("", 0, name_of(source.location), source)])


def number_in(name: str) -> tuple[int, str] | None:
    """The last number in a drawing's name, and the letter after it."""
    found = _LAST_NUMBER.search(name)
    if not found or len(found[1]) > _MOST_DIGITS:
        return None
    return int(found[1]), (found[2] or "").lower()


def _as_paths(given: object) -> list[Any]:
    paths = list(given) if isinstance(given, list | tuple) else [given]
    return paths if all(isinstance(path, str | os.PathLike) for path in paths) else []


def _location(given: object) -> str:
    paths = _as_paths(given)
    return absolute(paths[0]) if paths else f"this {type(given).__name__}"


def _picture_files(given: object) -> list[tuple[str, str]]:
    """The cut and the location of each picture; none if `given` is something else."""
    files = []
    for path in _as_paths(given):
        location = absolute(path)
        kind = kind_of(location)
        if kind == "directory":
            files += _pictures_in(location)
        elif kind == "file":
            files += [("", file) for file in listed_files([path]) if is_picture(file)]
        elif is_pattern(location):
            files += [("", file) for file in matches(location) if is_picture(file)]
        elif "::" not in location:
            raise not_found(location)
    is_stack = len(files) == 1 and open_frames(files[0][1]).shape[0] > 1
    return [] if is_stack else files


def _pictures_in(folder: str) -> list[tuple[str, str]]:
    found = entries(folder)
    if pictures := [("", file) for file in found if is_picture(file)]:
        return pictures
    if set(ZARR_METADATA) & set(map(name_of, found)) or kind_of(f"{folder}/.zarray"):
        return []
    cuts = [entry for entry in found if kind_of(entry) == "directory"]
    return [(name_of(cut), file) for cut in cuts for file in entries(cut) if is_picture(file)]


def is_picture(file: str) -> bool:
    """Going by its name."""
    return format_by_name(file) in _PICTURES


def _open_picture(cut: str, file: str, channel: int | str | None = None) -> Drawing:
    if not (found := number_in(name_of(file).rpartition(".")[0])):
        raise InputError(f"{file} has no number in its name; name it like A0001.png or move it.")
    return Drawing(cut, found[0], name_of(file), _one_picture(file, channel), letter=found[1])


def _numbered_key(number: object, picture: Any) -> Drawing:
    found = (int(number), "") if isinstance(number, Integral) else None
    if isinstance(number, str) and re.fullmatch("[0-9]+[a-z]", number):
        found = number_in(number)
    if not found:
        raise InputError(f"Keys must be given by their drawing's number, not by {number!r}.")
    is_path = isinstance(picture, str | os.PathLike)
    source = _one_picture(picture if is_path else np.asarray(picture)[None])
    return Drawing("", found[0], str(number), source, letter=found[1])


def _one_picture(picture: Any, channel: int | str | None = None) -> Source:
    source = _checked(open_frames(picture, channel=channel))
    if source.shape[0] != 1:
        raise InputError(f"{source.location} holds {source.shape[0]} pictures; give one a file.")
    return source


def _checked(source: Source) -> Source:
    require_one_channel(source, or_colour=True)
    if source.invalid_value is not None:
        raise InputError(
            f"{source.location} marks samples as missing ({source.invalid_value}), which a "
            "drawing cannot have; save it without that mark."
        )
    return source


def _require_same_size(item: Drawing, model: Drawing) -> None:
    if item.shape != model.shape:
        raise InputError(
            f"{item} is {item.shape[1]} x {item.shape[0]} pixels but {model} is {model.shape[1]} x "
            f"{model.shape[0]}; give the drawings and keys of a cut one size."
        )
