"""How well poses or images explain depth frames."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import whole_number
from gpukernels.device import Device
from gpukernels.device.arrays import Array
from gpukernels.pose.cameras import Camera, magnitude, view_of
from gpukernels.pose.engines import (
    PASS_BYTES,
    Engine,
    deliver,
    new_result,
    numbers,
    open_engine,
    spans,
)
from gpukernels.pose.records import Observed, error_cap
from gpukernels.pose.rendering import checked_poses
from gpukernels.pose.rig import Rig, model_of

# The frame as given, as float32, its mask and the temporaries of finding what is missing.
_BYTES_PER_OBSERVED_PIXEL = 16


class Score(NamedTuple):
    """Costs, with a frame axis if the frames had one, then a pose axis if the poses had one.

    Attributes
    ----------
    cost
        Float64: the sum over valid pixels of ``min(|rendered - observed|, tau)``. Infinite for
        an invalid pose.
    n_valid
        The valid pixels of each frame.
    sigma
        As given to `score`.
    """

    cost: Array
    n_valid: Array
    sigma: float

    @property
    def log_likelihood(self) -> Array:
        """``-cost / sigma``."""
        return -self.cost / self.sigma

    @property
    def n_invalid(self) -> Array:
        """The invalid poses of each frame."""
        return (self.cost == np.inf).sum(axis=tuple(range(self.n_valid.ndim, self.cost.ndim)))


def score(
    rig: Rig,
    poses: ArrayLike,
    frames: ArrayLike,
    camera: Camera,
    *,
    tau: float = 10.0,
    sigma: float = 1.0,
    mask: ArrayLike | None = None,
    unit: float = 1.0,
    cull: bool = False,
    device: Device = "auto",
    threads: int | None = None,
    pass_bytes: int = PASS_BYTES,
) -> Score:
    """Score poses against depth frames, without writing an image.

    The result is that of `likelihood` on `render`. Each pixel's error is rounded to 2^-20, so
    no bit depends on how poses or frames are batched. CuPy inputs give CuPy results.

    Parameters
    ----------
    rig, camera
        The model, and what sees it.
    poses
        (P,) or (n, P) for all frames, which are then drawn once; or (frames, n, P).
    frames
        (rows, cols) or (frames, rows, cols), of any real dtype. NaN and infinity are missing,
        and so is 0 for a `PinholeCamera`. Missing pixels add nothing; the background counts.
    tau
        The most that one pixel can cost. Infinity gives the plain L1 distance.
    sigma
        The cost that lowers the log-likelihood by 1.
    mask
        True where a pixel is valid: one image, or one for each frame.
    unit
        The length of one unit of `frames`: 0.1 for tenths of a millimetre.
    cull
        As for `rasterize`.
    device, threads
        As for `forward_kinematics`.
    pass_bytes
        Larger inputs are scored in several passes of about this much working memory.

    Returns
    -------
    Score
        The cost of each pose in each frame.

    Examples
    --------
    >>> from gpukernels.pose import HeightCamera, make_rodent, render
    >>> rig, camera = make_rodent(), HeightCamera((64, 64), pixel_size=2.0)
    >>> poses = np.tile(rig.rest_pose(), (3, 1))
    >>> poses[:, 0] = -2, 0, 5
    >>> result = score(rig, poses, render(rig, poses[1], camera), camera)
    >>> result.cost.argsort().tolist(), float(result.cost[1]), int(result.n_valid)
    ([1, 0, 2], 0.0, 4096)
    """
    model, given = model_of(rig), checked_poses(rig, poses)
    view = view_of(camera, cull)
    task = _Task("poses", given, 1, frames, camera, tau, sigma, mask, unit)
    engine = open_engine(device, model, view, threads, *task.inputs)
    pose_bytes = 8 * rig.pose_length + 96 * rig.n_joints
    return task.run(engine, engine.score, pose_bytes, whole_number("pass_bytes", pass_bytes, 1))


def likelihood(
    images: ArrayLike,
    frames: ArrayLike,
    camera: Camera,
    *,
    tau: float = 10.0,
    sigma: float = 1.0,
    mask: ArrayLike | None = None,
    unit: float = 1.0,
    device: Device = "auto",
) -> Score:
    """Compare rendered images with depth frames.

    `images` is (rows, cols), (n, rows, cols) or (frames, n, rows, cols). One that holds a NaN
    costs infinity. The rest is as for `score`.
    """
    view, given = view_of(camera), numbers("images", images)
    if given.shape[-2:] != camera.shape:
        raise ValueError(f"images has shape {given.shape}, but the camera's are {camera.shape}.")
    task = _Task("images", given, 2, frames, camera, tau, sigma, mask, unit)
    engine = open_engine(device, None, view, 1, *task.inputs)
    return task.run(engine, engine.compare, 12 * prod(camera.shape), PASS_BYTES)


class _Task:
    """Checked candidates, which are poses or images, and the frames to compare them with."""

    def __init__(
        self,
        name: str,
        candidates: Array,
        item_ndim: int,
        frames: ArrayLike,
        camera: Camera,
        tau: float,
        sigma: float,
        mask: ArrayLike | None,
        unit: float,
    ) -> None:
        self._tau = error_cap(tau, camera.shape)
        self._sigma, self._unit = magnitude("sigma", sigma), magnitude("unit", unit)
        given = numbers("frames", frames)
        if given.ndim > 3 or given.shape[-2:] != camera.shape:
            raise ValueError(
                f"frames has shape {given.shape}, but must be one image of the camera's "
                f"{camera.shape} or a stack of them."
            )
        self._frames = given if given.ndim == 3 else given[None]
        self._mask = None if mask is None else numbers("mask", mask, missing="0")
        if self._mask is not None and self._mask.shape not in (camera.shape, given.shape):
            raise ValueError(f"mask must have the shape of the frames, not {self._mask.shape}.")

        leading = candidates.shape[:-item_ndim]
        self._shared = len(leading) < 2
        if not self._shared and leading[:-1] != given.shape[:-2]:
            raise ValueError(
                f"{name} has shape {candidates.shape} and frames {given.shape}; give one list of "
                f"{name} for all frames, or one for each."
            )
        self._candidates = candidates[(None,) * (2 - len(leading))]
        self._frame_axis, self._candidate_axis = given.shape[:-2], leading[-1:]
        self.inputs = self._candidates, self._frames, self._mask

    def run(
        self,
        engine: Engine,
        costs: Callable[[Array, Observed], Array],
        candidate_bytes: int,
        budget: int,
    ) -> Score:
        n_frames, n = len(self._frames), self._candidates.shape[1]
        cost = new_result((n_frames, n), np.float64, *self.inputs)
        n_valid = new_result((n_frames,), np.int64, *self.inputs)
        frame_bytes = _BYTES_PER_OBSERVED_PIXEL * prod(self._frames.shape[1:])
        if not self._shared:
            frame_bytes += n * (candidate_bytes + 8)
        for frames in spans(n_frames, frame_bytes, budget // 2):
            observed = self._observe(engine, frames)
            deliver(n_valid[frames], observed.n_valid)
            groups = self._candidates if self._shared else self._candidates[frames]
            column_bytes = len(groups) * candidate_bytes + 8 * len(observed.depth)
            for some in spans(n, column_bytes, budget // 2):
                deliver(cost[frames, some], costs(engine.floats(groups[:, some]), observed))
        shape = (*self._frame_axis, *self._candidate_axis)
        return Score(cost.reshape(shape), n_valid.reshape(self._frame_axis), self._sigma)

    def _observe(self, engine: Engine, frames: slice) -> Observed:
        mask = self._mask
        if mask is not None:
            mask = mask[None] if mask.ndim == 2 else mask[frames]
        return engine.observe(self._frames[frames], mask, self._unit, self._tau)
