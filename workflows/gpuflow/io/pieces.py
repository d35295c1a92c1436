"""Small sets of arrays that appear whole or not at all, for work in progress."""

import io
import os
import uuid
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import DamagedDataError
from gpuflow.io.paths import filesystem, is_local
from gpukernels._stopwatch import timed

T = TypeVar("T")

_COUNT = "_count"
_SMALL_BYTES = 1 << 20


class LostPieceError(DamagedDataError):
    """A piece is missing or damaged. The runtime makes it again."""

    def __init__(self, folder: str, name: str) -> None:
        super().__init__(folder, name)
        self.folder, self.name = folder, name

    def __str__(self) -> str:
        return (
            f"The saved work in {self.folder}/{self.name}.npz is missing or damaged; "
            "run the command again to repair it."
        )


class Layout(NamedTuple):
    """An array without its values."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Pieces:
    """A folder of npz files. They are checksummed and hold no pickles."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def save(self, name: str, arrays: Mapping[str, NDArray[Any]], *, durable: bool = False) -> None:
        """Write a piece, replacing any of that name.

        One that a power cut spoils is found by its checksums and made again, so only a `durable`
        one waits for the disk.
        """
        system, folder = filesystem(self.folder)
        final, local = f"{folder}/{name}.npz", is_local(self.folder)
        # An object store shows an upload only once it is whole.
        draft = f"{folder}/{uuid.uuid4().hex}.draft" if local else final
        try:
            if local:
                system.makedirs(folder, exist_ok=True)
            with timed("writing"), system.open(draft, "wb") as file:
                _write_npz(file, {_COUNT: np.array(len(arrays)), **arrays})
                if local and durable:
                    file.flush()
                    os.fsync(file.fileno())
        except BaseException:
            with suppress(OSError):
                system.rm_file(draft)
            raise
        if local:
            system.mv(draft, final)

    def load(
        self, name: str, wanted: Callable[[str], bool] = lambda key: True
    ) -> dict[str, NDArray[Any]]:
        """Read the `wanted` arrays of a piece, or raise `DamagedDataError`."""
        return self._each(name, _read_array, wanted)

    def view(self, name: str, wanted: Callable[[str], bool]) -> dict[str, NDArray[Any]]:
        """Like `load` but read-only, which spares a copy."""
        return self._each(name, _view_array, wanted)

    def layout(self, name: str) -> dict[str, Layout]:
        """The shape and dtype of a piece's arrays, without reading them."""
        return self._each(name, _read_layout, lambda key: True)

    def _each(
        self, name: str, read: Callable[[zipfile.ZipFile, str], T], wanted: Callable[[str], bool]
    ) -> dict[str, T]:
        system, folder = filesystem(self.folder)
        try:
            with system.open(f"{folder}/{name}.npz") as file, _archive(file) as archive:
                members = [member for member in archive.namelist() if member != f"{_COUNT}.npy"]
                if len(members) != _read_array(archive, f"{_COUNT}.npy"):
                    raise ValueError("an array is missing")
                for member in members:
                    archive.open(member).close()  # compares the two copies of the name
                keys = (member.removesuffix(".npy") for member in members)
                return {key: read(archive, f"{key}.npy") for key in keys if wanted(key)}
        except MemoryError:
            raise
        except Exception as error:  # Damage shows as any of a dozen errors, by where it lies.
            raise LostPieceError(self.folder, name) from error


def _archive(file: Any) -> zipfile.ZipFile:
    """A small one is read at once. Each of a hundred seeks would hand the GIL to another thread."""
    return zipfile.ZipFile(io.BytesIO(file.read()) if file.size <= _SMALL_BYTES else file)


def _write_npz(file: IO[bytes], arrays: Mapping[str, NDArray[Any]]) -> None:
    """A small one is written at once."""
    if sum(np.asarray(array).nbytes for array in arrays.values()) > _SMALL_BYTES:
        _write_members(file, arrays)
    else:
        _write_members(content := io.BytesIO(), arrays)
        file.write(content.getbuffer())


def _write_members(file: IO[bytes], arrays: Mapping[str, NDArray[Any]]) -> None:
    """`numpy.savez` would copy each array on its way."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, given in arrays.items():
            array = np.asarray(given)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if array.dtype.kind in "biufc" and array.flags.c_contiguous:
                    header = np.lib.format.header_data_from_array_1_0(array)
                    np.lib.format.write_array_header_1_0(member, header)
                    member.write(array.reshape(-1).view(np.uint8).data)
                else:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def _view_array(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    file = io.BytesIO(content := archive.read(member))
    shape, fortran, dtype = _read_header(file)
    flat = np.frombuffer(content, dtype, offset=file.tell())
    return flat.reshape(shape, order="F" if fortran else "C")


def _read_layout(archive: zipfile.ZipFile, member: str) -> Layout:
    with archive.open(member) as file:
        shape, _, dtype = _read_header(file)
    return Layout(shape, dtype)


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    np.lib.format.read_magic(file)
    return np.lib.format.read_array_header_1_0(file)


def _read_array(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    with archive.open(member) as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
        if file.read():  # Reading to the end checks the CRC.
            raise ValueError(f"{member} is longer than its header says")
    return array
