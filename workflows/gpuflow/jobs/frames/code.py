"""A user's function, and the checks on what it returns."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.runtime import Arrays, Setting
from gpukernels._stopwatch import timed
from gpukernels.device.arrays import Array, is_device_array, to_host
from gpukernels.device.transfers import to_device

#: Takes a block of frames. Returns an array, or a dict of arrays by name.
Function: TypeAlias = Callable[[Any], Any]
Combine: TypeAlias = Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]

RESERVED_NAMES = ("frame", "row", "col", "channel")


@dataclass(frozen=True)
class Entry:
    """What the function gives under one name: for one frame of a map, or for a reduction."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Code:
    """The function, with `combine` if it reduces. Workers get this."""

    label: str
    function: Function
    combine: Combine | Mapping[str, Combine] | None
    block_frames: int
    #: A mark of missing data, which the function would take for a number.
    refused: float | None = None

    def apply(self, block: Array, setting: Setting) -> dict[str, Array]:
        """The function's arrays, checked. A map's may be on the GPU, or views of the block."""
        if self.refused is not None and np.any(block == self.refused):
            raise InputError(
                f"The frames hold {self.refused}, which marks samples that are not data; give "
                f"invalid='nan' to have NaN there, or invalid='keep' if {self.label} handles it."
            )
        with timed("copying"):
            given = to_device(block) if setting.backend == "gpu" else block
        outcome = self.function(given)
        named = outcome if isinstance(outcome, Mapping) else {"result": outcome}
        if self.combine is None:
            if any(isinstance(each, tuple) for each in named.values()):
                raise self._tuple_error("tuple")
            self._require_lists_of_frames(named, given)
        if not named:
            raise InputError(f"{self.label} gave an empty dict; return at least one array.")
        if any(isinstance(array, np.ma.MaskedArray) for array in named.values()):
            raise InputError(
                f"{self.label} gave a masked array, which would lose its mask; return "
                "array.filled(value)."
            )
        if self.combine is None:
            arrays = {
                n: a if is_device_array(a) else _as_array(self.label, n, a)
                for n, a in named.items()
            }
        else:  # Copied, since a view of the block would be overwritten by the next.
            arrays = {n: np.array(_as_array(self.label, n, a)) for n, a in named.items()}
            for name in filter(self.adds, arrays):
                arrays[name] = arrays[name].astype(wide(arrays[name].dtype), copy=False)
        for name, array in arrays.items():
            is_word = isinstance(name, str) and name.isidentifier() and name[0] != "_"
            if not is_word or name in RESERVED_NAMES:
                raise InputError(f"{name!r} cannot name an array; use a word such as 'total'.")
            if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
                raise InputError(
                    f"{self.label} gave {array.dtype} for {name}; return numbers of up to 64 bits."
                )
            if self.combine is None and array.shape[:1] != block.shape[:1]:
                raise InputError(
                    f"{self.label} gave shape {array.shape} for {len(block)} frames; return an "
                    "entry for each frame, or use reduce_frames."
                )
        return arrays

    def _require_lists_of_frames(self, named: Mapping[str, Any], block: Array) -> None:
        """As many arrays as frames, each as long as that, may be measures and not frames."""
        n_frames = len(block)
        if n_frames > 1 and any(_is_a_square_list(each, n_frames) for each in named.values()):
            alone = self.function(block[:1])
            outcomes = alone.values() if isinstance(alone, Mapping) else [alone]
            if any(len(each) != 1 for each in outcomes):
                raise self._tuple_error("list of measures")

    def combiner(self, name: str) -> Combine | None:
        """What combines the entry of this name."""
        return self.combine.get(name) if isinstance(self.combine, Mapping) else self.combine

    def adds(self, name: str) -> bool:
        """Whether the adding of this entry is left to us."""
        return self.combiner(name) in (np.add, operator.add)

    def combined(self, name: str, earlier: NDArray[Any], later: NDArray[Any]) -> NDArray[Any]:
        """One array from two."""
        combine = self.combiner(name)
        assert combine is not None
        if self.adds(name):
            total = np.asarray(np.add(earlier, later))
        else:  # A change in place would be counted again by a retry.
            total = np.asarray(combine(*(np.broadcast_to(a, a.shape) for a in (earlier, later))))
        if _has_wrapped(earlier, later, total, None if self.adds(name) else combine):
            raise InputError(
                f"The sum of {name} overflows {total.dtype}; have {self.label} return a wider "
                "dtype, such as int64 or float64."
            )
        return total

    def _tuple_error(self, kind: str) -> InputError:
        return InputError(
            f"{self.label} gave a {kind}, which could be taken for frames; return a dict of "
            "arrays by name, or one array."
        )

    def entries(self, arrays: Arrays) -> dict[str, Entry]:
        """What these arrays show of the result."""
        skip = 1 if self.combine is None else 0
        return {name: Entry(a.shape[skip:], a.dtype) for name, a in arrays.items()}

    def require(self, arrays: Arrays, entries: Mapping[str, Entry]) -> Arrays:
        """`arrays`, if they are like those of the first block."""
        if (found := self.entries(arrays)) != entries:
            now, first = (
                ", ".join(f"{name} {e.dtype}{list(e.shape)}" for name, e in each.items())
                for each in (found, entries)
            )
            raise InputError(
                f"{self.label} or its combine gave {now} after {first}; keep names, shapes and "
                "dtypes the same for every block."
            )
        return arrays


def wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype that outcomes are added in: `numpy.sum`'s, and float64 for float16."""
    if dtype.kind in "biu":
        return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)
    return np.dtype(np.float64) if dtype == np.float16 else dtype


def _is_a_square_list(outcome: object, length: int) -> bool:
    if not isinstance(outcome, list) or len(outcome) != length:
        return False
    shapes = ((len(e),) if isinstance(e, list) else getattr(e, "shape", ()) for e in outcome)
    return all(shape[:1] == (length,) for shape in shapes)


def _has_wrapped(
    earlier: NDArray[Any], later: NDArray[Any], total: NDArray[Any], combine: Combine | None
) -> bool:
    """With a `combine` of the user's own: whether it would give the true sum of wider numbers."""
    if total.dtype.kind not in "iu" or (total.dtype, total.shape) != (earlier.dtype, earlier.shape):
        return False
    # A sum that has not wrapped is below its first term just where the second is negative.
    suspect = (total < earlier) != (later < 0)
    if combine is None or not suspect.any():
        return bool(suspect.any())
    suspect = suspect & (total == np.add(earlier, later))
    if not suspect.any() or wide(total.dtype) == total.dtype:
        return False
    pair = [side.astype(wide(total.dtype)) for side in (earlier, later)]
    return bool(np.any(suspect & (np.add(*pair) == combine(*pair))))


def _as_array(label: str, name: str, outcome: Any) -> NDArray[Any]:
    try:
        return np.asarray(to_host(outcome))
    except ValueError as error:
        raise InputError(
            f"{label} gave parts of different shapes for {name}; return one array, or a dict of "
            "arrays by name."
        ) from error
