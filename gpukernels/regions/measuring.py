"""`measure`: the public interface and validation, for both back ends."""

from dataclasses import fields
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import real_array
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, HostArray, to_host
from gpukernels.device.threads import thread_count
from gpukernels.regions import cuda_labelling
from gpukernels.regions.criteria import PLAIN, Criteria
from gpukernels.regions.index import RegionIndex, StackIndex
from gpukernels.regions.labelling import memory_needed, require_countable
from gpukernels.regions.routing import Router, WorkClass

# Bytes for a region's centroid and intensity, and for its sums and exponent.
_MEASURES, _SUMS = 24, 44
# Bytes for a pixel of a mask and of a plane of float64, and for a row of a word of links.
_MASK, _PLANE, _LINKS = 1, 8, 32
# A prime, so that the rows which class the work fall in step with no pattern.
_ROWS_PER_SAMPLE = 61


def measure(
    images: ArrayLike | Array,
    criteria: Criteria = PLAIN,
    *,
    device: Device = "auto",
    threads: int | None = None,
) -> Any:
    """Find the regions of images, with their areas, boxes, centroids and summed intensities.

    Regions are numbered by their first pixels. Sums are made in fixed point, so the back ends give
    the same bits: integers exactly, and floats to 2**-92 of the region's largest. Only the total is
    rounded to float64.

    Parameters
    ----------
    images
        One frame (rows, cols), a stack (frames, rows, cols), or a stack with up to four channels
        last: grey or RGB, and then alpha. A colour pixel counts as the mean of its red, green and
        blue, laid over white. White and opaque are an integer type's largest value, or else 1.
    criteria
        What makes a region.
    device, threads
        As for `label`.

    Returns
    -------
    RegionIndex or StackIndex
        For a frame or a stack. It holds CuPy arrays if `images` is one.

    Examples
    --------
    >>> index = measure([[5, 5, 7], [0, 7, 3]], Criteria(by_value=True, connectivity=8, min_area=2))
    >>> index.labels
    array([[1, 1, 2],
           [0, 2, 0]], dtype=int32)
    >>> index.centroids[2].tolist(), float(index.intensities[2])
    ([1.5, 0.5], 14.0)
    """
    pixels, threads = real_array("images", images), thread_count(threads)
    stack = _checked(pixels, criteria)
    if select_backend(device, stack) == "gpu":
        index = cuda_labelling.label_stack(stack, True, True, criteria, True)
    else:
        index = _on_cpu(stack, criteria, threads)
    return index[0] if pixels.ndim == 2 else index


def measure_by_route(
    router: Router, images: ArrayLike | Array, criteria: Criteria, threads: int, fetch_labels: bool
) -> Any:
    """`measure` for a `Session`."""
    pixels = to_host(real_array("images", images))
    stack = _checked(pixels, criteria)

    def classify() -> WorkClass:
        rows = stack.reshape(1, prod(stack.shape[:2]), *stack.shape[2:])[:, ::_ROWS_PER_SAMPLE]
        n_runs = len(_on_cpu(rows, criteria, 1)[0].runs)
        traits = (criteria, stack.dtype, stack.shape[3])
        return WorkClass("label", (stack.size.bit_length(), n_runs.bit_length()), traits)

    index = router.run(
        classify,
        "label",
        lambda: _on_cpu(stack, criteria, threads),
        lambda: cuda_labelling.label_stack(stack, True, fetch_labels, criteria, True),
        lambda ours, theirs: all(map(_same_bits, ours, theirs)),
    )
    return index[0] if pixels.ndim == 2 else index


def most_regions(shape: tuple[int, ...], criteria: Criteria) -> int:
    """Of a stack: one for every other pixel of a row, or one for each if values are kept apart."""
    n_frames, rows, cols = shape[:3]
    return n_frames * rows * (cols if criteria.by_value else (cols + 1) // 2)


def result_bytes(shape: tuple[int, ...], criteria: Criteria, backend: Backend = "cpu") -> int:
    """The most that the result of `measure` takes there."""
    n_regions = most_regions(shape, criteria)
    return memory_needed(shape[:3], backend, n_regions) + (n_regions + shape[0]) * _MEASURES


def scratch_bytes(
    shape: tuple[int, ...], dtype: np.dtype[Any], criteria: Criteria, backend: Backend
) -> int:
    """The most that `measure` takes there besides, while it works."""
    n_frames, rows, cols = shape[:3]
    n_rows, channels = n_frames * rows, prod(shape[3:])
    total = (most_regions(shape, criteria) + n_frames) * _SUMS
    if criteria.by_value or criteria.connectivity == 8:
        total += n_rows * (cols // 64 + 1) * _LINKS
    if backend == "gpu":
        return total + prod(shape) * dtype.itemsize
    per_pixel = _MASK + (_PLANE if channels > 1 else 0)
    if (copy := _cpu_copy_size(dtype)) is not None:
        per_pixel += channels * copy
    return total + n_rows * cols * per_pixel


def _cpu_copy_size(dtype: np.dtype[Any]) -> int | None:
    """Bytes for a sample that must be converted first."""
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):
        return 4 if dtype.itemsize == 2 else 8
    return None if dtype.isnative and dtype.kind != "b" else dtype.itemsize


def _checked(pixels: Array, criteria: Criteria) -> Array:
    """As (frames, rows, cols, channels)."""
    if not isinstance(criteria, Criteria):
        raise TypeError(f"criteria must be a Criteria, not {type(criteria).__name__}.")
    if pixels.ndim not in (2, 3, 4) or pixels.shape[3:] not in ((), (1,), (2,), (3,), (4,)):
        raise ValueError(
            "images must have shape (rows, cols), (frames, rows, cols) or (frames, rows, cols, "
            f"1 to 4 channels), not {pixels.shape}."
        )
    stack = pixels[None] if pixels.ndim == 2 else pixels
    require_countable(*stack.shape[1:3])
    if stack.dtype.itemsize > 8:  # Neither back end has long doubles.
        stack = stack.astype(np.float64)
    return stack[..., None] if stack.ndim == 3 else stack


def _on_cpu(stack: HostArray, criteria: Criteria, threads: int) -> StackIndex:
    from gpukernels.regions import cpu_labelling  # Numba takes a while to import.

    return cpu_labelling.label_stack(stack, True, threads, criteria, measured=True)


def _same_bits(ours: RegionIndex, theirs: RegionIndex) -> bool:
    """The sum of both infinities is NaN, so values will not do."""
    pairs = ((getattr(ours, each.name), getattr(theirs, each.name)) for each in fields(RegionIndex))
    return all(np.array_equal(a.view(np.int32), to_host(b).view(np.int32)) for a, b in pairs)
