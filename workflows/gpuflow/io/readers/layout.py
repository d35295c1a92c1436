"""How an array of any rank becomes a stack of frames."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.description import Description
from gpuflow.io.source import Packing, Region, Source, whole_frame_chunks
from gpukernels._arithmetic import ceil_div
from gpukernels.codecs import Codec

MAX_CHANNELS = 4
_REAL_KINDS = "buif"
_COLOUR_NAMES = {"band", "color", "colour", "rgb", "rgba"}
_CHANNEL_NAMES = {"c", "ch", "channel", "channels", *_COLOUR_NAMES}
FRAME_NAMES = {"frame", "frames", "time", "t"}
# In order of preference: a 4-D scan has y and x for its positions, and others for its pixels.
_PIXEL_NAMES = (
    ({"row", "rows"}, {"col", "cols", "column", "columns"}),
    ({"ky", "qy"}, {"kx", "qx"}),
    ({"y", "lat", "latitude", "northing"}, {"x", "lon", "longitude", "easting"}),
)


@dataclass(frozen=True)
class Layout:
    """For each axis of a stack, the stored axis that it comes from (None for a lone frame).

    Attributes
    ----------
    outer
        For a scan, the stored axes that its frames run along before the first of `axes`.
    names
        Of the stored axes, in lower case, and empty where unknown.
    """

    stored_shape: tuple[int, ...]
    axes: tuple[int | None, ...]
    outer: tuple[int, ...] = ()
    names: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the stack."""
        return self.pick(self.stored_shape)

    @property
    def frame_axes(self) -> tuple[int, ...]:
        """The stored axes that the frames run along."""
        return () if self.axes[0] is None else (*self.outer, self.axes[0])

    @property
    def is_in_order(self) -> bool:
        """Whether the stack has its axes in the stored order."""
        kept = [axis for axis in (*self.outer, *self.axes) if axis is not None]
        return kept == sorted(kept)

    def described(self) -> Description:
        """What the axes alone say: the scan, and channels that are no colours."""
        scan = {self._name(at, i): self.stored_shape[at] for i, at in enumerate(self.frame_axes)}
        channels: tuple[str, ...] = ()
        if len(self.axes) == 4 and (axis := self.axes[3]) is not None:
            count, name = self.stored_shape[axis], self._name(axis, 0)
            is_last = axis == len(self.stored_shape) - 1
            if not (
                count <= MAX_CHANNELS if is_last else name in _COLOUR_NAMES and count in (3, 4)
            ):
                channels = tuple(map(str, range(count)))
        return Description(scan=scan if self.outer else {}, channels=channels)

    def pick(self, lengths: Sequence[int]) -> tuple[int, ...]:
        """The stack's share of one length per stored axis, such as those of a chunk."""
        frames, *pixels = (1 if axis is None else int(lengths[axis]) for axis in self.axes)
        for at, axis in enumerate(self.outer):
            if lengths[axis] != 1:  # It reaches across whole lines of the scan.
                within = (self.stored_shape[inner] for inner in self.frame_axes[at + 1 :])
                return (int(lengths[axis]) * prod(within), *pixels)
        return (frames, *pixels)

    def selections(self, region: Region) -> Iterator[tuple[Region, slice]]:
        """`region` as boxes along the stored axes, each with its frames within `region`."""
        frames, done = region[0], 0
        lengths = [self.stored_shape[axis] for axis in self.frame_axes]
        for box in _boxes(frames.start, frames.stop, lengths) if self.outer else [(frames,)]:
            parts = dict(zip((*self.outer, *self.axes), (*box, *region[1:]), strict=True))
            count = prod(cut.stop - cut.start for cut in box)
            stored = range(len(self.stored_shape))
            yield tuple(parts.get(axis, slice(0, 1)) for axis in stored), slice(done, done + count)
            done += count

    def selection(self, region: Region) -> Region:
        """The least box along the stored axes that holds `region`."""
        boxes = [box for box, _ in self.selections(region)]
        if len(boxes) == 1:
            return boxes[0]
        sides = zip(*boxes, strict=True) if boxes else [[slice(0, 0)]] * len(self.stored_shape)
        return tuple(slice(min(c.start for c in cuts), max(c.stop for c in cuts)) for cuts in sides)

    def region(self, selection: Region) -> Region:
        """The reverse of `selection`, for a layout that has a `packing`."""
        return tuple(slice(0, 1) if axis is None else selection[axis] for axis in self.axes)

    def packing(self, codec: Codec, chunk: Sequence[int]) -> Packing | None:
        """For stored chunks of this shape, if each is a plain box of the stack."""
        shape = self.pick(chunk)
        is_plain = self.is_in_order and not self.outer and prod(shape) == prod(chunk)
        return Packing(codec, shape) if is_plain else None

    def view(self, out: NDArray[Any], selection: Region) -> NDArray[Any]:
        """The frames of one of the `selections` with the stored axes, sharing their memory."""
        lengths = [selection[axis].stop - selection[axis].start for axis in self.frame_axes]
        split = out.reshape(*lengths, *out.shape[1:])  # Splitting an axis never copies.
        kept = [axis for axis in (*self.outer, *self.axes) if axis is not None]
        in_order = split.transpose(np.argsort(kept))
        return in_order[tuple(slice(None) if a in kept else None for a in range(len(selection)))]

    def _name(self, axis: int, number: int) -> str:
        name = self.names[axis] if self.names else ""
        return name if name and self.names.count(name) == 1 else f"axis{number}"


