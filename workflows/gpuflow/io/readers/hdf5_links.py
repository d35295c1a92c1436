"""Opening HDF5 files, and following the links in and between them.

Links are followed here rather than by HDF5, so that they work on object stores too, and so that
one that leads nowhere names the file that it lacks.
"""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from gpuflow.errors import DamagedDataError, InputError, import_extra
from gpuflow.io.paths import is_local
from gpuflow.io.readers import listing
from gpuflow.io.readers.files import open_file, reading

_MAX_LINKS = 16
_MAX_OPEN = 32
_MAX_ATTRIBUTE_LENGTH = 1024
_HDF4_SIGNATURE = b"\x0e\x03\x13\x01"


def h5py() -> Any:
    """The h5py package, with the compression plug-ins registered in this process."""
    import_extra("hdf5plugin", "hdf5", "Reading HDF5")
    return import_extra("h5py", "hdf5", "Reading HDF5")


class Node(NamedTuple):
    """A group or dataset, by where it really is."""

    files: "Files"
    file: str
    path: str

    @property
    def handle(self) -> Any:
        """The h5py object. Its file stays open for as long as it is held."""
        return self.files.opened(self.file)[self.path]

    @property
    def identity(self) -> tuple[str, int]:
        """The same for every link to one object."""
        return self.file, h5py().h5o.get_info(self.handle.id).addr

    @property
    def is_group(self) -> bool:
        """Whether it holds other nodes."""
        return isinstance(self.handle, h5py().Group)

    @property
    def location(self) -> str:
        """Its name as a source."""
        return f"{self.file}::{self.path}"

    @property
    def shape(self) -> tuple[int, ...] | None:
        """None unless it is an array."""
        return getattr(self.handle, "shape", None)

    @property
    def parent(self) -> "Node":
        """The group that it really is in."""
        return self._replace(path=posixpath.dirname(self.path))

    @property
    def attrs(self) -> dict[str, Any]:
        """Its `plain_attributes`. netCDF and others store a lone value as a list of one."""
        return {
            name: value[0] if isinstance(value, list) and len(value) == 1 else value
            for name, value in plain_attributes(self.handle).items()
        }

    @property
    def nx_class(self) -> str:
        """What NeXus calls this kind of group."""
        return str(self.attrs.get("NX_class", ""))

    def get(self, path: str) -> "Node | None":
        """What `path` leads to, if anything."""
        with suppress(BrokenLinkError):
            return self.files.find(self, path)
        return None

    def groups(self) -> Iterator[tuple[str, "Node"]]:
        """Those directly in this one, with their names."""
        for name in self.handle:
            if isinstance(name, str) and (node := self.get(name)) and node.is_group:
                yield name, node

    def value(self, path: str) -> Any:
        """The number, text or record at `path`, or None unless there is just one."""
        node = self.get(path)
        if node is None or node.shape is None or node.handle.size != 1:
            return None
        found = np.ravel(node.handle[()])[0]
        if names := node.handle.dtype.names:
            return dict(zip(names, found.tolist(), strict=True))
        return _text(found.item() if isinstance(found, np.generic) else found)


def _text(value: Any) -> Any:
    if not isinstance(value, bytes):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:  # Older programs write the micro sign so.
        return value.decode("latin-1")


def plain_attributes(handle: Any) -> dict[str, Any]:
    """The attributes that are text, numbers or short lists of these."""
    found = {}
    for name in handle.attrs:
        with suppress(OSError, TypeError, ValueError):  # HDF5 has types that NumPy lacks.
            value = np.asarray(handle.attrs[name])
            if value.size > _MAX_ATTRIBUTE_LENGTH:
                continue
            if value.dtype.kind in "SO" and all(isinstance(v, str | bytes) for v in value.flat):
                value = np.array([_text(item) for item in value.flat], str).reshape(value.shape)
            if value.dtype.kind in "buifU":
                found[name] = value.tolist()
    return found


class BrokenLinkError(DamagedDataError):
    """A link or a virtual dataset refers to something that is not there."""


