"""Which format a file is in, and what to do with one that has no reader."""

import re
from collections import defaultdict
from collections.abc import Sequence

from gpuflow.errors import InputError
from gpuflow.io.readers import listing
from gpuflow.io.readers.files import open_file, reading
from gpuflow.io.readers.streams import is_compressed, open_unpacked

#: These are also read from a file that gzip or bzip2 has compressed.
DETECTOR_FORMATS = ("CBF", "EDF", "SMV", "Bruker", "mar345", "MRC", "MIB")
VIDEO = "AVI or Matroska"


def _by_suffix(suffixes: dict[str, str]) -> dict[str, str]:
    return {suffix: name for name, listed in suffixes.items() for suffix in listed.split()}


# A file with one of these is never taken for headerless binary.
_BINDING_SUFFIXES = _by_suffix(
    {
        "npy": "npy",
        "npz": "npz",
        "TIFF": "tif tiff btf tf8",
        "PNG": "png",
        "JPEG": "jpg jpeg",
        "BMP": "bmp",
        "TGA": "tga",
        "HDF5": "h5 hdf5 hdf he5 nxs nx5",
        "archive": "zip tar gz tgz bz2 xz zst 7z",
    }
)
_SUFFIXES = _BINDING_SUFFIXES | _by_suffix(
    {
        "TIFF": "geotiff gtiff stk eer",
        "CBF": "cbf",
        "EDF": "edf",
        "SMV": "smv",
        "Bruker": "sfrm gfrm",
        "mar345": "mar345 mar1200 mar1600 mar1800 mar2000 mar2300 mar2400 mar3000 mar3450",
        "MRC": "mrc mrcs",
        "MIB": "mib",
        VIDEO: "avi mkv",
    }
)
_BINDING_SIGNATURES = {
    "npy": rb"\x93NUMPY",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "HDF5": rb"\x89HDF\r\n\x1a\n",
}
_SIGNATURES = _BINDING_SIGNATURES | {
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "JPEG": rb"\xff\xd8\xff[\xc0-\xfe]",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "npz": rb"PK\x03\x04.{26}[ -~]+?\.npy",
    "CBF": rb"###(?i:CBF)",
    "SMV": rb"\{\s*HEADER_BYTES\s*=",
    "EDF": rb"\s{0,2}\{\s*\w[^\n\"{}=]*=[^\n]*;",
    "Bruker": rb"FORMAT : *(86|100)",
    "mar345": rb"(\xd2\x04\0\0|\0\0\x04\xd2).{60,200}mar research",
    "MRC": rb".{208}MAP[ \0]",
    "MIB": rb"MQ1,\d+,",
    "Merlin header": rb"HDR,\s",
    VIDEO: rb"RIFF.{4}AVI |\x1a\x45\xdf\xa3",
}

