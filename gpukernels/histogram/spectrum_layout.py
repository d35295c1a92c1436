"""What the two kernels that fit a `Response` take and give. ``spectra.cu`` repeats the constants.

They work in bins, with x = 0 at the centre of the first. In each pixel they find the lowest tall
peak, which is the zero peak, and above it the most distinct fall, which is the photon peak's far
side: a wide cloud leaves an edge, but hardly a peak. Then they fit the position and width of each.
"""

from typing import NamedTuple

#: A pixel's inputs. `ORIGIN` is its pedestal in bins, or NaN. Its samples were whole numbers, less
#: `OFFSET` and divided by `DIVISOR`, unless that is 0.
N_INPUTS = 5
UNDER, OVER, ORIGIN, OFFSET, DIVISOR = range(N_INPUTS)
#: What is given for each peak: `SCALE` times the table is the fitted curve, on `FIRST` to `STOP`.
N_PER_PEAK = 9
POSITION, POSITION_ERROR, WIDTH, WIDTH_ERROR, SCALE, COUNTS, CHI2, FIRST, STOP = range(N_PER_PEAK)
#: A pixel's outputs: the photon peak, the zero peak from `OF_ZERO`, and these.
OF_ZERO = N_PER_PEAK
RATE, HITS, SAMPLES, N_RESULTS = range(2 * N_PER_PEAK, 2 * N_PER_PEAK + 4)

#: Of the tallest peak, the least height of the zero peak.
TALL = 0.2
#: Of the underflow, the least that the first bins must hold of a zero peak that is cut off.
LEAST_INSIDE = 0.15
#: In standard deviations of the zero peak: the bins that are fitted with it, and kept clear of it.
ZERO_REACH = 3.0
CLEARANCE = 4.0
#: Without a window, from and to these many photons are fitted, or `CLEARANCE` sigma if wider.
WINDOW_LOW = 0.6
WINDOW_HIGH = 1.35
#: The width of the boxes of bins that a fall lies between, in standard deviations.
BOX = 3.0
#: In standard errors, squared: the least fall within `NEAR` of the typical distance, and elsewhere.
MIN_FALL = 9.0
MIN_STRAY_FALL = 20.0
NEAR = 0.2
#: How much more a box that lies below the one before it counts against a fall.
SLOPE_PENALTY = 4.0
MAX_RELATIVE_RATE = 8.0
MAX_OCCUPANCY = 0.95
MAX_STEPS = 40
#: A step this many standard errors long, squared, is the last.
LAST_STEP = 0.25


class Search(NamedTuple):
    """What is typical of the pixels, in bins, and where to look."""

    has_zero: bool
    zero_sigma: float
    sigma: float
    distance: float
    #: How far the photon peak lies below its fall.
    lead: float
    #: The rate that the response describes, or 0 if it holds for every pixel.
    rate: float
    has_window: bool
    first: int
    stop: int
