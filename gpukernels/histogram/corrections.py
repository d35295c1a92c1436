"""What is done to a sample before it is binned, and the form in which the kernels get it."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpukernels._checks import real_array, real_number, whole_number
from gpukernels.device.arrays import Array, HostArray, to_host
from gpukernels.histogram.frames import N_STAGES
from gpukernels.histogram.pedestal import Pedestal
from gpukernels.histogram.stages import GainStages, StageBits, stage_bits

# The total and the noise of a drift, and the flags of unusable pixels.
_WORKING_PLANES = 3


@dataclass(frozen=True, eq=False)
class Drift:
    """A pedestal that follows slow drift, starting from `n_darks` dark frames.

    For each frame in turn, with ``mean = total * (1 / n_darks)``, the residual
    ``float32(value) - float32(mean)`` is binned. If its magnitude is below ``n_sigma * noise``
    (in float32), ``value - mean`` is added to `total`.

    Parameters
    ----------
    total
        ``(rows, cols)``: the sum of the dark frames.
    n_darks
        Their number, which is also how many frames the pedestal remembers.
    noise
        ``(rows, cols)``: their standard deviation. It stays fixed.
    n_sigma
        The width of the gate. 0 freezes the pedestal.
    """

    total: ArrayLike | Array
    n_darks: int
    noise: ArrayLike | Array
    n_sigma: float = 1.0

    def __post_init__(self) -> None:
        if whole_number("n_darks", self.n_darks) < 2:
            raise ValueError("Drift tracking needs at least 2 dark frames, to know the noise.")
        real_number("n_sigma", self.n_sigma, 0)

    @classmethod
    def from_darks(cls, darks: ArrayLike | Array, n_sigma: float = 1.0, **options: Any) -> Self:
        """Start from a stack of dark frames. `options` go to `Pedestal`."""
        shape = darks.shape if hasattr(darks, "shape") else np.shape(darks)
        if len(shape) != 3:
            raise ValueError(f"Dark frames must have shape (n, rows, cols), not {shape}.")
        with Pedestal(*shape[1:], **options) as pedestal:
            pedestal.add(darks)
            dark = pedestal.sums().statistics()
        total = np.where(dark.count[0] == shape[0], dark.total[0], dark.mean[0] * shape[0])
        return cls(total, shape[0], dark.noise[0], n_sigma)


@dataclass(frozen=True, eq=False)
class Corrections:
    """Have `PixelHistogram` bin ``(value - pedestal) / gain``, computed in float64.

    Parameters
    ----------
    pedestal, gain
        Maps ``(rows, cols)``, or ``(3, rows, cols)`` with a plane per gain stage. A gain may be
        negative. Where a gain is zero or an entry is not finite, samples are invalid.
        ``(keys, 1 or 3, rows, cols)`` holds the maps of each key, such as a storage cell; the
        frames' keys then go to `PixelHistogram.fill_histogram`.
    mask
        ``(rows, cols)``. All samples of a pixel are invalid where it is not zero.
    invalid_value
        A raw value that marks a sample as invalid, such as 0xFFFF for lost packets.
    gain_stages
        Read uint16 samples as JUNGFRAU's: top bits 00, 01 and 11 choose stage 0, 1 or 2, 10 is
        invalid, and the low 14 bits are the value. A map with three planes implies it. A map of
        one plane then describes stage 0, and samples of the other stages are invalid.
        With ``"gotthard2"`` the value has 12 bits, and 10 above it is stage 2, like 11.
    drift
        A moving pedestal. It takes the place of `pedestal`, or of its stage 0.

    Examples
    --------
    >>> from gpukernels.histogram import PixelHistogram
    >>> in_kev = Corrections(pedestal=[[1000.0]], gain=[[40.0]], invalid_value=0xFFFF)
    >>> histogram = PixelHistogram(1, 1, n_bins=3, xmin=0, xmax=12, corrections=in_kev)
    >>> histogram.fill_histogram(np.uint16([1002, 1322, 1400, 0xFFFF]).reshape(-1, 1, 1))
    >>> histogram.values(), histogram.invalid()
    (array([[[1, 0, 2]]], dtype=uint32), array([[1]], dtype=uint64))
    """

    pedestal: ArrayLike | Array | None = None
    gain: ArrayLike | Array | None = None
    mask: ArrayLike | Array | None = None
    invalid_value: float | None = None
    gain_stages: GainStages = False
    drift: Drift | None = None


class Maps(NamedTuple):
    """`Corrections` for the kernels. Maps are float64, and NaN in `pedestal` marks the invalid.

    Attributes
    ----------
    pedestal, gain
        (keys * stages, pixels). When tracking, ``pedestal[0]`` is the running total, which
        kernels update.
    gate
        (pixels,) when tracking: ``n_sigma * noise``.
    weight
        ``1 / n_darks`` when tracking, and otherwise 0.
    """

    pedestal: HostArray
    gain: HostArray
    has_gain: bool
    gate: HostArray
    weight: float
    bits: StageBits
    n_stages: int


def kernel_maps(corrections: Corrections, shape: tuple[int, int]) -> Maps:
    """Check `corrections` against a frame's shape, and copy them."""
    pedestal = _planes("pedestal", corrections.pedestal, shape)
    gain = _planes("gain", corrections.gain, shape)
    given = [planes for planes in (pedestal, gain) if planes is not None]
    staged = corrections.gain_stages or any(planes.shape[1] > 1 for planes in given)
    n_keys, n_stages, n_pixels = key_count(corrections), N_STAGES if staged else 1, prod(shape)
    gate, weight = np.zeros(1), 0.0
    if drift := corrections.drift:
        if n_keys is not None:
            raise ValueError("Drift tracking follows one pedestal; give maps without keys.")
        if pedestal is not None and pedestal.shape[1] == 1:
            raise ValueError("Drift tracking brings its own pedestal; give one or the other.")
        if pedestal is None:
            pedestal = np.empty((1, 1, n_pixels))
        pedestal[0, 0] = _plane("drift.total", drift.total, shape)
        noise = _plane("drift.noise", drift.noise, shape)
        pedestal[0, 0, ~np.isfinite(noise)] = np.nan
        with np.errstate(over="ignore", invalid="ignore"):
            gate = (np.float32(drift.n_sigma) * noise.astype(np.float32)).astype(np.float64)
        weight = 1 / drift.n_darks
    full_shape = (n_keys or 1, n_stages, n_pixels)
    pedestal, gain = _all_planes(pedestal, full_shape, 0.0), _all_planes(gain, full_shape, 1.0)
    unusable = ~(np.isfinite(pedestal) & np.isfinite(gain)) | (gain == 0)
    if corrections.mask is not None:
        unusable |= _plane("mask", corrections.mask, shape) != 0
    pedestal[unusable], gain[unusable] = np.nan, 1.0
    has_gain = corrections.gain is not None
    return Maps(pedestal, gain, has_gain, gate, weight, stage_bits(staged), n_stages)


