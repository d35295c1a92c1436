"""`label`: the public interface and validation, for both back ends."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpukernels._checks import real_array
from gpukernels.device import Backend, Device, select_backend
from gpukernels.device.arrays import Array, is_device_array, load_cupy
from gpukernels.device.threads import thread_count
from gpukernels.regions import cuda_labelling
from gpukernels.regions.criteria import PLAIN, Criteria
from gpukernels.regions.tables import INT32_MAX

# Bytes for a label, for a run and its label, and for a region's area and box.
_LABEL, _RUN, _REGION = 4, 16, 24
# A GPU also holds the mask, and each run's parent and rank.
_MASK, _FOREST = 1, 8
# A row's bits and counts are rounded up, as are its runs if it is odd.
_ROW = 32


def label(
    mask: ArrayLike | Array,
    *,
    dense: bool = True,
    device: Device = "auto",
    threads: int | None = None,
    connectivity: int = 4,
    min_area: int = 1,
) -> Any:
    """Find the connected regions of a mask, with their areas and boxes.

    Regions are numbered as `scipy.ndimage.label` numbers them, on both back ends.

    Parameters
    ----------
    mask
        One frame (rows, cols) or a stack (frames, rows, cols), in which frames never connect.
        Zero or False is blocked. A frame may have up to 2**31 - 1 pixels.
    dense
        False leaves out the label image, which is most of the cost. Areas, boxes and runs remain.
    device
        ``"gpu"``, ``"cpu"``, or ``"auto"`` for a GPU if one works.
    threads
        CPU threads. The default is ``NUMBA_NUM_THREADS``.
    connectivity, min_area
        As in `Criteria`.

    Returns
    -------
    RegionIndex or StackIndex
        For a frame or a stack. It holds CuPy arrays if `mask` is one.

    Examples
    --------
    >>> index = label(np.array([[1, 0, 1], [1, 0, 0]], bool))
    >>> index.labels
    array([[1, 0, 2],
           [1, 0, 0]], dtype=int32)
    >>> int(index.areas[1]), index.boxes[2].tolist()
    (2, [2, 0, 3, 1])
    """
    pixels, threads = as_mask("mask", mask, (2, 3)), thread_count(threads)
    criteria = PLAIN  # Checking new ones would show in the time of a small mask.
    if (connectivity, min_area) != (4, 1):
        criteria = Criteria(connectivity=connectivity, min_area=min_area)
    stack = pixels[None] if pixels.ndim == 2 else pixels
    if select_backend(device, stack) == "gpu":
        index = cuda_labelling.label_stack(stack, dense, True, criteria)
    else:
        from gpukernels.regions import cpu_labelling  # Numba takes a while to import.

        index = cpu_labelling.label_stack(stack, dense, threads, criteria)
    return index[0] if pixels.ndim == 2 else index


def memory_needed(shape: tuple[int, ...], backend: Backend, n_runs: int | None = None) -> int:
    """The most bytes that `label` takes there, if each run is a region.

    By default there are a checkerboard's runs: one to two pixels.
    """
    per_pixel, per_run = _LABEL, _RUN + _REGION
    if backend == "gpu":
        per_pixel, per_run = per_pixel + _MASK, per_run + _FOREST
    *rows, cols = shape
    packed_bits = cols // 4
    n_runs = prod(shape) // 2 if n_runs is None else n_runs
    return prod(rows) * (cols * per_pixel + packed_bits + _ROW) + n_runs * per_run


def require_countable(rows: int, cols: int) -> None:
    """Refuse a frame whose pixels 32 bits cannot number."""
    if max(rows * cols, rows, cols) > INT32_MAX:
        raise ValueError(
            f"A frame of {rows:,} x {cols:,} has more than {INT32_MAX:,} pixels; work on tiles."
        )


def as_mask(name: str, mask: Any, dimensions: tuple[int, ...]) -> Array:
    """`mask` as bytes that are zero where it is, on the device that it is on."""
    mask = real_array(name, mask, missing="0")
    if mask.ndim not in dimensions:
        shapes = " or ".join({2: "(rows, cols)", 3: "(frames, rows, cols)"}[n] for n in dimensions)
        raise ValueError(f"{name} must have shape {shapes}, not {mask.shape}.")
    require_countable(*mask.shape[-2:])
    if mask.dtype.itemsize == 1:
        return mask.view(np.uint8)
    if not is_device_array(mask):
        return (mask != 0).view(np.uint8)
    with mask.device:
        is_open = load_cupy().empty(mask.shape, np.bool_)
        load_cupy().copyto(is_open, mask, casting="unsafe")
    return is_open.view(np.uint8)
