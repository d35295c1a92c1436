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
from gpuflow.io.source import Packing, Region, Source, whole_frame_chunks
from gpukernels._arithmetic import ceil_div
from gpukernels.codecs import Codec

MAX_CHANNELS = 4
_REAL_KINDS = "buif"
_CHANNEL_NAMES = {"band", "c", "channel", "channels", "color", "colour", "rgb", "rgba"}
_COLUMN_NAMES = {"col", "column", "x"}


@dataclass(frozen=True)
class Layout:
    """For each axis of a stack, the stored axis that it comes from (None for a lone frame)."""

    stored_shape: tuple[int, ...]
    axes: tuple[int | None, ...]

    def pick(self, lengths: Sequence[int]) -> tuple[int, ...]:
        """The stack's share of one length per stored axis."""
        return tuple(1 if axis is None else int(lengths[axis]) for axis in self.axes)

    def selection(self, region: Region) -> Region:
        """`region` along the stored axes."""
        parts = dict(zip(self.axes, region, strict=True))
        return tuple(parts.get(axis, slice(0, 1)) for axis in range(len(self.stored_shape)))

    def region(self, selection: Region) -> Region:
        """The reverse of `selection`."""
        return tuple(slice(0, 1) if axis is None else selection[axis] for axis in self.axes)

    def packing(self, codec: Codec, chunk: Sequence[int]) -> Packing | None:
        """For stored chunks of this shape, unless they reach along an axis that the stack lacks."""
        shape = self.pick(chunk)
        return Packing(codec, shape) if prod(shape) == prod(chunk) else None

    def view(self, out: NDArray[Any]) -> NDArray[Any]:
        """`out` with the stored axes, sharing its memory."""
        kept = out[0] if self.axes[0] is None else out
        stored = range(len(self.stored_shape))
        return kept[tuple(slice(None) if axis in self.axes else None for axis in stored)]


def stack_layout(
    location: str, shape: Sequence[int], dtype: np.dtype[Any], colour: bool | None = None
) -> Layout:
    """Find the frames in an array. `colour` says whether its last axis holds channels, if known."""
    shape = tuple(map(int, shape))
    if dtype.kind not in _REAL_KINDS:
        raise InputError(
            f"{location} holds {dtype} values (shape {shape}), not real numbers; "
            "give integer or floating-point frames."
        )
    if colour is None:
        colour = len(shape) >= 4 and shape[-1] <= MAX_CHANNELS
    row = len(shape) - (3 if colour else 2)
    leading = [axis for axis in range(row) if shape[axis] != 1]
    if row < 0 or len(leading) > 1 or (colour and shape[-1] > MAX_CHANNELS):
        raise InputError(
            f"{location} has shape {shape}, which is not a stack of frames; select or reshape it "
            f"to (row, col), (frame, row, col) or (frame, row, col, up to {MAX_CHANNELS} channels)."
        )
    if 0 in shape[row:]:
        raise InputError(
            f"{location} has shape {shape}, so its frames have no pixels; check how it was made."
        )
    channel = (row + 2,) if colour and shape[-1] > 1 else ()
    return Layout(shape, (leading[0] if leading else None, row, row + 1, *channel))


def colour_from_names(names: Sequence[object] | None) -> bool | None:
    """Whether the last axis holds channels, where the names of the axes tell."""
    last = str(names[-1]).lower() if names else ""
    return True if last in _CHANNEL_NAMES else False if last in _COLUMN_NAMES else None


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
        self.shape = layout.pick(layout.stored_shape)
        self.dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
        self.chunks = whole_frame_chunks(self.shape, self.dtype)

    def read(self, region: Region, out: NDArray[Any]) -> None:
        """Fill `out` with `region`."""
        if out.size:
            self._read_stored(self.layout.selection(region), self.layout.view(out))

    @abstractmethod
    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None: ...

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }
