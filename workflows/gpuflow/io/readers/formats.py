"""Which format a file is in."""

import re

from gpuflow.errors import InputError
from gpuflow.io.readers.files import open_file, reading

_BY_SUFFIX = {
    suffix: name
    for name, suffixes in {
        "npy": "npy",
        "npz": "npz",
        "TIFF": "tif tiff btf tf8",
        "PNG": "png",
        "JPEG": "jpg jpeg",
        "BMP": "bmp",
        "TGA": "tga",
        "HDF5": "h5 hdf5 hdf he5 nxs nx5",
        "archive": "zip tar gz tgz bz2 xz zst 7z",
    }.items()
    for suffix in suffixes.split()
}
_SIGNATURES = {b"\x93NUMPY": "npy", b"\x89PNG\r\n\x1a\n": "PNG", b"\x89HDF\r\n\x1a\n": "HDF5"}
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SLS_NAME = re.compile(r"_master_\d+\.(json|raw)$|_d\d+_f\d+_\d+\.raw$", re.IGNORECASE)
_MASTER_NAME = re.compile(r"_master(_\d+\.(json|raw)|(_\d+)?\.(h5|hdf5|nxs))$", re.IGNORECASE)


def is_master(location: str) -> bool:
    """Whether a file's name says that it stands for a set of data files."""
    return bool(_MASTER_NAME.search(location))


def format_by_name(location: str) -> str | None:
    """The format that a file's name promises."""
    if _SLS_NAME.search(location):
        return "slsDetector"
    return _BY_SUFFIX.get(location.rpartition(".")[2].lower())


def format_by_content(location: str, may_be_pixels: bool) -> str | None:
    """The format that a file's first bytes announce."""
    with reading(location), open_file(location) as file:
        head = file.read(8)
    # Headerless pixels can start with TIFF's four bytes by chance.
    if head.startswith(_TIFF_SIGNATURES) and not may_be_pixels:
        return "TIFF"
    return next((name for start, name in _SIGNATURES.items() if head.startswith(start)), None)


def refuse_archive(location: str, form: str | None) -> None:
    """Refuse the one format that is known but has no reader."""
    if form == "archive":
        raise InputError(
            f"{location} is an archive or a compressed file; unpack it and give the path of its "
            "frames."
        )