def _boxes(start: int, stop: int, lengths: Sequence[int]) -> Iterator[Region]:
    """A run of places in C order, as few boxes."""
    line = prod(lengths[1:])
    while start < stop:
        first, within = divmod(start, line)
        if whole := 0 if within else (stop - start) // line:
            yield (slice(first, first + whole), *(slice(0, n) for n in lengths[1:]))
            start += whole * line
        else:
            end = min(line, stop - first * line)
            yield from ((slice(first, first + 1), *box) for box in _boxes(within, end, lengths[1:]))
            start = first * line + end


def stack_layout(
    location: str,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    colour: bool | None = None,
    names: Sequence[object] | None = None,
) -> Layout:
    """Find the frames in an array.

    `colour` says whether its last axis holds channels, and `names` what its axes are called, as
    far as either is known. Every axis that holds neither pixels nor channels holds frames.
    """
    shape = tuple(map(int, shape))
    if dtype.kind not in _REAL_KINDS:
        raise InputError(
            f"{location} holds {dtype} values (shape {shape}), not real numbers; "
            "give integer or floating-point frames."
        )
    known = tuple(str(name or "").lower() for name in names or ())
    known = known if len(known) == len(shape) else ("",) * len(shape)
    channel = _channel_axis(shape, known, colour)
    rest = [axis for axis in range(len(shape)) if axis != channel]
    if len(rest) < 2 or (colour and not any(known) and shape[-1] > MAX_CHANNELS):
        raise InputError(
            f"{location} has shape {shape}, which is not a stack of frames; select or reshape it "
            f"to (row, col), (frame, row, col) or (frame, row, col, up to {MAX_CHANNELS} channels)."
        )
    pixels = _pixel_axes(rest, known)
    if channel is not None and shape[channel] != 1:
        pixels.append(channel)
    if any(shape[axis] == 0 for axis in pixels):
        raise InputError(
            f"{location} has shape {shape}, so its frames have no pixels; check how it was made."
        )
    leading = [axis for axis in rest if axis not in pixels and shape[axis] != 1]
    return Layout(shape, (leading[-1] if leading else None, *pixels), tuple(leading[:-1]), known)


def _channel_axis(shape: Sequence[int], names: Sequence[str], colour: bool | None) -> int | None:
    named = [axis for axis, name in enumerate(names) if name in _CHANNEL_NAMES]
    if named and len(shape) > 2:
        return max(named, key=lambda axis: (shape[axis] > 1, axis))
    if colour is None and len(shape) >= 4 and shape[-1] <= MAX_CHANNELS:
        others = FRAME_NAMES.union(*(side for pair in _PIXEL_NAMES for side in pair))
        colour = names[-1] not in others
    return len(shape) - 1 if colour else None