def key_count(corrections: Corrections) -> int | None:
    """How many keys the maps are for, if any is by key."""
    shapes = (np.shape(maps) for maps in (corrections.pedestal, corrections.gain))  # type: ignore[arg-type]
    counts = {shape[0] for shape in shapes if len(shape) == 4}
    if len(counts) > 1 or 0 in counts:
        raise ValueError(f"pedestal and gain must have the same keys, not {sorted(counts)}.")
    return counts.pop() if counts else None


def maps_bytes(n_pixels: int, n_stages: int) -> int:
    """The most that `Maps` hold: a pedestal and a gain for each stage of each key, and the gate."""
    return 8 * n_pixels * (2 * n_stages + 1)


def making_maps_bytes(n_pixels: int, n_stages: int) -> int:
    """The most that `kernel_maps` holds. It also covers the CPU's copy of a tracked pedestal."""
    return maps_bytes(n_pixels, n_stages) + 8 * n_pixels * (2 * n_stages + _WORKING_PLANES)


def needs_maps(corrections: Corrections) -> bool:
    """Whether there is more to do than to spot the invalid value and drop stage bits."""
    given = (corrections.pedestal, corrections.gain, corrections.mask, corrections.drift)
    return any(item is not None for item in given)


def _numbers(name: str, values: Any) -> NDArray[np.float64]:
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    return to_host(real_array(name, values)).astype(np.float64, order="C")


def _plane(name: str, values: Any, shape: tuple[int, int]) -> NDArray[np.float64]:
    array = _numbers(name, values)
    if array.shape != shape:
        raise ValueError(f"{name} must have a frame's shape {shape}, not {array.shape}.")
    return array.reshape(-1)


def _planes(name: str, values: Any, shape: tuple[int, int]) -> NDArray[np.float64] | None:
    if values is None:
        return None
    array = _numbers(name, values)
    is_keyed = array.shape[1:] in ((1, *shape), (N_STAGES, *shape))
    if not is_keyed and array.shape not in (shape, (N_STAGES, *shape)):
        raise ValueError(
            f"{name} must have shape {shape}, or {(N_STAGES, *shape)} for gain stages, "
            f"not {array.shape}."
        )
    return array.reshape(len(array) if is_keyed else 1, -1, prod(shape))


def _all_planes(
    planes: NDArray[np.float64] | None, shape: tuple[int, int, int], neutral: float
) -> NDArray[np.float64]:
    filled = np.full(shape, neutral if planes is None else np.nan)
    if planes is not None:
        filled[:, : planes.shape[1]] = planes
    return filled.reshape(-1, shape[2])
