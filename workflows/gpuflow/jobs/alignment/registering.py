"""The jobs that register frames: all of them in turn, or chosen pairs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import as_input_errors
from gpuflow.io.source import COPIES_IN_CODECS, Source, Stamp
from gpuflow.jobs._digest import digest
from gpuflow.jobs.alignment.detection import Detection, detection_step
from gpuflow.runtime import Context, FrameMap, MapJob, Memory, Output, ResultStore, Setting
from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import Array
from gpukernels.sift import Aligner, AlignStatus, Registration, View
from gpukernels.sift.registration import aligner_memory

# A registration is stored as a row: its matrix, and then its other fields.
_MATRIX_NUMBERS = 9
_NUMBERS = _MATRIX_NUMBERS + len(Registration._fields) - 1
_PAIRS_PER_STEP = 4
# The job's own, and the one that a view holds.
_COPIES_OF_THE_REFERENCE = 2
_FITTING_SECONDS = 0.003


class Method:
    """How two frames are registered: the detector, and the checked options of `Aligner`."""

    def __init__(self, detection: Detection, **options: Any) -> None:
        with as_input_errors():
            Aligner(**options, device="cpu")
        self.detection, self._options = detection, options
        self.polishes: bool = options["polish"]

    def parameters(self) -> dict[str, Any]:
        """All that decides a registration."""
        return self._options | self.detection.parameters()

    def seconds_per_frame(self) -> float:
        """Roughly, on one core."""
        passes = 3 if self.polishes else 1.5
        return passes * self.detection.seconds_per_frame() + _FITTING_SECONDS

    def aligner(self, context: Context) -> Aligner:
        """One for a task, closed with it."""
        options = self._options | self.detection.plan_options(context)
        return context.resources.enter_context(Aligner(mask=self.detection.mask, **options))

    def memory(self, source: Source, setting: Setting, reading: dict[str, int]) -> Memory:
        """What an aligner needs, on top of `reading`."""
        host, gpu = aligner_memory(self.detection.settings(setting))
        reference = {"the reference": _COPIES_OF_THE_REFERENCE * source.frame_nbytes}
        return self.detection.memory(setting, reading | reference | host, gpu)


class RegisterJob(FrameMap):
    """Registers each frame to `reference` or, if that is None, to the frame before it.

    The first frame is then registered to itself, which tells whether it has features.
    """

    name = "register"
    takes_gpu_frames = True

    def __init__(self, source: Source, method: Method, reference: NDArray[Any] | None) -> None:
        super().__init__(source, step_frames=detection_step(source))
        self._method, self._reference = method, reference

    def parameters(self) -> dict[str, Any]:
        return self._method.parameters() | {"reference": digest(self._reference)}

    def cpu_seconds(self) -> float:
        return self.source.shape[0] * self._method.seconds_per_frame()

    def outputs(self) -> Sequence[Output]:
        return [_table(self.source.shape[0], self.step_frames)]

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """A step of a chain also depends on the frame before it."""
        own, before = super().stamps(group, step), max(step * self.step_frames - 1, 0)
        return chain(own, self.source.frame_stamps(before)) if self._reference is None else own

    def memory(self, parts: range, setting: Setting) -> Memory:
        """The frame before a task's first is decoded beside the reader."""
        reading = self.reading_memory(parts, setting)
        if self._reference is None:
            reading["decoding"] += _decoding_bytes(self.source)
        return self._method.memory(self.source, setting, reading)

    def mapper(self, parts: range, context: Context) -> Callable[[range, Array], None]:
        """The reference's keypoints are found once, and a chain's are kept from step to step."""
        aligner = self._method.aligner(context)
        at_once = self._method.detection.batch_size(context)
        reference: View | None = None

        def register(steps: range, frames: Array) -> None:
            nonlocal reference
            place = self.region(parts, steps)[0]
            if reference is None:
                image = self._reference
                if image is None:
                    image = self.source.frame(max(place.start - 1, 0))
                (reference,) = aligner.views(image[None])
            found = []
            for start in range(0, len(frames), at_once):
                views = aligner.views(frames[start : start + at_once])
                while views:  # Each is dropped, with its planes, as soon as it has served.
                    view = views.pop(0)
                    found.append(aligner.register(reference, view))
                    if self._reference is None:
                        reference = view
            if self._reference is None:
                reference.image = reference.image.copy()  # The reader will reuse its buffer.
            context.result.write("registrations", (place,), _as_rows(found))

        return register


class BridgeJob(MapJob):
    """Registers (reference, frame) pairs, to carry a chain over frames that failed."""

    name = "bridge gaps"
    item = "steps"

    def __init__(self, source: Source, method: Method, pairs: Sequence[tuple[int, int]]) -> None:
        self.source, self._method, self._pairs = source, method, pairs
        self.n_steps = ceil_div(len(pairs), _PAIRS_PER_STEP)

    def parameters(self) -> dict[str, Any]:
        """The pairs. The earlier stages decide the rest."""
        return {"pairs": digest(np.array(self._pairs))}

    def cpu_seconds(self) -> float:
        """Each pair has two frames to search."""
        return 2 * len(self._pairs) * self._method.seconds_per_frame()

    def outputs(self) -> Sequence[Output]:
        return [_table(len(self._pairs), _PAIRS_PER_STEP)]

    def stamps(self, group: range, step: int) -> Iterator[Stamp]:
        for frame in chain(*self._pairs[self._place(step)]):
            yield from self.source.frame_stamps(frame)

    def memory(self, parts: range, setting: Setting) -> Memory:
        """Frames are decoded one at a time."""
        return self._method.memory(self.source, setting, {"decoding": _decoding_bytes(self.source)})

    def mapper(self, parts: range, context: Context) -> Callable[[range, None], None]:
        """Successive pairs mostly share their reference."""
        aligner = self._method.aligner(context)

        def register(steps: range, batch: None) -> None:
            place = self._place(steps.start)
            found = []
            for reference, pairs in groupby(self._pairs[place], key=itemgetter(0)):
                (view,) = aligner.views(self.source.frame(reference)[None])
                found += [aligner.register(view, self.source.frame(frame)) for _, frame in pairs]
            context.result.write("registrations", (place,), _as_rows(found))

        return register

    def _place(self, step: int) -> slice:
        return slice(step * _PAIRS_PER_STEP, min((step + 1) * _PAIRS_PER_STEP, len(self._pairs)))


def read_registrations(store: ResultStore) -> list[Registration]:
    """What either job has found."""
    return list(map(_from_row, store.read("registrations")))


def _from_row(row: NDArray[np.float64]) -> Registration:
    matrix = row[:_MATRIX_NUMBERS].reshape(3, 3)
    status, matches, inliers, rms, polished = row[_MATRIX_NUMBERS:].tolist()
    counts = int(matches), int(inliers)
    return Registration(matrix, AlignStatus(int(status)), *counts, rms, bool(polished))


def _as_rows(found: Sequence[Registration]) -> NDArray[np.float64]:
    return np.array([(*each.matrix.flat, *each[1:]) for each in found], float)


def _table(length: int, chunk: int) -> Output:
    """One array rather than one for each field, so that a step costs one write."""
    return Output("registrations", ("item", "number"), (length, _NUMBERS), "f8", (chunk, _NUMBERS))


def _decoding_bytes(source: Source) -> int:
    """The chunks under one frame."""
    return COPIES_IN_CODECS * source.chunks[0] * source.frame_nbytes
