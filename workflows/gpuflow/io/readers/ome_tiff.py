"""OME-TIFF: which page of which file holds each plane, and what the planes mean."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import DamagedDataError, InputError
from gpuflow.io.description import Description, PixelSize, in_seconds
from gpuflow.io.readers import listing
from gpuflow.io.readers.files import damaged, open_file, reading
from gpuflow.io.readers.layout import some
from gpuflow.io.readers.tiff_pages import opened, page_chain

#: The axes of `Planes.pages`.
AXES = ("image", "t", "z", "c")
# An acquisition that was stopped early lists far more planes than it has, but not any number.
_MOST_UNWRITTEN = 1 << 22


class Planes(NamedTuple):
    """For each plane along `AXES`: the number of its file, its page's offset, and its page."""

    files: list[str]
    pages: NDArray[np.int64]
    warnings: list[str]


@dataclass(frozen=True)
class Ome:
    """The header that covers the file at `location`, whose own UUID is `uuid`."""

    location: str
    uuid: str | None
    root: Element
    #: The file that holds the header.
    holder: str

    @property
    def images(self) -> list[Element]:
        """The ``Pixels`` of each."""
        return self.root.findall("{*}Image/{*}Pixels")

    @property
    def files(self) -> list[str]:
        """Those that hold planes."""
        return list(dict.fromkeys(self._named().values())) or [self.location]

    def _named(self) -> dict[tuple[str | None, str | None], str]:
        keys = dict.fromkeys(map(_key, self.root.iterfind(".//{*}TiffData")))
        # A file that was renamed still knows its UUID, or is the only one that its header names.
        is_alone = len(keys) == 1 and self.holder == self.location
        return {
            (name, uuid): self.location
            if is_alone or (uuid and uuid == self.uuid)
            else _beside(self.location, name or listing.name_of(self.holder))
            for name, uuid in keys
        }

    def chosen(self, number: int | None) -> list[Element]:
        """One image, or all of them if they agree."""
        forms = [
            " x ".join(each.get(f"Size{axis}", "1") for axis in "TZCYX") + f" {each.get('Type')}"
            for each in self.images
        ]
        if number is None and len(set(forms)) == 1:
            return self.images
        if number is None or number >= len(forms):
            listed = some([f"::{index} is {form}" for index, form in enumerate(forms)])
            raise InputError(
                f"{self.location} holds {len(forms)} OME images ({listed}); choose one, as in "
                f"{self.location}::0"
            )
        return [self.images[number]]

    def planes(self, images: Sequence[Element], chain: Sequence[int], samples: int) -> Planes:
        """Find every plane. `chain` has the offset of each page of this file."""
        named = self._named()
        runs = [
            (at, named[_key(data)] if named else self.location, data)
            for at, image in enumerate(images)
            for data in image.findall("{*}TiffData") or ([] if named else [Element("TiffData")])
        ]
        files = {file: n for n, file in enumerate(dict.fromkeys(file for _, file, _ in runs))}
        if missing := [listing.name_of(f) for f in files if listing.kind_of(f) != "file"]:
            raise DamagedDataError(
                f"{self.location} is one of an OME-TIFF set of {len(files)} files, and "
                f"{some(missing)} cannot be found; put all of them in one folder."
            )
        sizes = _sizes(images[0], samples)
        count = prod(sizes.values())
        chains = {self.location: chain}
        found: list[tuple[tuple[Any, ...], list[tuple[int, int, int]]]] = []
        for at, file, data in runs:
            page, length = int(data.get("IFD", 0)), int(data.get("PlaneCount", 1))
            takes_all = not {"IFD", "PlaneCount"} & set(data.attrib)
            # Of a set with a file for each plane, none needs to be opened.
            if file not in chains and (page or length > 1 or takes_all):
                with opened(file) as tiff:
                    chains[file] = list(page_chain(tiff))
            offsets = chains.get(file, [0])
            order = images[at].get("DimensionOrder", "XYCZT")[:1:-1]
            lengths = [sizes[axis] for axis in order]
            corner = [int(data.get(f"First{axis}", 0)) for axis in order]
            start = int(np.ravel_multi_index(corner, lengths))
            page += 0 if named else at * count
            length = min(len(offsets) - page if takes_all else length, count - start)
            if page < 0 or page + length > len(offsets):
                raise damaged(file, f"it describes only {len(offsets)} of its pages")
            index = np.unravel_index(np.arange(start, start + length), lengths)
            place: tuple[Any, ...] = (at, *(index[order.index(axis)] for axis in "TZC"))
            found.append(
                (place, [(files[file], offsets[n], n) for n in range(page, page + length)])
            )
        if len(images) * count > sum(len(rows) for _, rows in found) + _MOST_UNWRITTEN:
            raise ValueError(f"its OME header claims {len(images) * count} planes")
        pages = np.full((len(images), *sizes.values(), 3), -1, np.int64)
        for place, rows in found:
            pages[place] = np.reshape(rows, (-1, 3))
        return Planes(list(files), *self._written(pages))

    def _written(self, pages: NDArray[np.int64]) -> tuple[NDArray[np.int64], list[str]]:
        """Without the end of an acquisition that was stopped early."""
        is_there = pages[..., 0] >= 0
        if is_there.all():
            return pages, []
        shortfall = f"{self.location} has {is_there.sum()} of the {is_there.size} planes that its"
        axis = 1 if pages.shape[1] > 1 else 2
        steps = np.moveaxis(is_there, axis, 0).reshape(pages.shape[axis], -1)
        whole = int(np.argmin(steps.all(axis=1)))
        if not whole or steps[whole + 1 :].any():
            raise InputError(
                f"{shortfall} OME header lists, with gaps among them; choose a whole image with "
                "::NUMBER, or save the planes that were recorded as a stack of their own."
            )
        warning = f"{shortfall} OME header lists; the first {whole} steps in {AXES[axis]} are read."
        return pages.take(range(whole), axis), [warning]


