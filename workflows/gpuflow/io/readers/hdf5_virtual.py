"""Virtual datasets and series of datasets.

Their sources are read here rather than by HDF5, which gives fill values for one that it does not
find, and decodes on one thread.
"""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from gpuflow.io.paths import is_local
from gpuflow.io.readers.files import damaged
from gpuflow.io.readers.hdf5 import Dataset, describe_stored, unreadable
from gpuflow.io.readers.hdf5_links import Node, h5py
from gpuflow.io.readers.hdf5_parts import Joined, Part, Run, whole

_MAX_NESTING = 8
_MAX_LINES = 20_000
_Runs = tuple[Run, ...]


class _Selection(NamedTuple):
    #: None unless it is a regular pattern of blocks.
    runs: _Runs | None
    samples: int
    #: The axis along which it grows with its array.
    growing: int | None = None


class _Mapping(NamedTuple):
    source: Node
    taken: _Selection
    placed: _Selection
    is_found_by_hdf5: bool


def join(nodes: list[Node], warnings: list[str], pixel_axes: Sequence[int] = (-2, -1)) -> Joined:
    """Datasets end to end along their first axis, as parts that are each a plain box."""
    first = nodes[0].handle
    if len(nodes) == 1 and first.is_virtual:
        mappings = list(_mappings(nodes[0]))
        if all(_is_plain_copy(mapping, first.dtype) for mapping in mappings):
            joined = _virtual(nodes[0], mappings, warnings, 0)
            assert isinstance(joined, Joined)
            return joined
    # Each of several datasets without a frame axis is one frame.
    lone = (1,) if len(nodes) > 1 and first.ndim == 2 else ()
    parts, start, frame = [], 0, (*lone, *first.shape)[1:]
    for node in nodes:
        shape, dtype = (*lone, *node.handle.shape), node.handle.dtype
        if (shape[1:], dtype) != (frame, first.dtype):
            raise damaged(node.location, f"its {shape[1:]} {dtype} frames are unlike the others")
        dataset = _describe(node, warnings, 0, (-2, -1) if lone else pixel_axes)
        parts.append(Part(dataset, whole(dataset.shape), (Run(start, shape[0]), *whole(frame))))
        start += shape[0]
    return _joined(nodes[0], (start, *frame), parts, 0)


def _describe(
    node: Node, warnings: list[str], depth: int, pixel_axes: Sequence[int] = (-2, -1)
) -> Dataset:
    if not node.handle.is_virtual:
        return describe_stored(node, warnings, pixel_axes)
    if depth == _MAX_NESTING:
        raise unreadable(node, "is a too deeply nested virtual dataset")
    return _virtual(node, list(_mappings(node)), warnings, depth)


def _joined(node: Node, shape: tuple[int, ...], parts: list[Part], unmapped: int) -> Joined:
    missing = unmapped + sum(p.size - p.written()[0] for p in parts if p.dataset.has_gaps)
    return Joined(
        node.file,
        node.path,
        shape,
        node.handle.dtype,
        needs=_files_of([part.dataset for part in parts]),
        has_gaps=missing > 0,
        parts=tuple(parts),
        unmapped=unmapped,
        missing=missing,
    )


def _files_of(datasets: Sequence[Dataset]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(file for each in datasets for file in (each.file, *each.needs)))


def _virtual(node: Node, mappings: list[_Mapping], warnings: list[str], depth: int) -> Dataset:
    sources = {mapping.source.location: mapping.source for mapping in mappings}
    datasets = {name: _describe(source, warnings, depth + 1) for name, source in sources.items()}
    parts: list[Part] = []
    for mapping in mappings:
        if (pairs := _paired(mapping)) is None:
            return _left_to_hdf5(node, mappings, list(datasets.values()))
        parts += [Part(datasets[mapping.source.location], *pair) for pair in pairs]
    shape = node.handle.shape
    joined = _joined(node, shape, parts, prod(shape) - _covered(shape, parts))
    return replace(joined, is_moved=not all(each.is_found_by_hdf5 for each in mappings))


def _left_to_hdf5(node: Node, mappings: list[_Mapping], sources: list[Dataset]) -> Dataset:
    """Any other pattern, if HDF5 will have no cause to put in fill values."""
    what = "is a virtual dataset of irregular parts that"
    if not is_local(node.file):
        raise unreadable(node, f"{what} is remote")
    for mapping in mappings:
        if not mapping.is_found_by_hdf5 or mapping.source.handle.file.swmr_mode:
            raise unreadable(node, f"{what} takes from {mapping.source.file}, a moved or open file")
    if any(isinstance(each, Joined) and each.is_moved for each in sources):
        raise unreadable(node, f"{what} takes from a moved virtual dataset")
    offered = sum(mapping.taken.samples for mapping in mappings)
    if offered < node.handle.size or any(each.has_gaps for each in sources):
        raise unreadable(node, f"{what} was not all written")
    handle = node.handle
    return Dataset(node.file, node.path, handle.shape, handle.dtype, needs=_files_of(sources))


def _mappings(node: Node) -> Iterator[_Mapping]:
    handle = node.handle
    for space, file, path, source_space in handle.virtual_sources():
        if "%b" in (file + "/" + path).replace("%%", ""):
            raise unreadable(node, "is a virtual dataset over an open-ended series of files")
        name = file.replace("%%", "%")
        source = node.files.follow(node, name, path.replace("%%", "%"), node.location)
        shape = source.shape or ()
        taken, placed = _selected(source_space, shape), _selected(space, handle.shape)
        if not (taken and placed) or (placed.growing is None and taken.samples != placed.samples):
            raise damaged(source.location, f"its shape {shape} is not what {node.location} takes")
        yield _Mapping(source, taken, placed, _is_found_by_hdf5(node, name))


