"""MRC and MRCS stacks. mrcfile knows the header, and the samples follow it as one block."""

import struct
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, import_extra
from gpuflow.io.description import PixelSize
from gpuflow.io.readers.binary import BinarySource, Block
from gpuflow.io.readers.files import FileSource, reading, size_of
from gpuflow.io.readers.layout import Layout, stack_layout
from gpuflow.io.readers.streams import body_of, open_unpacked
from gpuflow.io.source import Region

_BYTES, _RGB, _FOUR_BITS = 0, 16, 101
_COMPLEX = (3, 4)
_IMOD_FIELDS_BYTE, _IMOD_STAMP = 152, 1146047817
_IMOD_SIGNED, _IMOD_HALF_BYTES = 1, 16
_MRC2014_VERSIONS = range(20140, 21000)
_AXIS_NAMES = {1: "x", 2: "y", 3: "z"}


class _FourBitSource(FileSource):
    """Two pixels in a byte, the first in its lower half. Each row starts on a byte."""

    def __init__(self, layout: Layout, packed: BinarySource) -> None:
        super().__init__(packed.file, layout, packed.dtype)
        self._packed, self.parallel = packed, packed.parallel

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        *others, cols = selection
        first, last = cols.start // 2, (cols.stop - 1) // 2
        pairs = np.empty((*out.shape[:-1], last + 1 - first), np.uint8)
        self._packed._read_stored((*others, slice(first, last + 1)), pairs)
        skipped = cols.start % 2
        low, high = out[..., skipped::2], out[..., 1 - skipped :: 2]
        np.bitwise_and(pairs[..., skipped:], 15, out=low)
        np.right_shift(pairs[..., : high.shape[-1]], 4, out=high)


def _header(mrcfile: Any, content: bytes) -> tuple[Any, str]:
    """The header and its byte order. Many writers leave out the stamp that would say which."""
    form = mrcfile.dtypes.HEADER_DTYPE
    if len(content) < form.itemsize:
        raise EOFError("its header is cut short")
    readings = [(np.frombuffer(content, form.newbyteorder(order), 1)[0], order) for order in "<>"]
    plausible = [
        (header, order)
        for header, order in readings
        if 0 <= header["mode"] <= _FOUR_BITS
        and min(header["nx"], header["ny"]) > 0
        and min(header["nz"], header["nsymbt"]) >= 0
    ]
    if not plausible:
        raise ValueError("it has no MRC header")
    return min(plausible, key=lambda each: int(each[0]["nx"]) * int(each[0]["ny"]))


def _sample_type(location: str, mrcfile: Any, header: Any, imod_flags: int | None) -> Any:
    mode = int(header["mode"])
    if mode in _COMPLEX or (mode == _BYTES and (imod_flags or 0) & _IMOD_HALF_BYTES):
        raise InputError(
            f"{location} is an MRC file of {'complex' if mode else 'paired 4-bit'} samples (mode "
            f"{mode}), which gpuflow cannot read; convert it to mode 2."
        )
    if mode in (_RGB, _FOUR_BITS):
        return np.dtype(np.uint8)
    if mode != _BYTES:
        return mrcfile.utils.dtype_from_mode(mode)
    # Bytes are signed since MRC2014. Before it most were not, and IMOD flags those that are.
    least, most = header["dmin"], header["dmax"]
    if imod_flags is not None:
        is_signed = bool(imod_flags & _IMOD_SIGNED)
    elif 0 <= least <= most and 127 < most <= 255:
        is_signed = False
    else:
        is_signed = int(header["nversion"]) in _MRC2014_VERSIONS or least < 0 <= most - least
    return np.dtype(np.int8 if is_signed else np.uint8)


def _stored_axes(mrcfile: Any, header: Any) -> dict[str, int]:
    order = [int(header[key]) for key in ("maps", "mapr", "mapc")]
    names = [_AXIS_NAMES[axis] for axis in (order if sorted(order) == [1, 2, 3] else (3, 2, 1))]
    sections, rows, cols, depth = (int(header[key]) for key in ("nz", "ny", "nx", "mz"))
    axes = dict(zip(names, (sections, rows, cols), strict=True))
    is_volume_stack = mrcfile.utils.spacegroup_is_volume_stack(header["ispg"])
    if is_volume_stack and depth > 0 and sections % depth == 0:
        axes = {"volume": sections // depth, **axes, names[0]: depth}
    return axes | ({"rgb": 3} if header["mode"] == _RGB else {})


def open_mrc(location: str) -> FileSource:
    """The sections of an MRC file, with their rows as stored."""
    mrcfile = import_extra("mrcfile", "mrc", "Reading MRC")
    with reading(location), open_unpacked(location) as file:
        content = file.read(mrcfile.dtypes.HEADER_DTYPE.itemsize)
        header, order = _header(mrcfile, content)
        stamp, flags = struct.unpack_from(f"{order}2i", content, _IMOD_FIELDS_BYTE)
        dtype = _sample_type(location, mrcfile, header, flags if stamp == _IMOD_STAMP else None)
        axes = _stored_axes(mrcfile, header)
        shape, names = tuple(axes.values()), list(axes)
        layout = stack_layout(location, shape, dtype, False, names)
        if header["mode"] == _FOUR_BITS:
            shape = (*shape[:-1], (shape[-1] + 1) // 2)
        block = Block(shape, dtype.newbyteorder(order), len(content) + int(header["nsymbt"]))
        body = body_of(location, file, replace(layout, stored_shape=shape), block)
        spare = size_of(file) - block.offset - prod(shape) * dtype.itemsize
    source = _FourBitSource(layout, body) if header["mode"] == _FOUR_BITS else body
    if spare >= body.frame_nbytes:
        source.warnings = [
            f"{location} has {spare} bytes after the {header['nz']} sections that its header "
            "counts, and they are not read."
        ]
    cell = {name: float(header["cella"][name]) for name in "xyz"}
    steps = {k: v / int(header[f"m{k}"]) if header[f"m{k}"] > 0 else 0 for k, v in cell.items()}
    rows, cols = (steps.get(names[axis or 0], 0) for axis in layout.axes[1:3])
    source.description = replace(source.description, pixel_size=PixelSize.of(rows, cols, "A"))
    return source
