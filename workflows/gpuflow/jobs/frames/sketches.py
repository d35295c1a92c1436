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
# Of a segment's norm: what another processor or thread count can do to float32.
_ROUNDING = 1e-5
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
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
            and _are_close(recorded[name], entry)
        )
        for name, entry in now.items()
    )


def is_blank(found: Sketch) -> bool:
    """Whether all its values are zero or NaN, so that a changed factor would not show."""
    return not any(np.array(entry["figures"], float)[0].any() for entry in found.values())


def is_within_scatter(recorded: Sketch, repeats: Sequence[Sketch]) -> bool:
    """For a function that does not repeat itself: whether `recorded` could be another repeat."""
    if not all(_are_alike(recorded, each) for each in repeats):
        return False
    for name, entry in repeats[0].items():
        if len({each[name]["checksum"] for each in repeats}) == 1:
            if not are_equal({name: recorded[name]}, {name: entry}, but_for_rounding=True):
                return False
            continue
        sums = np.array([each[name]["figures"] for each in repeats], float)[:, 1:3]
        distance = np.array(recorded[name]["figures"], float)[1:3] - sums.mean(axis=0)
        # Few figures, or a scatter that sits in few of them, need a wide margin.
        variances = sums.var(axis=0, ddof=1)
        n_figures = variances.sum() ** 2 / max((variances**2).sum(), np.finfo(float).tiny)
        margin = 2 + 12 / max(1, n_figures) ** 0.5
        if not (distance**2).sum() <= margin**2 * variances.sum():
            return False
    return True


def _figures(flat: NDArray[Any]) -> NDArray[np.float64]:
    """For each segment: its norm, two sums with scrambled signs, and its gaps.

    Rounding moves such a sum by a tiny part of the norm, so that one changed pixel still shows.
    """
    segments = np.array_split(flat, min(_SEGMENTS, flat.size)) if flat.size else []
    hashed = np.arange(1, 1 + len(segments[0]) if segments else 0, dtype=np.uint64) * _GOLDEN
    hashed = (hashed ^ (hashed >> np.uint64(29))) * _GOLDEN
    signs = [1.0 - 2 * ((hashed >> np.uint64(bit)) & np.uint64(1)) for bit in (63, 47)]
    rows = []
    with np.errstate(all="ignore"):
        for segment in segments:
            values = segment.astype(np.float64)
            is_gap = ~np.isfinite(values)
            values[is_gap] = 0
            sums = [np.einsum("i,i", values, each[: len(values)]) for each in (values, *signs)]
            rows.append([np.sqrt(sums[0]), *sums[1:], is_gap.sum()])
    return np.array(rows, float).reshape(-1, 4).T


def _are_alike(one: Sketch, other: Sketch) -> bool:
    return {n: e["kind"] for n, e in one.items()} == {n: e["kind"] for n, e in other.items()}


def _are_close(recorded: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    then, figures = (np.array(each["figures"], float) for each in (recorded, now))
    with np.errstate(all="ignore"):
        allowed = np.vstack([np.tile(_ROUNDING * then[0], (3, 1)), 0 * then[3]])
        return bool(np.all((then == figures) | (np.abs(then - figures) <= allowed)))
