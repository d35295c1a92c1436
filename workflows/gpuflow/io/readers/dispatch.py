"""Chooses the reader for a source."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import zarr
from numpy.typing import DTypeLike, NDArray

from gpuflow.errors import GpuflowError, InputError
from gpuflow.io.paths import PathLike, absolute, is_local
from gpuflow.io.readers import listing, zarr_store
from gpuflow.io.readers.binary import open_binary
from gpuflow.io.readers.cbf import open_cbf
from gpuflow.io.readers.channel_files import ChannelsSource, by_channel
from gpuflow.io.readers.diffractometers import open_bruker, open_mar345
from gpuflow.io.readers.edf import open_edf, open_smv
from gpuflow.io.readers.formats import (
    DETECTOR_FORMATS,
    VIDEO,
    format_by_content,
    format_by_name,
    formats_by_sample,
    is_master,
    is_unread,
    refuse_unread,
)
from gpuflow.io.readers.hdf5_stack import open_hdf5
from gpuflow.io.readers.interpreting import interpreted, one_channel
from gpuflow.io.readers.layout import some
from gpuflow.io.readers.memory import ArraySource, open_array
from gpuflow.io.readers.mib import open_mib, open_mib_by_header
from gpuflow.io.readers.moseq import is_moseq, open_moseq
from gpuflow.io.readers.mrc import open_mrc
from gpuflow.io.readers.npy import open_npy
from gpuflow.io.readers.npz import open_npz
from gpuflow.io.readers.ordering import numbering_gaps
from gpuflow.io.readers.pictures import open_picture
from gpuflow.io.readers.sequence import SequenceSource
from gpuflow.io.readers.sessions import RECORDINGS, has_sidecars
from gpuflow.io.readers.sls import open_raw_set
from gpuflow.io.readers.tiff import open_tiff
from gpuflow.io.readers.tiff_sets import is_in_a_set, open_tiffs
from gpuflow.io.readers.video import open_video
from gpuflow.io.readers.zarr_labels import Labels
from gpuflow.io.source import Source

if TYPE_CHECKING:
    import dask.array
    import xarray

SourceLike: TypeAlias = Union[
    Source,
    PathLike,
    Sequence[PathLike],
    NDArray[Any],
    "dask.array.Array",
    "xarray.DataArray",
    "xarray.Dataset",
    "zarr.Array[Any]",
    zarr.Group,
]

# The formats that a folder of frames is made of.
_READERS: dict[str, Callable[[str], Source]] = {
    "npy": open_npy,
    "TIFF": open_tiff,
    **dict.fromkeys(("PNG", "JPEG", "BMP", "TGA"), open_picture),
    "CBF": open_cbf,
    "EDF": open_edf,
    "SMV": open_smv,
    "Bruker": open_bruker,
    "mar345": open_mar345,
    "MRC": open_mrc,
    "MIB": open_mib,
}
_MOST_MAPS = 3


@dataclass(frozen=True)
class _BinaryOptions:
    frame_shape: Sequence[int] | None
    dtype: DTypeLike | None
    offset: int
    frame_header: int = 0

    @property
    def given(self) -> bool:
        return (
            self.frame_shape is not None
            or self.dtype is not None
            or bool(self.offset or self.frame_header)
        )

    def refuse_for(self, what: str) -> None:
        if self.given:
            raise InputError(
                f"{what} records its own shape and type; leave out --shape, --dtype and --offset "
                "(frame_shape=, dtype= and offset= in Python), which are for headerless binary."
            )


def open_frames(
    source: SourceLike,
    *,
    frame_shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    offset: int = 0,
    frame_header: int = 0,
    channel: int | str | None = None,
) -> Source:
    """Open a stack of frames without reading its pixels.

    Parameters
    ----------
    source
        A path or fsspec URL of a Zarr store, an HDF5, NeXus, npy, npz, TIFF, image or headerless
        binary file, or the master file of an slsDetector raw set; a CBF, EDF, SMV, Bruker, mar345,
        MRC or MIB file; MoSeq's depth.dat, or 16-bit lossless video; a folder or glob of such
        files, read by the numbers in their names, or a list, read as given; or a NumPy, Dask,
        xarray or Zarr object. ``path::name`` picks an array of a Zarr group or of an HDF5 or npz
        file, and ``path::0`` a series of a TIFF. A `Source` is returned as it is.
    frame_shape, dtype, offset, frame_header
        For headerless binary only: ``(rows, cols)``, the pixel type with its byte order, and the
        number of bytes to skip at the start of the file and before each frame.
    channel
        Take only the channel of this name, or of this number from 0.

    Returns
    -------
    Source
        Of shape ``(frame, row, col)``, or ``(frame, row, col, channel)``. Its ``description`` says
        what the samples mean. They are unpacked, and those that are not data read as its
        ``invalid_value``, or as NaN.

    Examples
    --------
    >>> import numpy as np
    >>> open_frames(np.zeros((480, 640), ">u2"))
    <ArraySource array in memory: (1, 480, 640) uint16>
    """
    binary = _BinaryOptions(frame_shape, dtype, offset, frame_header)
    opened = _open(source, binary)
    if not isinstance(source, Source):
        opened = interpreted(opened)
    return opened if channel is None else one_channel(opened, channel)


def open_stored(source: SourceLike) -> Source:
    """Like `open_frames`, but one file's samples stay as its description says they are stored."""
    return _open(source, _BinaryOptions(None, None, 0))


