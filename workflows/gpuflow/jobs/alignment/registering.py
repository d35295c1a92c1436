"""The jobs that register frames: a survey of a sample, and then all of them."""

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from functools import lru_cache
from itertools import chain
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import as_input_errors
from gpuflow.io.source import COPIES_IN_CODECS, Source, Stamp
from gpuflow.jobs._digest import digest
from gpuflow.jobs.alignment.detection import Detection, detection_step
from gpuflow.runtime import Context, FrameMap, MapJob, Memory, Output, ResultStore, Setting
from gpukernels._checks import require_choice
from gpukernels.correlation import Correlator
from gpukernels.correlation.building import Templates, template_registrar
from gpukernels.correlation.correlator import (
    METHODS,
    Batch,
    Method,
    checked_geometry,
    correlator_memory,
)
from gpukernels.correlation.geometry import Geometry
from gpukernels.correlation.links import Links, link_dtype, unmoved
from gpukernels.correlation.sampling import MOST_SAMPLES, PROBES, frames_surveyed
from gpukernels.correlation.survey import Survey, allow_for, survey, survey_bytes
from gpukernels.device import Backend
from gpukernels.device.arrays import Array
from gpukernels.sift import Aligner
from gpukernels.sift.registration import aligner_memory

# The job's own, and the one that a view holds.
_COPIES_OF_THE_REFERENCE = 2
_SECONDS_PER_PAIR, _SECONDS_PER_PIXEL = 0.003, 30e-9
_KEPT_SAMPLE_BYTES = 32 << 20
_FEWEST_PAIRS_SURVEYED = 2 * PROBES
# The bytes are besides the detector's own batch.
_GPU_BATCH_PIXELS, _MOST_GPU_PAIRS, _GPU_BATCH_BYTES = 1 << 24, 256, 2 << 30
# Threads wait for each other after each step of a batch. That costs less with several pairs each.
_CPU_PIXELS_PER_THREAD, _MOST_PAIRS_PER_THREAD = 1 << 21, 8
# Two templates, or the ends of two chains.
_FURTHER_REFERENCES = 2
_PIECE = "survey"


