"""What is expected of one animal: where a search starts, how far it looks and what it prefers."""

from typing import NamedTuple

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.pose.anatomy import Anatomy
from gpukernels.pose.clips import Clip, on_floor, wrapped
from gpukernels.pose.records import Strategy
from gpukernels.pose.rig import FIRST_JOINT, SCALE, YAW
from gpukernels.pose.settings import Freedom

#: The area of a mouse's outline in mm². Lengths that suit a mouse grow with the root of this.
MOUSE_AREA = 2100.0
#: The angles that `Anatomy.with_tips` adds to a pose.
TIP_ENTRIES = 6
_MOUSE_TAU = 10.0
# Standard deviations about the usual pose: mm for a mouse, and degrees.
_LIFT_SD, _PITCH_SD, _ROLL_SD, _SIDE_BEND_SD, _UP_BEND_SD = 8.0, 25.0, 15.0, 10.0, 14.0
_LEAST_MARGIN = 0.05  # of the clearance
_INEXACT = 0.2  # the mismatch from which the ends too keep above the floor
_YAW_SD = 15.0  # about the outline's axis
# How much a real animal's length, width and height vary, as shares of their averages. In a frame
# they change by the second share of that, and never by less than the third.
_SPREAD, _SHAPE_STEP, _LEAST_SHAPE_STEP = np.array([0.2, 0.1, 0.2]), 0.2, 0.04
# As shares of the cost of the whole animal: the price of a squared deviation from the usual pose,
# of a squared step from the expected one (with its least), and of a mouse's mm below the clearance.
_USUAL_PRICE, _CHANGE_PRICE, _LEAST_CHANGE_PRICE, _FLOOR_PRICE = 0.004, 0.0006, 0.00012, 0.01
# A rig that fits well keeps its pitch, and any scale that has varied by less than `_STEADY`, until
# leaving them gains this share. Small changes of these hardly show, and would follow the noise.
_LEAVING_PRICE, _STEADY, _NEAR_SCALE, _NEAR_DEGREES = 0.008, 0.08, 0.012, 2.0
# A first sample is within about so many steps, and moves a mouse's skin by about so many mm.
_REACH, _SKIN_MOVE = 1.5, 0.7
# An outline that is so many times as high as the body may rear, or does: by at most this sine.
_RISING, _REARED, _STEEPEST_GUESS = 1.1, 1.3, 0.9
# Over a search the covariance is renewed about this often: faster, and it shrinks before the mean
# has arrived. Sixteen samples can do that for so many dimensions, and less for more.
_RENEWALS, _BLEND_RANGE, _BLEND_DIMENSIONS = 12, (0.2, 0.5), 15


class Body(NamedTuple):
    """One animal's build, as `calibrate` finds it.

    Attributes
    ----------
    scale
        (3,): from the rig's units to mm, as given or fitted.
    shape, spread
        (3,): the animal's average scale along each axis, and its standard deviation.
    size
        1 for a mouse, and about 2.5 for a rat.
    mismatch
        From near 0 if the rig differs from the animal by noise alone, to 1 for a real animal.
        The priors count that much.
    """

    scale: HostArray
    shape: HostArray
    spread: HostArray
    size: float
    mismatch: float


