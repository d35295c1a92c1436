"""The jobs that call a user's function on blocks of frames."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from gpuflow.io.opened_files import files_read
from gpuflow.io.source import Source, Stamp
from gpuflow.jobs.frames.code import RESERVED_NAMES, Code, Entry
from gpuflow.jobs.frames.spot_check import Recorder
from gpuflow.runtime import Arrays, Context, FrameJob, MapJob, Memory, Setting
from gpukernels.device import Backend
from gpukernels.device.arrays import Array

# What a function allocates cannot be known. This covers a few float64 copies of its input.
_WORKING_BYTES_PER_SAMPLE = 32
COPIES_WHILE_WRITING = 4
#: In the trial's piece: those that the function read.
FILES = "_files"
# Small blocks are read many at a time, since handing each between threads costs more than it.
_BATCH_BYTES, _MOST_BLOCKS_PER_BATCH, _FEWEST_BATCHES = 4 << 20, 64, 48


def _with_working_memory(host: Mapping[str, int], samples: int, setting: Setting) -> Memory:
    working = {"the function (a guess)": _WORKING_BYTES_PER_SAMPLE * samples}
    return Memory(host, working) if setting.backend == "gpu" else Memory({**host, **working})


class TrialJob(MapJob):
    """Calls the function on the first block, and saves its entries as empty arrays."""

    name = "trial"
    item = "blocks"
    n_steps = 1
    worth_keeping = False

    def __init__(self, source: Source, code: Code) -> None:
        self.source, self._code = source, code
        self._region = (slice(0, min(code.block_frames, source.shape[0])), *source.whole[1:])

    def parameters(self) -> dict[str, Any]:
        """The workflow's decide everything."""
        return {}

    def cpu_seconds(self) -> float:
        """One block is next to nothing."""
        return 0.0

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        return self.source.stamps(self._region)

    def memory(self, parts: range, setting: Setting) -> Memory:
        samples = prod(cut.stop for cut in self._region)
        return _with_working_memory(
            {"a block": samples * self.source.dtype.itemsize}, samples, setting
        )

    def mapper(self, parts: range, context: Context) -> Callable[[range, Any], None]:

        def try_out(steps: range, nothing: None) -> None:
            block = self.source.fetch(self._region)
            with files_read() as files:
                entries = self._code.entries(self._code.apply(block, context))
            empties = {name: np.empty((0, *e.shape), e.dtype) for name, e in entries.items()}
            context.result.pieces.save("entries", {**empties, FILES: np.array(files, str)})

        return try_out


class BlocksJob(FrameJob):
    """Each step is a block."""

    paced = True

    def __init__(self, source: Source, code: Code, entries: Mapping[str, Entry]) -> None:
        super().__init__(source, step_frames=code.block_frames)
        self.name, self._code, self._entries = code.label, code, entries
        self.takes_gpu_frames = code.refused is None  # Marks are looked for on the host.
        self._recorder = Recorder(code, self.units().n_steps)
        self._entry_bytes = sum(entry.nbytes for entry in entries.values())

    def parameters(self) -> dict[str, Any]:
        """What the trial found."""
        return {name: entry.dtype.name for name, entry in self._entries.items()}

    def batch_steps(self, parts: range, backend: Backend) -> int:
        most = min(_MOST_BLOCKS_PER_BATCH, self.units().n_steps // _FEWEST_BATCHES)
        return max(1, min(self.steps_within(parts, _BATCH_BYTES), most))

    def outcomes(
        self, steps: range, batch: Array, context: Context
    ) -> Iterator[tuple[int, Arrays]]:
        """What the function gives for each block of a batch."""
        for step, first in zip(steps, range(0, len(batch), self.step_frames), strict=True):
            block = batch[first : first + self.step_frames]
            outcome = self._code.require(self._code.apply(block, context), self._entries)
            self._recorder.see(step, outcome, context)
            yield step, outcome

    def _axes(self, name: str) -> dict[str, int]:
        """An entry's lengths by name. Those that begin like a frame are named like a frame's."""
        shape, frame = self._entries[name].shape, self.source.shape[1:]
        names = [f"{name}_axis{axis}" for axis in range(len(shape))]
        if shape[:2] == frame[:2]:
            shared = len(frame) if shape[: len(frame)] == frame else 2
            names[:shared] = RESERVED_NAMES[1 : 1 + shared]
        return dict(zip(names, shape, strict=True))

    def _memory(self, parts: range, setting: Setting, outputs: int) -> Memory:
        samples = self.step_frames * prod(self.frame_shape(parts))
        host = {**self.reading_memory(parts, setting), "the function's output": outputs}
        return _with_working_memory(host, samples, setting)
