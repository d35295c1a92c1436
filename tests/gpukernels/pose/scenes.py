"""Overhead recordings of an animal that is half an ellipsoid, so that its outline is known."""

import numpy as np

from gpukernels.pose import HeightCamera, PinholeCamera

CAMERA = HeightCamera((100, 120), 3.0)
ROW, COL = np.indices(CAMERA.shape)
#: Each pixel's place in mm, as x + iy.
PLACE = 3.0 * (COL - 59.5 + 1j * (49.5 - ROW))
HALF_AXES = 40.0, 17.0, 28.0
#: It tilts, and is no plane.
FLOOR = 700 + 0.1 * COL + 3 * np.sin(ROW / 14) * np.cos(COL / 17)
#: A round arena with sloping walls that end in missing pixels, and the room's floor beyond.
WALL = np.select(
    [abs(PLACE) < 145, abs(PLACE) < 155], [2.5 * (abs(PLACE) - 120).clip(0), np.nan], -270
)


def animal(centre, degrees=0.0, half_axes=HALF_AXES):
    along = (PLACE - centre) * np.exp(-1j * np.radians(degrees))
    inside = 1 - (along.real / half_axes[0]) ** 2 - (along.imag / half_axes[1]) ** 2
    return half_axes[2] * np.sqrt(inside.clip(0))


def walk(n_frames, radius=65, start=0, turn=200):
    """Centres on a circle, and the heights of an animal that follows it."""
    degrees = start + np.linspace(0, turn, n_frames)
    centres = radius * np.exp(1j * np.radians(degrees))
    return centres, np.array([animal(c, d + 90) for c, d in zip(centres, degrees, strict=True)])


def filmed(heights, scenery=WALL, noise=1.5, missing=0.03):
    """Raw depth, with 0 missing."""
    rng = np.random.default_rng(0)
    seen = np.where(heights > np.nan_to_num(scenery).clip(0), heights, scenery)
    depth = FLOOR - seen + rng.normal(0, noise, heights.shape)
    depth[np.isnan(heights) | (rng.random(depth.shape) < missing)] = 0
    return np.nan_to_num(depth).round().astype(np.uint16)


def pinhole(tilt_degrees, height=500.0):
    """A camera above the origin that is tilted about x, and its lens alone."""
    cos, sin = np.cos(np.radians(tilt_degrees)), np.sin(np.radians(tilt_degrees))
    pose = np.eye(4)
    pose[:3, :3] = (1, 0, 0), (0, -cos, -sin), (0, sin, -cos)
    pose[:3, 3] = -pose[:3, 2] * height
    lens = (90, 200), 200, 200, 99.5, 44.5
    return PinholeCamera(*lens, pose), PinholeCamera(*lens)


def ray_traced(camera, centres, half_axes=HALF_AXES):
    """Distances along the axis to an animal that faces along y, or else to the floor."""
    row, col = np.indices(camera.shape)
    to_world = np.linalg.inv(camera.world_to_camera)
    rays = np.stack([(col - camera.cx) / camera.fx, (row - camera.cy) / camera.fy, row * 0 + 1], -1)
    rays, eye = rays @ to_world[:3, :3].T, to_world[:3, 3]
    half_axes, frames = np.array(half_axes)[[1, 0, 2]], []
    for centre in centres:
        way, start = rays / half_axes, (eye - (centre.real, centre.imag, 0)) / half_axes
        a, b, c = (way**2).sum(-1), way @ start, start @ start - 1
        with np.errstate(invalid="ignore"):
            frames.append(np.fmin((-b - np.sqrt(b * b - a * c)) / a, -eye[2] / rays[..., 2]))
    return np.array(frames, np.float32)
