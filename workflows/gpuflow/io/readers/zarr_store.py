"""Zarr arrays and groups, version 2 or 3."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import Any, cast

import fsspec.config
import zarr
from numpy.typing import NDArray
from zarr.buffer.cpu import NDBuffer, buffer_prototype
from zarr.storage import FsspecStore, LocalStore

from gpuflow.errors import DamagedDataError, InputError, StorageError
from gpuflow.io import zarr_internals
from gpuflow.io.lazy_files import ZARR_METADATA
from gpuflow.io.paths import absolute, filesystem, is_local, version_of, zarr_store_at
from gpuflow.io.readers import zarr_labels
from gpuflow.io.readers.files import damaged, reading
from gpuflow.io.readers.layout import (
    StoredSource,
    choose_stack,
    chunk_overlaps,
    chunks_under,
    invalid_value_of,
    shifted,
    some,
    stack_layout,
)
from gpuflow.io.readers.zarr_chunks import ChunkFormat
from gpuflow.io.result import CREATOR, FORMAT_VERSION
from gpuflow.io.source import PackedChunk, Region, Stamp
from gpukernels.codecs.cpu import BLOSC_HEADER

_MAX_CHUNK_BYTES = 64 << 30
_MAX_CHUNKS = 10**11


class ZarrSource(StoredSource):
    """One Zarr array. Each process opens it once."""

    def __init__(self, location: str, array: Any, names: Sequence[object] | None) -> None:
        layout = stack_layout(location, array.shape, array.dtype, names=names)
        super().__init__(location, layout, array.dtype)
        try:
            self._inner_shape = tuple(max(1, length) for length in array.chunks)
            self._object_shape = tuple(array.shards or self._inner_shape)
        except NotImplementedError as error:
            raise InputError(
                f"{location} has chunks of varying size; write it again with regular chunks."
            ) from error
        chunk_bytes = prod(self._inner_shape) * self.dtype.itemsize
        if chunk_bytes > _MAX_CHUNK_BYTES or self.nbytes // chunk_bytes > _MAX_CHUNKS:
            raise InputError(
                f"{location} has shape {array.shape} in chunks of {self._inner_shape}; write it "
                f"with at most {_MAX_CHUNKS:,} chunks of at most {_MAX_CHUNK_BYTES >> 30} GiB."
            )
        self.chunks = self.layout.pick(self._inner_shape)
        self._sharded = array.shards is not None
        self._ours = _is_ours(array.attrs)
        self.attrs = dict(array.attrs)
        self.invalid_value = invalid_value_of(self.attrs)
        self._metadata = _metadata_of(array)
        metadata = json.loads(self._metadata)
        self._ends_in_blosc = _last_codec(metadata) == "blosc"
        self._format = form = ChunkFormat.of(metadata, self._inner_shape, self.dtype)
        if form and form.is_lz4 and form.dtype.isnative:
            self.packing = self.layout.packing("blosc", self._inner_shape)

    @cached_property
    def _array(self) -> Any:
        with reading(self.location):
            array = _open_node(self.location)
        if not isinstance(array, zarr.Array) or _metadata_of(array) != self._metadata:
            raise DamagedDataError(
                f"{self.location} was changed after it was opened; run again once nothing is "
                "writing to it."
            )
        return array

    @cached_property
    def _filesystem(self) -> tuple[Any, str]:
        return filesystem(self.location)

    def _read_stored(self, selection: Region, out: NDArray[Any]) -> None:
        if self._format is None or not is_local(self.location):
            self._read_through_zarr(selection, out)
            return
        overlaps = chunk_overlaps(selection, self._inner_shape)
        for (corner, in_chunk, in_out), key in zip(overlaps, self._keys(selection), strict=True):
            with reading(self._chunk_name(key)):
                try:
                    self._format.read(f"{self.location}/{key}", in_chunk, out[in_out])
                except FileNotFoundError:
                    self._read_through_zarr(shifted(in_chunk, corner), out[in_out])

    def packed_chunks(self, region: Region) -> list[PackedChunk] | None:
        """Each is a file."""
        if not (self.packing and self._format):
            return None
        keys, checksummed = self._keys(self.layout.selection(region)), self._format.checksummed
        overlaps = chunk_overlaps(region, self.packing.shape)
        return [
            PackedChunk(f"{self.location}/{key}", 0, None, checksummed, taken, placed)
            for (_, taken, placed), key in zip(overlaps, keys, strict=True)
        ]

    def _read_through_zarr(self, selection: Region, out: NDArray[Any]) -> None:
        array = self._array
        if self._ends_in_blosc:
            self._check_blosc_lengths(selection)
        try:
            buffer = NDBuffer(cast(Any, out))
            array.get_basic_selection(selection, out=buffer, prototype=buffer_prototype)
        except Exception:
            # Zarr does not say which chunk failed.
            for index in chunks_under(selection, self._inner_shape):
                part = tuple(
                    slice(i * n, (i + 1) * n) for i, n in zip(index, self._inner_shape, strict=True)
                )
                with reading(self._chunk_name(next(self._keys(part)))):
                    array.get_basic_selection(part, prototype=buffer_prototype)
            raise
        if self._ours or self._sharded:
            self._check_present(selection)

    def _check_blosc_lengths(self, selection: Region) -> None:
        """Blosc trusts its header, so it would read on past the end of a chunk that was cut."""
        system, root = self._filesystem
        for key in self._keys(selection):
            with reading(self._chunk_name(key)), suppress(FileNotFoundError):
                size = system.size(f"{root}/{key}")
                head = partial(system.cat_file, f"{root}/{key}", start=0, end=BLOSC_HEADER.size)
                if size < BLOSC_HEADER.size or size < BLOSC_HEADER.unpack(head())[1]:
                    raise EOFError("it is cut short")

    def _check_present(self, selection: Region) -> None:
        """Zarr gives the fill value for a missing chunk, and for a shard of no bytes."""
        system, root = self._filesystem
        for key in self._keys(selection):
            version = version_of(system, f"{root}/{key}")
            if version is None and self._ours:
                raise damaged(self._chunk_name(key), "it is missing")
            if version is not None and version.startswith("0:"):
                raise damaged(self._chunk_name(key), "it is empty")

    def _keys(self, selection: Region) -> Iterator[str]:
        for place in chunks_under(selection, self._object_shape):
            yield zarr_internals.chunk_key(self._array, place)

    def _chunk_name(self, key: str) -> str:
        return f"{'shard' if self._sharded else 'chunk'} {self.location}/{key}"

    def stamps(self, region: Region) -> Iterator[Stamp]:
        """The state of each chunk or shard."""
        if all(part.stop > part.start for part in region):
            system, root = self._filesystem
            for key in self._keys(self.layout.selection(region)):
                yield Stamp(f"{self.location}/{key}", version_of(system, f"{root}/{key}"))

    def fingerprint(self) -> dict[str, Any]:
        """Adds the array's metadata, without its attributes."""
        return super().fingerprint() | {"zarr": json.loads(self._metadata)}

    def local_paths(self) -> list[str]:
        """The array's folder, if it is local."""
        return [self.location] if is_local(self.location) else []


