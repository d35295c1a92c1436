"""A few numbers that stand for what a function gave for one block, and how to compare them."""

import os
import socket
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.result import as_json
from gpukernels.device import Backend
from gpukernels.device.arrays import Array, to_host

#: JSON data: for each entry its ``kind``, a ``checksum``, and ``figures`` of some segments.
Sketch: TypeAlias = dict[str, dict[str, Any]]

_SEGMENTS = 16
# Of a segment's sum of magnitudes: what another processor or thread count can do to float32.
_ROUNDING = 1e-5
_TIMES_THE_SCATTER = 20
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def place(backend: Backend) -> str:
    """Names all that decides a library's last bits. In one place, a function must repeat them."""
    threads = [os.environ.get(name) for name in _THREAD_SETTINGS]
    facts = (backend, socket.gethostname(), np.__version__, threads)
    return f"{zlib.crc32(repr(facts).encode()):08x}"


def sketch(outcome: Mapping[str, Array]) -> Sketch:
    """The sketch of a block's arrays."""
    found = {}
    for name, array in outcome.items():
        values = np.ascontiguousarray(to_host(array))
        flat = values.astype(values.dtype.newbyteorder("="), copy=False).reshape(-1)
        if flat.dtype.kind == "c":
            flat = flat.view(flat.real.dtype)
        found[name] = {
            "kind": f"{values.dtype.name}{list(values.shape)}",
            "checksum": zlib.crc32(flat.view(np.uint8).data),
            "figures": as_json(_figures(flat)),
        }
    return found


def are_equal(recorded: Sketch, now: Sketch, *, but_for_rounding: bool) -> bool:
    """Whether two sketches are of the same values."""
    return _are_alike(recorded, now) and all(
        recorded[name]["checksum"] == entry["checksum"]
        or (
            but_for_rounding
            and entry["kind"].startswith(("float", "complex"))
            and _are_within(recorded[name], entry, 0)
        )
        for name, entry in now.items()
    )


def is_within_scatter(recorded: Sketch, repeats: Sequence[Sketch]) -> bool:
    """For a function that does not repeat itself: whether `recorded` could be another repeat."""
    if not all(_are_alike(recorded, each) for each in repeats):
        return False
    for name, entry in repeats[0].items():
        checksums = {each[name]["checksum"] for each in repeats}
        if len(checksums) == 1:
            if not are_equal({name: recorded[name]}, {name: entry}, but_for_rounding=True):
                return False
            continue
        figures = np.array([each[name]["figures"] for each in repeats], float)
        scatter = np.ptp(figures, axis=0).max()
        if not _are_within(recorded[name], entry, _TIMES_THE_SCATTER * scatter):
            return False
    return True


def _figures(flat: NDArray[Any]) -> NDArray[np.float64]:
    """For each segment: its sum of magnitudes, its sum, its first value and its gaps."""
    rows = []
    with np.errstate(all="ignore"):
        for segment in np.array_split(flat, min(_SEGMENTS, flat.size)) if flat.size else ():
            values = segment.astype(np.float64)
            is_gap = ~np.isfinite(values)
            values[is_gap] = 0
            rows.append([np.abs(values).sum(), values.sum(), values[0], is_gap.sum()])
    return np.array(rows, float).reshape(-1, 4).T


def _are_alike(one: Sketch, other: Sketch) -> bool:
    return {n: e["kind"] for n, e in one.items()} == {n: e["kind"] for n, e in other.items()}


def _are_within(recorded: Mapping[str, Any], now: Mapping[str, Any], scatter: float) -> bool:
    then, figures = (np.array(each["figures"], float) for each in (recorded, now))
    with np.errstate(all="ignore"):
        allowed = np.vstack([np.tile(_ROUNDING * then[0], (3, 1)), 0 * then[3]]) + scatter
        return bool(np.all((then == figures) | (np.abs(then - figures) <= allowed)))
