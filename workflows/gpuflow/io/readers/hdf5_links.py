"""Finding the frames in an HDF5 or NeXus file.

Links are followed here rather than by HDF5, so that they work on object stores too, and so that
one that leads nowhere names the file that it lacks.
"""

import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from gpuflow.errors import DamagedDataError, InputError, import_extra
from gpuflow.io.paths import is_local
from gpuflow.io.readers import listing
from gpuflow.io.readers.files import damaged, open_file, reading
from gpuflow.io.readers.layout import choose_stack, some

_MAX_LINKS = 16
_MAX_OPEN = 32
_DECTRIS_NAME = re.compile(r"data_\d{6}")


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


class BrokenLinkError(DamagedDataError):
    """A link or a virtual dataset refers to something that is not there."""


class Files:
    """Keeps the last few HDF5 files open. A run may have more than a process can open at once."""

    def __init__(self) -> None:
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
                stream = file if is_local(file) else open_file(file)
                # No chunk is read twice while a file is open, so a cache would only add a copy.
                handle = h5py().File(stream, "r", rdcc_nbytes=0)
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
            origin = self.root(_linked_file(origin.file, file, referrer))
        found = self.find(origin, path, links)
        if found is None:
            raise BrokenLinkError(
                f"{referrer} refers to {path} in {origin.file}, which has nothing of that name; "
                "restore that file."
            )
        return found


def _linked_file(parent: str, name: str, referrer: str) -> str:
    folder = parent.rpartition("/")[0]
    # Data that was moved keeps the absolute paths of the machine that wrote it.
    candidates = [f"{folder}/{posixpath.basename(name)}"]
    if is_local(name) and is_local(parent):
        candidates.insert(0, posixpath.join(folder or "/", name))
    elif is_local(name) and not name.startswith("/"):
        protocol, _, path = folder.rpartition("://")
        candidates.insert(0, f"{protocol}://{posixpath.normpath(f'{path}/{name}')}")
    for file in candidates:
        if listing.kind_of(file) == "file":
            return file
    raise BrokenLinkError(
        f"{referrer} refers to the file {name}, which is missing; put it in {folder}, or give "
        "the data files that you have as a pattern."
    )


def find_frames(files: Files, location: str, name: str | None) -> tuple[Node, list[Node]]:
    """The dataset or group that is meant, and the datasets whose frames it stands for."""
    root = files.root(location)
    node = files.find(root, name or "/")
    if node is None:
        names = some(sorted(_Survey(files, root).arrays))
        raise InputError(f"{location} has nothing at /{name}; choose from: {names}.")
    node = _default_of(files, node) or node
    if node.is_group and not _series_of(node):
        survey = _Survey(files, node)
        if survey.broken and not any(len(shape) > 2 for shape, _ in survey.arrays.values()):
            raise survey.broken[0]
        node = survey.nodes[choose_stack(node.file, survey.arrays)]
    if node.is_group:
        return node, [_dataset(files.follow(node, ".", n, location)) for n in _series_of(node)]
    return node, [_dataset(node)]


def _dataset(node: Node) -> Node:
    if getattr(node.handle, "shape", None) is None:
        raise damaged(node.location, "it is not an array")
    return node


def _default_of(files: Files, node: Node) -> Node | None:
    """The stack that NeXus attributes point to. A scan's default is often a mere curve."""
    for _ in range(_MAX_LINKS):
        if not node.is_group:
            return node if len(getattr(node.handle, "shape", None) or ()) > 2 else None
        names = np.ravel(node.handle.attrs.get("signal", node.handle.attrs.get("default", [])))
        if len(names) != 1 or not isinstance(name := names[0], str | bytes):
            break
        if not (found := files.find(node, name if isinstance(name, str) else name.decode())):
            break
        node = found
    return None


def _series_of(group: Node) -> list[str]:
    """The numbered links of a Dectris master file, unless a dataset beside them joins them."""
    names = list(group.handle)
    return [] if "data" in names else sorted(filter(_DECTRIS_NAME.fullmatch, map(str, names)))


class _Survey:
    """Every array below a group, once each however many links lead to it."""

    def __init__(self, files: Files, top: Node) -> None:
        self.arrays: dict[str, tuple[tuple[int, ...], np.dtype[Any]]] = {}
        self.nodes: dict[str, Node] = {}
        self.broken: list[BrokenLinkError] = []
        self._files = files
        self._seen = {top.identity}
        for name, node, shape, dtype in self._walk(top, top.path):
            self.arrays[name], self.nodes[name] = (shape, dtype), node

    def _walk(
        self, group: Node, path: str
    ) -> Iterator[tuple[str, Node, tuple[int, ...], np.dtype[Any]]]:
        if series := _series_of(group):
            parts = [_dataset(self._files.follow(group, ".", n, group.file)) for n in series]
            length, first = sum(sum(part.handle.shape[:1]) for part in parts), parts[0].handle
            yield path, group, (length, *first.shape[1:]), first.dtype
        for name in group.handle:
            if not isinstance(name, str) or _DECTRIS_NAME.fullmatch(name):
                continue
            try:
                node = self._files.follow(group, ".", name, group.file)
            except BrokenLinkError as error:
                if name == "data":
                    raise
                self.broken.append(error)
                continue
            if node.identity not in self._seen:
                self._seen.add(node.identity)
                if node.is_group:
                    yield from self._walk(node, posixpath.join(path, name))
                elif getattr(node.handle, "shape", None) is not None:
                    yield posixpath.join(path, name), node, node.handle.shape, node.handle.dtype
