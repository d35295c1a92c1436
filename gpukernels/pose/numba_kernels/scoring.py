"""Costs, and the loops that take batches of poses through the stages."""

from typing import NamedTuple

import numpy as np
from numpy import float32, float64

from gpukernels._jit import lean_inline, lean_kernel
from gpukernels._simd import (
    WIDTH,
    Lanes,
    absolute,
    aligned_zeros,
    convert,
    load,
    minimum,
    round_to_even,
    select,
    spread,
    store,
    total,
)
from gpukernels.device.arrays import HostArray
from gpukernels.pose.cameras import View
from gpukernels.pose.numba_kernels.posing import pose_joints, skin_vertices
from gpukernels.pose.numba_kernels.raster import VALID, Canvas, collect_runs, draw
from gpukernels.pose.records import TICKS_PER_UNIT, Observed
from gpukernels.pose.rig import FIRST_JOINT, Model


class Bones(NamedTuple):
    """One thread's scratch for `pose_joints`."""

    pose: HostArray
    world: HostArray
    skin: HostArray


def new_bones(n_joints: int) -> Bones:
    """Scratch for a rig."""
    shapes = (FIRST_JOINT + 3 * n_joints,), (n_joints, 12), (n_joints, 12)
    return Bones(*(aligned_zeros((*shape, WIDTH), float32) for shape in shapes))


@lean_kernel
def score_poses(
    model: Model,
    view: View,
    cols: int,
    poses: HostArray,
    observed: Observed,
    frames: tuple[int, int],
    cost: HostArray,
    column: int,
    bones: Bones,
    canvas: Canvas,
) -> None:
    """Score `poses` against a range of frames, into the rows of `cost` from `column` on."""
    depth, tau, background = observed.depth, observed.tau, view.background
    run_at, run_depth = canvas.run_at, canvas.run_depth
    for first in range(0, len(poses), WIDTH):
        pose_joints(model, poses, first, bones.pose, bones.world, bones.skin)
        skin_vertices(model, bones.skin, canvas.points)
        draw(model.faces, view, cols, canvas)
        for lane in range(WIDTH):
            n_runs = collect_runs(view, canvas, lane)  # also clears the spare lanes
            if first + lane >= len(poses):
                continue
            for frame in range(*frames):
                change = spread(0.0)
                for run in range(n_runs):
                    seen = load(depth, (frame, run_at[run]))
                    behind = load(background, (0, run_at[run]))
                    change += _ticks(load(run_depth, run), seen, tau) - _ticks(behind, seen, tau)
                ticks = observed.empty_ticks[frame] + total(change)
                cost[frame - frames[0], column + first + lane] = (
                    ticks / TICKS_PER_UNIT if canvas.box[VALID, lane] else np.inf
                )


@lean_kernel
def sum_errors(images: HostArray, depth: HostArray, tau: float32, ticks: HostArray) -> None:
    """Fill `ticks` (frames, images) by comparing padded (n, pixels) images with frames."""
    for frame in range(len(depth)):
        for image in range(len(images)):
            summed = spread(0.0)
            for at in range(0, depth.shape[1], WIDTH):
                seen = load(depth, (frame, at))
                summed += select(seen == seen, _ticks(load(images, (image, at)), seen, tau), 0)
            ticks[frame, image] = total(summed)


@lean_kernel
def count_overlap(images: HostArray, depth: HostArray, above: float32, counts: HostArray) -> None:
    """Fill `counts` (n, 3) as `Overlap`, from padded (n, pixels) images and their frames."""
    for frame in range(len(depth)):
        both = either = 0
        top = float32(0)
        for at in range(depth.shape[1]):
            drawn, seen = images[frame, at], depth[frame, at]
            both += (drawn > above) & (seen > above)
            either += ((drawn > above) & (seen == seen)) | (seen > above)
            top = drawn if drawn > top else top
        counts[frame, 0], counts[frame, 1], counts[frame, 2] = both, either, top


@lean_kernel
def copy_images(view: View, canvas: Canvas, images: HostArray) -> None:
    """Move the canvas's drawings into up to eight padded (n, pixels) `images`."""
    for lane in range(WIDTH):
        n_runs = collect_runs(view, canvas, lane)
        if lane < len(images):
            for at in range(0, images.shape[1], WIDTH):
                behind = load(view.background, (0, at))
                store(images, (lane, at), behind if canvas.box[VALID, lane] else behind * np.nan)
            for run in range(n_runs):
                store(images, (lane, canvas.run_at[run]), load(canvas.run_depth, run))


@lean_inline
def _ticks(drawn: Lanes, seen: Lanes, tau: float32) -> Lanes:
    """A missing pixel counts as `tau`, which cancels between a pose and the empty scene."""
    return convert(round_to_even(minimum(absolute(drawn - seen), tau) * TICKS_PER_UNIT), float64)
