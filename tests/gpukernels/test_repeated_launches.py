"""A kernel that is launched in a loop has only its changing arguments checked again."""

import weakref
from collections import Counter

import numpy as np
import pytest

from gpukernels import drainage, histogram, pose, sift, streamlines
from gpukernels.device.signature import Parameter
from gpukernels.device.transfers import to_device
from gpukernels.histogram.cuda import CudaCounter, LaunchShape
from tests.gpukernels.sift.scenes import motion, texture

pytestmark = pytest.mark.cuda

SCENE = texture((34, 40))


@pytest.fixture
def checked(monkeypatch):
    """How often an argument of each name has been checked."""
    counts, accept = Counter(), Parameter.accept

    def counting(parameter, *arguments):
        counts[parameter.name] += 1
        return accept(parameter, *arguments)

    monkeypatch.setattr(Parameter, "accept", counting)
    return counts


def test_a_longer_pose_search_checks_only_more_generations(checked, monkeypatch):
    # One launch shape, or the tuner's trials would be counted too.
    monkeypatch.setattr("gpukernels.pose.cuda._BLOCKS", (128,))
    monkeypatch.setattr("gpukernels.pose.cuda._TILE_PIXELS", (2048,))
    rig, camera = pose.make_rodent(), pose.HeightCamera((16, 18), 8.0)
    video = pose.render(rig, rig.rest_pose()[None], camera, device="gpu")

    def checks(generations):
        checked.clear()
        settings = pose.TrackSettings(population=4, generations=generations)
        pose.track(rig, video, camera, scale=1, settings=settings, device="gpu")
        return checked.copy()

    assert (checks(4) - checks(1)).keys() == {"generation"}


def test_advancing_lines_checks_only_whether_they_resume(checked, monkeypatch):
    monkeypatch.setattr("gpukernels.streamlines.cuda.TURNS_PER_LAUNCH", 4)
    field = streamlines.FlowField.from_dem(np.tile(-np.arange(20.0), (4, 1)))
    streamlines.trace(field, [[1, 1]], device="gpu")
    assert checked["resumes"] > 5
    assert checked["vectors"] == checked["turns"] == 1


def test_crossing_a_flat_checks_only_the_turn(checked):
    lake = np.pad(np.ones((1, 200)), ((1, 1), (1, 0)), constant_values=2)
    drainage.flat_distances(lake, device="gpu")
    assert checked["turn"] > 5
    assert checked["listed_in"] == 2


def test_a_step_of_the_polish_checks_only_its_number(checked):
    start = motion((32, 39), shift=(-1.3, -1.7))
    assert sift.polish(SCENE[:-2, :-1], SCENE[2:, 1:], start, device="gpu") is not None
    assert checked["done"] > 2
    assert (checked["row_sums"], checked["out"]) == (2, 2)


def test_a_later_batch_of_sift_checks_only_its_frames_and_mask(checked):
    with sift.SiftPlan(SCENE.shape, np.uint8, upsample=False, batch_size=2, device="gpu") as plan:
        first = plan.keypoints_batch([SCENE] * 3)
        checked.clear()
        again = plan.keypoints_batch([SCENE] * 3)
    assert checked == {"frames": 4, "mask": 2, "mask_kind": 2, "has_mask": 2}
    assert len(first[0])
    assert all(np.array_equal(points, first[0]) for points in (*first, *again))


def test_a_later_batch_of_frames_checks_only_itself(checked, monkeypatch):
    monkeypatch.setattr(CudaCounter, "_launch_shapes", lambda *_: [LaunchShape(False, 128)])
    frames = to_device(np.ones((2, 3, 5), np.uint16))
    with (
        histogram.PixelHistogram(3, 5, 4, 0, 4, device="gpu") as counter,
        histogram.Pedestal(3, 5, device="gpu") as pedestal,
    ):
        for _ in range(2):
            checked.clear()
            counter.fill_histogram(frames)
            pedestal.add(frames)
    assert checked == {"frames": 2, "n_frames": 2, "may_saturate": 1}


def test_batches_of_peaks_share_the_checks_of_their_buffers(checked):
    counts = np.zeros((5, 20), np.uint32)
    histogram.fit_peaks(counts, histogram.Axis(20, 0, 20), batch_size=2, device="gpu")
    assert (checked["counts"], checked["running"], checked["results"]) == (3, 2, 1)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("make", "use"),
    [
        (
            lambda: sift.SiftPlan(SCENE.shape, np.uint8, upsample=False, capacity=1, device="gpu"),
            lambda plan, image: plan.keypoints(image, mask=image),
        ),
        (
            lambda: histogram.PixelHistogram(*SCENE.shape, 4, 0, 256, device="gpu"),
            histogram.PixelHistogram.fill_histogram,
        ),
        (lambda: histogram.Pedestal(*SCENE.shape, device="gpu"), histogram.Pedestal.add),
    ],
    ids=["SiftPlan", "PixelHistogram", "Pedestal"],
)
def test_launches_hold_no_callers_array_and_no_memory_after_close(make, use):
    from gpu_emulator import memory

    before = memory.bytes_used[0]
    with make() as owner:
        image = to_device(SCENE)
        use(owner, image)
        allocation = weakref.ref(image.data.mem)
        del image
        assert allocation() is None
    assert memory.bytes_used[0] == before
