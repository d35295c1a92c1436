"""JUNGFRAU's own map files: a module's ``.bin``, and the HDF5 files of jungfrau_utils."""

from collections.abc import Sequence
from math import prod

import numpy as np

from gpuflow.errors import InputError
from gpuflow.io.paths import absolute, filesystem
from gpuflow.io.readers import open_frames
from gpuflow.io.readers.files import reading
from gpuflow.io.source import Source
from gpukernels.histogram.frames import N_STAGES

MODULE = (512, 1024)
#: A fourth plane is stage 0 in high gain.
STAGED_PLANES = (N_STAGES, N_STAGES + 1)
# Its pedestal files call the pedestal "gains" too.
_DATASETS = {"pedestal": "gains", "gain": "gains", "noise": "gainsRMS", "mask": "pixel_mask"}
_SAMPLE = np.dtype("<f8")


def is_binary(path: str) -> bool:
    """Whether it is a ``.bin`` file: whole planes of float64, with no header."""
    system, name = filesystem(absolute(path))
    return path.lower().endswith(".bin") and bool(system.isfile(name))


def open_binary(path: str, shapes: Sequence[tuple[int, ...]]) -> Source:
    """Planes of the first of `shapes` that fits. The last is the whole detector's."""
    system, name = filesystem(absolute(path))
    n_values = system.size(name) / _SAMPLE.itemsize
    rows, cols = shapes[-1]
    modules = _module_count(shapes[-1])
    remedy = f"give a file for each of its {modules} modules, in order, or save the map as npy"
    if n_values / prod(MODULE) in STAGED_PLANES:
        if MODULE not in shapes:
            raise InputError(
                f"{path} holds the gain stages of one {MODULE[0]} x {MODULE[1]} module, but the "
                f"detector is {rows} x {cols}; {remedy if modules else 'save its map as npy'}."
            )
        shapes = [MODULE]
    for shape in shapes:
        if n_values / prod(shape) in (1, *STAGED_PLANES):
            source = open_frames(path, frame_shape=shape, dtype=_SAMPLE)
            if _module_count(shape) > 1 and _is_module_by_module(source):
                raise InputError(f"{path} holds modules' files end to end, not planes; {remedy}.")
            return source
    raise InputError(
        f"{path} is not 1, 3 or 4 planes of {rows} x {cols} float64; give the file for "
        "this detector, or save the map as npy."
    )


def module_grid(paths: Sequence[str], detector: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns of modules, if there is a file for each."""
    if len(paths) != (modules := _module_count(detector)):
        has = f"has {modules} modules" if modules else "is not made of whole modules"
        raise InputError(
            f"{len(paths)} files were given ({', '.join(paths)}), but a detector of shape "
            f"{detector} {has}; give one file for each module, or one map of the detector."
        )
    return detector[0] // MODULE[0], detector[1] // MODULE[1]


def datasets_in(path: str) -> dict[str, str]:
    """For a file of jungfrau_utils, the dataset that serves each option. Otherwise nothing."""
    if "::" in path or not path.lower().endswith((".h5", ".hdf5", ".hdf")):
        return {}
    system, name = filesystem(location := absolute(path))
    if not system.isfile(name):
        return {}
    from gpuflow.io.readers.hdf5_links import Files

    with reading(location), Files() as files:
        root = files.root(location)
        nodes = {option: root.get(name) for option, name in _DATASETS.items()}
        found = [option for option, node in nodes.items() if node and not node.is_group]
    return {option: f"{path}::/{_DATASETS[option]}" for option in found} if "gain" in found else {}


def _module_count(shape: tuple[int, ...]) -> int:
    is_whole = not (shape[0] % MODULE[0] or shape[1] % MODULE[1])
    return prod(shape) // prod(MODULE) if is_whole else 0


def _is_module_by_module(source: Source) -> bool:
    """Stages differ far more than modules do, so the order that keeps like with like is right."""
    n_planes, n_rows, n_cols = source.shape
    if n_planes == 1:
        return False
    rows_per_module = prod(MODULE) // n_cols
    middles = [
        np.nan_to_num(source.fetch((slice(plane, plane + 1), slice(row, row + 1))))
        for plane in range(n_planes)
        for row in range(rows_per_module // 2, n_rows, rows_per_module)
    ]
    levels = np.array(
        [np.median(values) for values in middles[: len(middles) // n_planes * n_planes]]
    )
    by_plane, by_module = levels.reshape(n_planes, -1), levels.reshape(-1, n_planes).T
    return bool(2 * np.ptp(by_module, axis=1).sum() < np.ptp(by_plane, axis=1).sum())