class Priors:
    """A `Body` and a rig's `Freedom`, as arrays over the D dimensions of a search.

    Attributes
    ----------
    base
        The usual pose, standing on the floor.
    pitch
        The entry of the pose that raises the head.
    """

    def __init__(self, freedom: Freedom, body: Body, pixel_size: float) -> None:
        self.freedom, self.body, self.free = freedom, body, np.array(freedom.free, np.int32)
        self.base = base = freedom.base.copy()
        self._is_free = np.isin(np.arange(len(base)), self.free)
        base[SCALE] = np.where(self._is_free[SCALE], body.shape, body.scale)
        self.anatomy = anatomy = Anatomy(freedom.rig, base)
        if self._is_free[2]:
            base[2] = -anatomy.bottom
        self.pitch = freedom.pitch
        self.tau = freedom.settings.tau or _MOUSE_TAU * max(1.0, body.size)
        # What leaving the whole animal unexplained would cost.
        self._stake = anatomy.area / pixel_size**2 * min(self.tau, anatomy.top - anatomy.bottom)

        motions = anatomy.motions(self.free)
        spread = base[SCALE] * (_SPREAD[[1, 0, 2]] if anatomy.lengthwise else _SPREAD)
        changing = np.maximum(
            body.spread, spread * max(body.mismatch, _LEAST_SHAPE_STEP / _SHAPE_STEP)
        )
        self.step = freedom.steps(body.size, _SHAPE_STEP * changing)[self.free]
        sd = np.full(len(base), np.inf)
        sd[2], sd[SCALE] = _LIFT_SD * body.size, np.maximum(spread, body.spread)
        sd[3:YAW], sd[self.pitch], sd[YAW] = _ROLL_SD, _PITCH_SD, _YAW_SD
        lifts = 2 * np.square(motions[..., 2]).sum(axis=1) > np.square(motions).sum(axis=(1, 2))
        bend_sd = np.where(lifts, _UP_BEND_SD, _SIDE_BEND_SD)
        sd = np.where(self.free < FIRST_JOINT, sd[self.free], bend_sd)
        self._to_usual = self._stake * body.mismatch * _USUAL_PRICE / sd**2
        change = self._stake * max(body.mismatch * _CHANGE_PRICE, _LEAST_CHANGE_PRICE)
        self._to_expected = np.where(self.free > YAW, change / self.step**2, 0)
        # Samples are drawn further along the changes that hardly show, such as a bend that the
        # next joint takes back. A search would spend its first generations learning those.
        shows = anatomy.visibility(motions) / (_SKIN_MOVE * body.size) ** 2
        # A body that pitches about its rump also rises.
        rise = np.radians(self.step[self.free == self.pitch].sum()) * anatomy.length / 2
        reach = _REACH * np.where(self.free == 2, np.hypot(self.step, rise), self.step)
        self._covariance = np.linalg.inv(shows + np.diag(reach**-2.0))

    def strategy(self, generations: int) -> Strategy:
        """A search of so many generations, for the rig `Anatomy.with_tips`."""
        population, n = int(self.freedom.settings.population), len(self.free)
        driver = np.full(len(self.base) + TIP_ENTRIES, -1, np.int32)
        driver[self.free] = np.arange(n)
        weights = np.log(population // 4 + 0.5) - np.log(np.arange(population // 4) + 1)
        blend = float(np.clip(_RENEWALS / generations, *_BLEND_RANGE))
        blend *= min(1, _BLEND_DIMENSIONS / n * population / 64)
        near = np.ones(len(self.base))
        near[SCALE], near[self.pitch] = _NEAR_SCALE * self.base[SCALE], _NEAR_DEGREES
        # An exact rig needs hardly any margin, and its poses may come near to the floor.
        clearance = self.anatomy.clearance * max(self.body.mismatch, _LEAST_MARGIN)
        # Else a rig that is longer than the animal hides its nose there.
        clearance[-2:] -= self.anatomy.length / 2 * max(0, 1 - self.body.mismatch / _INEXACT)
        return Strategy(
            *(driver, self.free, self.step, weights / weights.sum(), blend),
            *(population, int(generations), self.base[self.free]),
            *(near[self.free], clearance),
            _FLOOR_PRICE * self._stake / self.body.size,
        )

    def placed(self, clip: Clip) -> HostArray:
        """Poses that lay the usual body on each outline, reared if that stands high."""
        anatomy, poses = self.anatomy, np.tile(self.base, (len(clip.heading), 1))
        height = anatomy.top - anatomy.bottom
        rise = np.where(clip.height > _REARED * height, clip.height - height, 0)
        sine = np.minimum(rise / (anatomy.length - height / 2), _STEEPEST_GUESS)
        sine = sine * self._is_free[self.pitch]
        ahead = np.exp(1j * np.radians(anatomy.forward))
        nose_up = (-ahead.real, ahead.imag)[anatomy.lengthwise]
        turn = -self.off_axis(poses, clip) * self._is_free[YAW]
        centre = anatomy.centre - ahead * sine * (anatomy.top + anatomy.bottom) / 2
        at = on_floor(clip.centre) - centre * np.exp(1j * np.radians(turn))
        poses[:, 0], poses[:, 1], poses[:, YAW] = (
            at.real,
            at.imag,
            self._near_limits(poses[:, YAW] + turn),
        )
        poses[:, self.pitch] += np.sign(nose_up) * np.degrees(np.arcsin(sine))
        poses[:, 2] = self._lift(poses)
        return self.allowed(poses)

    def carried(self, poses: HostArray, before: Clip, now: Clip) -> HostArray:
        """`poses`, moved, turned and raised as their outlines have been."""
        sureness = np.clip(2 * (np.minimum(before.elongation, now.elongation) - 1.2), 0, 1)
        turn = sureness * wrapped(now.heading - before.heading, 180) * self._is_free[YAW]
        arm = on_floor(poses) - on_floor(before.centre)
        at = on_floor(now.centre) + arm * np.exp(1j * np.radians(turn))
        poses, raised = poses.copy(), [2, self.pitch]
        poses[:, raised] += (self.placed(now) - self.placed(before))[:, raised]
        poses[:, 0], poses[:, 1] = at.real, at.imag
        poses[:, YAW] = self._near_limits(poses[:, YAW] + turn)
        return self.allowed(poses)

    def springs(
        self, now: Clip, start: HostArray, expected: HostArray, elapsed: HostArray
    ) -> tuple[HostArray, HostArray]:
        """The likeliest value and the stiffness of each dimension. The poses `expected` follow
        from those of `elapsed` usual frames ago, and are NaN where there is no past."""
        usual = np.tile(self.base, (len(start), 1))
        usual[:, 2], usual[:, YAW] = self._lift(start), start[:, YAW] - self.off_axis(start, now)
        has_axis = np.clip(now.elongation - 1, 0, 1)[:, None]
        to_usual = self._to_usual * np.where(self.free == YAW, has_axis, 1)
        expected = expected[:, self.free]
        to_expected = np.where(np.isnan(expected), 0, self._to_expected / elapsed[:, None])
        stiffness = to_usual + to_expected
        pull = to_usual * usual[:, self.free] + to_expected * np.nan_to_num(expected)
        return pull / np.where(stiffness > 0, stiffness, 1), stiffness

    def leaving(self, now: Clip) -> HostArray:
        """The price of leaving each dimension's usual value. A raised outline frees the pitch."""
        shares = np.zeros((len(now.height), len(self.base)))
        shares[:, SCALE] = self.body.spread < _STEADY * self.base[SCALE]
        raised = now.height / (self.anatomy.top - self.anatomy.bottom)
        shares[:, self.pitch] = np.interp(raised, (_RISING, _REARED), (1, 0))
        return shares[:, self.free] * _LEAVING_PRICE * self._stake * (1 - self.body.mismatch)

    def off_axis(self, poses: HostArray, now: Clip) -> HostArray:
        """Degrees from each outline's heading to where its pose's root points."""
        return wrapped(poses[:, YAW] - self.base[YAW] + self.anatomy.forward - now.heading)

    def covariances(self, start: HostArray, boldness: HostArray) -> HostArray:
        """(n, D, D) for the first generation about each pose."""
        matrices = self._covariance * np.square(boldness)[:, None, None]
        if self._is_free[:2].all():
            turn = np.radians(start[:, YAW, None] - self.base[YAW])
            cosine, sine = np.cos(turn), np.sin(turn)
            for view in matrices, matrices.swapaxes(1, 2):
                x, y = view[:, 0].copy(), view[:, 1].copy()
                view[:, 0], view[:, 1] = cosine * x - sine * y, sine * x + cosine * y
        return np.asarray(matrices)

    def _lift(self, poses: HostArray) -> HostArray:
        """The tz at which a pitched body still rests on one end."""
        sine = np.abs(np.sin(np.radians(poses[:, self.pitch] - self.base[self.pitch])))
        return np.asarray(self.base[2] + sine**2 * self.anatomy.length / 2)

    def _near_limits(self, yaw: HostArray) -> HostArray:
        """The same direction, in the turn that the limits allow."""
        low, high = self.freedom.limits[YAW]
        middle = (low + high) / 2 if high - low < 360 else np.clip(0, low + 180, high - 180)
        return np.asarray(middle + wrapped(yaw - middle))

    def allowed(self, poses: HostArray) -> HostArray:
        """`poses` within their limits, and with their fixed values."""
        return np.where(self._is_free, np.clip(poses, *self.freedom.limits.T), self.base)
