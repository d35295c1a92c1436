import numpy as np
import pytest

from gpukernels.pose import HeightCamera, TrackSettings, make_rodent, simulate_video
from gpukernels.pose.clips import Clip, clip_bytes, fits_bytes
from gpukernels.pose.heading import DECIDING_BYTES_PER_FRAME, Outlines, Votes, decide
from gpukernels.pose.priors import Body, Priors
from gpukernels.pose.ranking import RANKING_PASS_BYTES, Ranker, ranking_bytes
from gpukernels.pose.settings import Freedom
from gpukernels.pose.tracker import Tracker, searching_bytes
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


def test_cold_starts_side_by_side():
    camera, n = HeightCamera((64, 64), 2.0), 100
    windows = np.repeat(simulate_video(RIG, camera, 1)[0], n, axis=0)
    places, ones = np.zeros((n, 2)), np.ones(n)
    clip = Clip(windows, places, places, 2 * ones, 30 * ones, ones, np.arange(n), ones)
    assert sum(column.nbytes for column in clip) == clip_bytes(n, 64)
    freedom = Freedom(RIG, SETTINGS)
    priors = Priors(freedom, Body(ones[:3], ones[:3], ones[:3] / 10, 1.0, 1.0), 2.0)
    spans = [slice(at, at + 1) for at in range(n)]
    (fits,) = Tracker(priors, camera, "cpu", 1).follow(clip, spans[:1])  # compiles
    assert 1 <= fits_bytes(1, RIG.pose_length) / sum(column.nbytes for column in fits) <= 1.1
    peak = host_peak(lambda: Tracker(priors, camera, "cpu", 1).follow(clip, spans))
    assert 1 <= searching_bytes(freedom, camera, n, "cpu", 1) / peak <= 3


def test_deciding_on_the_head():
    n, rng = 5000, np.random.default_rng(0)

    def choose():
        centre, time = rng.normal(0, 3, (n, 2)).cumsum(axis=0), np.arange(n) / 30
        outlines = Outlines(np.ones(n, bool), centre, rng.random(n), 1 + rng.random(n), time)
        decide(outlines, Votes(*rng.random((2, n))), 90, Body(*np.ones((3, 3)), 1.0, 1.0))

    assert 1 <= n * DECIDING_BYTES_PER_FRAME / host_peak(choose) <= 2