def _metadata_of(array: Any) -> str:
    return json.dumps(zarr_internals.metadata_document(array), sort_keys=True)


def _last_codec(metadata: dict[str, Any]) -> str:
    if "codecs" in metadata:
        return str(metadata["codecs"][-1]["name"]).removeprefix("numcodecs.")
    return str((metadata["compressor"] or {}).get("id"))


def _open_node(location: str) -> Any:
    store = (
        LocalStore(Path(location), read_only=True)
        if is_local(location)
        else zarr_store_at(location, read_only=True)
    )
    try:
        return zarr.open_array(store, mode="r")
    except (ValueError, FileNotFoundError) as not_an_array:
        try:
            # Consolidated metadata can be out of date.
            return zarr.open_group(store, mode="r", use_consolidated=False)
        except (ValueError, FileNotFoundError):
            raise not_an_array from None


def is_zarr(location: str) -> bool:
    """Whether there is a Zarr array or group at `location`."""
    system, path = filesystem(location)
    return any(system.isfile(f"{path}/{name}") for name in ZARR_METADATA)


def _is_ours(attributes: Mapping[str, Any]) -> bool:
    return attributes.get("creator") == CREATOR


def check_finished(location: str, attributes: Mapping[str, Any]) -> None:
    """Refuse a store of gpuflow's, given its root attributes, that is unfinished or too new."""
    if not _is_ours(attributes):
        return
    version = attributes.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(
            f"{location} has format version {version} and this gpuflow reads up to "
            f"{FORMAT_VERSION}; upgrade gpuflow."
        )
    if not attributes.get("complete", True):
        raise InputError(f"{location} is unfinished; rerun the command that wrote it to finish it.")


