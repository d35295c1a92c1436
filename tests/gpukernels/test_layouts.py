"""No answer depends on how the arguments lie in memory.

Each case passes every array through `host` or, where CuPy input is taken, through `either`. The
families' own tests hold the answers for C order against independent ones.
"""

import numpy as np
import pytest

from gpukernels import drainage, histogram, paint, pose, regions, sift, streamlines
from gpukernels.device.arrays import load_cupy, to_host
from gpukernels.paint.closing import cut_at_necks, spread
from tests.gpukernels.sift.scenes import motion, texture

RANDOM = np.random.default_rng(0)
RIG_ARRAYS = [
    *("vertices", "faces", "parents", "rest_local", "inverse_bind", "joint_index", "joint_weight")
]
RODENT = pose.make_rodent()
POSES = RODENT.rest_pose() + RANDOM.uniform(0, 0.2, (2, 2, RODENT.pose_length))
LOOKING_DOWN = np.array([[1.0, 0, 0, 2], [0, -1, 0, 3], [0, 0, -1, 200], [0, 0, 0, 1]])
DEPTHS = RANDOM.integers(150, 220, (2, 9, 11)).astype(np.uint16)
FRAMES = RANDOM.integers(0, 40, (6, 3, 5)).astype(np.uint16)
MAPS = RANDOM.uniform(1, 2, (3, 3, 5))
SCENE = texture((34, 40)).astype(np.uint16) * 3
IMAGES = np.array([SCENE[:-2, :-1], SCENE[2:, 1:]])
USABLE = (RANDOM.random(IMAGES.shape[1:]) < 0.999).astype(np.int16)
DESCRIPTORS = RANDOM.integers(0, 256, (9, 128)).astype(np.uint8)
LINES = RANDOM.random((2, 10, 13)) < 0.4
PAINT = RANDOM.integers(0, 4, (3, 10, 13)).astype(np.int32)
DEM = RANDOM.random((7, 9)) + np.arange(9)
SEEDS = RANDOM.uniform(0, 6, (5, 2))


def rig_and_camera(host):
    rig = pose.Rig(*(host(getattr(RODENT, name)) for name in RIG_ARRAYS))
    lens = (20, 21, 5, 4)
    return rig, pose.PinholeCamera((9, 11), *lens, host(LOOKING_DOWN), host(DEPTHS[0] + 60.0))


def drawing(host, either, device):
    rig, camera = rig_and_camera(host)
    skeleton = pose.forward_kinematics(rig, either(POSES), device=device)
    given = pose.Skeleton(*(either(to_host(matrices)) for matrices in skeleton))
    vertices = to_host(pose.skin(rig, given, device=device))
    image = pose.rasterize(either(vertices[0]), either(RODENT.faces), camera, device=device)
    return *skeleton, vertices, image, pose.render(rig, either(POSES[0]), camera, device=device)


def scoring(host, either, device):
    rig, camera = rig_and_camera(host)
    options = {"mask": either(DEPTHS % 5), "device": device}
    scores = pose.score(rig, either(POSES), either(DEPTHS), camera, **options)
    fits = pose.likelihood(either(DEPTHS[::-1] + 0.5), either(DEPTHS), camera, **options)
    return *scores[:2], *fits[:2]


def tracking(host, either, device):
    rig, camera = rig_and_camera(host)[0], pose.HeightCamera((16, 18), 8.0)
    video = either(pose.render(RODENT, POSES[0, :1], camera, device="cpu"))
    settings = pose.TrackSettings(population=4, generations=1, max_misfit=1)
    scale = pose.fit_scale(rig, video, camera, settings=settings, device=device)
    return pose.track(rig, video, camera, scale=host(scale), settings=settings, device=device)


