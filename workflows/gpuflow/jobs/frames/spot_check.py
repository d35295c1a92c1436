"""Try a function again on two blocks before its earlier work is reused.

Reading its code cannot find every change: it may open a file, or look at the environment.
"""

import json
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import DamagedDataError, GpuflowWarning, ResultConflictError
from gpuflow.io.paths import filesystem
from gpuflow.io.readers.memory import ArraySource
from gpuflow.io.result import ResultStore
from gpuflow.io.source import Source
from gpuflow.jobs.frames import sketches
from gpuflow.jobs.frames.code import Code, wide
from gpuflow.runtime import Arrays, Context, Setting
from gpuflow.runtime.api.job import OnAWorker
from gpukernels._arithmetic import ceil_div

#: JSON data: the ``sketch`` of a block, and the ``place`` where it was made.
Record: TypeAlias = dict[str, Any]
Verdict: TypeAlias = Literal["same", "random", "other"]

_REPEATS_OF_A_RANDOM_FUNCTION = 6


class Recorder:
    """Sketches a few blocks as the job passes them, so the first run calls nothing twice."""

    def __init__(self, code: Code, n_steps: int) -> None:
        self._code = code
        # However far a run gets, one of these lies in the second half of what it has done.
        powers = (1 << power for power in range(n_steps.bit_length()))
        self._steps = {0, *powers, n_steps // 2, n_steps - 1}

    def see(self, step: int, outcome: Arrays, context: Context) -> None:
        """Keep a record of the block, if it is one of those."""
        if step in self._steps:
            record = {
                "place": sketches.place(context.backend),
                "sketch": _sketch(self._code, outcome),
            }
            context.result.require_claim()
            system, folder = filesystem(_folder(context.result))
            system.makedirs(folder, exist_ok=True)
            system.pipe_file(f"{folder}/{step}.json", json.dumps(record).encode())


@dataclass(frozen=True)
class FunctionCheck:
    """The `SpotCheck` of `map_frames` and `reduce_frames`."""

    source: Source
    code: Code

    def evidence(self, result: ResultStore) -> dict[str, Record]:
        """The last block that has a record, and the one nearest to the middle of the work."""
        system, folder = filesystem(_folder(result))
        records = {}
        for file in system.ls(folder, detail=False) if system.exists(folder) else ():
            with suppress(ValueError):  # A run was killed while it wrote this.
                step = int(file.rpartition("/")[2].removesuffix(".json"))
                records[step] = json.loads(system.cat_file(file))
        last = max(records, default=0)
        middle = min(records, key=lambda step: abs(step - last / 2 - 0.25), default=0)
        return {str(step): records[step] for step in sorted({middle, last} & records.keys())}

    def confirm(self, result: ResultStore, on_a_worker: OnAWorker) -> str:
        """Compare what the function gives now with the evidence."""
        label, attributes = self.code.label, result.require_attributes()
        records = attributes.get("spot_check") or self.evidence(result) or self._stored(result)
        if not records:
            if not self.source.shape[0]:
                return f"There is no frame to try {label} on."
            self._require_wide_sums(result, attributes)
            warnings.warn(
                f"{result.location} keeps no record of what {label} gave, so a change in a file "
                "that it reads cannot be noticed; use overwrite if there may be one.",
                GpuflowWarning,
                stacklevel=2,
            )
            return f"{label} was not tried again."
        frames = [self._frames(int(step)) for step in records]
        blocks: list[Callable[[], NDArray[Any]]] = [
            partial(self.source.fetch, (cut,)) for cut in frames
        ]
        is_private = isinstance(self.source, ArraySource)
        if is_private:
            blocks = [partial(np.array, block()) for block in blocks]
        trial = partial(_judge, self.code, list(zip(blocks, records.values(), strict=True)))
        verdicts = on_a_worker(trial, None if is_private else self.source)
        names = [_named(cut) for cut in frames]
        if "other" in verdicts:
            raise ResultConflictError(
                f"{label} now gives other values for {names[verdicts.index('other')]} than it did "
                f"for {result.location}, so something that it uses has changed; use --overwrite "
                "to replace the result, or choose another output."
            )
        found = "values within its own scatter" if "random" in verdicts else "the same values"
        return f"Tried again on {' and '.join(names)}, {label} gives {found}."

    def _frames(self, step: int) -> slice:
        length = self.code.block_frames
        return slice(step * length, min((step + 1) * length, self.source.shape[0]))

    def _stored(self, result: ResultStore) -> dict[str, Record]:
        """Version 0.1 kept no records, but the result of a map is its own."""
        n_steps, records = ceil_div(self.source.shape[0], self.code.block_frames), {}
        if self.code.combine is None and n_steps and (names := result.own_arrays()):
            for step in sorted({0, n_steps // 2, n_steps - 1}):
                with suppress(DamagedDataError):
                    outcome = {name: result.read(name, (self._frames(step),)) for name in names}
                    records[str(step)] = {"place": None, "sketch": sketches.sketch(outcome)}
        return records

    def _require_wide_sums(self, result: ResultStore, attributes: Mapping[str, Any]) -> None:
        """Version 0.1 added in the function's own dtype."""
        for name in filter(self.code.adds, result.own_arrays() if attributes["complete"] else ()):
            if wide(dtype := result.array(name).dtype) != dtype:
                raise ResultConflictError(
                    f"{name} in {result.location} was added up in {dtype}, which may have "
                    "overflowed; use --overwrite to add it again."
                )


def _folder(result: ResultStore) -> str:
    return f"{result.progress}/spot-check"


def _named(frames: slice) -> str:
    last = frames.stop - 1
    return f"frame {last:,}" if frames.start == last else f"frames {frames.start:,} to {last:,}"


def _sketch(code: Code, outcome: Arrays) -> sketches.Sketch:
    """A `combine` of the user's own is tried as well, on the outcome and itself."""
    arrays = dict(outcome)
    for name, values in outcome.items():
        combine = code.combiner(name)
        if combine is not None and not (isinstance(combine, np.ufunc) or code.adds(name)):
            with suppress(Exception):  # It need not take the same block twice.
                fixed = np.broadcast_to(values, values.shape)
                arrays[f"{name} combined"] = np.asarray(combine(fixed, fixed))
    return sketches.sketch(arrays)


def _judge(
    code: Code, trials: list[tuple[Callable[[], NDArray[Any]], Record]], setting: Setting
) -> list[Verdict]:
    verdicts: list[Verdict] = []
    for block, record in trials:
        recorded, is_elsewhere = (
            record["sketch"],
            record["place"] != sketches.place(setting.backend),
        )
        repeats = [_sketch(code, code.apply(block(), setting))]
        if sketches.are_equal(recorded, repeats[0], but_for_rounding=is_elsewhere):
            verdicts.append("same")
            continue
        repeats.append(_sketch(code, code.apply(block(), setting)))
        if sketches.are_equal(*repeats, but_for_rounding=False):
            return [*verdicts, "other"]
        while len(repeats) < _REPEATS_OF_A_RANDOM_FUNCTION:
            repeats.append(_sketch(code, code.apply(block(), setting)))
        verdicts.append("random" if sketches.is_within_scatter(recorded, repeats) else "other")
    return verdicts
