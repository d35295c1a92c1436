"""Result stores: checksummed Zarr v3 groups that xarray opens. See docs/results.md."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import zarr
from numpy.typing import DTypeLike, NDArray
from zarr.codecs import BloscCodec, Crc32cCodec

from gpuflow.errors import DamagedDataError, InputError
from gpuflow.io.paths import PathLike, absolute, filesystem
from gpuflow.io.source import Region

if TYPE_CHECKING:
    import xarray as xr

CREATOR = "gpuflow"
FORMAT_VERSION = 1

_REMEDY = "restore it, or run the command again with --overwrite"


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
        Set for a coordinate, which is written when the result is created.
    """

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: DTypeLike
    chunks: tuple[int, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    values: NDArray[Any] | None = None

    @classmethod
    def coordinate(
        cls, name: str, values: NDArray[Any], *, dim: str | None = None, **attrs: Any
    ) -> "Output":
        """A one-dimensional coordinate, along the dimension of its own name unless told."""
        return cls(name, (dim or name,), values.shape, values.dtype, values.shape, attrs, values)


class ResultStore:
    """A result at a path or URL, finished or not. It holds no open files, so it can be pickled."""

    def __init__(self, location: PathLike) -> None:
        self.location = absolute(location)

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

    def create(self, attributes: Mapping[str, Any], outputs: Sequence[Output]) -> None:
        """Lay out an unfinished result. The caller has made sure that nothing is lost."""
        # The attributes go first, so that what an interruption leaves is known to be ours.
        marks = {"creator": CREATOR, "format_version": FORMAT_VERSION, "complete": False}
        group = zarr.create_group(
            self.location, zarr_format=3, overwrite=True, attributes={**marks, **attributes}
        )
        for output in outputs:
            array = group.create_array(
                output.name,
                shape=output.shape,
                dtype=np.dtype(output.dtype),
                chunks=tuple(max(1, size) for size in output.chunks),
                compressors=[BloscCodec(cname="lz4", shuffle="bitshuffle"), Crc32cCodec()],
                dimension_names=output.dims,
                attributes={"creator": CREATOR, **output.attrs},
            )
            if output.values is not None:
                self.write(output.name, tuple(slice(0, n) for n in array.shape), output.values)
        if extra := [o.name for o in outputs if o.values is not None and o.dims != (o.name,)]:
            group.update_attributes({"coordinates": " ".join(extra)})
        with _consolidating():
            zarr.consolidate_metadata(self.location)

    def write(self, name: str, region: Region, values: NDArray[Any]) -> None:
        """Write whole chunks of one array."""
        array = self.array(name, mode="r+")
        # Chunks of zeros are stored too, so that a missing chunk is always a fault.
        array.with_config({"write_empty_chunks": True})[region] = values

    def array(self, name: str, mode: str = "r") -> "zarr.Array[Any]":
        """One array of the result."""
        return zarr.open_array(f"{self.location}/{name}", mode=mode, zarr_format=3)

    def finish(self, attributes: Mapping[str, Any]) -> None:
        """Mark the result complete, in one atomic write."""
        with _consolidating():
            group = zarr.open_group(self.location, mode="r+", zarr_format=3)
            group.update_attributes({**attributes, "complete": True})

    def verify(self, *, decode: bool) -> None:
        """Check that every chunk is there and, with `decode`, that it passes its checksum."""
        system, path = filesystem(self.location)
        for name, array in sorted(zarr.open_group(self.location, mode="r").arrays()):
            stored = set(system.find(f"{path}/{name}"))
            for index in product(*map(range, array.cdata_shape)):
                chunk = f"{name}/{array.metadata.encode_chunk_key(index)}"
                if f"{path}/{chunk}" not in stored:
                    raise DamagedDataError(f"{self.location} has lost chunk {chunk}; {_REMEDY}.")
                try:
                    if decode:
                        array.get_block_selection(index)
                except (ValueError, RuntimeError) as error:
                    raise DamagedDataError(
                        f"Chunk {chunk} of {self.location} is damaged; {_REMEDY}."
                    ) from error


@contextmanager
def _consolidating() -> Iterator[None]:
    """xarray warns without consolidated metadata, and Zarr warns about writing it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Consolidated metadata is currently not part")
        yield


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
    import xarray as xr

    store = ResultStore(path)
    if not store.require_attributes()["complete"]:
        raise InputError(f"{store.location} is unfinished; run its command again to resume it.")
    store.verify(decode=verify)
    dataset: xr.Dataset = xr.open_zarr(store.location)
    return dataset
