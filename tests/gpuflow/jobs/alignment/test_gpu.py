"""Alignment by intensity as a job on the GPU."""

import numpy as np
import pytest
import zarr

from gpuflow import align_stack
from gpuflow.io.readers import open_frames
from gpuflow.jobs.alignment.detection import Detection
from gpuflow.jobs.alignment.registering import Fitting
from gpuflow.runtime import Setting
from gpukernels.correlation import Correlator
from gpukernels.correlation.cpu import CpuEngine
from gpukernels.correlation.cuda import CudaEngine
from gpukernels.correlation.misfit import model_needed
from gpukernels.sift import Aligner
from gpukernels.sift.records import DeviceKeypoints
from tests.gpukernels.conftest import held  # noqa: F401
from tests.gpukernels.correlation.scenes import errors, photons, seen, texture
from tests.gpukernels.sift.scenes import motion

SHAPE = (44, 48)
SCENE = texture((90, 90), 1)
HERE = {"workers": 0, "quiet": True, "warp": False}


def on_both(frames, folder, monkeypatch, **options):
    monkeypatch.setattr("gpukernels.correlation.cuda_correlating._MOST_IN_A_GROUP", 4)
    cpu = align_stack(frames, folder / "cpu", device="cpu", **options, **HERE)

    def checked_on_the_host(*arguments):
        """Only the check of the model, on a few frames, may use the CPU's engine."""
        with monkeypatch.context() as patch:
            patch.setattr("gpukernels.correlation.cpu.CpuEngine", CpuEngine, raising=False)
            return model_needed(*arguments)

    monkeypatch.setattr("gpuflow.jobs.alignment.checking.model_needed", checked_on_the_host)
    monkeypatch.delattr("gpukernels.correlation.cpu.CpuEngine")
    gpu = align_stack(frames, folder / "gpu", device="gpu", **options, **HERE)
    np.testing.assert_array_equal(gpu["status"], cpu["status"])
    np.testing.assert_allclose(gpu["score"], cpu["score"], rtol=1e-3)  # float32 sums
    assert errors(gpu["matrix"].values, cpu["matrix"].values, SHAPE).max() < 1e-3
    return gpu, cpu


@pytest.mark.cuda
def test_noisy_frames_are_aligned_to_the_cpus_template(tmp_path, monkeypatch):
    truth = [motion(SHAPE, shift=(3.3 * k, -2.1 * k)) for k in range(3)]
    frames = photons(30 + 6 * seen(SCENE, truth, SHAPE))
    gpu, cpu = on_both(frames, tmp_path, monkeypatch, model="translation", method="intensity")
    assert errors(gpu["matrix"].values, truth, SHAPE).max() < 0.5
    np.testing.assert_allclose(gpu["template"], cpu["template"], atol=0.01)


@pytest.mark.cuda
@pytest.mark.emulator
def test_one_frame_chunks_make_one_batch_within_the_estimate(tmp_path, monkeypatch, held):  # noqa: F811
    truth = [motion(SHAPE, shift=(2.3 * k, -1.1 * k)) for k in range(3)]
    frames = photons(900 + 99 * seen(SCENE, truth, SHAPE))
    stack = zarr.create_array(tmp_path / "in.zarr", data=frames, chunks=(1, *SHAPE))
    sizes, search = [], CudaEngine.search

    def counting(engine, references, planes, level):
        sizes.append((len(references), len(planes)))
        return search(engine, references, planes, level)

    monkeypatch.setattr(CudaEngine, "search", counting)
    how = {"reference": "previous", "model": "translation", "method": "intensity"}
    gpu, _ = on_both(stack, tmp_path, monkeypatch, **how)
    assert errors(gpu["matrix"].values, truth, SHAPE).max() < 0.1
    assert sizes[-1] == (3, 3)
    source = open_frames(stack)
    fitting = Fitting(Detection(source, None), "intensity", {}, model="translation", polish=False)
    needs = fitting.memory(source, Setting("gpu", 1, 3), {}, 3, 0).gpu
    del needs["FFT plans"]  # The emulator has none.
    assert 1 <= sum(needs.values()) / (max(held) - held[0]) < 1.5


@pytest.mark.cuda
def test_keypoints_find_a_wide_turn_in_the_frames_that_are_on_the_gpu():
    shape = (64, 64)
    truth = [np.eye(3), motion(shape, 70, (1, 2))]
    frames = seen(texture((90, 90), 2), truth, shape)
    aligner = Aligner(upsample=False, batch_size=2, device="gpu")
    with Correlator(shape, aligner=aligner, device="gpu") as correlator:
        batch = correlator.prepare(frames)
        links = correlator.register(batch.take([0]), batch.take([1]))
    assert all(isinstance(image.view.points, DeviceKeypoints) for image in batch.images)
    assert (links["status"][0], links["inliers"][0] > 0) == (0, True)
    assert errors(links["matrix"], truth[1:], shape) < 0.05


def test_batches_shrink_with_the_share_of_the_gpu():
    source = open_frames(np.broadcast_to(np.uint16(0), (200, 512, 512)))
    fitting = Fitting(Detection(source, None), "auto", {}, model="rigid", polish=False)
    sizes, needs = [], []
    for share in (1, 0.5, 0.01):
        setting = Setting("gpu", 1, 1, gpu_share=share)
        sizes.append(fitting.batch_size(setting))
        needs.append(sum(fitting.memory(source, setting, {}, sizes[-1], 0).gpu.values()))
    assert sizes[0] == 64 > sizes[1] > sizes[2] == 1
    assert needs[0] < 3 << 30
    assert needs[1] < 3 << 29