def _key(data: Element) -> tuple[str | None, str | None]:
    uuid = data.find("{*}UUID")
    return (None, None) if uuid is None else (uuid.get("FileName"), (uuid.text or "").strip())


def _beside(location: str, name: str) -> str:
    return location.rpartition("/")[0] + "/" + listing.name_of(name.replace("\\", "/"))


def _sizes(image: Element, samples: int) -> dict[str, int]:
    """In pages. SizeC counts the samples of each page too."""
    t, z, c = (int(image.get(f"Size{axis}", 1)) for axis in "TZC")
    return {"T": t, "Z": z, "C": max(1, c // samples)}


def ome_of(location: str, tiff: Any) -> Ome | None:
    """The header of an open file, which may lie in another. None if it lists no image."""
    if not tiff.pages.first.is_ome:
        return None
    root = ElementTree.fromstring(tiff.pages.first.description)
    ome = Ome(location, root.get("UUID"), root, location)
    if (pointer := root.find("{*}BinaryOnly")) is not None:
        holder = _beside(location, pointer.get("MetadataFile", ""))
        if listing.kind_of(holder) != "file":
            raise DamagedDataError(
                f"{location} is one of an OME-TIFF set whose header is in "
                f"{listing.name_of(holder)}, which cannot be found; put it in the same folder."
            )
        ome = replace(ome, root=_header_in(holder), holder=holder)
    return ome if ome.images else None


def _header_in(location: str) -> Element:
    if location.lower().endswith((".ome", ".xml")):
        with reading(location), open_file(location) as file:
            return ElementTree.parse(file).getroot()
    with opened(location) as tiff:
        return ElementTree.fromstring(tiff.pages.first.description)


def channel_names(image: Element) -> list[str | None]:
    """None for each that has no name."""
    return [channel.get("Name") for channel in image.iterfind("{*}Channel")]


def ome_description(images: Sequence[Element], shape: Sequence[int]) -> Description:
    """Of the planes that were found, whose `shape` is along `AXES`."""
    sizes = {_pixel_size(image) for image in images}
    exposures = {
        _seconds(plane, "ExposureTime") for image in images for plane in image.iterfind("{*}Plane")
    }
    times = np.stack([_times(image, shape[1], shape[2]) for image in images]).ravel()
    step = _length(images[0], "Z") if shape[2] > 1 else None
    return Description(
        channels=tuple(name or str(n) for n, name in enumerate(channel_names(images[0]))),
        pixel_size=sizes.pop() if len(sizes) == 1 else None,
        exposure=exposures.pop() if len(exposures) == 1 else None,
        per_frame={"time": times} if np.isfinite(times).all() else {},
        facts={"z_step_m": step.rows} if step and step.unit == "m" else {},
    )


def _length(image: Element, axis: str) -> PixelSize | None:
    side = float(image.get(f"PhysicalSize{axis}", 0))
    return PixelSize.of(side, side, image.get(f"PhysicalSize{axis}Unit", "um"))


def _pixel_size(image: Element) -> PixelSize | None:
    rows, cols = _length(image, "Y"), _length(image, "X")
    return replace(rows, cols=cols.cols) if rows and cols and rows.unit == cols.unit else None


def _seconds(element: Element, name: str) -> float | None:
    value = in_seconds(float(element.get(name, "nan")), element.get(f"{name}Unit", "s"))
    return float(value) if value is not None and np.isfinite(value) else None


def _timed_planes(image: Element) -> Iterator[tuple[int, int, float]]:
    for plane in image.iterfind("{*}Plane"):
        if (seconds := _seconds(plane, "DeltaT")) is not None:
            yield int(plane.get("TheT", 0)), int(plane.get("TheZ", 0)), seconds


def _times(image: Element, n_times: int, n_slices: int) -> NDArray[np.float64]:
    """When each frame's first channel was taken, or NaN."""
    times = np.full((n_times, n_slices), np.nan)
    for t, z, seconds in _timed_planes(image):
        if 0 <= t < n_times and 0 <= z < n_slices:
            times[t, z] = np.fmin(times[t, z], seconds)
    if np.isnan(times).any() and n_times > 1 and (step := _seconds(image, "TimeIncrement")):
        times[...] = step * np.arange(n_times)[:, None]
    return times
