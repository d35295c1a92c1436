"""How both fits store and sum up their bad pixels."""

import numpy as np
from numpy.typing import NDArray

from gpuflow.jobs._closing import status_line
from gpuflow.jobs.detector.maps import PIXELS
from gpuflow.runtime import Output
from gpukernels.histogram.bad_pixels import BadPixel


def faults_output(bad: NDArray[np.uint8]) -> Output:
    """``bad_pixels``, with the CF attributes of its flags."""
    return Output.of(
        "bad_pixels",
        PIXELS,
        bad,
        long_name="what is wrong with it",
        flag_masks=[int(flag) for flag in BadPixel],
        flag_meanings=" ".join(str(flag.name).lower() for flag in BadPixel),
    )


def fault_counts(bad: NDArray[np.uint8]) -> dict[str, int]:
    """The good pixels, and those with each flag."""
    flagged = {f"{flag.name}_pixels".lower(): int((bad & flag != 0).sum()) for flag in BadPixel}
    return {"good_pixels": int((bad == 0).sum()), **flagged}


def fault_line(bad: NDArray[np.uint8]) -> str:
    """The closing line. A pixel counts under each flag that it has."""
    counts = {name.removesuffix("_pixels"): n for name, n in fault_counts(bad).items()}
    return status_line("Pixels", counts)
