import numpy as np
import pytest
from gpukernels.pose.foreground import Finder

from gpukernels.pose import HeightCamera, TrackSettings, make_rodent, simulate_video
from gpukernels.pose.ranking import RANKING_PASS_BYTES, Ranker, ranking_bytes
from gpukernels.pose.settings import Freedom
from gpukernels.pose.tracker import Tracker, fits_bytes, searching_bytes
from tests.gpukernels.regions.peaks import emulated_gpu_peak, host_peak

RIG = make_rodent(rings=4, sides=4)
SETTINGS = TrackSettings(population=8, generations=2)


def rank(camera, frames, n_poses, top_k, device):
    """Equal poses are the worst, since all make the shortlist."""
    options = {"tau": 10, "sigma": 1, "cull": False, "pass_bytes": RANKING_PASS_BYTES[device]}
    ranker = Ranker(RIG, camera, frames, top_k=top_k, device=device, threads=1, **options)
    ranker.add(np.broadcast_to(np.float32(RIG.rest_pose()), (1, n_poses, RIG.pose_length)), 0)
    return ranker


@pytest.mark.parametrize(
    ("shape", "n_poses", "top_k"),
    [((200, 90, 90), 1, 1), ((200, 8, 8), 256, 1), ((200, 8, 8), 1, 200)],
    ids=["frames", "costs", "rankings"],
)
def test_the_ranker_on_the_cpu(shape, n_poses, top_k):
    camera, frames = HeightCamera(shape[1:], 9.0), np.zeros(shape, np.float32)
    ranker = rank(camera, frames[:1], 1, top_k, "cpu")  # compiles
    size = sum(array.nbytes for array in (*ranker.ranking, ranker.n_valid))
    assert size == ranking_bytes(top_k, RIG.pose_length)
    host, gpu = Ranker.memory_needed(RIG, camera, len(frames), (1, n_poses), top_k, "cpu", 1)
    peak = host_peak(lambda: rank(camera, frames, n_poses, top_k, "cpu"))
    assert 1 <= sum(host.values()) / peak <= 2
    assert not gpu


@pytest.mark.cuda
@pytest.mark.emulator
def test_the_ranker_on_the_gpu():
    camera, frames = HeightCamera((16, 16), 9.0), np.zeros((20, 16, 16), np.float32)
    _, gpu = Ranker.memory_needed(RIG, camera, len(frames), (1, 4), 1, "gpu", 1)
    peak = emulated_gpu_peak(lambda: rank(camera, frames, 4, 1, "gpu"))
    assert 1 <= sum(gpu.values()) / peak <= 4


def test_finding_a_blob_that_fills_the_frame():
    finder = Finder(Freedom(RIG, SETTINGS), HeightCamera((300, 300), 2.0), 1)
    frames = np.full((1, 300, 300), 30, np.float32)
    assert sum(column.nbytes for column in finder.cut(frames, 1)) == finder.clip_bytes(1)
    estimate = finder.finding_bytes() + finder.clip_bytes(1)
    assert 1 <= estimate / host_peak(lambda: finder.cut(frames, 1)) <= 2


def test_cold_starts_side_by_side():
    camera, n_clips = HeightCamera((64, 64), 2.0), 100
    finder = Finder(Freedom(RIG, SETTINGS), camera, 1)
    clip = finder.cut(simulate_video(RIG, camera, 1)[0], 1)
    (fits,) = Tracker(finder, "cpu", 1).follow([clip], [range(1)])  # compiles
    assert 1 <= fits_bytes(1, RIG.pose_length) / sum(column.nbytes for column in fits) <= 1.1
    peak = host_peak(
        lambda: Tracker(finder, "cpu", 1).follow([clip] * n_clips, [range(1)] * n_clips)
    )
    assert 1 <= searching_bytes(finder, n_clips, "cpu", 1) / peak <= 3
