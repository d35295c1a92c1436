"""Arrays that Python hands over: NumPy, Dask, xarray and whatever else slices like them."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from gpuflow.errors import InputError, StorageError
from gpuflow.io.lazy_files import files_behind, is_instance
from gpuflow.io.opened_files import files_read
from gpuflow.io.paths import absolute, filesystem, is_local
from gpuflow.io.readers.binary import BinarySource, Block
from gpuflow.io.readers.labels import Coordinate, labelled
from gpuflow.io.readers.layout import (
    Layout,
    StoredSource,
    invalid_value_of,
    some,
    stack_layout,
)
from gpuflow.io.readers.zarr_store import check_finished
from gpuflow.io.result import values_of
from gpuflow.io.source import CHUNK_BYTES, Region, Source, Stamp

_LOCATION = "The array in memory"
_MAX_BATCH_BYTES = 256 << 20


class ArraySource(StoredSource):
    """An array that only this process can read. It must not change while the source is in use."""

    def __init__(
        self, array: Any, names: Sequence[object] | None = None, files: Sequence[str] = ()
    ) -> None:
        dtype = np.dtype(array.dtype)
        layout = stack_layout(_LOCATION, array.shape, dtype, names=names)
        super().__init__("array in memory", layout, dtype)
        self.meaning = {}  # The hash is of the frames as they are read.
        self._array = array
        self._files = [file for file in map(absolute, files) if is_local(file)]
        self._digest: str | None = None
        self.attrs = dict(getattr(array, "attrs", {}))
        self.invalid_value = invalid_value_of(self.attrs)
        self.description = labelled(_LOCATION, layout, self.attrs)
        if chunks := getattr(array, "chunks", None):
            # Dask lists every chunk's length and Zarr gives one.
            self.chunks = self.layout.pick([max(1, int(np.max(axis))) for axis in chunks])

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        part = self._array[selection]
        if is_instance(part, "dask.array", "Array"):
            part = part.compute()
        _check_plain(part)
        out[...] = np.asarray(part)

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """Nothing: the fingerprint covers the content."""
        return iter(())

    def fingerprint(self) -> dict[str, Any]:
        """Adds a hash of the values, whatever their order in memory or their chunks."""
        if self._digest is None:
            digest = hashlib.sha256()
            watching: AbstractContextManager[list[str]] = nullcontext([])
            with watching if isinstance(self._array, np.ndarray) else files_read() as files:
                for batch in self._batches():
                    digest.update(batch)
            self._files += files
            self._digest = digest.hexdigest()
        return super().fingerprint() | {"sha256": self._digest}

    def local_paths(self) -> list[str]:
        """The files behind a memory map or a lazy array."""
        return list(dict.fromkeys([*self._files, *self._files_behind]))

    @cached_property
    def _files_behind(self) -> list[str]:
        return files_behind(self._array)

    def shared_through(self, folder: str) -> Source:
        """Write the frames to an npy file in `folder`, and return a source that reads them."""
        folder = absolute(folder)
        shape = "x".join(map(str, self.shape))
        location = f"{folder}/input-{shape}-{self.dtype}-{self.fingerprint()['sha256'][:16]}.npy"
        system, path = filesystem(location)
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": self.shape}
        try:
            system.makedirs(filesystem(folder)[1], exist_ok=True)
            with system.open(path, "wb") as file:
                npy_format.write_array_header_1_0(file, header)
                offset = file.tell()
                for batch in self._batches():
                    file.write(batch)
        except OSError as error:
            with suppress(OSError):
                system.rm_file(path)
            if isinstance(error, StorageError):
                raise
            raise InputError(
                f"Cannot copy the array to {folder} for the workers ({error}); choose a "
                f"writable place with {self.nbytes} bytes free."
            ) from error
        return _SharedCopy(location, Block(self.shape, self.dtype, offset), self)

    def _batches(self) -> Iterator[memoryview]:
        """The bytes of whole frames in order. Each batch overwrites the one before."""
        count, *frame = self.shape
        frame_bytes = self.frame_nbytes
        length = self.chunks[0] * max(1, CHUNK_BYTES // (self.chunks[0] * frame_bytes))
        length = max(1, min(length, count, _MAX_BATCH_BYTES // frame_bytes))
        buffer = np.empty((length, *frame), self.dtype)
        for first in range(0, count, length):
            batch = buffer[: count - first]
            self.read((slice(first, first + len(batch)), *(slice(0, n) for n in frame)), batch)
            yield batch.reshape(-1).view(np.uint8).data


class _SharedCopy(BinarySource):
    """Stands for an array in memory, so that a rerun knows its input wherever the copy is."""

    def __init__(self, file: str, block: Block, original: Source) -> None:
        layout = Layout(block.shape, tuple(range(len(block.shape))))
        super().__init__(file, layout, block)
        self.chunks, self.invalid_value = original.chunks, original.invalid_value
        self.attrs, self.description = original.attrs, original.description
        self._fingerprint = original.fingerprint()

    def stamps(self, region: Region) -> Iterator[Stamp]:
        return iter(())

    def fingerprint(self) -> dict[str, Any]:
        return dict(self._fingerprint)


def _check_plain(array: Any) -> None:
    if is_instance(array, "dask.array", "Array"):
        from dask.array.utils import meta_from_array

        array = meta_from_array(array)  # An empty sample of its chunks.
    if isinstance(array, np.ma.MaskedArray):
        raise InputError(
            "A masked array would lose its mask; pass array.filled(value) "
            "(dask.array.ma.filled for Dask), with a value that marks the masked pixels."
        )
    if type(array).__module__.partition(".")[0] == "cupy" or hasattr(
        array, "__cuda_array_interface__"
    ):
        raise InputError(
            "A CuPy array is on one GPU, where workers cannot read it; pass array.get(), or use "
            "gpukernels, which takes CuPy arrays as they are."
        )


def open_array(array: Any) -> ArraySource:
    """The frames of a NumPy, Dask or xarray object."""
    if is_instance(array, "xarray", "Dataset"):
        check_finished("The dataset", array.attrs)
        stacks = [name for name in array.data_vars if array[name].dims == ("frame", "row", "col")]
        name = stacks[0] if len(stacks) == 1 and "frames" not in array else "frames"
        if name not in array:
            raise InputError(
                "The dataset has no variable called 'frames'; pass one of its variables "
                f"({some([str(name) for name in array.data_vars])}), as in dataset[name]."
            )
        frames = array[name]
        if (mapping := frames.attrs.get("grid_mapping")) in array.data_vars:
            frames = frames.assign_coords({mapping: array[mapping]})
        return _open_labelled(frames, array.encoding.get("source"))
    if is_instance(array, "xarray", "DataArray"):
        return _open_labelled(array, None)
    _check_plain(array)
    if not (
        isinstance(getattr(array, "dtype", None), np.dtype)
        and hasattr(array, "shape")
        and hasattr(array, "__getitem__")
    ):
        raise InputError(
            f"Cannot read frames from an object of type {type(array).__name__}; give a path, a "
            "list of paths, or a NumPy, Dask, xarray or Zarr array."
        )
    if np.isnan(array.shape).any():
        raise InputError(
            f"The Dask array has the unknown shape {array.shape}; call compute_chunk_sizes() on it."
        )
    if isinstance(array, np.ndarray):
        return ArraySource(np.asarray(array))
    return ArraySource(array)


def _open_labelled(array: Any, file: str | None) -> ArraySource:
    variable = array.variable
    # `data` would load all of a lazily opened variable, so look at a corner of it.
    corner = variable[(slice(0, 1),) * variable.ndim].data
    _check_plain(corner)
    file = array.encoding.get("source", file)
    source = ArraySource(variable, variable.dims, [file] if file else [])
    coordinates = {
        str(name): Coordinate(tuple(map(str, each.dims)), each.attrs, partial(values_of, each))
        for name, each in array.coords.items()
    }
    # xarray moves this attribute as it decodes.
    moved = {key: array.encoding[key] for key in array.encoding.keys() & {"grid_mapping"}}
    source.description = labelled(_LOCATION, source.layout, {**moved, **source.attrs}, coordinates)
    return source