class Fitting:
    """How two frames are registered: the checked options of `Correlator` and of its `Aligner`."""

    def __init__(
        self, detection: Detection, method: Method, search: dict[str, Any], **fitting: Any
    ) -> None:
        with as_input_errors():
            require_choice("method", method, METHODS)
            Aligner(**fitting, device="cpu")
            self.geometry = checked_geometry(detection.frame_shape, fitting["model"], **search)
        self.detection, self.method, self._fitting = detection, method, fitting
        self._search = {name: getattr(self.geometry, name) for name in search}
        # The other methods always end on the intensities.
        self.polishes: bool = fitting["polish"] and method == "features"

    def parameters(self) -> dict[str, Any]:
        """All that decides a registration."""
        given = {name: value for name, value in self._search.items() if value is not None}
        return {"method": self.method, **given, **self._fitting, **self.detection.parameters()}

    def seconds_per_frame(self) -> float:
        """Roughly, on one core."""
        seconds = _SECONDS_PER_PAIR + _SECONDS_PER_PIXEL * prod(self.geometry.shape)
        if self.geometry.patch:
            seconds *= 2
        if self.method == "features":
            seconds += (3 if self.polishes else 1.5) * self.detection.seconds_per_frame()
        return seconds

    def frames_for_a_gpu(self) -> int:
        """So many at a time keep a large card busy."""
        return max(1, min(_GPU_BATCH_PIXELS // prod(self.geometry.shape), _MOST_GPU_PAIRS))

    def batch_size(self, setting: Setting) -> int:
        """Frames to register at a time."""
        if setting.backend == "cpu":
            each = min(_CPU_PIXELS_PER_THREAD // prod(self.geometry.shape), _MOST_PAIRS_PER_THREAD)
            return 1 if setting.threads == 1 else setting.threads * max(1, each)
        sizes = range(1, self.frames_for_a_gpu() + 1)
        budget = setting.gpu_share * _GPU_BATCH_BYTES
        return max(1, bisect(sizes, budget, key=lambda n: sum(self._gpu_memory(n).values())))

    def correlator(self, context: Context, surveyed: "Surveyed | None" = None) -> Correlator:
        """One for a task, closed with it. It allows for what the survey has found."""
        mask = self.detection.mask
        options = self._fitting | self.detection.plan_options(context)
        options["polish"] = self.polishes
        correlator = Correlator(
            self.geometry.shape,
            self.geometry.model,
            method=self.method,
            mask=mask,
            aligner=Aligner(mask=mask, **options),
            device=context.backend,
            threads=context.threads,
            **self._search,
        )
        if surveyed:
            facts, pattern = surveyed.facts, surveyed.load("pattern").get("pattern")
            allow_for(correlator, facts.scene, pattern, facts.is_smooth)
        return context.resources.enter_context(correlator)

    def memory(
        self, source: Source, setting: Setting, own: dict[str, int], pairs: int, held: int
    ) -> Memory:
        """What a correlator needs on top of a job's `own`.

        It registers so many `pairs` at once, and has `held` frames and references prepared.
        """
        host = own | {"the reference": _COPIES_OF_THE_REFERENCE * source.frame_nbytes}
        gpu: dict[str, int] = {}
        if setting.backend == "gpu":
            host["uploading"], gpu = pairs * source.frame_nbytes, self._gpu_memory(pairs)
        else:
            host["correlating"] = correlator_memory(self.geometry, held, setting.threads)
        if self.method == "intensity":
            return Memory(host | self.detection.mask_memory(), gpu)
        matching = aligner_memory(self.detection.settings(setting), self.polishes)
        return self.detection.memory(setting, host | matching.host, gpu)

    def _gpu_memory(self, pairs: int) -> dict[str, int]:
        """All but the detector's. Each frame may have its own reference, and need keypoints."""
        from gpukernels.correlation.cuda import memory_needed  # It brings Numba along.

        settings = self.detection.settings_for(pairs)
        frame = prod(settings.shape) * settings.dtype.itemsize
        template = prod(self.geometry.shape) * np.float32().nbytes
        needs = memory_needed(self.geometry, pairs, pairs + _FURTHER_REFERENCES)
        needs["frames"] = pairs * frame + (pairs + _FURTHER_REFERENCES) * max(frame, template)
        if self.method != "intensity":
            needs |= aligner_memory(settings, self.polishes).gpu
        return needs


class SurveyJob(MapJob):
    """Saves what `gpukernels.correlation.survey.survey` finds."""

    name = "survey"
    item = "steps"
    n_steps = 1

    def __init__(self, source: Source, fitting: Fitting, reference: int, choose: bool) -> None:
        self.source, self._fitting = source, fitting
        self._reference, self._choose = reference, choose
        self._frames_kept = max(PROBES + 1, _KEPT_SAMPLE_BYTES // source.frame_nbytes)

    def parameters(self) -> dict[str, Any]:
        return self._fitting.parameters() | {"reference": self._reference, "choose": self._choose}

    def cpu_seconds(self) -> float:
        """At the least. No cluster would shorten it."""
        pairs = min(_FEWEST_PAIRS_SURVEYED, self.source.shape[0])
        return pairs * self._fitting.seconds_per_frame()

    def stamps(self, group: range, step: int) -> Iterator[Stamp]:
        for frame in frames_surveyed(self.source.shape[0], self._reference):
            yield from self.source.frame_stamps(frame)

    def memory(self, parts: range, setting: Setting) -> Memory:
        """Each frame of a batch has a template of its own."""
        n_frames, at_once = self.source.shape[0], self._batch_size(setting)
        kept = min(self._frames_kept, MOST_SAMPLES + 2 * PROBES, n_frames)
        own = {
            "decoding": decoding_bytes(self.source),
            "samples": (kept + min(PROBES + 1, n_frames) + at_once) * self.source.frame_nbytes,
            "the template": survey_bytes(self._fitting.geometry, n_frames, at_once),
        }
        if self._fitting.method != "intensity":
            own["their keypoints"] = (PROBES + 1) * self._fitting.detection.keypoint_bytes()
        return self._fitting.memory(self.source, setting, own, pairs=at_once, held=2 * at_once)

    def mapper(self, parts: range, context: Context) -> Callable[[range, None], None]:
        def look(steps: range, batch: None) -> None:
            found = survey(
                self._fitting.correlator(context),
                lru_cache(self._frames_kept)(self.source.frame),
                self.source.shape[0],
                self._reference,
                choose=self._choose,
                batch_size=self._batch_size(context),
            )
            facts = vars(found) | vars(found.templates) if found.templates else vars(found)
            names = (name for name in facts if name != "templates" and facts[name] is not None)
            context.result.pieces.save(_PIECE, {name: np.asarray(facts[name]) for name in names})

        return look

    def _batch_size(self, setting: Setting) -> int:
        """Templates are made on the host, so a larger batch would only fill its memory."""
        most = min(max(setting.threads, PROBES), self.source.shape[0])
        return min(self._fitting.batch_size(setting), most)


class Surveyed:
    """What `SurveyJob` has found. The images stay in its store until a worker loads them."""

    def __init__(self, store: ResultStore) -> None:
        self._store = store
        self.facts = Survey(**self.load("is_chain", "scene", "is_smooth", "clear_likeness"))

    def load(self, *names: str) -> dict[str, Any]:
        """These attributes of the `Survey` or of its `Templates`."""
        arrays = self._store.pieces.load(_PIECE, names.__contains__)
        return {name: array if array.ndim else array.item() for name, array in arrays.items()}


class RegisterJob(FrameMap):
    """Stores each frame's link.

    Parameters
    ----------
    reference
        An image, the survey's ``"template"``, or ``"previous"``. With that last, the first frame is
        registered to itself, which tells whether it has features.
    surveyed
        With None, the job can only be planned.
    """

    name = "register"
    takes_gpu_frames = True

    def __init__(
        self,
        source: Source,
        fitting: Fitting,
        reference: NDArray[Any] | Literal["template", "previous"],
        surveyed: Surveyed | None,
    ) -> None:
        super().__init__(source, step_frames=detection_step(source))
        self._fitting, self._surveyed = fitting, surveyed
        self._kind = reference if isinstance(reference, str) else "image"
        self._image = None if isinstance(reference, str) else reference

    def parameters(self) -> dict[str, Any]:
        """The survey decides the rest."""
        return {"reference": self._kind, "image": digest(self._image)}

    def cpu_seconds(self) -> float:
        return self.source.shape[0] * self._fitting.seconds_per_frame()

    def batch_steps(self, parts: range, backend: Backend) -> int:
        """A step may be a single frame."""
        if backend == "cpu":
            return 1
        return max(1, self._fitting.frames_for_a_gpu() // self.step_frames)

    def outputs(self) -> Sequence[Output]:
        return [link_table(self._fitting.geometry, self.source.shape[0], self.step_frames)]

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """A step of a chain also depends on the frame before it."""
        own, before = super().stamps(group, step), max(step * self.step_frames - 1, 0)
        return chain(own, self.source.frame_stamps(before)) if self._kind == "previous" else own

    def memory(self, parts: range, setting: Setting) -> Memory:
        """A frame before a task's first, or the seed, is decoded beside the reader."""
        own, geometry = self.reading_memory(parts, setting), self._fitting.geometry
        own["decoding"] += decoding_bytes(self.source)
        own["links"] = COPIES_IN_CODECS * self.batch_frames(setting) * link_dtype(geometry).itemsize
        if self._kind == "template":
            own["the template"] = 3 * np.float32().nbytes * prod(geometry.shape)
        at_once = min(self._fitting.batch_size(setting), self.batch_frames(setting))
        return self._fitting.memory(self.source, setting, own, pairs=at_once, held=at_once + 2)

    def mapper(self, parts: range, context: Context) -> Callable[[range, Array], None]:
        """The reference is prepared once, and a chain's is kept from step to step."""
        assert self._surveyed is not None
        correlator = self._fitting.correlator(context, self._surveyed)
        at_once, clear = self._fitting.batch_size(context), self._surveyed.facts.clear_likeness
        known: dict[int, Links] = {}
        before: Batch | None = None

        def to_previous(batch: Batch) -> Links:
            nonlocal before
            assert before is not None
            references, before = before.joined(batch).take(range(len(batch.images))), None
            links = correlator.register(references, batch, clear_likeness=clear)
            before = batch.last()
            return links

        def to_image(batch: Batch) -> Links:
            return correlator.register(image, batch, clear_likeness=clear)

        register: Callable[[Batch], Links] = to_previous
        if self._kind == "template":
            names = (field.name for field in fields(Templates))
            templates = Templates(**self._surveyed.load(*names))
            known = dict(zip(templates.samples.tolist(), templates.links, strict=True))
            seed = self.source.frame(templates.seed)
            register = template_registrar(correlator, templates, seed, clear)
        elif self._image is not None:
            image, register = correlator.prepare(self._image[None]), to_image

        def store_links(steps: range, frames: Array) -> None:
            nonlocal before
            place = self.region(parts, steps)[0]
            if self._kind == "previous" and before is None:
                before = correlator.prepare(self.source.frame(max(place.start - 1, 0))[None])
            links = unmoved(correlator.geometry, len(frames))
            for start in range(0, len(frames), at_once):
                places = range(start, min(start + at_once, len(frames)))
                # A sample among other frames goes along with them, to keep their batch whole.
                if due := [at for at in places if place.start + at not in known]:
                    batch = slice(due[0], due[-1] + 1)
                    links[batch] = register(correlator.prepare(frames[batch]))
                for at in set(places).difference(due):
                    links[at] = known[place.start + at]
            write_links(context.result, place, links)

        return store_links


def link_table(geometry: Geometry, n_frames: int, chunk_frames: int) -> Output:
    """Links as their bytes in one array, so that a step costs one write."""
    size = link_dtype(geometry).itemsize
    return Output.per_frame("links", "u1", n_frames, chunk_frames, {"byte": size})


def write_links(store: ResultStore, frames: slice, links: Links) -> None:
    """Fill whole chunks of a `link_table`."""
    store.write("links", (frames,), links.view(np.uint8).reshape(len(links), -1))


def read_links(store: ResultStore, frames: slice, geometry: Geometry) -> Links:
    """The reverse of `write_links`."""
    return store.read("links", (frames,)).reshape(-1).view(link_dtype(geometry))


def decoding_bytes(source: Source) -> int:
    """The chunks under one frame."""
    return COPIES_IN_CODECS * source.chunks[0] * source.frame_nbytes