def _open(source: SourceLike, binary: _BinaryOptions) -> Source:
    if isinstance(source, str | os.PathLike):
        return _open_path(os.fspath(source), binary)
    if isinstance(source, list | tuple):
        return _open_list(source, binary)
    binary.refuse_for(f"This {type(source).__name__}")
    if isinstance(source, Source):
        return source
    if isinstance(source, zarr.Array | zarr.Group):
        return _open_zarr_object(source)
    return open_array(source)


def _open_zarr_object(node: Any) -> Source:
    if location := zarr_store.location_of(node):
        return _open_path(location, _BinaryOptions(None, None, 0))
    group, name = None, ""
    if isinstance(node, zarr.Group):
        path = zarr_store.choose_array("The Zarr group", node)
        parent, _, name = path.rpartition("/")
        group, node = node[parent] if parent else node, node[path]
    labels = Labels(node, group, name)
    source = ArraySource(node, labels.names)
    source.description = labels.description("The Zarr array", source.layout)
    return source


def _open_part(file: str, binary: _BinaryOptions, name: str | None = None) -> Source:
    """Each file of a sequence has its own packing and marks."""
    return interpreted(_open_file(file, binary, name))


def split_name(text: str) -> tuple[str, str | None]:
    """Take ``::name`` off a path. Chained URLs, IPv6 hosts and file names may also hold ``::``."""
    path, separator, name = text.rpartition("::")
    if not separator or "://" in name or path.count("[") > path.count("]"):
        return text, None
    if is_local(text) and listing.kind_of(absolute(text)):
        return text, None
    return path, name.strip("/") or None


def _open_path(text: str, binary: _BinaryOptions) -> Source:
    if text.startswith(("zip://", "tar://")):
        refuse_unread(text, "archive")
    text, name = split_name(text)
    location = absolute(text)
    if zarr_store.is_zarr(location):
        binary.refuse_for(location)
        return zarr_store.open_zarr(location, name)
    kind = listing.kind_of(location)
    if kind == "file":
        # A link's own name says more than its target's.
        form = format_by_name(text, binary.given)
        if form == "slsDetector" and format_by_name(location) != form:
            location = listing.listed_files([text])[0]
        elif not binary.given and (form == VIDEO or text.lower().endswith(".dat")):
            link = listing.listed_files([text])
            location = link[0] if link and is_local(text) and has_sidecars(link[0]) else location
        return _open_file(location, binary, name, form, text)
    if kind is None and not listing.is_pattern(text):
        raise listing.not_found(location)
    if kind is not None:
        _refuse_name(location, name)
        return _with_gaps_named(_open_folder(location, binary))
    files = listing.matches(location)
    if not files:
        raise InputError(f"No file matches {location}; check the pattern.")
    whole = files if binary.given or len(files) == 1 else _containers(files)
    open_files = _open_sequence if whole else _open_found
    return _with_gaps_named(open_files(location, whole or files, binary, name))


