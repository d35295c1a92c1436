"""How lines are traced."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from gpukernels._checks import positive_number, real_number, require_choice, whole_number
from gpukernels.device.arrays import HostArray
from gpukernels.streamlines.layout import ONE, STEP_COST, Rules
from gpukernels.streamlines.lines import largest_sides, length_unit

Direction = Literal["down", "up"]

_SHORTEST_STEP = 0.001
# A line must have left its cell before it can be found lower, whatever the step.
_PIXELS_BETWEEN_CHECKS = 3
# The squared sum of two unit vectors that are 90 and 120 degrees apart.
_SHARP_TURN, _STALL = 2, 1
_NO_LIMIT = 2**62
_MOST_JITTER = 1000


@dataclass(frozen=True)
class TraceSettings:
    """The arguments of `trace` that decide where a line goes. Creating one checks them.

    With `thin`, a random half of the lines go on at `max_length` and count double, and so again at
    each doubling of it. The sums then estimate those of uncut lines; the lengths mean nothing.
    """

    direction: Direction = "down"
    max_length: float | None = None
    step: float = 0.5
    jitter: float = 0.0
    rng_seed: int = 1
    thin: bool = False

    def __post_init__(self) -> None:
        require_choice("direction", self.direction, get_args(Direction))
        if self.max_length is not None:
            positive_number("max_length", self.max_length)
        real_number("step", self.step, _SHORTEST_STEP, 0.5)
        real_number("jitter", self.jitter, 0, _MOST_JITTER)
        whole_number("rng_seed", self.rng_seed, 0)

    def rules(self, row_sides: HostArray, has_heights: bool) -> Rules:
        """The settings in the kernels' units."""
        pixel_size = largest_sides(row_sides)
        if not has_heights:
            self._require_an_end(float(row_sides.min()), length_unit(pixel_size))
        limit = math.inf if self.max_length is None else self.max_length / length_unit(pixel_size)
        steps_between_checks = math.ceil(_PIXELS_BETWEEN_CHECKS / self.step)
        return Rules(
            step=np.float32(self.step * ONE),
            sign=np.int32(1 if self.direction == "down" else -1),
            check_interval=np.int32(steps_between_checks * STEP_COST if has_heights else -1),
            least_sum=np.float32(_SHARP_TURN if has_heights else _STALL),
            weight_scale=np.float32(ONE * max(pixel_size) / min(pixel_size)),
            max_length=np.int64(max(1, min(limit, _NO_LIMIT))),
            thins=np.bool_(self.thin),
            jitter=np.float32(self.jitter),
            random_key=np.random.SeedSequence(int(self.rng_seed)).generate_state(1, np.uint64)[0],
        )

    def _require_an_end(self, shortest_side: float, unit: float) -> None:
        if self.max_length is None:
            raise ValueError("Lines on a field of vectors may circle for ever; give max_length.")
        shortest_move = self.step / 2 * shortest_side
        if shortest_move < 2 * unit or self.max_length > shortest_move * 2**31:
            raise ValueError(
                f"Lines of max_length {self.max_length:g} could take more steps of {self.step:g} "
                "than can be counted; give a smaller max_length or a larger step."
            )