def _check_parents(location: str) -> None:
    while "/" in location.rpartition("://")[2].lstrip("/"):
        location = location.rpartition("/")[0]
        if not is_zarr(location):
            return
        with reading(location):
            check_finished(location, _open_node(location).attrs)


def choose_array(location: str, group: Any) -> str:
    """The path of a group's frames."""
    check_finished(location, group.attrs)
    if isinstance(group.get("frames"), zarr.Array):
        return "frames"
    if image := zarr_labels.multiscale_of(group):
        return str(image["datasets"][0]["path"])
    # bioformats2raw keeps each image of a file in a numbered group.
    if isinstance(group.get("0"), zarr.Group) and "1" not in group:
        return f"0/{choose_array(f'{location}/0', group['0'])}"
    arrays = dict(_arrays(group)) or _consolidated_arrays(group)
    return choose_stack(location, {name: (a.shape, a.dtype) for name, a in arrays.items()})


def _consolidated_arrays(group: Any) -> dict[str, Any]:
    """For a server that lists no folders."""
    with suppress(ValueError, FileNotFoundError):
        listed = zarr.open_consolidated(group.store, path=group.path, mode="r")
        members = listed.members(max_depth=None)
        return {name: node for name, node in members if isinstance(node, zarr.Array)}
    return {}


def _arrays(group: Any) -> Iterator[tuple[str, Any]]:
    names: Sequence[str] = ()
    with suppress(FileNotFoundError):  # A server may list no folders.
        names = zarr_internals.names_in(group)
    for name in names:
        node = None if name.startswith(".") or name in ZARR_METADATA else group.get(name)
        if isinstance(node, zarr.Array):
            yield name, node
        elif node is not None:
            yield from ((f"{name}/{path}", array) for path, array in _arrays(node))


def open_zarr(location: str, name: str | None = None, *, as_stored: bool = False) -> ZarrSource:
    """The array at `location`, or the one called `name` or else meant in the group there.

    With `as_stored`, the names of its axes and its description are ignored.
    """
    with reading(f"the Zarr metadata of {location}"):
        node = _open_node(location)
        if name is not None:
            if not isinstance(node, zarr.Group):
                raise InputError(f"{location} is a single array; leave out ::{name}.")
            if name not in node:
                names = some(sorted(path for path, _ in _arrays(node)))
                raise InputError(f"{location} has no array called {name!r}; choose from: {names}.")
            location, node = f"{location}/{name}", node[name]
        if isinstance(node, zarr.Group):
            location = f"{location}/{choose_array(location, node)}"
            node = _open_node(location)
        if _is_ours(node.attrs):
            _check_parents(location)
        if as_stored:
            return ZarrSource(location, node, None)
        labels = zarr_labels.Labels(node, _parent_of(location), location.rpartition("/")[2])
        source = ZarrSource(location, node, labels.names)
        source.description = labels.description(location, source.layout)
        return source


def _parent_of(location: str) -> Any:
    """The group that holds an array, if any."""
    parent = location.rpartition("/")[0]
    try:
        if parent.rpartition("://")[2].strip("/") and is_zarr(parent):
            return _open_node(parent)
    except StorageError as error:
        if not isinstance(error.__cause__, PermissionError):  # One may not be allowed to look.
            raise
    except (OSError, ValueError):
        pass
    return None


def location_of(node: Any) -> str | None:
    """Where another process finds an open array or group, if a path or URL is enough."""
    store = node.store
    if isinstance(store, LocalStore):
        return absolute(store.root / node.path)
    if isinstance(store, FsspecStore):
        system = getattr(store.fs, "sync_fs", store.fs)
        # A URL cannot carry credentials or an endpoint, but fsspec's configuration can.
        configured = fsspec.config.apply_config(type(system), {})
        options = {k: v for k, v in system.storage_options.items() if k != "asynchronous"}
        if not system.storage_args and options.items() <= configured.items():
            return absolute(system.unstrip_protocol(f"{store.path}/{node.path}"))
    return None