def _pixel_axes(axes: Sequence[int], names: Sequence[str]) -> list[int]:
    """The two that hold rows and columns, in their stored order."""
    unclaimed = [axis for axis in axes if names[axis] not in FRAME_NAMES]
    for pair in _PIXEL_NAMES:
        found = [axis for side in pair for axis in axes if names[axis] in side]
        if len(found) == 2 and sum(axis > max(found) for axis in unclaimed) < 2:
            return sorted(found)
    return list(unclaimed if len(unclaimed) >= 2 else axes)[-2:]


def invalid_value_of(attributes: Mapping[str, Any]) -> float | None:
    """The mark of lost data that `ingest` keeps with the frames."""
    value = attributes.get("invalid_value")
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def choose_stack(location: str, arrays: Mapping[str, tuple[Sequence[int], np.dtype[Any]]]) -> str:
    """The name of the array that is meant, among those of a group or an archive."""
    if "frames" in arrays:
        return "frames"
    numeric = {name: shape for name, (shape, dtype) in arrays.items() if dtype.kind in _REAL_KINDS}
    images = [name for name, shape in numeric.items() if len(shape) >= 2]
    # A dark frame or a mask beside one stack does not make the choice doubtful.
    candidates = [name for name in images if len(numeric[name]) >= 3] or images
    if len(candidates) == 1:
        return candidates[0]
    listed = some([f"{name} {tuple(arrays[name][0])}" for name in sorted(images or arrays)])
    if not candidates:
        raise InputError(
            f"{location} holds no stack of frames (it has {listed or 'no arrays'}); "
            "give an array of numbers with shape (frame, row, col)."
        )
    raise InputError(
        f"{location} holds several arrays that could be the frames ({listed}); "
        f"name one, as in {location}::{min(candidates)}"
    )


def some(names: Sequence[str], limit: int = 12) -> str:
    """A list that is short enough for a message."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def brief(warnings: Sequence[str], limit: int = 5) -> list[str]:
    """The first few of a source's warnings, of which there may be one for each of many files."""
    distinct = list(dict.fromkeys(warnings))
    if (rest := len(distinct) - limit) > 0:
        return [*distinct[:limit], f"There are {rest} more warnings about the input."]
    return distinct


def chunks_under(selection: Region, chunk: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The index of each chunk that `selection` touches."""
    pairs = zip(selection, chunk, strict=True)
    return product(*(range(part.start // n, ceil_div(part.stop, n)) for part, n in pairs))


def overlap(
    region: Region, corner: Sequence[int], shape: Sequence[int]
) -> tuple[Region, Region] | None:
    """What `region` shares with a box, counted from the box's corner and from the region's."""
    in_box, in_region = [], []
    for cut, start, length in zip(region, corner, shape, strict=True):
        low, high = max(cut.start, start), min(cut.stop, start + length)
        if high <= low:
            return None
        in_box.append(slice(low - start, high - start))
        in_region.append(slice(low - cut.start, high - cut.start))
    return tuple(in_box), tuple(in_region)


def chunk_overlaps(
    selection: Region, chunk: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Region, Region]]:
    """The corner of each chunk that `selection` touches, and their `overlap`."""
    for index in chunks_under(selection, chunk):
        corner = tuple(i * n for i, n in zip(index, chunk, strict=True))
        yield corner, *(overlap(selection, corner, chunk) or ((), ()))


def shifted(region: Region, by: Sequence[int]) -> Region:
    """`region`, moved along each axis."""
    return tuple(slice(cut.start + n, cut.stop + n) for cut, n in zip(region, by, strict=True))


class StoredSource(Source):
    """A source over one stored array. Its cached properties are not pickled."""

    def __init__(self, location: str, layout: Layout, dtype: np.dtype[Any]) -> None:
        self.location = location
        self.layout = layout
        self.shape, self.description = layout.shape, layout.described()
        if not layout.is_in_order:
            self.meaning = {"order of axes": list(layout.axes)}
        self.dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
        self.chunks = whole_frame_chunks(self.shape, self.dtype)

    def read(self, region: Region, out: NDArray[Any]) -> None:
        """Fill `out` with `region`."""
        for selection, frames in self.layout.selections(region) if out.size else ():
            self._read_stored(selection, self.layout.view(out[frames], selection))

    @abstractmethod
    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None: ...

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }
