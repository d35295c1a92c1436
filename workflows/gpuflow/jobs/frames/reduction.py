"""Combining the outcomes of blocks in a tree that the workers cannot change."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, TypeAlias

from numpy.typing import NDArray

from gpuflow.io.source import CHUNK_BYTES
from gpuflow.jobs.frames.blocks import COPIES_WHILE_WRITING, BlocksJob
from gpuflow.runtime import Arrays, Context, Memory, Output, ResultStore, Setting
from gpukernels.device.arrays import Array

_Tree: TypeAlias = tuple[range, Arrays]


class ReduceFramesJob(BlocksJob):
    """A partial holds whole subtrees of one fixed binary tree, under ``FIRST-STOP/name``."""

    def outputs(self) -> Sequence[Output]:
        outputs = []
        for name, entry in self._entries.items():
            chunks = list(entry.shape)
            if chunks:
                rows = chunks[0] * CHUNK_BYTES // max(1, entry.nbytes)
                chunks[0] = max(1, min(chunks[0], rows))
            dims = tuple(self._axes(name))
            outputs.append(Output(name, dims, entry.shape, entry.dtype, tuple(chunks)))
        return outputs

    def memory(self, parts: range, setting: Setting) -> Memory:
        """Floats keep up to two subtrees of each height."""
        subtrees = 2 * self.units().n_steps.bit_length() if self._rounds() else 1
        partial = subtrees * self._entry_bytes
        outputs = partial + COPIES_WHILE_WRITING * self._entry_bytes
        return replace(self._memory(parts, setting, outputs), partial=partial)

    def start(self, parts: range, context: Context) -> "_Reduction":
        return _Reduction(self, context)

    def take_in(self, trees: list[_Tree], steps: range, batch: Array, context: Context) -> None:
        """Add the blocks of a batch to a list of subtrees."""
        for step, outcome in self.outcomes(steps, batch, context):
            self._graft(trees, range(step, step + 1), outcome)

    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        """Join the subtrees that are siblings."""
        trees = _subtrees(earlier)
        for steps, arrays in _subtrees(later):
            self._graft(trees, steps, arrays)
        return _flat(trees)

    def _graft(self, trees: list[_Tree], steps: range, arrays: Arrays) -> None:
        while trees and self._are_siblings(trees[-1][0], steps):
            before, others = trees.pop()
            steps, arrays = range(before.start, steps.stop), self._combine(others, arrays)
        trees.append((steps, arrays))

    def write(self, part: int, arrays: Arrays, result: ResultStore) -> None:
        """Join what subtrees are left, in order."""
        for name, array in reduce(self._combine, (a for _, a in _subtrees(arrays))).items():
            result.write(name, (), array)

    def _rounds(self) -> bool:
        return any(entry.dtype.kind in "fc" for entry in self._entries.values())

    def _are_siblings(self, left: range, right: range) -> bool:
        return not self._rounds() or (len(left) == len(right) and left.start % (2 * len(left)) == 0)

    def _combine(self, earlier: Arrays, later: Arrays) -> Arrays:
        combined = {n: self._code.combined(n, earlier[n], later[n]) for n in earlier}
        return self._code.require(combined, self._entries)


class _Reduction:
    def __init__(self, job: ReduceFramesJob, context: Context) -> None:
        self._job, self._context = job, context
        self._trees: list[_Tree] = []

    def add(self, steps: range, batch: Array) -> None:
        self._job.take_in(self._trees, steps, batch, self._context)

    def snapshot(self) -> list[Arrays]:
        return [_flat(self._trees)]


def _flat(trees: Iterable[_Tree]) -> Arrays:
    return {
        f"{steps.start}-{steps.stop}/{name}": array
        for steps, arrays in trees
        for name, array in arrays.items()
    }


def _subtrees(flat: Arrays) -> list[_Tree]:
    trees: dict[range, dict[str, NDArray[Any]]] = {}
    for key, array in flat.items():
        steps, _, name = key.partition("/")
        trees.setdefault(range(*map(int, steps.split("-"))), {})[name] = array
    return sorted(trees.items(), key=lambda tree: tree[0].start)
