"""NumPy's .npy files. Only the header is parsed, so nothing is ever unpickled."""

from typing import IO

from numpy.lib import format as npy_format

from gpuflow.io.readers.binary import BinarySource, Block
from gpuflow.io.readers.files import open_file, reading, size_of
from gpuflow.io.readers.layout import stack_layout

_MAX_HEADER_BYTES = 1 << 20


def read_header(file: IO[bytes]) -> Block:
    """The array that an npy stream describes."""
    major, _ = npy_format.read_magic(file)
    # NumPy would set aside room for a header of any length before it looked at it.
    start = file.tell()
    if major > 1 and int.from_bytes(file.read(4), "little") > _MAX_HEADER_BYTES:
        raise ValueError("its header is too long")
    file.seek(start)
    # Version 3 differs from 2 only in the encoding of field names, which frames do not have.
    parse = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    shape, fortran, dtype = parse(file)
    if major > 3 or any(length < 0 for length in shape):
        raise ValueError("its header is not valid")
    return Block(shape, dtype, file.tell(), fortran)


def open_npy(location: str) -> BinarySource:
    """The frames of an npy file."""
    with reading(location), open_file(location) as file:
        block, size = read_header(file), size_of(file)
    layout = stack_layout(location, block.shape, block.dtype)
    block.check_fits(location, size)
    return BinarySource(location, layout, block)
