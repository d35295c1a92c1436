"""Which dataset of an HDF5 or NeXus file holds the frames."""

import posixpath
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpuflow.errors import InputError
from gpuflow.io.readers.files import damaged
from gpuflow.io.readers.hdf5_links import BrokenLinkError, Node
from gpuflow.io.readers.layout import choose_stack, some

_MAX_DEFAULTS = 16
_SERIES_NAME = re.compile(r"data_\d{6}")
# Arrays in other classes of NeXus group describe the sample, the beam or a monitor.
_IMAGE_CLASSES = {
    *("NXroot", "NXentry", "NXsubentry", "NXinstrument", "NXdetector", "NXdata", "NXimage"),
}
_NEUTRAL_CLASSES = {"", "NXcollection", "NXprocess"}
_NO_IMAGE_NAME = re.compile(
    r"(orientation|ub)_matrix|pixel_mask(_\d+)?|flat_?field(_error)?|(.*_)?errors|distance"
    r"|[xyz]_pixel_(offset|size)|(polar|azimuthal|solid)_angle|angular_calibration"
    r"|dead_time|efficiency|gain_setting|countrate_correction_.*table|unit_cell"
)


class Home(NamedTuple):
    """A group that lists an array, with the array's name there and the path to that group."""

    group: Node
    name: str
    path: str

    @property
    def is_signal(self) -> bool:
        """Whether an NXdata group, of today's kind or the older, has the array as its signal."""
        if self.group.nx_class != "NXdata":
            return False
        if isinstance(signal := self.group.attrs.get("signal"), str):
            return signal == self.name or not self.name
        array = self.group.get(self.name)
        return self.name in ("", "data") or bool(array and str(array.attrs.get("signal")) == "1")

    @property
    def has_image_name(self) -> bool:
        """False for the fields that NeXus defines as masks, errors and geometry."""
        is_nexus = self.group.nx_class or self.path.endswith("/detectorSpecific")
        return not (is_nexus and _NO_IMAGE_NAME.fullmatch(self.name))


@dataclass
class Choice:
    """The dataset or group that is meant, and the datasets whose frames it stands for."""

    node: Node
    datasets: list[Node]
    homes: list[Home]
    #: Whether version 0.1 took other datasets of this file.
    is_new: bool = False
    #: False for a mask, a monitor and the like.
    is_image: bool = True
    #: Whether the user picked one of a master file's numbered links.
    is_one_link: bool = False
    warnings: list[str] = field(default_factory=list)

    @property
    def link_numbers(self) -> list[int]:
        """Those of the numbered links that lead to the datasets, if any do."""
        names = _series_names(self.node) if self.node.is_group else [self.homes[0].name]
        return [int(name.removeprefix("data_")) for name in filter(_SERIES_NAME.fullmatch, names)]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the datasets end to end."""
        shapes = [each.handle.shape for each in self.datasets]
        if len(shapes) == 1:
            return tuple(shapes[0])
        if len(shapes[0]) == 2:
            return (len(shapes), *shapes[0])
        return (sum(sum(shape[:1]) for shape in shapes), *shapes[0][1:])


def find_frames(root: Node, name: str | None) -> Choice:
    """The array at the path `name`, or else the one that is meant in that group or the file."""
    path = posixpath.normpath(f"/{name or ''}")
    node = root.files.find(root, path)
    if node is None:
        names = some(sorted(_Survey(root, "/").found))
        raise InputError(f"{root.file} has nothing at /{name}; choose from: {names}.")
    if not node.is_group:
        folder, last = posixpath.split(path)
        home = Home(root.get(folder) or root, last, folder)
        is_link = bool(_SERIES_NAME.fullmatch(last))
        return Choice(
            node, [_dataset(node)], [home], is_image=home.has_image_name, is_one_link=is_link
        )
    default = _default_of(node, path)
    if default and len(default.shape) > 2:
        choice = default
    else:
        choice = _series_of(node, path) or _Survey(node, path).choose(default)
    choice.warnings += _unused_links(choice)
    return choice


def _dataset(node: Node) -> Node:
    if node.shape is None:
        raise damaged(node.location, "it is not an array")
    return node


def _default_of(node: Node, path: str) -> Choice | None:
    """The array that NeXus attributes point to. A scan's default is often a mere curve."""
    for _ in range(_MAX_DEFAULTS):
        attrs = node.attrs
        name = attrs.get("signal", attrs.get("default"))
        if not isinstance(name, str) or not (found := node.files.find(node, name)):
            break
        if not found.is_group:
            may_be_part = name == "data" or _SERIES_NAME.fullmatch(name)
            if may_be_part and (series := _series_of(node, path)) and len(series.datasets) > 1:
                series.is_new = True
                return series
            return None if found.shape is None else Choice(found, [found], [Home(node, name, path)])
        node, path = found, posixpath.join(path, name)
    return None


