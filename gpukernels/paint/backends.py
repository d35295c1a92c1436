"""Running a step of painting on `cpu` or `cuda`, two modules with the same functions."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpukernels._checks import as_array
from gpukernels.paint import cuda
from gpukernels.regions import Session

# A list with two entries for each pixel is then counted in 32 bits.
_MOST_PIXELS = (1 << 30) - 1
Answer = TypeVar("Answer")


def routed(
    session: Session | None, kind: str, sizes: Sequence[int], work: Callable[[ModuleType], Answer]
) -> Answer:
    """`work` on the back end that the session chooses, or on the CPU if there is none."""

    def on_cpu() -> Answer:
        from gpukernels.paint import cpu  # Numba takes a while to import.

        return work(cpu)

    if session is None:
        return on_cpu()
    return session.route(kind, sizes, on_cpu, lambda: work(cuda))


def as_images(**given: tuple[NDArray[Any], DTypeLike]) -> list[NDArray[Any]]:
    """Each array in C order and its dtype, once it is known that they are images of one shape."""
    images: list[NDArray[Any]] = []
    for name, (array, dtype) in given.items():
        image = as_array(name, array, missing="0")
        if image.ndim != 2 or not 0 < image.size <= _MOST_PIXELS:
            raise ValueError(
                f"{name} must be (rows, cols) with 1 to {_MOST_PIXELS:,} pixels, not {image.shape}."
            )
        if images and image.shape != images[0].shape:
            raise ValueError(f"{name} must have the shape {images[0].shape}, not {image.shape}.")
        images.append(np.ascontiguousarray(image, dtype))
    return images


def as_runs(starts: NDArray[np.int32], shape: tuple[int, ...]) -> NDArray[np.int32]:
    """The runs (y, x0, x1) that tile an image, from the flat index at which each starts."""
    runs = np.empty((len(starts), 3), np.int32)
    runs[:, 0] = ys = starts // shape[1]
    runs[:, 1] = xs = starts - ys * shape[1]
    runs[:-1, 2], runs[-1, 2] = xs[:-1] + np.diff(starts), shape[1]
    return runs
