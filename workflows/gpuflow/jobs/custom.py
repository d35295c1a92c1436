"""Run a user's own function over frames, with the runtime's planning, merging and resuming."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import SourceLike, open_frames
from gpuflow.io.source import CHUNK_BYTES, Source, Stamp
from gpuflow.jobs._code_digest import code_digest
from gpuflow.runtime import (
    Arrays,
    Context,
    FrameJob,
    FrameMap,
    Job,
    MapJob,
    Memory,
    Output,
    Plan,
    ResultStore,
    RunOptions,
    Setting,
    Stages,
    Workflow,
    run,
)
from gpukernels._stopwatch import timed
from gpukernels.device.arrays import load_cupy, to_host

if TYPE_CHECKING:
    import xarray as xr

#: Takes a block of frames. Returns an array, or a dict of arrays by name.
Function: TypeAlias = Callable[[Any], Any]
Combine: TypeAlias = Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]

# What a function allocates cannot be known. This covers a few float64 copies of its input.
_WORKING_BYTES_PER_SAMPLE = 32
_COPIES_WHILE_WRITING = 4
_RESERVED_NAMES = ("frame", "row", "col", "channel")


def map_frames(
    source: SourceLike,
    out: PathLike,
    function: Function,
    *,
    block_frames: int | None = None,
    **options: Unpack[RunOptions],
) -> "xr.Dataset | Plan":
    """Apply a function to a stack, block by block, and store what it gives for each frame.

    Parameters
    ----------
    function
        Gets a block ``(frame, row, col)``: a CuPy array on a GPU, otherwise a NumPy array. Give
        ``device="cpu"`` if it cannot take CuPy. It returns an array with an entry for each frame,
        stored as ``result``, or a dict of such arrays. It may be called twice for a block.
    block_frames
        Frames per block. By default, those of one chunk of the source.

    Notes
    -----
    A result is refused as stale if the function's code, or a value that it refers to, changes.
    """
    return run(_Custom(open_frames(source), function, None, block_frames), out, **options)


def reduce_frames(
    source: SourceLike,
    out: PathLike,
    function: Function,
    combine: Combine | Mapping[str, Combine] = np.add,
    *,
    block_frames: int | None = None,
    **options: Unpack[RunOptions],
) -> "xr.Dataset | Plan":
    """Reduce each block of a stack with a function, and combine the outcomes as a tree.

    Parameters
    ----------
    function, block_frames
        As for `map_frames`, but what the function returns has the same shape for every block.
    combine
        Makes one NumPy array of two, the earlier first, without changing them; or a dict of such
        functions by name. It must be associative. Floats meet in a fixed tree, so their rounding
        depends on `block_frames` but not on the workers.

    Examples
    --------
    >>> import tempfile
    >>> frames = np.arange(24).reshape(6, 2, 2)
    >>> with tempfile.TemporaryDirectory() as out:
    ...     top = reduce_frames(frames, out, lambda f: f.max(axis=0), np.maximum, quiet=True)
    ...     top.result.values
    array([[20, 21],
           [22, 23]])
    """
    if combine is None:
        raise InputError("combine must be callable, such as np.add.")
    frames = open_frames(source)
    if not frames.shape[0]:
        raise InputError(f"{frames.location} has no frames to reduce; give at least one.")
    return run(_Custom(frames, function, combine, block_frames), out, **options)


@dataclass(frozen=True)
class _Entry:
    """What the function gives under one name: for one frame of a map, or for a reduction."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class _Custom(Workflow):
    """A worker first tries the function on one block, to learn the shape of the result."""

    def __init__(
        self,
        source: Source,
        function: Function,
        combine: Combine | Mapping[str, Combine] | None,
        block_frames: int | None,
    ) -> None:
        combiners = combine.values() if isinstance(combine, Mapping) else [combine or function]
        if not all(map(callable, (function, *combiners))):
            raise InputError("function and combine must be callable, such as np.add.")
        if block_frames is not None and not (
            isinstance(block_frames, Integral) and block_frames >= 1
        ):
            raise InputError(f"block_frames must be a whole number from 1, not {block_frames!r}.")
        self.name = "map-frames" if combine is None else "reduce-frames"
        self.source = source
        label = getattr(function, "__name__", "function").strip("<>")
        block_frames = min(int(block_frames or source.chunks[0]), max(1, source.shape[0]))
        self._code = _Code(label, function, combine, block_frames)
        self._digest = code_digest((function, combine))

    def parameters(self) -> dict[str, Any]:
        code = self._code
        return {"function": code.label, "code": self._digest, "block_frames": code.block_frames}

    def outline(self, fits: Callable[[Job], bool]) -> Sequence[Job]:
        guess = {"result": _Entry(self.source.shape[1:], self.source.dtype)}
        return [_Trial(self.source, self._code), self._main(guess)]

    def conduct(self, stages: Stages) -> None:
        found = stages.scratch(_Trial(self.source, self._code)).pieces.load("entries")
        entries = {name: _Entry(empty.shape[1:], empty.dtype) for name, empty in found.items()}
        if isinstance(combine := self._code.combine, Mapping) and set(combine) != set(entries):
            raise InputError(
                f"combine has {sorted(combine)} and the function gives {sorted(entries)}; "
                "give one function for each name."
            )
        stages.compute(self._main(entries))

    def _main(self, entries: Mapping[str, _Entry]) -> Job:
        kind = _Map if self._code.combine is None else _Reduce
        return kind(self.source, self._code, entries)