def _with_gaps_named(source: Source) -> Source:
    """Of files that were found. A list is the user's own choice."""
    if isinstance(source, SequenceSource) and (gaps := numbering_gaps(source.files)):
        source.warnings = [
            *source.warnings,
            f"The numbered files of {source.location} lack {some(gaps)}, so the frames after "
            "that move up.",
        ]
    return source


def _containers(files: list[str]) -> list[str]:
    """The master files among `files`, or else the HDF5 files unless there are images too."""
    if masters := list(filter(is_master, files)):
        return masters
    forms = list(map(format_by_name, files))
    # A detector's file or two beside a run is its mask or its flat field.
    n_detector_files = sum(form in DETECTOR_FORMATS for form in forms)
    if n_detector_files > _MOST_MAPS or any(map(_is_image, forms)):
        return []
    return [file for file, form in zip(files, forms, strict=True) if form == "HDF5"]


def _is_image(form: str | None) -> bool:
    return form in _READERS and form not in DETECTOR_FORMATS


def _open_folder(location: str, binary: _BinaryOptions) -> Source:
    found = listing.entries(location)
    by_name = {listing.name_of(file).lower(): file for file in found}
    recording = next((by_name[name] for name in RECORDINGS if name in by_name), None)
    # A session's folder may also hold a snapshot or a background.
    if recording and sum(format_by_name(file) in _READERS for file in found) <= _MOST_MAPS:
        return _open_file(recording, binary)
    containers = _containers(found)
    if len(containers) > 1:
        raise _several_runs(location, containers)
    return _open_file(containers[0], binary) if containers else _open_found(location, found, binary)


def _several_runs(location: str, files: list[str]) -> InputError:
    return InputError(
        f"{location} holds several runs ({some(list(map(listing.name_of, files)))}); "
        "give one of them, or a pattern in quotes to join them end to end."
    )


def _refuse_name(location: str, name: str | None) -> None:
    if name is not None:
        raise InputError(f"{location} is not a Zarr group, HDF5, npz or TIFF; leave out ::{name}.")


def _open_file(
    location: str,
    binary: _BinaryOptions,
    name: str | None = None,
    form: str | None = None,
    given: str | None = None,
) -> Source:
    """By the format that the name promises, unless that fails and the first bytes tell another."""
    open_as = partial(_open_as, location, binary, name, given)
    form = form or format_by_name(location, binary.given)
    if form is None:
        return open_as(format_by_content(location, binary.given))
    try:
        return open_as(form)
    except GpuflowError:
        if binary.given or form == "slsDetector":
            raise
        if (found := format_by_content(location)) in (None, form):
            raise
        if (form, found) == ("npz", "archive"):
            raise
    return open_as(found)


def _open_as(
    location: str, binary: _BinaryOptions, name: str | None, given: str | None, form: str | None
) -> Source:
    refuse_unread(location, form)
    if form is not None:
        binary.refuse_for(location)
    if form == "npz":
        return open_npz(location, name)
    if form == "HDF5":
        return open_hdf5(location, name, given)
    if form == "TIFF" and name is not None:
        return open_tiff(location, name)
    _refuse_name(location, name)
    if form == "slsDetector":
        return open_raw_set(location)
    if form == "Merlin header":
        return open_mib_by_header(location)
    if form == VIDEO:
        return open_video(location)
    if form is None and not binary.given and is_moseq(location):
        return open_moseq(location)
    if form is None:
        return open_binary(
            location, binary.frame_shape, binary.dtype, binary.offset, binary.frame_header
        )
    return _READERS[form](location)


def _formats_among(found: list[str]) -> dict[str, str | None]:
    """By name, and by a sample where more files have one unknown suffix than have a known one."""
    forms = {file: format_by_name(file) for file in found}
    n_readable = sum(form in _READERS for form in forms.values())
    unknown = [file for file, form in forms.items() if form is None or is_unread(form)]
    return forms | formats_by_sample(unknown, more_than=n_readable)


