"""Turn stored samples into what they stand for, in one place for every format and job."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil, floor, isfinite
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.description import Description, Span, mark_for, marks
from gpuflow.io.readers.layout import some
from gpuflow.io.source import PackedChunk, Region, Source, Stamp

_COLOURS = {2: ("grey", "alpha"), 3: ("red", "green", "blue"), 4: ("red", "green", "blue", "alpha")}
_FACTS_BY_CHANNEL = ("threshold_ev", "exposure_s")
_SAMPLES_AT_A_TIME = 1 << 18


def interpreted(stored: Source) -> Source:
    """Samples unpacked, and with `Source.invalid_value` or NaN wherever they are not data."""
    said = stored.description
    # Version 0.1 knew of one mark in some formats, and their readers set it themselves.
    known = () if stored.invalid_value is None else marks(stored.invalid_value)
    is_masked = said.mask is None or said.mask_is_applied
    is_plain = not said.is_packed and is_masked and said.invalid == known
    return stored if is_plain else _Interpreted(stored, keeps_marks=False)


def with_invalid(source: Source, *values: float) -> Source:
    """`source` with further values that are not data."""
    return _Interpreted(source, keeps_marks=False, further=marks(*values))


def with_nan(source: Source) -> Source:
    """`source` as floats with NaN, if it has an `invalid_value`."""
    if source.invalid_value is None:
        return source
    return _Interpreted(source, keeps_marks=False, further=marks(source.invalid_value), floats=True)


def channel_names(source: Source) -> tuple[str, ...]:
    """Those of its channels, colours included. Empty if it has just one."""
    count = source.shape[3] if len(source.shape) == 4 else 0
    return source.description.channels or _COLOURS.get(count, ())


def require_one_channel(source: Source, *, or_colour: bool = False) -> Source:
    """`source`, unless it has channels that the job would have to mix."""
    if len(source.shape) == 4 and (source.description.channels or not or_colour):
        raise InputError(
            f"{source.location} has {source.shape[3]} channels ({some(channel_names(source))}); "
            "choose one with --channel (channel= in Python)."
        )
    return source


def one_channel(source: Source, channel: int | str) -> Source:
    """The channel of this name, or of this number from 0."""
    names = channel_names(source) or ("0",)
    folded = [name.casefold() for name in names]
    index = channel if isinstance(channel, Integral) and not isinstance(channel, bool) else -1
    if isinstance(channel, str):
        if folded.count(channel.casefold()) == 1:
            index = folded.index(channel.casefold())
        elif channel.isdecimal():
            index = int(channel)
    if not 0 <= int(index) < len(names):
        raise InputError(
            f"{source.location} has no channel {channel!r}; give a number from 0 to "
            f"{len(names) - 1}, or one of {some(names)}."
        )
    return source if len(source.shape) == 3 else _Channel(source, int(index))


class _Over(Source):
    """A source that reads another."""

    def __init__(self, inner: Source) -> None:
        self._inner = inner
        self.location, self.shape, self.dtype = inner.location, inner.shape, inner.dtype
        self.chunks, self.parallel, self.warnings = inner.chunks, inner.parallel, inner.warnings
        self.attrs, self.invalid_value = inner.attrs, inner.invalid_value
        self.description, self.meaning = inner.description, inner.meaning

    def local_paths(self) -> list[str]:
        return self._inner.local_paths()


class _Channel(_Over):
    def __init__(self, inner: Source, index: int) -> None:
        super().__init__(inner)
        self._index = index
        self.shape, self.chunks = inner.shape[:3], inner.chunks[:3]
        said, mask = inner.description, inner.description.mask
        own = {
            name: value[index]
            for name, value in said.facts.items()
            if name in _FACTS_BY_CHANNEL and np.shape(value) == inner.shape[3:]
        }
        self.description = replace(
            said,
            channels=(),
            mask=mask[..., index] if mask is not None and mask.ndim == 3 else mask,
            facts={**said.facts, **own, "channel": channel_names(inner)[index]},
        )

    def read(self, region: Region, out: NDArray[Any]) -> None:
        self._inner.read(self._within(region), out[..., None])

    def stamps(self, region: Region) -> Iterator[Stamp]:
        return self._inner.stamps(self._within(region))

    def fingerprint(self) -> dict[str, Any]:
        return self._inner.fingerprint() | {"shape": list(self.shape), "channel": self._index}

    def with_stored_marks(self) -> Source:
        return _Channel(self._inner.with_stored_marks(), self._index)

    def shared_through(self, folder: str) -> Source:
        return _Channel(self._inner.shared_through(folder), self._index)

    def _within(self, region: Region) -> Region:
        return (*region, slice(self._index, self._index + 1))


class _Interpreted(_Over):
    def __init__(
        self,
        inner: Source,
        *,
        keeps_marks: bool,
        further: tuple[Span, ...] = (),
        floats: bool = False,
    ) -> None:
        super().__init__(inner)
        self._keeps_marks, self._further, self._floats = keeps_marks, further, floats
        said = inner.description
        if not (isfinite(said.scale) and said.scale and isfinite(said.offset)):
            raise InputError(
                f"{inner.location} is packed with scale_factor {said.scale} and add_offset "
                f"{said.offset}, which cannot be undone; correct them."
            )
        self._spans = _within_dtype((*said.invalid, *further), inner.dtype)
        self._mask = None if said.mask_is_applied and self._spans else said.mask
        self.dtype = _unpacked_dtype(inner.dtype, said)
        if floats:
            self.dtype = np.result_type(self.dtype, np.float32)
        if self.dtype.itemsize == 1 and self._mask is not None and not self._spans:
            self.dtype = np.dtype(np.int16)  # Every value of a byte may be data.
        self._fill, self.invalid_value = self._choose_fill(said), None
        if self._fill is not None and self.dtype.kind != "f":
            self.invalid_value = self._fill
        self.description = self._described(said)
        if keeps_marks and not said.is_packed:
            self.dtype, self._fill = inner.dtype, None
            self.description = replace(said, invalid=self._spans)
        elif self._mask is None and not said.is_packed and self._spans == self.description.invalid:
            self._fill = None  # The one mark is in place already.
        if self._fill is None and not said.is_packed:
            self.packing = inner.packing
        summary = replace(said, invalid=self._spans).summary(is_brief=True)
        subjects = {
            "packing": ("scale", "offset"),
            "invalid values": ("invalid",),
            "mask": ("mask",),
        }
        self.meaning = dict(inner.meaning) | {
            subject: [summary[key] for key in keys]
            for subject, keys in subjects.items()
            if keys[0] in summary
        }

    def _choose_fill(self, said: Description) -> float | None:
        if not self._spans and self._mask is None:
            return None
        if self.dtype.kind == "f" or not self._spans:
            return mark_for(self.dtype)
        return int(self._spans[0][0] + said.offset)

    def _described(self, said: Description) -> Description:
        saturation = said.saturation
        return replace(
            said,
            scale=1.0,
            offset=0.0,
            invalid=() if self.invalid_value is None else marks(self.invalid_value),
            mask_is_applied=said.mask is not None,
            saturation=None if saturation is None else saturation * said.scale + said.offset,
        )

    def read(self, region: Region, out: NDArray[Any]) -> None:
        said = self._inner.description
        stored = out if self._inner.dtype == self.dtype else np.empty(out.shape, self._inner.dtype)
        self._inner.read(region, stored)
        if self._fill is None and not said.is_packed:
            return
        # A few frames at a time, so that the comparisons stay in the cache.
        length = max(1, _SAMPLES_AT_A_TIME * len(out) // max(1, out.size))
        for first in range(0, len(out), length):
            self._convert(stored[first : first + length], out[first : first + length], said)
        if self._mask is not None:
            out[:, self._mask[region[1 : 1 + self._mask.ndim]]] = self._fill

    def _convert(self, stored: NDArray[Any], out: NDArray[Any], said: Description) -> None:
        found = [
            stored == low if low == high else (stored >= low) & (stored <= high)
            for low, high in self._spans
        ]
        if said.is_packed:
            out[...] = stored.astype(np.float64) * said.scale + said.offset
        elif stored.dtype != out.dtype:
            out[...] = stored
        for is_invalid in found:
            np.copyto(out, self._fill, where=is_invalid)  # type: ignore[arg-type]

    def packed_chunks(self, region: Region) -> list[PackedChunk] | None:
        return self._inner.packed_chunks(region) if self.packing else None

    def stamps(self, region: Region) -> Iterator[Stamp]:
        return self._inner.stamps(region)

    def fingerprint(self) -> dict[str, Any]:
        meaning = {"meaning": dict(self.meaning)} if self.meaning else {}
        return self._inner.fingerprint() | {"dtype": self.dtype.name} | meaning

    def with_stored_marks(self) -> Source:
        return _Interpreted(
            self._inner.with_stored_marks(), keeps_marks=True, further=self._further
        )

    def shared_through(self, folder: str) -> Source:
        shared = self._inner.shared_through(folder)
        return _Interpreted(
            shared, keeps_marks=self._keeps_marks, further=self._further, floats=self._floats
        )


def _within_dtype(spans: tuple[Span, ...], dtype: np.dtype[Any]) -> tuple[Span, ...]:
    """The part of each that a sample can have."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            kept = [(float(dtype.type(low)), float(dtype.type(high))) for low, high in spans]
        return tuple(dict.fromkeys(kept))
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    whole = [(max(low, least), min(high, most)) for low, high in spans]
    whole = [(ceil(low), floor(high)) for low, high in whole if low <= high]
    return tuple(dict.fromkeys((low, high) for low, high in whole if low <= high))


def _unpacked_dtype(stored: np.dtype[Any], said: Description) -> np.dtype[Any]:
    if not said.is_packed:
        return stored
    # ImageJ and FITS store signed samples in an unsigned type, and the reverse.
    half = 1 << (8 * stored.itemsize - 1)
    if said.scale == 1 and stored.itemsize <= 4:
        for kind, other, offset in (("u", "i", -half), ("i", "u", half)):
            if (stored.kind, said.offset) == (kind, offset):
                return np.dtype(f"{other}{stored.itemsize}")
    return np.dtype(np.float64)
