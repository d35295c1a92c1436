"""Result stores: checksummed Zarr v3 groups that xarray opens. See docs/results.md."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from math import isfinite
from typing import TYPE_CHECKING, Any

import numpy as np
import zarr
from numpy.typing import DTypeLike, NDArray
from zarr.storage import LocalStore

from gpuflow.errors import DamagedDataError, GpuflowError, InputError, ResultConflictError
from gpuflow.io.chunk_files import cells, places_under, read_chunks, write_chunk
from gpuflow.io.damage import Damage, find_damage
from gpuflow.io.own_arrays import create_own_array, open_own_array
from gpuflow.io.paths import PathLike, absolute, filesystem, is_local, zarr_store_at
from gpuflow.io.pieces import Pieces
from gpuflow.io.root_metadata import arrays_in, listed_in, write_root
from gpuflow.io.source import CHUNK_BYTES, Region
from gpuflow.io.strict_store import StrictStore, run_of
from gpuflow.io.zarr_internals import chunk_key
from gpukernels._stopwatch import timed
from gpukernels.device.arrays import Array, to_host

if TYPE_CHECKING:
    import xarray as xr

CREATOR = "gpuflow"
FORMAT_VERSION = 1

_UNFINISHED: dict[str, Any] = {
    "creator": CREATOR,
    "format_version": FORMAT_VERSION,
    "complete": False,
}
_BYTES_READ_WHOLE = 64 << 20
_REMEDY = "run the command that made it again, to repair it"
# Chunks of zeros are stored too, so that a missing chunk is always a fault.
_KEEP_EMPTY_CHUNKS: Any = {"write_empty_chunks": True}


@dataclass(frozen=True)
class Output:
    """One array of a result.

    Attributes
    ----------
    chunks
        No two parts of a job may write to the same chunk.
    attrs
        CF attributes, such as ``units`` and ``long_name``.
    values
        Set for a small array that is written as soon as it is laid out.
    shuffled
        Whether bits are sorted by weight before they are compressed. That gains nothing for
        areas of one value or for floats full of noise, and takes most of the time.
    """

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: DTypeLike
    chunks: tuple[int, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    values: NDArray[Any] | None = None
    is_coordinate: bool = False
    shuffled: bool = True

    @classmethod
    def of(cls, name: str, dims: tuple[str, ...], values: NDArray[Any], **attrs: Any) -> "Output":
        """An array whose values are at hand. Text is stored as UTF-8 of any length."""
        if values.dtype.kind in "OU":
            values = values.astype(np.dtypes.StringDType())
        rows = max(1, CHUNK_BYTES * len(values) // max(1, values.nbytes)) if values.ndim else 1
        chunks = (*(min(rows, n) for n in values.shape[:1]), *values.shape[1:])
        return cls(name, dims, values.shape, values.dtype, chunks, attrs, values)

    @classmethod
    def per_frame(
        cls,
        name: str,
        dtype: DTypeLike,
        n_frames: int,
        chunk_frames: int,
        axes: Mapping[str, int] | None = None,
        **attrs: Any,
    ) -> "Output":
        """An array along ``frame`` and then `axes`, which has their lengths by name."""
        sides = dict(axes or {})
        shape, chunks = (n_frames, *sides.values()), (chunk_frames, *sides.values())
        return cls(name, ("frame", *sides), shape, dtype, chunks, attrs)

    @classmethod
    def coordinate(
        cls, name: str, values: NDArray[Any], *, dim: str | None = None, **attrs: Any
    ) -> "Output":
        """A one-dimensional coordinate, along the dimension of its own name unless told."""
        return replace(cls.of(name, (dim or name,), values, **attrs), is_coordinate=True)


def flag_attributes(statuses: type[IntEnum]) -> dict[str, Any]:
    """The CF attributes of an array of these statuses."""
    return {
        "flag_values": [int(status) for status in statuses],
        "flag_meanings": " ".join(status.name.lower() for status in statuses),
    }


def as_json(value: Any) -> Any:
    """`value` as it reads back from attributes. JSON has no NaN or infinity, so they are text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not isfinite(value):
        return str(value)
    return value if type(value) in (str, int, float, bool) else json.loads(json.dumps(value))


