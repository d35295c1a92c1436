"""Build the Gaussian pyramid. Planes are (height, pitch) arrays with `width` columns in use."""

from numpy import float32, uint64

from gpukernels._simd import load, store
from gpukernels.device.arrays import HostArray
from gpukernels.sift.numba_kernels import fast_inline, fast_kernel

BAND_ROWS = 8
#: Floats on either side of a row of the band, for its mirrored ends.
MARGIN = 16
_LANES = 32


@fast_inline
def _mirrored(at: int, size: int) -> int:
    return -1 - at if at < 0 else min(at, 2 * size - 1 - at)


@fast_kernel
def blur(
    source: HostArray,
    target: HostArray,
    width: int,
    taps: HostArray,
    start: int,
    stop: int,
    band: HostArray,
    row_starts: HostArray,
) -> None:
    """Blur rows `start` to `stop`, first down into `band` and then across into `target`.

    The rows of a band take their turns on one narrow strip, so that each source row comes from
    L2 once per band rather than once per tap.
    """
    height, pitch = source.shape
    radius = len(taps) - 1
    band_pitch = pitch + 2 * MARGIN
    for top in range(start, stop, BAND_ROWS):
        n_rows = min(BAND_ROWS, stop - top)
        for k in range(n_rows + 2 * radius):
            row_starts[k] = _mirrored(top - radius + k, height) * pitch
        for x in range(0, width, _LANES):
            for row in range(n_rows):
                centre = row + radius
                total = load(source, (0, row_starts[uint64(centre)] + x), _LANES) * taps[0]
                for k in range(1, radius + 1):
                    above = load(source, (0, row_starts[uint64(centre - k)] + x), _LANES)
                    below = load(source, (0, row_starts[uint64(centre + k)] + x), _LANES)
                    total += (above + below) * taps[uint64(k)]
                store(band, row * band_pitch + MARGIN + x, total)
        for row in range(n_rows):
            first = row * band_pitch + MARGIN
            for k in range(radius):
                band[uint64(first - 1 - k)] = band[uint64(first + k)]
                band[uint64(first + width + k)] = band[uint64(first + width - 1 - k)]
            for x in range(0, width, _LANES):
                at = first + x
                total = load(band, at, _LANES) * taps[0]
                for k in range(1, radius + 1):
                    pair = load(band, at - k, _LANES) + load(band, at + k, _LANES)
                    total += pair * taps[uint64(k)]
                store(target, (top + row, x), total)


@fast_kernel
def double(source: HostArray, target: HostArray) -> None:
    """Enlarge `source`, which has no padding, bilinearly. Pixel i lands on 2i."""
    height, width = source.shape
    one, half = uint64(1), float32(0.5)
    for y in range(height):
        here, below = source[y], source[min(y + 1, height - 1)]
        even, odd = target[2 * y], target[2 * y + 1]
        for x in range(uint64(width - 1)):
            left, right = half * (here[x] + below[x]), half * (here[x + one] + below[x + one])
            even[x + x], even[x + x + one] = here[x], half * (here[x] + here[x + one])
            odd[x + x], odd[x + x + one] = left, half * (left + right)
        even[2 * width - 2] = even[2 * width - 1] = here[width - 1]
        odd[2 * width - 2] = odd[2 * width - 1] = half * (here[width - 1] + below[width - 1])
