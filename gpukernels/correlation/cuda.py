"""The engine on the GPU: whole batches, queued on the current stream. No method waits for it."""

from math import prod

import numpy as np

from gpukernels.correlation import cuda_correlating, cuda_fitting
from gpukernels.correlation.cuda_correlating import Search, Transforms
from gpukernels.correlation.cuda_planes import CudaPlanes, cells_of, sampling_step
from gpukernels.correlation.geometry import DIRECTIONS, KEPT_ANGLES, Geometry
from gpukernels.device.arrays import Array, DeviceArray, HostArray, is_device_array
from gpukernels.device.transfers import to_device

# Our spectra and theirs, their products, CuPy's copy of those, and the correlations.
_GROUPS_AT_WORK = 5
# CuPy keeps a plan for each direction, whose work area is taken to be as large as its spectra.
_GROUPS_IN_PLANS = 2
_FLOAT, _DOUBLE = np.float32().nbytes, np.float64().nbytes


class CudaEngine:
    """An `Engine`."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._directions = to_device(DIRECTIONS[geometry.model])
        self._searches: dict[int, Search] = {}
        self._ground: HostArray | None = None
        self._device_ground: DeviceArray | None = None

    def prepare(self, frames: Array, ground: HostArray | None) -> CudaPlanes:
        """The ground is uploaded once."""
        if ground is not None and ground is not self._ground:
            self._ground, self._device_ground = ground, to_device(ground)
        return CudaPlanes.of(to_device(frames), None if ground is None else self._device_ground)

    def search(self, references: CudaPlanes, frames: CudaPlanes, level: int) -> DeviceArray:
        """See `cuda_correlating`."""
        if level not in self._searches:
            self._searches[level] = Search(self._geometry, level)
        return self._searches[level](references, frames)

    def refine(self, references: CudaPlanes, frames: CudaPlanes, matrices: Array) -> DeviceArray:
        """See `cuda_fitting`."""
        starts = _uploaded(matrices)
        return cuda_fitting.refine(self._geometry, self._directions, references, frames, starts)

    def score(self, references: CudaPlanes, frames: CudaPlanes, matrices: Array) -> DeviceArray:
        """See `cuda_correlating`."""
        return cuda_correlating.score(self._geometry, references, frames, _uploaded(matrices))

    def bend(self, references: CudaPlanes, frames: CudaPlanes, matrices: Array) -> DeviceArray:
        """See `cuda_fitting`."""
        return cuda_fitting.bend(self._geometry, references, frames, _uploaded(matrices))


def memory_needed(geometry: Geometry, n_frames: int, n_references: int) -> dict[str, int]:
    """The most on the GPU for a batch of frames and its references, besides their own pixels."""
    pixels = [prod(geometry.level_shape(level)) for level in range(geometry.n_levels)]
    whitened = {geometry.search_level, *geometry.score_levels}
    frame = _FLOAT * (sum(pixels) + sum(pixels[level] for level in whitened))
    reference = frame + _FLOAT * sum(pixels)
    planes = n_frames * frame + n_references * reference
    # Frames that are in doubt are copied for another try, and so are their own references.
    planes += (n_frames - 1) * (frame + (reference if n_references > 1 else 0))

    finest = geometry.score_levels[0]
    searches = {k: Transforms(geometry, k, geometry.max_shift) for k in (finest, *whitened)}
    first, thorough = searches[geometry.search_level], searches[finest]
    scores = [Transforms(geometry, level) for level in geometry.score_levels]
    n_turns = len(geometry.turns(geometry.search_level))
    kept = min(n_turns, KEPT_ANGLES) * first.spectrum_bytes
    kept += 2 * sum(each.spectrum_bytes for each in scores)
    groups = {each.padded: each.group * each.spectrum_bytes for each in (first, thorough, *scores)}

    sampling = _DOUBLE * prod(cells_of(geometry.shape, sampling_step(geometry.shape)))
    scoring = _FLOAT * (pixels[finest] + 2 * prod(scores[0].shifts))
    scoring += _DOUBLE * len(geometry.turns(finest))
    transforming = n_frames * scoring + _GROUPS_AT_WORK * max(groups.values())
    fitting = n_frames * max(sampling, cuda_fitting.bytes_per_frame(geometry))
    return {
        "planes": planes + _FLOAT * pixels[0],
        "the references' spectra": min(n_references, 2) * kept,
        "FFT plans": _GROUPS_IN_PLANS * sum(groups.values()),
        "correlating": max(transforming, fitting),
    }


def _uploaded(matrices: Array) -> DeviceArray:
    return to_device(matrices if is_device_array(matrices) else np.asarray(matrices, float))
