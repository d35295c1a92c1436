"""The job that holds a few registered frames against the reference, to see if the model suits."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuflow.io.source import Source, Stamp
from gpuflow.jobs.alignment.registering import Fitting, Surveyed, decoding_bytes, read_links
from gpuflow.runtime import Context, MapJob, Memory, ResultStore, Setting
from gpukernels.correlation.cpu_planes import clean
from gpukernels.correlation.geometry import Model
from gpukernels.correlation.links import Links
from gpukernels.correlation.misfit import MODELS, misfit_bytes, model_needed
from gpukernels.correlation.sampling import probes_of
from gpukernels.sift import AlignStatus

_PIECE = "check"


class Misfits(NamedTuple):
    """The frames that were checked, which of them the model fails, and one that fits them all."""

    frames: NDArray[np.int64]
    is_misfit: NDArray[np.bool_]
    model: Model

    @classmethod
    def stored_in(cls, store: ResultStore) -> "Misfits":
        """What `CheckJob` has found."""
        found = store.pieces.load(_PIECE)
        return cls(found["frames"], found["is_misfit"], MODELS[int(found["model"])])

    def covers(self, frames: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Whether each is a misfit, or lies between one and the next frame that was checked."""
        if not self.is_misfit.any():
            return np.zeros(len(frames), bool)
        return np.asarray(np.interp(frames, self.frames, self.is_misfit) > 0)


class CheckJob(MapJob):
    """Saves the `Misfits` among frames that are spread over the stack.

    Parameters
    ----------
    reference
        The frame that fixes the coordinates, or an image that does.
    links, surveyed
        With None, the job can only be planned.
    """

    name = "check"
    item = "steps"
    n_steps = 1
    uses_gpu = False

    def __init__(
        self,
        source: Source,
        fitting: Fitting,
        reference: int | NDArray[Any],
        links: ResultStore | None,
        surveyed: Surveyed | None,
    ) -> None:
        self.source, self._fitting, self._reference = source, fitting, reference
        self._links, self._surveyed = links, surveyed
        self._probes = probes_of(source.shape[0], reference if isinstance(reference, int) else 0)

    def parameters(self) -> dict[str, Any]:
        """The earlier stages decide everything."""
        return {}

    def cpu_seconds(self) -> float:
        """No cluster would shorten it."""
        return 0.0

    def stamps(self, group: range, step: int) -> Iterator[Stamp]:
        for frame in self._probes:
            yield from self.source.frame_stamps(frame)

    def memory(self, parts: range, setting: Setting) -> Memory:
        own = {
            "decoding": decoding_bytes(self.source),
            "two frames": 2 * self.source.frame_nbytes,
            "fitting": misfit_bytes(self._fitting.geometry),
        }
        return Memory(own | self._fitting.detection.mask_memory())

    def mapper(self, parts: range, context: Context) -> Callable[[range, None], None]:
        def check(steps: range, batch: None) -> None:
            needed, own = self._models_needed(), self._fitting.geometry.model
            frames = sorted(needed)
            found = {
                "frames": np.array(frames, np.int64),
                "is_misfit": np.array([needed[frame] != own for frame in frames], bool),
                "model": np.array(max(map(MODELS.index, [own, *needed.values()]))),
            }
            context.result.pieces.save(_PIECE, found)

        return check

    def _models_needed(self) -> dict[int, Model]:
        """A frame of which nothing can be told, as far along a chain, is left to the others."""
        geometry, reference, ground = self._fitting.geometry, self._reference, self._ground()
        needed: dict[int, Model] = {}
        back = np.eye(3)
        if isinstance(reference, int):
            needed[reference] = geometry.model
            back = np.asarray(np.linalg.inv(self._link(reference)["matrix"][0]), float)
            reference = self.source.frame(reference)
        ours = clean(reference, ground).plane
        for frame in self._probes:
            link = self._link(frame)
            if frame not in needed and link["status"][0] == AlignStatus.OK:
                theirs = clean(self.source.frame(frame), ground).plane
                if model := model_needed(geometry, ours, theirs, link["matrix"][0] @ back):
                    needed[frame] = model
        return needed

    def _link(self, frame: int) -> Links:
        assert self._links is not None
        return read_links(self._links, slice(frame, frame + 1), self._fitting.geometry)

    def _ground(self) -> NDArray[Any] | None:
        """As `Correlator.ground`."""
        assert self._surveyed is not None
        ground, mask = self._surveyed.load("pattern").get("pattern"), self._fitting.detection.mask
        if mask is None:
            return ground
        return np.where(mask, np.float32(0) if ground is None else ground, np.float32(np.nan))