class ResultStore:
    """A result at a path or URL, finished or not. It holds no open files, so it can be pickled.

    Attributes
    ----------
    progress
        The folder of work in progress, which goes when the result is complete.
    pieces
        For output that a later stage reads and whose size is not known beforehand.
    stage_folder
        That of the stage that is writing, if any.
    """

    pieces: Pieces

    def __init__(self, location: PathLike, stage_folder: str | None = None) -> None:
        self.location = absolute(location)
        self.progress = f"{self.location}/_progress"
        self.stage_folder = stage_folder
        self.pieces = Pieces(f"{stage_folder or self.progress}/pieces")

    def attributes(self) -> dict[str, Any] | None:
        """The result's attributes, or None if gpuflow has written no result here."""
        system, path = filesystem(self.location)
        try:
            attributes = json.loads(system.cat_file(f"{path}/zarr.json"))["attributes"]
            is_ours = attributes["creator"] == CREATOR and "format_version" in attributes
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return None
        if is_ours and attributes["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{self.location} has format version {attributes['format_version']} and this "
                f"gpuflow reads up to {FORMAT_VERSION}; upgrade gpuflow."
            )
        return dict(attributes) if is_ours else None

    def require_attributes(self) -> dict[str, Any]:
        """Like `attributes`, with an error in place of None."""
        attributes = self.attributes()
        if attributes is None:
            system, path = filesystem(self.location)
            problem = "is not a gpuflow result" if system.exists(path) else "does not exist"
            raise InputError(f"{self.location} {problem}; give the OUT path of a gpuflow command.")
        return attributes

    def own_arrays(self) -> list[str]:
        """The names of the arrays that gpuflow laid out here. A user may have added others."""
        attributes = self.attributes() or {}
        if "arrays" in attributes:
            return list(attributes["arrays"])
        # Version 0.1 marked each array instead. A finished root also lists any that are lost.
        found = listed_in(self.location) if attributes.get("complete") else arrays_in(self.location)
        return [name for name in found if _is_marked(found[name])]

    def create(self, attributes: Mapping[str, Any]) -> None:
        """Begin an unfinished result. The caller has removed any earlier one."""
        write_root(self.location, {**_UNFINISHED, "arrays": [], **attributes})

    def add(self, outputs: Sequence[Output]) -> None:
        """Lay out arrays, replacing any of ours that have the same names."""
        if not outputs:
            return
        names = [output.name for output in outputs]
        self.require_free(names)
        attributes = self.require_attributes()
        own = attributes["arrays"] = sorted({*self.own_arrays(), *names})
        if extra := {o.name for o in outputs if o.is_coordinate and o.dims != (o.name,)}:
            extra.update(attributes.get("coordinates", "").split())
            attributes["coordinates"] = " ".join(sorted(extra))
        if not attributes["complete"]:  # Whatever an interruption leaves is then known as ours.
            write_root(self.location, attributes)
        for output in outputs:
            create_own_array(
                f"{self.location}/{output.name}",
                list(zip(output.dims, output.shape, output.chunks, strict=True)),
                np.dtype(output.dtype),
                {"creator": CREATOR, **as_json(output.attrs)},
                shuffled=output.shuffled,
            )
            if output.values is not None:
                self._fill(output.name, self.array(output.name, mode="r+"), (), output.values)
        if attributes["complete"]:  # A repair.
            write_root(self.location, attributes, own)

    def require_free(self, names: Iterable[str]) -> None:
        """Refuse to store arrays in the place of something that a user has added."""
        system, path = filesystem(self.location)
        for name in sorted(set(names) - set(self.own_arrays())):
            if system.exists(f"{path}/{name}"):
                raise ResultConflictError(
                    f"{self.location} holds your own {name}, where the result's would go; "
                    "rename it, and run the command again without --overwrite."
                )

    def write(self, name: str, region: Region, values: Array, *, copy: bool = True) -> None:
        """Write whole chunks of one array. Axes that `region` leaves out are taken whole.

        `values`, NumPy's or CuPy's, may be reused at once. ``copy=False`` promises that they never
        change, which spares a task's writers a copy.
        """
        with timed("writing"):
            self.require_claim()
            self._fill(name, self.array(name, mode="r+"), region, to_host(values))

    def _fill(
        self, name: str, array: "zarr.Array[Any]", region: Region, values: NDArray[Any]
    ) -> None:
        chunks = cells(array, region, values.shape) if is_local(self.location) else None
        if chunks is None:
            array.with_config(_KEEP_EMPTY_CHUNKS)[region] = values
        for cell in chunks or ():
            write_chunk(f"{self.location}/{name}", array, cell, values)

    def require_claim(self) -> None:
        """Stop a task that has outlived its run from writing into the work of the next."""
        if self.stage_folder is not None:
            system, path = filesystem(self.stage_folder)
            if not system.exists(path):
                raise ResultConflictError(
                    f"{self.location} was removed or replaced during this run; run it again."
                )

    def read(self, name: str, region: Region = ()) -> NDArray[Any]:
        """Read from one array, or raise `DamagedDataError`. Zarr reads a lost chunk as zeros."""
        try:
            array = self.array(name)
        except (FileNotFoundError, ValueError) as error:
            raise DamagedDataError(f"{self.location} has lost {name}; {_REMEDY}.") from error
        region = (*region, *(slice(None),) * (array.ndim - len(region)))
        spans = [range(n)[cut] for n, cut in zip(array.shape, region, strict=True)]
        is_plain = array.dtype.kind in "biufc" and all(span.step == 1 for span in spans)
        try:
            if is_plain and is_local(self.location):
                with suppress(FileNotFoundError, NotADirectoryError):  # It is named below.
                    return read_chunks(f"{self.location}/{name}", array, spans)
            system, path = filesystem(self.location)
            for index in places_under(spans, array.chunks):
                chunk = f"{name}/{chunk_key(array, index)}"
                if not system.exists(f"{path}/{chunk}"):
                    raise DamagedDataError(f"{self.location} has lost chunk {chunk}; {_REMEDY}.")
            return np.asarray(array[region])
        except (ValueError, RuntimeError) as error:
            raise DamagedDataError(
                f"A chunk of {name} in {self.location} is damaged; {_REMEDY}."
            ) from error

    def array(self, name: str, mode: str = "r") -> "zarr.Array[Any]":
        """One array of the result."""
        return open_own_array(f"{self.location}/{name}", mode)

    def finish(self, attributes: Mapping[str, Any]) -> None:
        """Mark the result complete, in one atomic write."""
        own = self.own_arrays()
        complete = {**self.require_attributes(), "arrays": own, **attributes, "complete": True}
        write_root(self.location, complete, own)

    def damage(self, *, read: bool) -> Iterator[Damage]:
        """The chunks that are lost and, with `read`, those that fail their checksums."""
        return find_damage(self.location, self.own_arrays(), read=read)

    def verify(self, *, decode: bool) -> None:
        """Check that every chunk is there and, with `decode`, that it passes its checksum."""
        for damage in self.damage(read=decode):
            if damage.is_lost:
                raise DamagedDataError(f"{self.location} has lost chunk {damage.file}; {_REMEDY}.")
            raise DamagedDataError(f"Chunk {damage.file} of {self.location} is damaged; {_REMEDY}.")


