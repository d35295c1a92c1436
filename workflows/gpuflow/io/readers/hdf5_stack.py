"""The frames of an HDF5, NeXus, netCDF-4 or EMD file as a source."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import ceil, prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.description import mark_for, marks
from gpuflow.io.paths import absolute, filesystem, is_local, version_of
from gpuflow.io.readers import nexus
from gpuflow.io.readers.files import damaged, reading
from gpuflow.io.readers.hdf5_choice import Choice, find_frames
from gpuflow.io.readers.hdf5_filters import is_bitshuffle_lz4
from gpuflow.io.readers.hdf5_index import chunk_places
from gpuflow.io.readers.hdf5_labels import Labels
from gpuflow.io.readers.hdf5_links import Files, Node, plain_attributes
from gpuflow.io.readers.hdf5_parts import Joined, Part, first_stored
from gpuflow.io.readers.hdf5_virtual import join
from gpuflow.io.readers.layout import (
    Layout,
    StoredSource,
    brief,
    chunk_overlaps,
    shifted,
    stack_layout,
)
from gpuflow.io.readers.sls_hdf5 import find_receiver
from gpuflow.io.source import PackedChunk, Region, Stamp

#: Says which samples of a selection are not data, or None if all are.
Finder = Callable[[Region], NDArray[np.bool_] | None]


class Hdf5Source(StoredSource):
    """An array whose parts are plain boxes of datasets."""

    def __init__(self, location: str, file: str, layout: Layout, array: Joined) -> None:
        super().__init__(location, layout, array.dtype)
        self._files, self._array = [file], array
        self._finders: list[Finder] = []
        self._mark: float = 0
        if array.parts and (stored := array.parts[0].dataset.chunks):
            chunk = (1,) * (len(array.shape) - len(stored)) + stored
            frames, *pixels = self.layout.pick(chunk)
            pixels = list(map(min, pixels, self.shape[1:]))
            self.chunks = (frames * max(1, self.chunks[0] // frames), *pixels)
            if array.dtype.isnative and all(
                each.chunks == stored and is_bitshuffle_lz4(each.pipeline or ())
                for each in (part.dataset for part in array.parts)
            ):
                self.packing = self.layout.packing("bitshuffle-lz4", chunk)

    def leave_out(self, finder: Finder, files: Iterable[str] = ()) -> None:
        """Have what `finder` finds read as a mark, which the description then lists."""
        self._finders.append(finder)
        self._files += files
        self.packing = None
        if self.dtype.kind == "f":
            self._mark = mark_for(self.dtype)
            return
        said = self.description
        limits = np.iinfo(np.uint8 if self.dtype.kind == "b" else self.dtype)
        if known := [low for low, _ in said.invalid if limits.min <= low <= limits.max]:
            self._mark = ceil(known[0])
        else:
            if self.dtype.itemsize == 1:  # Every value of a byte may be data.
                self.dtype = np.dtype(np.int16)
            self._mark = mark_for(self.dtype)
        invalid = tuple(dict.fromkeys([*said.invalid, *marks(self._mark)]))
        self.description = replace(said, invalid=invalid)

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        self._array.read(selection, out)
        for finder in self._finders:
            if (found := finder(selection)) is not None:
                out[found] = self._mark

    def packed_chunks(self, region: Region) -> list[PackedChunk] | None:
        """Those of each part."""
        if not self.packing:
            return None
        found, selection = [], self.layout.selection(region)
        for part in self._array.parts_under(selection):
            dataset, (in_dataset, in_out) = part.dataset, part.boxes(selection)
            # A dataset of one frame has no frame axis.
            frame = (slice(0, 1),) * (len(in_out) - len(in_dataset))
            by = [cut.start for cut in in_out]
            places = chunk_places(dataset.file, dataset.path)
            for at, taken, placed in chunk_overlaps(in_dataset, dataset.chunks or ()):
                if at not in places:
                    return None
                regions = map(self.layout.region, (frame + taken, shifted(frame + placed, by)))
                found.append(PackedChunk(dataset.file, *places[at], False, *regions))
        return found

    def _files_of(self, parts: Iterable[Part]) -> list[str]:
        files = (file for part in parts for file in (part.dataset.file, *part.dataset.needs))
        return list(dict.fromkeys([*self._files, *files]))

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """The state of the file, and of the data files that `region` lies in."""
        for file in self._files_of(self._array.parts_under(self.layout.selection(region))):
            yield Stamp(file, version_of(*filesystem(file)))

    def fingerprint(self) -> dict[str, Any]:
        """Adds a hash of which dataset goes where."""
        places = [
            (
                dataset.file,
                dataset.path,
                tuple(run.start for run in taken),
                tuple(run.start for run in placed),
                tuple(run.length for run in placed),
            )
            for dataset, taken, placed in self._array.parts
        ]
        digest = hashlib.sha256(repr(places).encode()).hexdigest()
        return super().fingerprint() | {"datasets_sha256": digest}

    def local_paths(self) -> list[str]:
        """The file and its data files, if they are local."""
        return list(filter(is_local, self._files_of(self._array.parts)))


def open_hdf5(location: str, name: str | None, given: str | None = None) -> Hdf5Source:
    """The dataset at the path `name`, or else the one that is meant in that group or the file.

    `given` is the file's name as the user gave it, which may be that of a symbolic link.
    """
    link_folders = {}
    if given and is_local(location):
        link_folders[location] = absolute(Path(given.removeprefix("file://")).parent).rstrip("/")
    with reading(location), Files(link_folders) as files:
        root = files.root(location)
        return _open(root, find_frames(root, name))


def _open(root: Node, choice: Choice) -> Hdf5Source:
    first, warnings = choice.datasets[0], choice.warnings
    labels = Labels(choice)
    full = stack_layout(first.location, choice.shape, first.handle.dtype, names=labels.names)
    array = join(choice.datasets, warnings, [axis for axis in full.axes[1:] if axis is not None])
    layout, gaps = _written_layout(choice.node, array, full)
    source = Hdf5Source(choice.node.location, root.file, layout, array)
    source.attrs = plain_attributes(first.handle)
    source.description = labels.description(source.location, layout)
    source.meaning = {**source.meaning, **_differences(choice, array, full)}
    _add_detector(source, root, choice, array)
    if left_out := full.shape[0] - layout.shape[0]:
        warnings.append(
            f"The last {left_out} of the {full.shape[0]} frames of {source.location} were never "
            "written, and are left out."
        )
    if gaps:
        source.leave_out(partial(_gaps, array))
        warnings.append(
            f"{gaps / prod(layout.stored_shape):.1%} of {source.location} was never written or "
            "has no source, and reads as invalid."
        )
    if left_out or gaps:
        source.meaning = {**source.meaning, "frames that were never written": [left_out, gaps]}
    source.warnings = brief([*warnings, *nexus.shortfalls(root, choice, array.needs)])
    return source


def _differences(choice: Choice, array: Joined, layout: Layout) -> dict[str, Any]:
    """What version 0.1 read otherwise, beyond what a description shows."""
    found: dict[str, Any] = {}
    with suppress(InputError):
        if stack_layout("", array.shape, array.dtype).axes != layout.axes:
            found["order of axes"] = list(layout.axes)
    if len(array.shape) > len(choice.datasets[0].handle.shape):
        found["data files of one frame each"] = len(choice.datasets)
    if choice.is_new:
        found["choice of datasets"] = [choice.node.path, len(choice.datasets)]
    if any(isinstance(each, Joined) and each.is_moved for each, _, _ in array.parts):
        found["moved sources of a virtual dataset"] = True
    return found


def _written_layout(node: Node, array: Joined, full: Layout) -> tuple[Layout, int]:
    """Without the frames at the end that were never written, and how many gaps are left."""
    if not array.has_gaps:
        return full, 0
    inner = array.parts[0].dataset if len(array.parts) == 1 else None
    if isinstance(inner, Joined) and inner.shape == array.shape:
        array = inner
    ends = [ends for count, ends in map(Part.written, array.parts) if count or any(ends)]
    if not ends:
        raise damaged(node.location, f"it has shape {array.shape} but no data was written")
    if not full.frame_axes:
        return full, array.missing
    axis, size = full.frame_axes[0], prod(array.shape)
    end = max(each[axis] for each in ends)
    gaps = array.missing - size // array.shape[axis] * (array.shape[axis] - end)
    if end < array.shape[axis]:
        end = _end_in_last_chunk(array, axis, end)
    shape = tuple(end if each == axis else n for each, n in enumerate(array.shape))
    return replace(full, stored_shape=shape), gaps


def _end_in_last_chunk(array: Joined, axis: int, end: int) -> int:
    """A chunk is stored whole, so a run that was cut short may end in frames of the fill value."""

    def frame(index: int) -> Region:
        cuts = [slice(0, n) for n in array.shape]
        return (*cuts[:axis], slice(index, index + 1), *cuts[axis + 1 :])

    dataset = next(array.parts_under(frame(end - 1))).dataset
    if not (dataset.has_gaps and dataset.chunks and len(dataset.chunks) == len(array.shape)):
        return end
    for _ in range(min(dataset.chunks[axis], end) - 1):
        samples = np.full([cut.stop - cut.start for cut in frame(0)], dataset.fill, array.dtype)
        blank = samples.copy()
        array.read(frame(end - 1), samples)
        if not np.array_equal(samples, blank, equal_nan=True):
            break
        end -= 1
    return end


def _gaps(array: Joined, selection: Region) -> NDArray[np.bool_]:
    found = np.empty([cut.stop - cut.start for cut in selection], bool)
    array.find_gaps(selection, found)
    return found


def _masked(mask: Joined, selection: Region) -> NDArray[np.bool_]:
    bits = np.zeros([cut.stop - cut.start for cut in selection], mask.dtype)
    mask.read(selection, bits)
    return nexus.is_masked(bits)


def _add_detector(source: Hdf5Source, root: Node, choice: Choice, array: Joined) -> None:
    """What the file says of the detector, as slsDetector's receiver or as NeXus writes it."""
    count, warnings = source.shape[0], choice.warnings
    if receiver := find_receiver(root, array):
        source.description, of_scan = receiver.description(count)
        warnings += of_scan
        source.leave_out(receiver.find_lost)
        # As for a raw set, nothing is left to interpret, so the headers stay unread.
        source.invalid_value = mark = source.description.invalid[0][0]
        source.meaning = {**source.meaning, "invalid values": [[[mark, mark]]]}
        return
    # A virtual dataset may have a wider type than the detector, whose mark it then holds.
    dtype = first_stored(array).dtype
    dtype = dtype if np.can_cast(dtype, array.dtype) else array.dtype
    said = nexus.with_image_numbers(source.description, choice.datasets, count, dtype)
    if detector := nexus.find_detector(root, choice):
        said = detector.describe(said, source.layout, array.shape, dtype)
        if not choice.is_one_link and (planned := detector.planned_frames()) not in (None, count):
            warnings.append(
                f"{root.file} counts {planned} frames (nimages x ntrigger), but holds {count}."
            )
    is_newly_masked = said.mask is not source.description.mask
    source.description = said
    if is_newly_masked and said.mask_is_applied and not _holds_marks(source):
        source.description = replace(source.description, mask_is_applied=False)
    for node in detector.frame_masks if detector else ():
        mask = join([node], warnings)
        source.leave_out(partial(_masked, mask), mask.needs)
        source.meaning = {**source.meaning, "mask of each frame": node.path}


def _holds_marks(source: Hdf5Source) -> bool:
    """Whether the first frame bears out that the mask was applied. People add to masks later."""
    said = source.description
    if not source.shape[0] or not said.invalid:
        return False
    masked = source.frame()[said.mask]
    return bool(np.any([(masked >= a) & (masked <= b) for a, b in said.invalid], axis=0).all())