def counting(host, either, device):
    pedestal, gain, noise = map(either, MAPS)
    drift = histogram.Drift(either(10 * MAPS[0]), 10, noise)
    answers = []
    for corrections in (
        None,
        histogram.Corrections(pedestal, gain, either(FRAMES[0] // 35)),
        histogram.Corrections(gain=gain, drift=drift),
    ):
        options = {"corrections": corrections, "device": device}
        with histogram.PixelHistogram(3, 5, 4, 0, 30, **options) as counter:
            counter.fill_histogram(either(FRAMES))
            answers += [counter.values(), counter.overflow(), counter.saturated()]
    return answers


def dark_run(host, either, device):
    with histogram.Pedestal(3, 5, device=device) as pedestal:
        pedestal.add(either(FRAMES))
        return pedestal.mean(), pedestal.noise()


def peak_fit(host, either, device):
    axis = histogram.Axis(20, 0, 20)
    counts = histogram.peak_model(axis.centers(), 6 * MAPS[0, :2, :, None], 2, 100).astype("u4")
    return histogram.fit_peaks(either(counts), axis, (2, 18), batch_size=4, device=device)


def scurve_fit(host, either, device):
    values = np.arange(20.0)
    means = histogram.scurve_model(values[:, None, None], 8 + 2 * MAPS[0, :2], 1.5, 100).astype(
        "u4"
    )
    n_frames = either(1 + means % 2)
    return histogram.fit_scurves(either(means), host(values), n_frames, batch_size=4, device=device)


def labelling(host, either, device):
    indices = (regions.label(either(masks), device=device) for masks in (LINES, PAINT))
    return [part for stack in indices for part in (stack[1].labels, stack[1].boxes)]


def shift_search(host, either, device):
    boxes = either(np.array([[0, 1, 5, 6], [4, 2, 12, 9]]))
    return regions.find_shifts(either(LINES[0]), either(PAINT[0]), boxes, reach=2, device=device)


def sampling(host, either, device):
    guide = regions.Guide(*map(either, PAINT))
    runs, shifts = np.array([[1, 0, 9], [2, 3, 12]]), np.int32([[1, 2], [3, -1]])
    requests = [regions.Request(either(runs), by_label=by_label) for by_label in (False, True)]
    return regions.sample(guide, requests, shifts=either(shifts), device=device)


def closing_gaps(host, either, device):
    with regions.Session(device) as session:
        kinds = host((PAINT[0] == 0).astype(np.uint8))
        sheet = paint.Sheet(host(paint.find_territories(kinds, 1, session)), kinds, session)
        pieces = cut_at_necks(host(sheet.territories + 1), [1], session)
        grown = spread(host(PAINT[1]), host(LINES[0]), session)
        return sheet.strips.territories, kinds, sheet.graph.boxes, sheet.points, *pieces, grown


def detecting(host, either, device):
    with sift.SiftPlan(IMAGES.shape[1:], IMAGES.dtype, upsample=False, device=device) as plan:
        found = plan.keypoints_batch(either(IMAGES), either(USABLE))
    return [points[field] for points in found for field in ("x", "y", "desc")]


def matching(host, either, device):
    return sift.match(either(DESCRIPTORS[::-2]), either(DESCRIPTORS), mutual=True, device=device)


def warping(host, either, device):
    matrices = np.array([motion((32, 39), degrees, (1, 2)) for degrees in (3, -8)])
    colour = either(np.stack([*IMAGES, IMAGES[0]], axis=-1))
    return (
        sift.warp_batch(either(IMAGES), either(matrices), device=device),
        sift.warp(colour, either(matrices[0]), device=device),
    )


def polishing(host, either, device):
    start = either(motion((32, 39), shift=(-1.1, -1.9)))
    return sift.polish(*map(either, IMAGES), start, mask=either(USABLE), device=device)


def tracing(host, either, device):
    inside = host((DEM < 8.8).astype(np.int16))
    fields = (
        streamlines.FlowField.from_dem(host(DEM), mask=inside),
        streamlines.FlowField.from_vectors(host(np.stack([DEM, -DEM / 3], -1)), mask=inside),
    )
    options = {"max_length": 9, "stop_mask": host(DEM < 0.5), "n_paths": 2, "device": device}
    traced = (streamlines.trace(field, either(SEEDS), **options) for field in fields)
    return [part for lines in traced for part in (*lines.columns(), lines.sca)]


def draining(host, either, device):
    sides = host(1 + DEM[:, :2])
    found = drainage.drain(
        either(DEM % 3), sides, outlets=either(SEEDS), channel_area=9, device=device
    )
    return found.elevation, found.area, found.sca, found.basin, found.distance_to_outlet


CASES = [
    *(
        drawing,
        scoring,
        tracking,
        counting,
        dark_run,
        peak_fit,
        scurve_fit,
        labelling,
        shift_search,
    ),
    *(sampling, closing_gaps, detecting, matching, warping, polishing, tracing, draining),
]


def in_c_order(array):
    return np.array(array, order="C")


def in_fortran_order(array):
    return np.array(array, order="F")


def transposed_with_gaps(array):
    """A view that is in neither order."""
    return np.repeat(np.swapaxes(array, 0, -1), 2, axis=0)[::2].swapaxes(0, -1)


def big_endian(array):
    return array.astype(array.dtype.newbyteorder(">"))


def on_the_gpu_in_fortran_order(array):
    return load_cupy().asarray(in_fortran_order(array))


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert to_host(theirs).size
        np.testing.assert_array_equal(to_host(ours), to_host(theirs), strict=True)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("case", CASES)
def test_every_layout_gives_the_same_bits(case, backend):
    expected = case(in_c_order, in_c_order, backend)
    for layout in (in_fortran_order, transposed_with_gaps, big_endian):
        assert_same(case(layout, layout, backend), expected)
    if backend == "gpu":
        assert_same(case(in_fortran_order, on_the_gpu_in_fortran_order, backend), expected)
