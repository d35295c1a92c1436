"""The jobs that go through the links a run at a time: to join a chain, and to store them."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from math import prod
from typing import Any, TypeAlias

import numpy as np

from gpuflow.io.source import COPIES_IN_CODECS, Source, Stamp
from gpuflow.jobs.alignment.checking import Misfits
from gpuflow.jobs.alignment.registering import (
    Fitting,
    Surveyed,
    decoding_bytes,
    link_table,
    read_links,
    write_links,
)
from gpuflow.jobs.alignment.transforms import Bend
from gpuflow.jobs.alignment.warping import field_outputs
from gpuflow.runtime import (
    Accumulator,
    Arrays,
    Context,
    Job,
    Load,
    Memory,
    Output,
    ResultStore,
    Setting,
    Units,
    flag_attributes,
)
from gpukernels._arithmetic import ceil_div
from gpukernels.correlation.chaining import Chain
from gpukernels.correlation.correlator import Batch
from gpukernels.correlation.geometry import Geometry, drift
from gpukernels.correlation.links import Links, after, copy_motion, inverse, link_dtype, unmoved
from gpukernels.sift import AlignStatus

#: Takes a run of frames and the links that the run before it left, and returns those to leave.
_Follower: TypeAlias = Callable[[slice, Links | None], Links]

_RUN_BYTES = 1 << 19
_COPIES_OF_A_RUN = 4 + COPIES_IN_CODECS
_PIXELS = {"units": "pixel"}
_COLUMNS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "status": ("u1", "outcome", flag_attributes(AlignStatus)),
    "score": ("f4", "how far the answer stands out among all shifts", {}),
    "matches": ("i4", "pairs of points", {}),
    "inliers": ("i4", "pairs that agree with the fit", {}),
    "rms": ("f8", "distance of inliers from the fit", _PIXELS),
    "polished": ("?", "refined on the intensities", {}),
    "reference": ("i8", "the frame matched with, or -1 for an image", {}),
}
_DRIFT = {
    "shift_x": ("f8", "motion of the centre in x", _PIXELS),
    "shift_y": ("f8", "motion of the centre in y", _PIXELS),
    "rotation": ("f8", "turn from +x towards +y", {"units": "degree"}),
}


def bend_of(geometry: Geometry) -> Bend | None:
    """The nodes, if there is a patch."""
    return Bend(geometry.field_shape[:2], geometry.node_spacing) if geometry.patch else None


class _InTurn(Job):
    """Its steps are runs of the links in an earlier stage's store."""

    sequential = True

    def __init__(self, source: Source, geometry: Geometry, links: ResultStore) -> None:
        self.source, self._geometry, self._links = source, geometry, links
        self._link_bytes = link_dtype(geometry).itemsize
        self.run_frames = min(max(1, _RUN_BYTES // self._link_bytes), source.shape[0])

    @abstractmethod
    def follower(self, context: Context) -> _Follower:
        """What is done with each run."""

    def parameters(self) -> dict[str, Any]:
        """The earlier stages decide everything."""
        return {}

    def cpu_seconds(self) -> float:
        """No cluster would shorten it."""
        return 0.0

    def units(self) -> Units:
        return Units([range(1)], ceil_div(self.source.shape[0], self.run_frames))

    def stamps(self, group: range, step: int) -> Iterable[Stamp]:
        """The stage that made the links watches the frames."""
        return ()

    def load(self, parts: range, steps: range) -> Load:
        frames = self._frames(steps)
        return Load(frames.stop - frames.start, 0)

    def reader(self, parts: range, context: Context) -> Callable[[range], slice]:
        return self._frames

    def start(self, parts: range, context: Context) -> Accumulator:
        carried = context.saved[0]["carried"] if context.saved else None
        return _Carrying(self.follower(context), carried)

    def merge(self, earlier: Arrays, later: Arrays) -> Arrays:
        return later

    def write(self, part: int, arrays: Arrays, result: ResultStore) -> None:
        """Each run has written its own."""

    def _runs_memory(self) -> dict[str, int]:
        return {"links": _COPIES_OF_A_RUN * self.run_frames * self._link_bytes}

    def _read(self, frames: slice) -> Links:
        return read_links(self._links, frames, self._geometry)

    def _frames(self, steps: range) -> slice:
        stop = min(steps.stop * self.run_frames, self.source.shape[0])
        return slice(steps.start * self.run_frames, stop)


@dataclass
class _Carrying:
    follow: _Follower
    carried: Links | None

    def add(self, steps: range, frames: slice) -> None:
        self.carried = self.follow(frames, self.carried)

    def snapshot(self) -> list[Arrays]:
        assert self.carried is not None
        return [{"carried": self.carried}]


class ChainJob(_InTurn):
    """Joins the links between neighbours, and registers the frames on either side of each gap."""

    name = "chain"

    def __init__(
        self, source: Source, fitting: Fitting, links: ResultStore, surveyed: Surveyed
    ) -> None:
        super().__init__(source, fitting.geometry, links)
        self._fitting, self._surveyed = fitting, surveyed

    def outputs(self) -> Sequence[Output]:
        return [link_table(self._geometry, self.source.shape[0], self.run_frames)]

    def memory(self, parts: range, setting: Setting) -> Memory:
        """A frame, and the ends of two chains."""
        own = self._runs_memory() | {"decoding": decoding_bytes(self.source)}
        return self._fitting.memory(self.source, setting, own, pairs=1, held=3)

    def follower(self, context: Context) -> _Follower:
        correlator = cache(lambda: self._fitting.correlator(context, self._surveyed))

        @lru_cache(2)
        def neighbours(run: int) -> Links:
            return self._read(self._frames(range(run, run + 1)))

        @lru_cache(3)
        def prepared(frame: int) -> Batch:
            return correlator().prepare(self.source.frame(frame)[None])

        def link(reference: int, frame: int) -> Links:
            if reference == max(frame - 1, 0):
                run, at = divmod(frame, self.run_frames)
                return neighbours(run)[at : at + 1]
            pair = prepared(reference), prepared(frame)
            return correlator().register(*pair, clear_likeness=self._surveyed.facts.clear_likeness)

        def follow(frames: slice, ends: Links | None) -> Links:
            chain = Chain(self._geometry, self.source.shape[0], link, ends)
            links = unmoved(self._geometry, frames.stop - frames.start)
            for at in range(len(links)):
                links[at : at + 1] = chain.add(frames.start + at)
            write_links(context.result, frames, links)
            return chain.ends

        return follow


class SettleJob(_InTurn):
    """Writes the result's arrays. A flagged frame gets the motion of the last good one.

    Parameters
    ----------
    origin
        The frame whose coordinates are the result's, or -1 if those of the links are to be kept.
    is_chain
        The links are `ChainJob`'s, so each has its own reference and a motion that holds.
    has_two_motions
        No frame's motion can be trusted.
    misfits
        The frames that they cover are flagged, but keep their own motion.
    templates
        The survey, if that has built one.
    """

    name = "settle"
    uses_gpu = False

    def __init__(
        self,
        source: Source,
        geometry: Geometry,
        links: ResultStore,
        *,
        origin: int,
        is_chain: bool,
        has_two_motions: bool,
        misfits: Misfits | None,
        templates: Surveyed | None,
    ) -> None:
        super().__init__(source, geometry, links)
        self._origin, self._is_chain, self._misfits = origin, is_chain, misfits
        self._has_two_motions, self._templates = has_two_motions, templates

    def outputs(self) -> Sequence[Output]:
        layout, shape = (self.source.shape[0], self.run_frames), self._geometry.shape
        meaning = "maps (x, y, 1) of the reference to the frame"
        sides = {"matrix_row": 3, "matrix_col": 3}
        outputs = [
            Output.per_frame("matrix", "f8", *layout, sides, long_name=meaning),
            replace(Output.per_frame("frame", "i8", *layout), is_coordinate=True),
        ]
        for name, (dtype, meaning, attrs) in (_COLUMNS | _DRIFT).items():
            outputs.append(Output.per_frame(name, dtype, *layout, long_name=meaning, **attrs))
        if bend := bend_of(self._geometry):
            outputs += field_outputs(bend, *layout)
        if self._templates is not None:
            attrs = {"long_name": "mean of the sampled frames, in the reference's coordinates"}
            dims = ("template_row", "template_col")
            outputs.append(Output("template", dims, shape, "f4", shape, attrs))
        return outputs

    def memory(self, parts: range, setting: Setting) -> Memory:
        template = (1 + COPIES_IN_CODECS) * np.float32().nbytes * prod(self._geometry.shape)
        return Memory(self._runs_memory() | {"the template": template})

    def follower(self, context: Context) -> _Follower:
        geometry, to_origin = self._geometry, None
        if self._is_chain and self._origin > 0:
            to_origin = inverse(geometry, self._read(slice(self._origin, self._origin + 1)))

        def follow(frames: slice, last: Links | None) -> Links:
            links, numbers = self._read(frames), np.arange(frames.start, frames.stop)
            if to_origin is not None:
                links = after(geometry, links, to_origin)
            if self._origin in numbers:
                at = self._origin - frames.start
                copy_motion(unmoved(geometry), links[at : at + 1])
            if self._has_two_motions:
                links["status"][links["status"] != AlignStatus.NO_FEATURES] = (
                    AlignStatus.TWO_MOTIONS
                )
                copy_motion(unmoved(geometry), links)
            if not self._is_chain:
                links["reference"] = self._origin
                _hold_last_good(links, unmoved(geometry) if last is None else last)
            if self._misfits:
                is_misfit = self._misfits.covers(numbers) & (links["status"] == AlignStatus.OK)
                links["status"][is_misfit] = AlignStatus.MISFIT
            self._store(context.result, frames, links)
            return links[-1:].copy()

        return follow

    def _store(self, result: ResultStore, frames: slice, links: Links) -> None:
        columns = {name: links[name] for name in ("matrix", *_COLUMNS)}
        columns |= dict(zip(_DRIFT, drift(links["matrix"], self._geometry.shape), strict=True))
        columns["frame"] = np.arange(frames.start, frames.stop)
        if self._geometry.patch:
            columns["field"] = links["field"]
        for name, values in columns.items():
            result.write(name, (frames,), np.ascontiguousarray(values))
        if self._templates is not None and frames.start == 0:
            result.write("template", (), self._templates.load("image")["image"])


def _hold_last_good(links: Links, before: Links) -> None:
    good = links["status"] == AlignStatus.OK
    latest = np.maximum.accumulate(np.where(good, np.arange(len(good)), -1))
    copy_motion(np.concatenate([links, before])[latest], links)