_AS_MRC = "export it as MRC or TIFF"
_AS_OME = "convert it to OME-TIFF or OME-Zarr, as with Bio-Formats"
_AS_TIFF = "convert it to TIFF"
# For each: its first bytes, its suffixes, and the remedy.
_UNREAD: dict[str, tuple[bytes | None, str, str]] = {
    "Gatan DM3": (rb"\0\0\0\x03.{4}\0\0\0[\0\x01][\0\x01]{2}\0\0", "dm3", _AS_MRC),
    "Gatan DM4": (rb"\0\0\0\x04.{8}\0\0\0[\0\x01][\0\x01]{2}\0\0", "dm4", _AS_MRC),
    "TIA SER": (rb"II\x97\x01", "ser emi", _AS_MRC),
    "HDF4": (rb"\x0e\x03\x13\x01", "h4 hdf4", "convert it to HDF5, as with h4toh5"),
    "netCDF classic": (rb"CDF[\x01\x02\x05]", "", "convert it with nccopy -k nc4"),
    "FITS": (rb"SIMPLE  =", "fits fit fts", "convert it to TIFF or npy"),
    "Zeiss CZI": (rb"ZISRAWFILE", "czi", _AS_OME),
    "Nikon ND2": (rb"\xda\xce\xbe\x0a", "nd2", _AS_OME),
    "Leica LIF": (rb"\x70\0\0\0.{4}\x2a.{4}<\0", "lif", _AS_OME),
    "Olympus OIR": (rb"OLYMPUSRAWFORMAT", "oir", _AS_OME),
    "Olympus OIB": (None, "oib oif", _AS_OME),
    "Hamamatsu DCIMG": (rb"DCIMG\0", "dcimg", _AS_OME),
    "OME companion": (rb".{0,400}<OME[\s>]", "ome", "give one of the TIFF files that it lists"),
    "DICOM": (rb".{128}DICM", "dcm", _AS_TIFF),
    "NIfTI": (rb".{344}n[i+]1\0|.{4}n[i+]2\0", "nii", "convert it to TIFF or npy"),
    "NRRD": (rb"NRRD000", "nrrd", "convert it to TIFF or npy"),
    "Princeton SPE": (None, "spe", _AS_TIFF),
    "MATLAB": (rb"MATLAB 5\.0 MAT", "", "save it with -v7.3, which is HDF5"),
    "Rigaku R-AXIS": (rb"R-AXIS", "", "convert it to CBF, as with fabio-convert"),
    "Oxford Diffraction": (rb"OD SAPPHIRE", "", "convert it to CBF, as with fabio-convert"),
    "Esperanto": (rb"ESPERANTO FORMAT", "", "convert it to CBF, as with fabio-convert"),
    "ERDAS Imagine": (rb"EHFA_HEADER_TAG", "", "convert it to GeoTIFF with gdal_translate"),
    "Esri ASCII grid": (rb"(?i:ncols)\s+\d", "", "convert it to GeoTIFF with gdal_translate"),
    "GIF": (rb"GIF8[79]a", "gif", "convert it to PNG or TIFF"),
    "WebP": (rb"RIFF.{4}WEBP", "webp", "convert it to PNG or TIFF"),
    "HEIF": (rb".{4}ftyp(hei[cx]|mif1|avif)", "heic avif", "convert it to PNG or TIFF"),
    "JPEG 2000": (rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", "jp2 j2k", _AS_TIFF),
    "Netpbm": (rb"P[1-6]\s+(#[^\n]*\n\s*)*\d+\s+\d+\s", "pgm ppm pbm", _AS_TIFF),
    "OpenEXR": (rb"\x76\x2f\x31\x01", "exr", _AS_TIFF),
    "Photoshop": (rb"8BPS\0", "psd", "export its layers as PNG or TIFF"),
    "PDF": (rb"%PDF-", "", "export its pages as PNG or TIFF"),
    "video": (
        rb".{4}(ftyp|moov|mdat)",
        "mp4 m4v mov webm mpg mpeg wmv",
        "8-bit or lossy video does not keep depth, so give 16-bit FFV1 in .avi or .mkv, or for "
        "pictures save its frames, as with: ffmpeg -i VIDEO frames/%06d.png",
    ),
}
_UNREAD_SUFFIXES = _by_suffix({name: suffixes for name, (_, suffixes, _) in _UNREAD.items()})
_ALL_SIGNATURES = {
    **_SIGNATURES,
    **{name: start for name, (start, _, _) in _UNREAD.items() if start},
    "archive": rb"PK\x03\x04|\xfd7zXZ\0|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar",
}
_HEAD_BYTES = 512
# A folder has no more kinds of file than this that are worth a look.
_MOST_SAMPLES = 16
_SLS_NAME = re.compile(r"_master_\d+\.(json|raw)$|_d\d+_f\d+_\d+\.raw$", re.IGNORECASE)
_MASTER_NAME = re.compile(r"_master(_\d+\.(json|raw)|(_\d+)?\.(h5|hdf5|nxs))$", re.IGNORECASE)


def is_master(location: str) -> bool:
    """Whether a file's name says that it stands for a set of data files."""
    return bool(_MASTER_NAME.search(location))


def format_by_name(location: str, may_be_pixels: bool = False) -> str | None:
    """The format that a file's name promises.

    `may_be_pixels` says that the caller gave a shape and type, which overrule most suffixes.
    """
    stem, _, suffix = location.lower().rpartition(".")
    if suffix in ("json", "raw") and _SLS_NAME.search(location):
        return "slsDetector"
    if may_be_pixels:
        return _BINDING_SUFFIXES.get(suffix)
    if suffix in ("gz", "bz2") and (form := format_by_name(stem)) in DETECTOR_FORMATS:
        return form
    return _SUFFIXES.get(suffix) or _UNREAD_SUFFIXES.get(suffix)


def format_by_content(location: str, may_be_pixels: bool = False) -> str | None:
    """The format that a file's first bytes announce."""
    with reading(location), open_file(location) as file:
        head = file.read(_HEAD_BYTES)
    # Headerless pixels can start with a short signature by chance.
    if may_be_pixels:
        return _announced(head, _BINDING_SIGNATURES)
    if not is_compressed(head):
        return _announced(head, _ALL_SIGNATURES)
    with reading(location), open_unpacked(location) as file:
        form = _announced(file.read(_HEAD_BYTES), _ALL_SIGNATURES)
    return form if form in (*DETECTOR_FORMATS, *_UNREAD) else "archive"


def _announced(head: bytes, signatures: dict[str, bytes]) -> str | None:
    return next((k for k, start in signatures.items() if re.match(start, head, re.DOTALL)), None)


def formats_by_sample(files: Sequence[str], more_than: int) -> dict[str, str]:
    """For each suffix that `more_than` files share, the format that the first of them is in."""
    groups = defaultdict(list)
    for file in files:
        parts = listing.name_of(file).lower().split(".")[1:]
        suffix = ".".join(parts[-2:] if parts[-1:] in (["gz"], ["bz2"]) else parts[-1:])
        groups[re.sub(r"\d+", "0", suffix)].append(file)  # as in scan.0001, scan.0002
    found: dict[str, str] = {}
    for group in sorted(groups.values(), key=len, reverse=True)[:_MOST_SAMPLES]:
        if len(group) > more_than and listing.kind_of(group[0]) == "file":
            form = format_by_content(group[0])
            found |= dict.fromkeys(group, form) if form else {}
    return found


def is_unread(form: str | None) -> bool:
    """Whether a format is known but has no reader."""
    return form == "archive" or form in _UNREAD


def refuse_unread(location: str, form: str | None) -> None:
    """Refuse by name a format that is known but has no reader."""
    if form == "archive":
        raise InputError(
            f"{location} is an archive or a compressed file; unpack it and give the path of its "
            "frames."
        )
    if form in _UNREAD:
        raise InputError(
            f"{location} is in the {form} format, which gpuflow cannot read; {_UNREAD[form][2]}."
        )
