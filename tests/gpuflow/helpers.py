"""Inputs, independent answers and ways to run the command."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import zarr

import gpuflow


def random_frames(shape=(40, 6, 10), dtype="uint16", high=20, seed=0):
    return np.random.default_rng(seed).integers(0, high, shape).astype(dtype)


def write_zarr(path, frames, chunks):
    """A store from plain Zarr, not from gpuflow."""
    array = zarr.create_array(str(path), shape=frames.shape, dtype=frames.dtype, chunks=chunks)
    array[...] = frames
    return path


def brute_force(frames, n_bins, xmin, xmax):
    edges = xmin + (np.arange(n_bins + 1) * (xmax - xmin)) / n_bins
    edges[-1] = xmax
    values = frames.astype(np.float64)
    inside = (values[..., None] >= edges[:-1]) & (values[..., None] < edges[1:])
    return {
        "counts": inside.sum(axis=0),
        "underflow": (values < xmin).sum(axis=0),
        "overflow": (values >= xmax).sum(axis=0),
        "invalid": np.isnan(values).sum(axis=0),
    }


def assert_histogram(result, frames, n_bins, xmin, xmax):
    for name, expected in brute_force(frames, n_bins, xmin, xmax).items():
        np.testing.assert_array_equal(result[name].compute(scheduler="sync"), expected, name)


def files_under(folder):
    """Every file's content and time, to show that nothing was touched."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def flip_a_bit(path, at=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 4
    path.write_bytes(content)


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def workers_of(process):
    children = psutil.Process(process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.02)
    return outcome


def write_bitshuffle(path, frames, chunks=None, name="entry/data/data", **options):
    """HDF5 as Dectris detectors write it: bitshuffle-LZ4, by default a frame to a chunk."""
    import h5py
    import hdf5plugin

    with h5py.File(path, "a") as file:
        chunks = chunks or (1, *frames.shape[1:])
        file.create_dataset(name, data=frames, chunks=chunks, **hdf5plugin.Bitshuffle(), **options)
    return path


def ingested(path, frames, chunks):
    gpuflow.ingest(frames, path, chunks=chunks, workers=0, quiet=True)
    return path
