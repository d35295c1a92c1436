"""Steps across flats, counted on the host."""

import numpy as np

from gpukernels.device.arrays import HostArray
from gpukernels.drainage.codes import BESIDE_OUTLET, BESIDE_RIM, offsets
from gpukernels.drainage.engine import Known

NOTHING_KNOWN = Known(np.empty(0, np.int64), np.empty((0, 2), np.int32))


def steps_across(
    shape: tuple[int, ...], flats: HostArray, borders: HostArray, known: Known
) -> tuple[HostArray, HostArray]:
    """Windows of the steps to an outlet and from a rim, given what each flat place `borders`."""
    to_outlet, from_rim = (
        steps_from(shape, flats, flats[borders & start > 0], known.places, known.steps[:, k])
        for k, start in enumerate((BESIDE_OUTLET, BESIDE_RIM))
    )
    return to_outlet, from_rim


def steps_from(
    shape: tuple[int, ...],
    flats: HostArray,
    starts: HostArray,
    known: HostArray = NOTHING_KNOWN.places,
    known_steps: HostArray = NOTHING_KNOWN.steps[:, 0],
) -> HostArray:
    """A window that is 1 at `starts` and counts up across `flats`."""
    from gpukernels.drainage.numba_kernels.graphs import count_steps

    order = np.argsort(known_steps, kind="stable")[np.count_nonzero(known_steps == 0) :]
    steps = np.zeros(shape, np.int32)
    count_steps(steps.ravel(), offsets(shape[1]), flats, starts, known[order], known_steps[order])
    return steps
