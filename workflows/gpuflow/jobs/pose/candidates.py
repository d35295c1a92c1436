"""Candidate poses from arrays, array files and tables."""

import numpy as np

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike, absolute
from gpuflow.io.readers import SourceLike, open_frames
from gpuflow.io.readers.memory import ArraySource
from gpuflow.io.source import Source
from gpuflow.io.tables import column_names, read_table, text_columns
from gpuflow.io.text import is_table
from gpukernels.device.arrays import HostArray
from gpukernels.pose import Rig

# What `export` writes beside a pose, so that its tables can be read back.
_OTHER_COLUMNS = {"frame", "rank", "index", "cost", "misfit", "status", "evaluations"}


def open_candidates(poses: SourceLike, rig: Rig, n_frames: int) -> Source:
    """The poses as a source of shape (1, n, P) if they are shared, or else (frames, n, P)."""
    if getattr(poses, "size", None) == 0:
        raise InputError("There are no poses; give at least one.")
    if is_table(poses):
        source: Source = ArraySource(_read_table(poses, rig, n_frames), files=[absolute(poses)])
    else:
        source = open_frames(np.atleast_2d(poses) if isinstance(poses, np.ndarray) else poses)
    if source.shape[2:] != (rig.pose_length,):
        raise InputError(
            f"The poses ({source.location}) have {source.shape[-1]} numbers each, but this rig "
            f"needs {rig.pose_length}: 9, and 3 for each of its {rig.n_joints} joints."
        )
    if source.shape[0] not in (1, n_frames):
        raise InputError(
            f"There are {source.shape[0]} lists of poses for {n_frames} frames; give one list, "
            "or one for each frame."
        )
    return source


def _read_table(path: PathLike, rig: Rig, n_frames: int) -> HostArray:
    names = column_names(path)
    if names is None:
        return np.asarray(read_table(path).to_numpy())
    entries = {name.casefold(): entry for entry, name in enumerate(rig.parameter_names)}
    for joint, name in enumerate(rig.joint_names):
        for axis in "xyz":
            entries.setdefault(f"{name}.{axis}".casefold(), entries[f"j{joint}.{axis}"])
    # Numbers under an unknown name may be a misspelt parameter. Text cannot be.
    known = entries.keys() | _OTHER_COLUMNS | text_columns(path)
    if unknown := [name for name in names if name not in known]:
        raise InputError(
            f"{absolute(path)} has the column {unknown[0]!r}, which is no parameter of this rig; "
            f"use frame, tx to sz, and j0.x to {rig.parameter_names[-1]}."
        )
    table = read_table(path, [name for name in names if name in entries or name == "frame"])
    poses = np.tile(rig.rest_pose(), (len(table), 1))
    for name in entries.keys() & set(names):
        poses[:, entries[name]] = table[name]
    if "frame" not in names:
        return poses
    order = np.argsort(table["frame"].to_numpy(), kind="stable")
    expected = np.arange(n_frames).repeat(len(table) // n_frames)
    if not np.array_equal(table["frame"].to_numpy()[order], expected):
        raise InputError(
            f"{absolute(path)} must have equally many rows for each frame from 0 to "
            f"{n_frames - 1}; or leave out its frame column to try all rows on all frames."
        )
    return np.asarray(poses[order].reshape(n_frames, -1, rig.pose_length))