class Files:
    """Keeps the last few HDF5 files open. A run may have more than a process can open at once.

    `link_folders` has, for a file that was given by a symbolic link, the folder of that link.
    """

    def __init__(self, link_folders: Mapping[str, str] = {}) -> None:
        self._link_folders = link_folders
        self._open: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def opened(self, file: str) -> Any:
        """The h5py file."""
        if (handle := self._open.pop(file, None)) is None:
            with reading(file):
                handle = _open(file)
        self._open[file] = handle
        if len(self._open) > _MAX_OPEN:
            del self._open[next(iter(self._open))]  # h5py closes it once nothing refers to it.
        return handle

    def root(self, file: str) -> Node:
        """The root group of a file."""
        return Node(self, file, "/")

    def find(self, node: Node, path: str, links: int = 0) -> Node | None:
        """What `path` leads to from `node`, or None if a name on the way does not exist."""
        if path.startswith("/"):
            node = self.root(node.file)
        for name in path.split("/"):
            if name in ("", "."):
                continue
            if not node.is_group or (link := node.handle.get(name, getlink=True)) is None:
                return None
            where = posixpath.join(node.path, name)
            if isinstance(link, h5py().HardLink):
                node = Node(self, node.file, where)
            elif links == _MAX_LINKS:
                raise BrokenLinkError(f"The links at {node.file}::{where} run in a circle.")
            else:
                file = getattr(link, "filename", ".")
                node = self.follow(node, file, link.path, f"{node.file}::{where}", links + 1)
        return node

    def follow(self, origin: Node, file: str, path: str, referrer: str, links: int = 0) -> Node:
        """The node that `referrer` gives as a file name, which may be ".", and a path."""
        if file != ".":
            origin = self.root(self.linked_file(origin.file, file, referrer))
        found = self.find(origin, path, links)
        if found is None:
            raise BrokenLinkError(
                f"{referrer} refers to {path} in {origin.file}, which has nothing of that name; "
                "restore that file."
            )
        return found

    def folder_of(self, file: str) -> str:
        """Where the user sees a file."""
        return self._link_folders.get(file, file.rpartition("/")[0])

    def linked_file(self, parent: str, name: str, referrer: str) -> str:
        """Where the file is that `parent` calls `name`."""
        # Like HDF5, look beside a symbolic link before looking beside its target.
        folders = dict.fromkeys([self.folder_of(parent), parent.rpartition("/")[0]])
        found = [file for folder in folders if (file := _file_in(folder, name))]
        if not found:
            raise BrokenLinkError(
                f"{referrer} refers to the file {name}, which is missing; put it in "
                f"{self.folder_of(parent)}, or give the data files that you have as a pattern."
            )
        # Fingerprints have the name beside the target.
        return found[-1] if len(found) == 1 or Path(found[0]).samefile(found[1]) else found[0]


def _file_in(folder: str, name: str) -> str | None:
    # Data that was moved keeps the absolute paths of the machine that wrote it.
    candidates = [f"{folder}/{posixpath.basename(name)}"]
    if is_local(name) and is_local(folder):
        candidates.insert(0, posixpath.join(folder or "/", name))
    elif is_local(name) and not name.startswith("/"):
        protocol, _, path = folder.rpartition("://")
        candidates.insert(0, f"{protocol}://{posixpath.normpath(f'{path}/{name}')}")
    return next((file for file in candidates if listing.kind_of(file) == "file"), None)


def _open(file: str, *, swmr: bool = False) -> Any:
    stream = file if is_local(file) else open_file(file)
    try:
        # No chunk is read twice while a file is open, so a cache would only add a copy.
        return h5py().File(stream, "r", rdcc_nbytes=0, swmr=swmr)
    except OSError as error:
        # Not from the start: as a SWMR reader, HDF5 does not notice that a file was cut short.
        if not swmr and ("open for write" in str(error) or "SWMR" in str(error)):
            return _open(file, swmr=True)
        if swmr or isinstance(error, BlockingIOError):
            raise InputError(
                f"{file} is open for writing, or its writer ended without closing it; wait for "
                "the writer to finish, or run h5clear -s on the file."
            ) from error
        with open_file(file) as start:
            if start.read(len(_HDF4_SIGNATURE)) == _HDF4_SIGNATURE:
                raise InputError(
                    f"{file} is HDF4, which gpuflow cannot read; convert it with h4toh5."
                ) from error
        raise
