"""The regions and the motion in a result that is being replaced.

Both are known by the lines that they were found from, so they hold whatever else has changed.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import GpuflowError
from gpuflow.io.paths import PathLike
from gpuflow.io.result import ResultStore
from gpuflow.jobs.paint.stages import read_regions
from gpukernels import __version__

#: Raise this when regions or candidates are found in another way.
METHOD = 2


def lines_digest(kinds: NDArray[np.uint8], gap: int) -> int:
    """Stands for all that decides a drawing's regions."""
    hashed = hashlib.sha256(repr((__version__, METHOD, kinds.shape, gap)).encode())
    hashed.update(kinds.data)
    return int.from_bytes(hashed.digest()[:8], "little", signed=True)


@dataclass
class Earlier:
    """Where they lie, by their digests. What proves damaged is simply found again."""

    store: ResultStore | None = None
    frames: dict[int, int] = field(default_factory=dict)
    pairs: dict[tuple[int, ...], int] = field(default_factory=dict)

    @classmethod
    def at(cls, out: PathLike) -> "Earlier":
        """Nothing, unless `out` is a finished result that has kept them."""
        store = ResultStore(out)
        with suppress(GpuflowError):
            attributes = store.attributes() or {}
            if attributes.get("workflow") == "paint" and attributes["complete"]:
                digests, pairs = (store.read(name).tolist() for name in ("digest", "pair_digests"))
                return cls(store, _places(digests), _places(map(tuple, pairs)))
        return cls()

    def regions(
        self, digest: int, shape: tuple[int, ...]
    ) -> tuple[NDArray[np.int32], NDArray[np.uint8]] | None:
        """A drawing's territories and kinds."""
        with suppress(GpuflowError):
            if self.store and digest in self.frames:
                return read_regions(self.store, self.frames[digest], shape)
        return None

    def candidates(self, one: int, other: int) -> NDArray[np.float64] | None:
        """A pair's chunk of ``candidates``."""
        with suppress(GpuflowError):
            if self.store and (pair := self.pairs.get((one, other))) is not None:
                return np.asarray(self.store.read("candidates", (slice(pair, pair + 1),))[0])
        return None


def _places(keys: Iterable[Any]) -> dict[Any, int]:
    return {key: place for place, key in enumerate(keys)}
