"""Uncompressed pixels at a known place in a file: headerless binary, and the body of others."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuflow.errors import InputError
from gpuflow.io.readers.files import FileSource, damaged, gap_bytes, open_file, reading, size_of
from gpuflow.io.readers.layout import Layout, stack_layout
from gpuflow.io.source import Region

_SCRATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class Block:
    """Where an array lies in a stream of bytes, and in what form."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    fortran: bool = False
    #: Bytes between one item of the first axis and the next, such as a header.
    between: int = 0

    def check_fits(self, name: str, size: int) -> None:
        """Refuse a stream of `size` bytes that ends before the array does."""
        headers = self.between * max(0, self.shape[0] - 1) if self.between else 0
        needed = self.offset + prod(self.shape) * self.dtype.itemsize + headers
        if size < needed:
            raise damaged(
                name, f"it is cut short: shape {self.shape} needs {needed} bytes and it has {size}"
            )

    def read(self, file: BinaryIO, selection: Region, out: NDArray[Any], gap: int) -> None:
        """Fill `out`, moving only forwards in `file` and seeking over gaps longer than `gap`."""
        shape = self.shape
        if self.between:
            step = prod(shape[1:]) * self.dtype.itemsize + self.between
            for index, part in enumerate(out, selection[0].start):
                self._read(file, self.offset + index * step, shape[1:], selection[1:], part, gap)
            return
        if self.fortran:
            shape, selection, out = shape[::-1], selection[::-1], out.T
        self._read(file, self.offset, shape, selection, out, gap)

    def _read(
        self,
        file: BinaryIO,
        offset: int,
        shape: tuple[int, ...],
        selection: Region,
        out: NDArray[Any],
        gap: int,
    ) -> None:
        step = prod(shape[1:]) * self.dtype.itemsize
        offset += selection[0].start * step
        skipped = step - prod(out.shape[1:]) * self.dtype.itemsize
        if not skipped and out.flags.c_contiguous and out.dtype == self.dtype:
            _fill(file, offset, _bytes_of(out))
        elif skipped <= gap and step <= _SCRATCH_BYTES:
            batch = min(len(out), _SCRATCH_BYTES // step)
            scratch = np.empty((batch, *shape[1:]), self.dtype)
            for first in range(0, len(out), batch):
                part = scratch[: len(out) - first]
                _fill(file, offset + first * step, _bytes_of(part))
                out[first : first + batch] = part[:, *selection[1:]]
        elif out.ndim == 2 and out.size * self.dtype.itemsize <= _SCRATCH_BYTES:
            # Fortran order has one short run for each pixel, so this loop must be tight.
            scratch = np.empty(out.shape, self.dtype)
            runs, run = _bytes_of(scratch), step - skipped
            offset += selection[1].start * self.dtype.itemsize
            for index in range(len(out)):
                _fill(file, offset + index * step, runs[index * run : (index + 1) * run])
            out[...] = scratch
        else:
            for index, part in enumerate(out):
                self._read(file, offset + index * step, shape[1:], selection[1:], part, gap)


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _fill(file: Any, offset: int, target: memoryview) -> None:
    file.seek(offset)
    while target:
        # Remote and compressed streams hold a second copy of whatever one call asks for.
        count = file.readinto(target[: 4 * _SCRATCH_BYTES])
        if not count:
            raise EOFError("it is cut short")
        target = target[count:]


class BinarySource(FileSource):
    """Reads into the caller's buffer. A memory map would grow the process with the file."""

    def __init__(self, file: str, layout: Layout, block: Block, member: str | None = None) -> None:
        super().__init__(file, layout, block.dtype, member)
        self.block = block

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        with reading(self.location), open_file(self.file) as file:
            self.block.read(file, selection, out, gap_bytes(self.file))

    def fingerprint(self) -> dict[str, Any]:
        """Adds how the bytes are interpreted."""
        stored = {"stored_dtype": self.block.dtype.str, "offset": self.block.offset}
        between = {"frame_header": self.block.between} if self.block.between else {}
        return super().fingerprint() | stored | between


def open_binary(
    location: str,
    frame_shape: Sequence[int] | None,
    dtype: DTypeLike | None,
    offset: int,
    frame_header: int = 0,
) -> BinarySource:
    """Frames that follow one another from `offset` to the end of a file."""
    if frame_shape is None or dtype is None:
        raise InputError(
            f"{location} is in no format that gpuflow knows; if it is headerless binary, give both "
            "--shape ROWS COLS and --dtype (frame_shape= and dtype= in Python)."
        )
    lengths, stored = _frame_lengths(frame_shape), _pixel_type(dtype)
    stack_layout(location, (1, *lengths), stored, colour=len(lengths) == 3)
    with reading(location), open_file(location) as file:
        size = size_of(file)
    if not isinstance(offset, int | np.integer) or not 0 <= offset <= size:
        raise InputError(
            f"The offset {offset!r} is not within {location}; give a whole number of bytes "
            f"from 0 to {size}."
        )
    if not isinstance(frame_header, int | np.integer) or frame_header < 0:
        raise InputError(f"A frame's header is a whole number of bytes, not {frame_header!r}.")
    frame_bytes = prod(lengths) * stored.itemsize + int(frame_header)
    count, rest = divmod(size - int(offset), frame_bytes)
    if rest:
        raise InputError(
            f"{location} is not a whole number of {lengths} {stored.name} frames ({count} frames "
            f"of {frame_bytes} bytes and {rest} bytes over); check --shape, --dtype and --offset, "
            "and whether the file was cut short."
        )
    block = Block((count, *lengths), stored, int(offset + frame_header), between=int(frame_header))
    layout = stack_layout(location, block.shape, stored, colour=len(lengths) == 3)
    return BinarySource(location, layout, block)


def _frame_lengths(frame_shape: Sequence[int]) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, frame_shape))
    except TypeError:
        lengths = ()
    if len(lengths) not in (2, 3) or min(lengths) < 1:
        raise InputError(
            f"The frame shape {frame_shape!r} cannot be used; give rows and columns as positive "
            "whole numbers, as in --shape 400 400."
        )
    return lengths


def _pixel_type(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        return np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError) as error:
        raise InputError(
            f"{dtype!r} is not a data type; give one such as uint16, float32 or, for big-endian "
            "16-bit pixels, '>u2'."
        ) from error