def _series_names(group: Node) -> list[str]:
    """The numbered links of a Dectris master file."""
    return sorted(filter(_SERIES_NAME.fullmatch, map(str, group.handle)))


def _series_of(group: Node, path: str) -> Choice | None:
    """A group's numbered links as one stack, unless a dataset beside them joins them."""
    names = _series_names(group)
    if names and (data := group.files.find(group, "data")):
        first = group.get(names[0])
        if len(names) == 1 or not first or first.identity != data.identity:
            return None
    datasets = [_dataset(group.files.follow(group, ".", name, group.file)) for name in names]
    return Choice(group, datasets, [Home(group, "", path)]) if names else None


def _unused_links(choice: Choice) -> list[str]:
    """A warning if the dataset that should join the numbered links leaves frames out."""
    for group, name, _ in choice.homes:
        links = filter(None, map(group.get, _series_names(group))) if name == "data" else ()
        linked = sum(sum((link.shape or ())[:1]) for link in links)
        if linked > (count := int(np.prod(choice.shape[:-2]))):
            return [
                f"{choice.node.location} has {count} frames, but the data files that "
                f"{group.location} links to hold {linked}; give those as a pattern to read all."
            ]
    return []


class _Survey:
    """Every array below a group, once each however many links lead to it."""

    def __init__(self, top: Node, path: str) -> None:
        self.found: dict[str, Choice] = {}
        self._file = top.file
        self._broken: list[BrokenLinkError] = []
        self._seen: dict[tuple[str, int], Choice | None] = {top.identity: None}
        #: The paths of arrays that CF attributes name as coordinates or their bounds.
        self._coordinates: set[str] = set()
        self._walk(top, path, holds_images=True)

    def choose(self, default: Choice | None) -> Choice:
        """The only stack or else image, or the signal among several."""
        arrays = {
            path: (each.shape, each.datasets[0].handle.dtype) for path, each in self.found.items()
        }
        planes = [p for p, (shape, dtype) in arrays.items() if shape[1:] and dtype.kind in "buif"]
        stacks = [path for path in planes if len(arrays[path][0]) > 2]
        images = [p for p in planes if self.found[p].is_image and p not in self._coordinates]
        pool = [path for path in images if path in stacks]
        if self._broken and not pool:
            raise self._broken[0]
        if planes and not images:
            raise InputError(
                f"{self._file} holds no frames, only fields that describe an experiment "
                f"({some(planes)}); to read one all the same, give {self._file}::{planes[0]}"
            )
        pool = pool or images
        marked = default and self._seen.get(default.node.identity)
        pool = (
            [path for path in pool if self.found[path] is marked]
            or [path for path in pool if any(home.is_signal for home in self.found[path].homes)]
            or [path for path in pool if path == "/frames"]
            or pool
        )
        path = choose_stack(self._file, {path: arrays[path] for path in pool} or arrays)
        self.found[path].is_new |= len(stacks) == 1 and path not in stacks
        return self.found[path]

    def _walk(self, group: Node, path: str, *, holds_images: bool) -> None:
        if (kind := group.nx_class) not in _NEUTRAL_CLASSES:
            holds_images = kind in _IMAGE_CLASSES or not kind.startswith("NX")
        if series := _series_of(group, path):
            self.found[path] = series
        for name in group.handle:
            if not isinstance(name, str) or _SERIES_NAME.fullmatch(name):
                continue
            if series and name == "data":  # It is another name for the first of the series.
                series.is_new = True
                continue
            try:
                node = group.files.follow(group, ".", name, group.file)
            except BrokenLinkError as error:
                if name == "data":
                    raise
                self._broken.append(error)
                continue
            where, identity = posixpath.join(path, name), node.identity
            if identity not in self._seen:
                self._seen[identity] = None
                if node.is_group:
                    self._walk(node, where, holds_images=holds_images)
                elif node.shape is not None:
                    choice = Choice(node, [node], [], is_image=False)
                    self._seen[identity] = self.found[where] = choice
                    self._note_coordinates(node.attrs, path)
            if array := self._seen[identity]:
                array.homes.append(home := Home(group, name, path))
                array.is_image |= holds_images and home.has_image_name

    def _note_coordinates(self, attrs: dict[str, Any], path: str) -> None:
        names = f"{attrs.get('coordinates', '')} {attrs.get('bounds', '')}".split()
        self._coordinates.update(posixpath.join(path, name) for name in names)
