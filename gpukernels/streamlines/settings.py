"""How lines are traced."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from gpukernels._checks import positive_number, real_number, require_choice, whole_number
from gpukernels.streamlines.layout import ONE, Rules
from gpukernels.streamlines.lines import length_unit

Direction = Literal["down", "up"]

_SHORTEST_STEP = 0.001
# A line must have left its cell before it can be found lower, whatever the step.
_PIXELS_BETWEEN_CHECKS = 4
_NO_LIMIT = 2**62
_MOST_JITTER = 1000


@dataclass(frozen=True)
class TraceSettings:
    """The arguments of `trace` that decide where a line goes. Creating one checks them."""

    direction: Direction = "down"
    max_length: float | None = None
    step: float = 0.5
    jitter: float = 0.0
    rng_seed: int = 1

    def __post_init__(self) -> None:
        require_choice("direction", self.direction, get_args(Direction))
        if self.max_length is not None:
            positive_number("max_length", self.max_length)
        real_number("step", self.step, _SHORTEST_STEP, 0.5)
        real_number("jitter", self.jitter, 0, _MOST_JITTER)
        whole_number("rng_seed", self.rng_seed, 0)

    def rules(self, pixel_size: tuple[float, float], has_heights: bool) -> Rules:
        """The settings in the kernels' units."""
        if not has_heights:
            self._require_an_end(pixel_size)
        limit = math.inf if self.max_length is None else self.max_length / length_unit(pixel_size)
        return Rules(
            step=np.float32(self.step * ONE),
            sign=np.int32(1 if self.direction == "down" else -1),
            check_interval=np.int32(
                math.ceil(_PIXELS_BETWEEN_CHECKS / self.step) if has_heights else -1
            ),
            x_scale=np.float32(pixel_size[0] / max(pixel_size)),
            y_scale=np.float32(pixel_size[1] / max(pixel_size)),
            max_length=np.int64(max(1, min(limit, _NO_LIMIT))),
            jitter=np.float32(self.jitter),
            random_key=np.random.SeedSequence(int(self.rng_seed)).generate_state(1, np.uint64)[0],
        )

    def _require_an_end(self, pixel_size: tuple[float, float]) -> None:
        if self.max_length is None:
            raise ValueError("Lines on a field of vectors may circle for ever; give max_length.")
        shortest_move = self.step / 2 * min(pixel_size)
        if shortest_move < 2 * length_unit(pixel_size) or self.max_length > shortest_move * 2**31:
            raise ValueError(
                f"Lines of max_length {self.max_length:g} could take more steps of {self.step:g} "
                "than can be counted; give a smaller max_length or a larger step."
            )
