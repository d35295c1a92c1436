"""Passes over tiles, written once, whether they run in memory or as stages on a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np

from gpukernels.device.arrays import Array, HostArray, to_host
from gpukernels.drainage.engine import Engine
from gpukernels.drainage.tiling import Tile, Tiling

Piece: TypeAlias = Mapping[str, HostArray]


class Shelf(Protocol):
    """What one pass has made: rasters, and small *pieces* that are sets of host arrays."""

    def read(self, name: str, rows: slice, cols: slice) -> Array:
        """Part of a raster, on the host or the device. It must not be changed."""

    def write(self, name: str, tile: Tile, values: Array) -> None:
        """Hand over a tile of a raster."""

    def load(self, name: object, *keys: str) -> Piece:
        """A piece, or only some of its arrays. They must not be changed."""

    def save(self, name: object, piece: Piece) -> None:
        """Hand over a piece. Its name ends in the number of its tile, if it has one."""


@dataclass
class Pass(ABC):
    """Steps that read the shelves of earlier passes. Any step may run twice, and any two at once.

    Attributes
    ----------
    host_bytes_per_cell, gpu_bytes_per_cell
        The most that a step holds for each place of its window. With none on the GPU, the pass
        runs on the host whatever the device.
    """

    tiling: Tiling

    name: ClassVar[str]
    host_bytes_per_cell: ClassVar[int] = 0
    gpu_bytes_per_cell: ClassVar[int] = 0

    def rasters(self) -> Mapping[str, str]:
        """The dtype of each raster that it writes."""
        return {}

    def steps(self) -> Sequence[int]:
        """By default, every tile."""
        return range(len(self.tiling))

    def halo(self) -> int:
        """The widest that it reads."""
        return 2

    def host_bytes(self) -> int:
        """The most that a step holds."""
        return self.host_bytes_per_cell * self.tiling.most_places(self.halo())

    def gpu_bytes(self) -> int:
        """The same on the GPU."""
        return self.gpu_bytes_per_cell * self.tiling.most_places(self.halo())

    @abstractmethod
    def __call__(self, step: int, out: Shelf, engine: Engine) -> None:
        """Do one step."""


class Join(Pass):
    """One step that solves a graph of what the tiles have found, and tells each its part."""

    def steps(self) -> Sequence[int]:
        """Just one."""
        return range(1)


class Board(Protocol):
    """Where passes run."""

    def run(self, work: Pass) -> Shelf:
        """Do all the steps."""


class MemoryShelf:
    """Keeps rasters where the engine works."""

    def __init__(self, engine: Engine, rasters: Mapping[str, Array] | None = None) -> None:
        self._engine, self.rasters = engine, dict(rasters or {})
        self._pieces: dict[str, Piece] = {}

    def read(self, name: str, rows: slice, cols: slice) -> Array:
        """A view."""
        return self.rasters[name][rows, cols]

    def write(self, name: str, tile: Tile, values: Array) -> None:
        """A whole raster is kept as it is."""
        if tile.shape() == tile.whole:
            self.rasters[name] = values
            return
        if name not in self.rasters:
            self.rasters[name] = self._engine.empty(tile.whole, values.dtype)
        self.rasters[name][tile.rows, tile.cols] = self._engine.plain(values)

    def load(self, name: object, *keys: str) -> Piece:
        """All of its arrays."""
        return self._pieces[str(name)]

    def save(self, name: object, piece: Piece) -> None:
        """Keep it."""
        self._pieces[str(name)] = piece


@dataclass
class MemoryBoard:
    """Runs passes here and now."""

    engine: Engine

    def run(self, work: Pass) -> MemoryShelf:
        """One step after another."""
        shelf = MemoryShelf(self.engine)
        for step in work.steps():
            work(step, shelf, self.engine)
        return shelf


def window(shelf: Shelf, name: str, tile: Tile, halo: int, beyond: Any, engine: Engine) -> Array:
    """A copy of a tile and its halo, where the engine works. It has `beyond` off the raster."""
    return engine.padded(*_clipped(shelf, name, tile, halo), beyond)


def host_window(shelf: Shelf, name: str, tile: Tile, halo: int, beyond: Any) -> HostArray:
    """The same on the host."""
    block, pads = _clipped(shelf, name, tile, halo)
    return np.pad(to_host(block), pads, constant_values=beyond)


def _clipped(shelf: Shelf, name: str, tile: Tile, halo: int) -> tuple[Array, list[tuple[int, int]]]:
    known, pads = [], []
    for cut, length in zip((tile.rows, tile.cols), tile.whole, strict=True):
        start, stop = cut.start - halo, cut.stop + halo
        known.append(slice(max(0, start), min(length, stop)))
        pads.append((max(0, -start), max(0, stop - length)))
    return shelf.read(name, *known), pads


def own(shelf: Shelf, name: str, tile: Tile, engine: Engine) -> Array:
    """A tile without a halo, where the engine works. It must not be changed."""
    return engine.plain(shelf.read(name, tile.rows, tile.cols))


def inner(values: Array, halo: int) -> Array:
    """A window without its halo."""
    return values[halo:-halo, halo:-halo]


def joined(pieces: Iterable[Piece]) -> dict[str, HostArray]:
    """The arrays of these pieces, end to end."""
    pieces = list(pieces)
    return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}


def every(shelf: Shelf, tiling: Tiling, *keys: str) -> list[Piece]:
    """The piece of each tile."""
    return [shelf.load(number, *keys) for number in range(len(tiling))]
