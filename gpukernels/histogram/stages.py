"""How detectors that switch their gain write the stage into a 16-bit sample."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpukernels.histogram.axis import Axis, slot_table

#: False for none, and True for JUNGFRAU's.
GainStages: TypeAlias = bool | Literal["jungfrau", "gotthard2"]


class StageBits(NamedTuple):
    """A sample is ``code * adc_range + value``.

    Codes 0 and 1 are stages 0 and 1, those from `top_code` to 3 are stage 2, and any other is
    invalid.
    """

    adc_range: int
    top_code: int

    def stages(self, samples: NDArray[np.integer]) -> NDArray[np.int8]:
        """The stage of each sample, or -1."""
        of_code = np.array([0, 1, 2 if self.top_code == 2 else -1, 2, -1], np.int8)
        return of_code.take(samples // self.adc_range, mode="clip")


STAGE_BITS = {"jungfrau": StageBits(1 << 14, 3), "gotthard2": StageBits(1 << 12, 2)}
#: What the kernels get for samples that have no stage.
NO_STAGES = StageBits(0, 0)


def stage_bits(gain_stages: GainStages) -> StageBits:
    """The layout that an option names."""
    if not isinstance(gain_stages, str):
        return STAGE_BITS["jungfrau"] if gain_stages else NO_STAGES
    if gain_stages not in STAGE_BITS:
        raise ValueError(
            f"gain_stages must be True, False, 'jungfrau' or 'gotthard2', not {gain_stages!r}."
        )
    return STAGE_BITS[gain_stages]


def staged_slot_table(axis: Axis, bits: StageBits, invalid: float) -> NDArray[np.uint32]:
    """Like `slot_table`, for the value below each sample's stage bits."""
    dtype = np.dtype(np.uint16)
    invalid_slot = slot_table(axis, dtype, 0)[0]
    table = slot_table(axis, dtype)
    by_code = table.reshape(-1, bits.adc_range)
    by_code[1:] = by_code[0]
    by_code[bits.stages(np.arange(len(by_code)) * bits.adc_range) < 0] = invalid_slot
    if not np.isnan(invalid):
        table[int(invalid)] = invalid_slot
    return table
