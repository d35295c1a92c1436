"""What the kernels say they need, against what they allocate."""

import numpy as np
import pytest

from gpukernels.histogram import Corrections, Drift
from gpukernels.photons import Calibrator, ClusterFinder, calibrating_memory, clustering_memory
from tests.gpukernels.histogram.test_memory import assert_gpu_peak, assert_host_peak  # noqa: F401


def fullest(shape):
    frames, planes = np.zeros(shape, np.uint16), np.ones((3, *shape[1:]))
    frames[:, ::2, ::2] = 100
    return frames, Corrections(planes, planes, drift=Drift(planes[0], 2, planes[0]))


def calibrating(shape, backend):
    frames, corrections = fullest(shape)
    options = {"n_summed": 2, "threads": 1}

    def work():
        given = (*shape[1:], "u2", corrections)
        with Calibrator(*given, batch_size=shape[0], device=backend, **options) as stream:
            return stream.convert(frames), stream.finish(), stream.take_invalid()

    sizes = {"map_stages": 3, "n_frames": shape[0], "backend": backend}
    return work, calibrating_memory(frames[0].size, frames.dtype, **sizes, **options)


def clustering(shape, backend):
    frames, corrections = fullest(shape)
    if backend == "cpu":
        frames[: shape[0] // 3, :40] = 0  # so that the first room for clusters is too small
    options = {"size": 3, "threads": 1}

    def work():
        given = (*shape[1:], "u2", corrections, corrections.gain)
        with ClusterFinder(*given, batch_size=shape[0], device=backend, **options) as finder:
            finder.find(frames)

    sizes = {"map_stages": 3, "n_frames": shape[0], "backend": backend}
    return work, clustering_memory(*shape[1:], frames.dtype, **sizes, **options)


@pytest.mark.parametrize(("task", "n_frames"), [(calibrating, 301), (clustering, 41)])
def test_host_memory(task, n_frames):
    work, needs = task((n_frames, 100, 100), "cpu")
    assert_host_peak(work, sum(needs.host.values()))


@pytest.mark.cuda
@pytest.mark.emulator
@pytest.mark.parametrize("task", [calibrating, clustering])
def test_gpu_memory(task, assert_gpu_peak):  # noqa: F811
    assert_gpu_peak(*task((5, 16, 32), "gpu"))