def _open_found(
    location: str, found: list[str], binary: _BinaryOptions, name: str | None = None
) -> Source:
    """The images among what a folder holds or a pattern matches."""
    forms = _formats_among(found)
    files = [file for file in found if forms[file] in _READERS]
    images = [file for file in files if _is_image(forms[file])]
    if len(files) - len(images) <= min(_MOST_MAPS, len(images) - 1):
        files = images
    containers = [file for file in found if forms[file] == "HDF5"]
    if not files:
        if containers:
            return _open_sequence(location, containers, binary, name)
        for file in found:
            if forms[file] == "slsDetector":
                return open_raw_set(file)  # It says which master file is missing.
        if recordings := [file for file in found if forms[file] == VIDEO or is_moseq(file)]:
            if len(recordings) > 1 and listing.kind_of(location):
                raise _several_runs(location, recordings)
            return _open_sequence(location, recordings, binary, name)
        if unread := Counter(filter(is_unread, forms.values())).most_common(1):
            refuse_unread(next(f for f in found if forms[f] == unread[0][0]), unread[0][0])
        held = some([listing.name_of(file) for file in found], 5) or "nothing"
        raise InputError(
            f"{location} is not a Zarr store and has no {', '.join(_READERS)} files (found: "
            f"{held}); give the path of the frames themselves, or a pattern for binary files."
        )
    if not images:  # It is not clear which are the frames, so this is refused below.
        files += containers
    counts = Counter(forms[file] for file in files)
    if len(counts) > 1:
        commonest = counts.most_common(1)[0][0]
        folder, _, example = next(f for f in files if forms[f] == commonest).rpartition("/")
        raise InputError(
            f"{location} mixes formats ({', '.join(f'{n} {form}' for form, n in counts.items())}); "
            f"choose one with a pattern in quotes, such as '{folder}/*.{example.split('.')[-1]}'."
        )
    # The header of an OME set says which file holds what.
    is_a_set = forms[files[0]] == "TIFF" and len(files) > 1 and is_in_a_set(files[0])
    if images and not is_a_set and (channels := by_channel(location, files)):
        parts = {
            k: _with_gaps_named(_joined(location, v, binary, name)) for k, v in channels.items()
        }
        return ChannelsSource(location, parts)
    return _joined(location, files, binary, name)


def _joined(location: str, files: list[str], binary: _BinaryOptions, name: str | None) -> Source:
    open_part = partial(_open_part, binary=binary, name=name)
    forms = (format_by_name(files[at]) or format_by_content(files[at]) for at in (0, -1))
    if not binary.given and all(form == "TIFF" for form in forms):
        return open_tiffs(location, files, name, open_part)
    return SequenceSource(location, files, open_part)


def _open_list(paths: Sequence[Any], binary: _BinaryOptions) -> Source:
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError("A list of frames must hold paths; join arrays with numpy.stack first.")
    if len(paths) == 1:
        return _open_path(os.fspath(paths[0]), binary)
    files = listing.listed_files(paths)
    if not files:
        raise InputError("The list of files is empty; give at least one file that is not hidden.")
    if is_accident := listing.is_order_an_accident(files):
        files = listing.in_natural_order(files)
    source = _open_sequence(f"{files[0]} ... {listing.name_of(files[-1])}", files, binary)
    if is_accident:
        source.warnings = [
            *source.warnings,
            f"The list {source.location} is in the order of the alphabet or of its folder, and "
            "is read in that of its numbers; to keep such an order, number the files in it.",
        ]
    return source


def _open_sequence(
    location: str, files: list[str], binary: _BinaryOptions, name: str | None = None
) -> Source:
    if len(files) == 1:
        return _open_path(files[0] if name is None else f"{files[0]}::{name}", binary)
    for file in files:
        kind = listing.kind_of(file) if is_local(file) else "file"
        if kind is None:
            raise listing.not_found(file)
        if kind != "file" or format_by_name(file) == "npz":
            raise InputError(
                f"{file} cannot be one of several inputs; give it alone, or give only image, TIFF, "
                "npy, HDF5, detector, master or binary files."
            )
    return _joined(location, files, binary, name)