def _is_marked(description: Mapping[str, Any]) -> bool:
    """xarray copies attributes to what a user derives, but chooses its own codecs."""
    codecs = [codec.get("name") for codec in description.get("codecs", ())]
    return description.get("attributes", {}).get("creator") == CREATOR and codecs[-1:] == ["crc32c"]


def open_result(path: PathLike, *, verify: bool = False) -> "xr.Dataset":
    """Open a finished result lazily.

    Plain `xarray.open_zarr` opens results too, but reads whatever is unfinished or lost as zeros.

    Parameters
    ----------
    verify
        Also read every chunk and check its checksum now, rather than when it is used.

    Raises
    ------
    InputError
        If `path` holds no finished result.
    DamagedDataError
        If a chunk is missing, or damaged when `verify` is set.
    """
    return _dataset(*_checked(path, verify), chunks={})


def open_unchunked(path: PathLike) -> "xr.Dataset":
    """Like `open_result` but without Dask's arrays, whose import takes half a second."""
    return _dataset(*_checked(path, verify=False), chunks=None)


def _checked(path: PathLike, verify: bool) -> tuple[ResultStore, dict[str, Any]]:
    store = ResultStore(path)
    attributes = store.require_attributes()
    if not attributes["complete"]:
        raise InputError(f"{store.location} is unfinished; run its command again to resume it.")
    store.verify(decode=verify)
    return store, attributes


def _dataset(store: ResultStore, attributes: Mapping[str, Any], chunks: Any) -> "xr.Dataset":
    import xarray as xr

    files = zarr_store_at(store.location, read_only=True)
    strict = StrictStore(LocalStore(files, read_only=True) if isinstance(files, str) else files)
    strict.location, strict.run = store.location, run_of(attributes)
    strict.arrays = tuple(store.own_arrays())
    dataset: xr.Dataset = xr.open_zarr(strict, chunks=chunks)
    for each in (dataset, *dataset.data_vars.values()):
        each.encoding["source"] = store.location  # so that no job replaces it while reading it
    return dataset


def as_dataset(result: "xr.Dataset | PathLike") -> "xr.Dataset":
    """A result that is given opened or by its path."""
    return open_result(result) if isinstance(result, str | os.PathLike) else result


def open_briefly(result: "xr.Dataset | PathLike") -> "xr.Dataset":
    """Like `as_dataset` for one pass, which needs Dask only if the arrays are large."""
    if not isinstance(result, str | os.PathLike):
        return result
    store, attributes = _checked(result, verify=False)
    plain = _dataset(store, attributes, chunks=None)
    largest = max((each.size * each.dtype.itemsize for each in plain.variables.values()), default=0)
    return plain if largest <= _BYTES_READ_WHOLE else _dataset(store, attributes, chunks={})


def values_of(array: "xr.DataArray") -> NDArray[Any]:
    """Read an array on threads, even if there is a cluster, whose workers may be busy."""
    if array.chunks is None:
        return array.to_numpy()
    from dask.threaded import get  # Naming it as text would import all of distributed.

    return array.compute(scheduler=get).to_numpy()


def flag_names(statuses: "xr.DataArray") -> NDArray[Any]:
    """The name of each status in an array that has `flag_attributes`."""
    names = np.array(statuses.attrs["flag_meanings"].split(), object)
    return np.asarray(names[np.searchsorted(statuses.attrs["flag_values"], values_of(statuses))])


@contextmanager
def naming_damage(result: "xr.Dataset") -> Iterator[None]:
    """If reading fails on a checksum, say which chunk it was. Zarr does not."""
    try:
        yield
    except (ValueError, RuntimeError) as error:
        location = result.encoding.get("source")
        if location and not isinstance(error, GpuflowError):
            ResultStore(location).verify(decode=True)
        raise
