"""Single PNG, JPEG, BMP and TGA images."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError, import_extra
from gpuflow.io.readers.files import (
    DEFLATE_RATIO,
    FileSource,
    check_holds,
    open_file,
    reading,
    size_of,
)
from gpuflow.io.readers.layout import stack_layout
from gpuflow.io.source import Region

# Pillow would otherwise try every decoder it has, and some of them start other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "TGA")
_PNG_DEPTH_BYTE = 24
_CHANNELS_OF_PNG_COLOUR_TYPE = {0: 1, 2: 3, 4: 2, 6: 4}
_CHANNELS_OF_MODE = {"L": 1, "LA": 2, "RGB": 3, "RGBA": 4}


class PictureSource(FileSource):
    """One image as one frame."""

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        with reading(self.file), open_file(self.file) as file:
            pixels = _decode(self.file, file.read())
            if pixels.shape != self.layout.stored_shape or pixels.dtype != self.dtype:
                raise ValueError("it was changed after it was opened")
        out[...] = pixels[selection]


@contextmanager
def _opened(location: str, file: BinaryIO) -> Iterator[Any]:
    import_extra("PIL", "images", "Reading PNG, JPEG, BMP or TGA")
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError as error:
        raise ValueError("it is not a valid PNG, JPEG, BMP or TGA image") from error
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{location} has more pixels than Pillow will decode; convert it to TIFF or Zarr."
        ) from error
    with image:
        yield image


def _channels_if_16_bit(image: Any, head: bytes) -> int | None:
    if image.format == "PNG" and head[_PNG_DEPTH_BYTE] == 16:
        return _CHANNELS_OF_PNG_COLOUR_TYPE[head[_PNG_DEPTH_BYTE + 1]]
    return None


def _mode(image: Any) -> str:
    """The 8-bit mode that holds an image's colours."""
    if image.mode in _CHANNELS_OF_MODE:
        return str(image.mode)
    return "L" if image.mode == "1" else "RGBA" if image.has_transparency_data else "RGB"


def _decode(location: str, data: bytes) -> NDArray[Any]:
    with _opened(location, io.BytesIO(data)) as image:
        image.verify()  # Decoding alone skips the checksums of a PNG's pixels.
    with _opened(location, io.BytesIO(data)) as image:
        deep, mode = _channels_if_16_bit(image, data), _mode(image)
        if deep == 1:
            return np.atleast_3d(np.asarray(image, np.uint16))
        if not deep and (image.format != "PNG" or image.mode not in ("RGB", "RGBA")):
            return np.atleast_3d(np.asarray(image.convert(mode)))
    # Pillow is slower on colour, and keeps only the upper 8 bits of 16.
    codecs = import_extra("imagecodecs", "images", "Reading colour PNG")
    decode = codecs.png_decode if deep else codecs.spng_decode
    return np.asarray(decode(data))[..., : deep or _CHANNELS_OF_MODE[mode]]


def open_picture(location: str) -> PictureSource:
    """An image, from its header alone."""
    with reading(location), open_file(location) as file:
        head = file.read(_PNG_DEPTH_BYTE + 2)
        file.seek(0)
        with _opened(location, file) as image:
            if image.format == "PNG" and image.n_frames > 1:
                raise InputError(f"{location} is an animated PNG; save each frame as a file.")
            # No format here packs tighter than a PNG with one bit for each pixel.
            check_holds(location, image.width * image.height // 8, size_of(file), DEFLATE_RATIO)
            deep = _channels_if_16_bit(image, head)
            shape = (image.height, image.width, deep or _CHANNELS_OF_MODE[_mode(image)])
    dtype = np.dtype(np.uint16 if deep else np.uint8)
    return PictureSource(location, stack_layout(location, shape, dtype, colour=True), dtype)