@dataclass(frozen=True)
class _Code:
    label: str
    function: Function
    combine: Combine | Mapping[str, Combine] | None
    block_frames: int

    def apply(self, block: NDArray[Any], setting: Setting) -> dict[str, NDArray[Any]]:
        """The function's arrays, on the host and checked."""
        with timed("copying"):
            given = load_cupy().asarray(block) if setting.backend == "gpu" else block
        outcome = self.function(given)
        named = outcome if isinstance(outcome, Mapping) else {"result": outcome}
        if not named:
            raise InputError(f"{self.label} gave an empty dict; return at least one array.")
        if any(isinstance(array, np.ma.MaskedArray) for array in named.values()):
            raise InputError(
                f"{self.label} gave a masked array, which would lose its mask; return "
                "array.filled(value)."
            )
        # Copied, since a view of the block would be overwritten by the next.
        arrays = {name: np.array(to_host(array)) for name, array in named.items()}
        for name, array in arrays.items():
            if not (isinstance(name, str) and name.isidentifier() and name[0] != "_") or (
                name in _RESERVED_NAMES
            ):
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

    def entries(self, arrays: Arrays) -> dict[str, _Entry]:
        skip = 1 if self.combine is None else 0
        return {name: _Entry(a.shape[skip:], a.dtype) for name, a in arrays.items()}

    def require(self, arrays: Arrays, entries: Mapping[str, _Entry]) -> Arrays:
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


def _with_working_memory(host: Mapping[str, int], samples: int, setting: Setting) -> Memory:
    working = {"the function (a guess)": _WORKING_BYTES_PER_SAMPLE * samples}
    return Memory(host, working) if setting.backend == "gpu" else Memory({**host, **working})


class _Trial(MapJob):
    name = "trial"
    item = "blocks"
    n_steps = 1

    def __init__(self, source: Source, code: _Code) -> None:
        self.source, self._code = source, code
        self._region = (slice(0, min(code.block_frames, source.shape[0])), *source.whole[1:])

    def parameters(self) -> dict[str, Any]:
        return {}

    def outputs(self) -> Sequence[Output]:
        return []

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        return self.source.stamps(self._region)

    def memory(self, parts: range, setting: Setting) -> Memory:
        samples = prod(cut.stop for cut in self._region)
        return _with_working_memory(
            {"a block": samples * self.source.dtype.itemsize}, samples, setting
        )

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        def try_out(steps: range, nothing: None) -> None:
            entries = self._code.entries(self._code.apply(self.source.fetch(self._region), context))
            empties = {name: np.empty((0, *e.shape), e.dtype) for name, e in entries.items()}
            context.result.pieces.save("entries", empties)

        return try_out


class _OverBlocks(FrameJob):
    def __init__(self, source: Source, code: _Code, entries: Mapping[str, _Entry]) -> None:
        super().__init__(source, step_frames=code.block_frames)
        self.name, self._code, self._entries = code.label, code, entries
        self._entry_bytes = sum(entry.nbytes for entry in entries.values())

    def parameters(self) -> dict[str, Any]:
        return {name: entry.dtype.name for name, entry in self._entries.items()}

    def _apply(self, block: NDArray[Any], setting: Setting) -> Arrays:
        return self._code.require(self._code.apply(block, setting), self._entries)

    def _dims(self, name: str) -> tuple[str, ...]:
        shape, frame = self._entries[name].shape, self.source.shape[1:]
        known = len(frame) if shape[: len(frame)] == frame else 2 * (shape[:2] == frame[:2])
        rest = (f"{name}_axis{axis}" for axis in range(known, len(shape)))
        return (*_RESERVED_NAMES[1 : 1 + known], *rest)

    def _memory(self, parts: range, setting: Setting, outputs: int) -> Memory:
        samples = self.batch_frames(setting) * prod(self.frame_shape(parts))
        host = {**self.reading_memory(parts, setting), "the function's output": outputs}
        return _with_working_memory(host, samples, setting)