def _is_found_by_hdf5(node: Node, name: str) -> bool:
    """It drops the folders of an absolute path that leads nowhere, but not of a relative one."""
    if name == "." or not is_local(node.file):
        return True
    folder = posixpath.dirname(node.file)
    tried = {posixpath.join(folder, name)}
    if name.startswith("/"):
        tried.add(posixpath.join(folder, posixpath.basename(name)))
    return node.files.linked_file(node.file, name, node.location) in tried


def _selected(space: Any, shape: tuple[int, ...]) -> _Selection | None:
    """What `space` selects in an array of this shape, or None if it reaches beyond that."""
    h5s = h5py().h5s
    if space.get_select_type() == h5s.SEL_ALL:
        return _Selection(whole(shape), prod(shape))
    if space.get_select_type() == h5s.SEL_NONE:
        return _Selection(whole((0,) * len(shape)), 0)
    if len(space.shape) != len(shape):
        return None
    if not space.is_regular_hyperslab():
        fits = np.less(space.get_select_bounds()[1], shape).all()
        return _Selection(None, space.get_select_npoints()) if fits else None
    runs, growing = [], None
    for axis, pattern in enumerate(zip(*space.get_regular_hyperslab(), strict=True)):
        start, stride, count, block = pattern
        is_solid = count == 1 or stride == block
        run = Run(start, count * block) if is_solid else Run(start, count * block, stride, block)
        if h5s.UNLIMITED in (count, block):
            held = run._replace(length=shape[axis]).below(shape[axis])
            run, growing = run._replace(length=int(held)), axis
        elif run.at(run.length - 1) >= shape[axis]:
            return None
        runs.append(run)
    return _Selection(tuple(runs), prod(run.length for run in runs), growing)


def _is_plain_copy(mapping: _Mapping, dtype: np.dtype[Any]) -> bool:
    source, taken, placed, _ = mapping
    if not (taken.runs and placed.runs) or (taken.growing, placed.growing) != (None, None):
        return False
    padded = [1] * (len(placed.runs) - len(taken.runs)) + [run.length for run in taken.runs]
    return (
        all(run.is_solid for run in (*taken.runs, *placed.runs))
        and padded == [run.length for run in placed.runs]
        and source.handle.dtype == dtype
    )


def _paired(mapping: _Mapping) -> list[tuple[_Runs, _Runs]] | None:
    """A mapping as selections, taken and placed, whose axes correspond. None if there are none."""
    if mapping.taken.runs is None or mapping.placed.runs is None:
        return None
    taken, placed = list(mapping.taken.runs), list(mapping.placed.runs)
    if (ours := mapping.taken.growing) is not None and (
        theirs := mapping.placed.growing
    ) is not None:
        length = min(taken[ours].length, placed[theirs].length)
        taken[ours] = taken[ours]._replace(length=length)
        placed[theirs] = placed[theirs]._replace(length=length)
    samples = prod(run.length for run in placed)
    if samples != prod(run.length for run in taken):
        return None
    sides = (taken, placed)
    long = [[axis for axis, run in enumerate(runs) if run.length != 1] for runs in sides]
    while long[0] and long[1] and taken[long[0][-1]].length == placed[long[1][-1]].length:
        long[0].pop(), long[1].pop()
    if not (samples and long[0]):
        return [(tuple(taken), tuple(placed))] if samples else []
    # The frames of a run are folded into a scan, or the reverse: take them line by line.
    inner = [runs[axes[-1]] for runs, axes in zip(sides, long, strict=True)]
    line = gcd(*(run.length for run in inner))
    count = prod(taken[axis].length for axis in long[0])
    if count // line > _MAX_LINES or any(run.block > 1 for run in inner):
        return None
    return [
        (_line(taken, long[0], first, line), _line(placed, long[1], first, line))
        for first in range(0, count, line)
    ]


def _line(runs: list[Run], axes: list[int], first: int, length: int) -> _Runs:
    """`length` places along the last of `axes`, from the `first` in C order."""
    line = list(runs)
    for axis in reversed(axes):
        first, number = divmod(first, runs[axis].length)
        count = length if axis == axes[-1] else 1
        line[axis] = Run(runs[axis].at(number), count, runs[axis].stride)
    return tuple(line)


def _covered(shape: tuple[int, ...], parts: list[Part]) -> int:
    """The number of samples that have a source. Parts may overlap."""
    h5s = h5py().h5s
    covered = h5s.create_simple(shape)
    covered.select_none()
    for part in parts:
        for blocks in product(*map(_whole_blocks, part.placed)):
            covered.select_hyperslab(*zip(*blocks, strict=True), h5s.SELECT_OR)
    return int(covered.get_select_npoints())


def _whole_blocks(run: Run) -> list[tuple[int, int, int, int]]:
    """As HDF5 takes them: start, count, stride and block."""
    count, rest = (0, run.length) if run.is_solid else divmod(run.length, run.block)
    found = [(run.start, count, run.stride, run.block), (run.at(count * run.block), 1, 1, rest)]
    return [each for each in found if each[1] and each[3]]
