"""Try a function again on two or three blocks before its earlier work is reused.

Reading its code cannot find every change: it may open a file, or look at the environment.
"""

import json
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import DamagedDataError, GpuflowWarning, ResultConflictError
from gpuflow.io.paths import filesystem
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
_Block: TypeAlias = Callable[[], NDArray[Any]]

# A function that disagrees may be random. A slow one gets the fewest further calls.
_FEWEST_REPEATS, _MOST_REPEATS, _SECONDS_FOR_REPEATS = 4, 12, 5
_MANY_BLOCKS = 24


class Recorder:
    """Sketches a few blocks as the job passes them, so the first run calls nothing twice."""

    def __init__(self, code: Code, n_steps: int) -> None:
        self._code = code
        # However far a run gets, one of these lies in the second half of what it has done.
        powers = (1 << power for power in range(n_steps.bit_length()))
        self._steps = {0, *powers, n_steps // 2, n_steps - 1}
        self._has_seen_signal = False

    def see(self, step: int, outcome: Arrays, context: Context) -> None:
        """Keep a record of the block, if it is one of those or the first that is not blank."""
        is_first_signal = not self._has_seen_signal and any(
            isinstance(values, np.ndarray) and values.any() for values in outcome.values()
        )
        self._has_seen_signal |= is_first_signal
        if step in self._steps or is_first_signal:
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
        """The first and the last block that is not blank and, in a long job, one between."""
        system, folder = filesystem(_folder(result))
        records = {}
        for file in system.ls(folder, detail=False) if system.exists(folder) else ():
            with suppress(ValueError):  # A run was killed while it wrote this.
                step = int(file.rpartition("/")[2].removesuffix(".json"))
                records[step] = json.loads(system.cat_file(file))
        telling = [step for step in records if not sketches.is_blank(records[step]["sketch"])]
        if not (steps := sorted(telling or records)):
            return {}
        chosen = {steps[0], steps[-1] if len(steps) > 1 else max(records)}
        if steps[-1] >= _MANY_BLOCKS:
            chosen.add(min(steps, key=lambda step: abs(2 * step - steps[0] - steps[-1])))
        return {str(step): records[step] for step in sorted(chosen)}

    def confirm(self, result: ResultStore, on_a_worker: OnAWorker) -> str:
        """Compare what the function gives now with the evidence."""
        label, attributes = self.code.label, result.require_attributes()
        records = attributes.get("spot_check") or self.evidence(result) or self._stored(result)
        if not records:
            if not self.source.shape[0]:
                return f"There is no frame to try {label} on."
            if attributes["complete"]:
                self._require_no_overflow(result, on_a_worker)
            warnings.warn(
                f"{result.location} keeps no record of what {label} gave, so a change in a file "
                "that it reads cannot be noticed; use overwrite if there may be one.",
                GpuflowWarning,
                stacklevel=2,
            )
            return f"{label} was not tried again."
        frames = [self._frames(int(step)) for step in records]
        trials = list(zip(self._blocks(frames), records.values(), strict=True))
        verdicts = on_a_worker(partial(_judge, self.code, trials), self._shared)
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

    def _require_no_overflow(self, result: ResultStore, on_a_worker: OnAWorker) -> None:
        """Version 0.1 added in the function's own dtype. Some blocks tell how large sums get."""
        dtypes = {name: result.array(name).dtype for name in result.own_arrays()}
        narrow = [
            n for n, d in dtypes.items() if self.code.adds(n) and d.kind in "iu" and wide(d) != d
        ]
        if not narrow:
            return
        n_steps = ceil_div(self.source.shape[0], self.code.block_frames)
        blocks = self._blocks([self._frames(step) for step in {0, n_steps // 2, n_steps - 1}])
        largest = on_a_worker(partial(_largest, self.code, blocks), self._shared)
        for name in narrow:
            if 4 * n_steps * largest[name] > np.iinfo(dtypes[name]).max:
                raise ResultConflictError(
                    f"{name} in {result.location} was added up in {dtypes[name]}, which may have "
                    "overflowed; use --overwrite to add it again."
                )

    @property
    def _shared(self) -> Source | None:
        """The source, if workers can read it themselves."""
        return self.source if any(self.source.frame_stamps(0)) else None

    def _blocks(self, frames: list[slice]) -> list[_Block]:
        blocks: list[_Block] = [partial(self.source.fetch, (cut,)) for cut in frames]
        return blocks if self._shared else [partial(np.array, block()) for block in blocks]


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


def _judge(code: Code, trials: list[tuple[_Block, Record]], setting: Setting) -> list[Verdict]:
    verdicts: list[Verdict] = []
    for block, record in trials:
        recorded, is_elsewhere = (
            record["sketch"],
            record["place"] != sketches.place(setting.backend),
        )
        repeats: list[sketches.Sketch] = []
        deadline = time.monotonic() + _SECONDS_FOR_REPEATS
        while len(repeats) < (_MOST_REPEATS if time.monotonic() < deadline else _FEWEST_REPEATS):
            repeats.append(_sketch(code, code.apply(block(), setting)))
            if sketches.are_equal(recorded, repeats[-1], but_for_rounding=is_elsewhere):
                verdicts.append("same")
                break
        else:
            is_random = any(each != repeats[0] for each in repeats)
            if not (is_random and sketches.is_within_scatter(recorded, repeats)):
                return [*verdicts, "other"]
            verdicts.append("random")
    return verdicts


def _largest(code: Code, blocks: list[_Block], setting: Setting) -> dict[str, float]:
    outcomes = [code.apply(block(), setting) for block in blocks]
    return {
        name: max(float(np.abs(each[name].astype(float)).max(initial=0)) for each in outcomes)
        for name in filter(code.adds, outcomes[0])
    }