class _Map(_OverBlocks, FrameMap):
    def outputs(self) -> Sequence[Output]:
        n_frames = self.source.shape[0]
        return [
            Output(
                name,
                ("frame", *self._dims(name)),
                (n_frames, *entry.shape),
                entry.dtype,
                (self.step_frames, *entry.shape),
            )
            for name, entry in self._entries.items()
        ]

    def memory(self, parts: range, setting: Setting) -> Memory:
        outputs = _COPIES_WHILE_WRITING * self.step_frames * self._entry_bytes
        return self._memory(parts, setting, outputs)

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:
        def write(steps: range, block: NDArray[Any]) -> None:
            for name, array in self._apply(block, context).items():
                context.result.write(name, self.region(parts, steps)[:1], array)

        return write


class _Reduce(_OverBlocks):
    """A partial holds whole subtrees of one fixed binary tree, under ``FIRST-STOP/name``."""

    def outputs(self) -> Sequence[Output]:
        outputs = []
        for name, entry in self._entries.items():
            rows = [
                max(1, min(n, n * CHUNK_BYTES // max(1, entry.nbytes))) for n in entry.shape[:1]
            ]
            chunks = (*rows, *entry.shape[1:])
            outputs.append(Output(name, self._dims(name), entry.shape, entry.dtype, chunks))
        return outputs

    def memory(self, parts: range, setting: Setting) -> Memory:
        subtrees = 2 * self.units().n_steps.bit_length() if self._rounds() else 1
        partial = subtrees * self._entry_bytes
        outputs = partial + _COPIES_WHILE_WRITING * self._entry_bytes
        return replace(self._memory(parts, setting, outputs), partial=partial)

    def start(self, parts: range, context: Context) -> "_Reduction":
        return _Reduction(self, context)

    def leaf(self, steps: range, block: NDArray[Any], setting: Setting) -> Arrays:
        return _flat([(steps, self._apply(block, setting))])

    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        trees = _subtrees(earlier)
        for steps, arrays in _subtrees(later):
            while trees and self._are_siblings(trees[-1][0], steps):
                before, others = trees.pop()
                steps, arrays = range(before.start, steps.stop), self._combine(others, arrays)
            trees.append((steps, arrays))
        return _flat(trees)

    def write(self, part: int, arrays: Arrays, result: ResultStore) -> None:
        for name, array in reduce(self._combine, (a for _, a in _subtrees(arrays))).items():
            result.write(name, (), array)

    def _rounds(self) -> bool:
        return any(entry.dtype.kind in "fc" for entry in self._entries.values())

    def _are_siblings(self, left: range, right: range) -> bool:
        return not self._rounds() or (len(left) == len(right) and left.start % (2 * len(left)) == 0)

    def _combine(self, earlier: Arrays, later: Arrays) -> Arrays:
        combined = {}
        for name in earlier:
            given: Any = self._code.combine
            function = given[name] if isinstance(given, Mapping) else given
            # A change in place would be counted again by a retry.
            pair = (np.broadcast_to(side[name], side[name].shape) for side in (earlier, later))
            combined[name] = np.asarray(function(*pair))
        return self._code.require(combined, self._entries)


class _Reduction:
    def __init__(self, job: _Reduce, setting: Setting) -> None:
        self._job, self._setting = job, setting
        self._so_far: Arrays = {}

    def add(self, steps: range, batch: NDArray[Any]) -> None:
        self._so_far = self._job.merge(self._so_far, self._job.leaf(steps, batch, self._setting))

    def snapshot(self) -> list[Arrays]:
        return [self._so_far]


def _flat(trees: Iterable[tuple[range, Arrays]]) -> Arrays:
    return {
        f"{steps.start}-{steps.stop}/{name}": array
        for steps, arrays in trees
        for name, array in arrays.items()
    }


def _subtrees(flat: Arrays) -> list[tuple[range, Arrays]]:
    trees: dict[range, dict[str, NDArray[Any]]] = {}
    for key, array in flat.items():
        steps, _, name = key.partition("/")
        trees.setdefault(range(*map(int, steps.split("-"))), {})[name] = array
    return sorted(trees.items(), key=lambda tree: tree[0].start)
