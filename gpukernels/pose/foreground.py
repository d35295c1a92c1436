"""Find the animal in a height frame, and cut out the window that the tracker looks at."""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from gpukernels._arithmetic import ceil_div
from gpukernels.device.arrays import HostArray
from gpukernels.pose.cameras import HeightCamera, framing
from gpukernels.pose.rendering import rasterize, skin
from gpukernels.pose.rig import Rig
from gpukernels.pose.settings import Freedom

# Relative to the model: the side of a window and of a cell, and the least area that is an animal.
_WINDOW_LENGTHS = 1.5
_CELL_LENGTHS = 0.05
_SMALLEST_AREA = 0.15
# At worst, when a blob fills the frame and each of its pixels has coordinates.
_FINDING_BYTES_PER_PIXEL = 72


class Blob(NamedTuple):
    """A shape above the floor, in pixels from the centre of its image, with y up.

    Attributes
    ----------
    angle
        Of its long axis, in degrees. Either end may be the head.
    heights
        Of its valid pixels.
    """

    x: float
    y: float
    angle: float
    area: float
    heights: HostArray


class Clip(NamedTuple):
    """Consecutive frames, each cut down to a window around the animal.

    Attributes
    ----------
    offset
        (frames, 2): the window's centre in the world.
    guess
        (frames, 4): the blob's x and y in the world, its median height and its angle.
    evidence
        The cost of leaving the blob unexplained; 0 in an empty frame.
    """

    windows: HostArray
    offset: HostArray
    guess: HostArray
    evidence: HostArray

    def take(self, frames: slice) -> "Clip":
        """Some of the frames."""
        return Clip(*(column[frames] for column in self))


def blob_of(heights: HostArray, mask: HostArray) -> Blob:
    """The moments of the pixels in `mask`."""
    rows, cols = np.nonzero(mask)
    x, y = cols + 0.5 - mask.shape[1] / 2, mask.shape[0] / 2 - rows - 0.5
    dx, dy = x - x.mean(), y - y.mean()
    angle = np.degrees(np.arctan2(2 * (dx * dy).sum(), (dx * dx - dy * dy).sum()) / 2)
    return Blob(float(x.mean()), float(y.mean()), float(angle), len(x), heights[rows, cols])


def find_blob(
    heights: HostArray, min_height: float, cell: int = 1, area: float | None = None
) -> Blob | None:
    """The blob whose area is nearest to `area`, or else the largest. NaN is missing.

    Blobs are made of `cell`-wide squares whose neighbourhood is mostly above `min_height`. That
    bridges missing pixels, and drops speckle and cables.
    """
    # Most of an arena is bare floor, so narrow it down before the slower steps.
    n_above = _neighbours(heights > min_height, cell)
    if (cells := _bounds(n_above >= 2 * cell * cell)) is None:
        return None
    region, n_above = heights[_pixels(cells, cell)], n_above[cells]
    valid = np.isfinite(region)
    mostly = (n_above > _neighbours(valid, cell) // 2) & (n_above >= 2 * cell * cell)
    labels, count = ndimage.label(mostly)
    if not count:
        return None
    areas = np.bincount(labels.ravel())[1:] * cell * cell
    chosen = areas.argmax() if area is None else np.abs(np.log(areas / area)).argmin()
    grown = ndimage.binary_dilation(labels == chosen + 1).repeat(cell, 0).repeat(cell, 1)
    grown = grown[: region.shape[0], : region.shape[1]]
    body = grown & valid & (region > min_height)
    if np.count_nonzero(body) < max(1, _SMALLEST_AREA * (area or 0)):
        return None
    blob = blob_of(region, body)
    x, y = _centre_of((cells[0].start * cell, cells[1].start * cell), region.shape, heights.shape)
    valid_share = np.count_nonzero(grown & valid) / np.count_nonzero(grown)
    return blob._replace(x=blob.x + x, y=blob.y + y, area=blob.area / valid_share)


def silhouette(rig: Rig, pose: HostArray) -> tuple[float, Blob]:
    """The model's longest extent, and its outline from above in world units about its origin."""
    vertices = skin(rig, pose, device="cpu") - np.array([*pose[:2], 0])
    camera, shift = framing(vertices)
    image, size = rasterize(vertices + shift, rig.faces, camera, device="cpu"), camera.pixel_size
    if not image.any():
        raise ValueError("The rig covers nothing seen from above; check that its z is up.")
    blob = blob_of(image - shift[2], image > 0)
    x, y = blob.x * size - shift[0], blob.y * size - shift[1]
    return float(np.ptp(vertices, axis=0).max()), blob._replace(x=x, y=y, area=blob.area * size**2)


class Finder:
    """Looks for a rig of a known scale in a camera's frames.

    Attributes
    ----------
    base, outline
        The pose before any fitting, and its `silhouette`.
    window
        The camera that sees just a window.
    """

    def __init__(self, freedom: Freedom, camera: HeightCamera, scale: ArrayLike) -> None:
        self.freedom, self.base = freedom, freedom.scaled_base(scale)
        length, self.outline = silhouette(freedom.rig, self.base)
        pixels = length / camera.pixel_size
        side = 8 * max(2, int(np.ceil(_WINDOW_LENGTHS * pixels / 8)))
        rows, cols = camera.shape
        self._n_pixels = rows * cols
        self.window = HeightCamera((min(side, rows), min(side, cols)), camera.pixel_size)
        self._cell = int(np.clip(round(_CELL_LENGTHS * pixels), 1, min(rows, cols)))

    def finding_bytes(self) -> int:
        """The most that `cut` holds besides its clip."""
        return _FINDING_BYTES_PER_PIXEL * self._n_pixels

    def clip_bytes(self, n_frames: int) -> int:
        """The size of a `Clip`."""
        offset, guess, evidence = 16, 32, 8
        return n_frames * (4 * prod(self.window.shape) + offset + guess + evidence)

    def cut(self, frames: Iterable[HostArray], n_frames: int) -> Clip:
        """Find the animal in each of `frames`, which need not stay in memory."""
        shape, size, settings = self.window.shape, self.window.pixel_size, self.freedom.settings
        windows = np.zeros((n_frames, *shape), np.float32)
        clip = Clip(windows, np.zeros((n_frames, 2)), np.zeros((n_frames, 4)), np.zeros(n_frames))
        for index, frame in enumerate(frames):
            blob = find_blob(frame, settings.min_height, self._cell, self.outline.area / size**2)
            if blob is None:
                continue
            room = np.subtract(frame.shape, shape)
            top, left = np.clip(np.rint(room / 2 + (-blob.y, blob.x)), 0, room).astype(int)
            windows[index] = frame[top : top + shape[0], left : left + shape[1]]
            clip.offset[index] = np.multiply(_centre_of((top, left), shape, frame.shape), size)
            clip.guess[index] = blob.x * size, blob.y * size, np.median(blob.heights), blob.angle
            clip.evidence[index] = np.minimum(blob.heights, settings.tau).sum(dtype=np.float64)
        return clip


def _centre_of(
    corner: tuple[int, int], shape: tuple[int, ...], whole: tuple[int, ...]
) -> tuple[float, float]:
    return corner[1] + (shape[1] - whole[1]) / 2, (whole[0] - shape[0]) / 2 - corner[0]


def _bounds(cells: HostArray) -> tuple[slice, ...] | None:
    """The box around the set cells, with a margin of one."""
    spans = [np.flatnonzero(cells.any(axis=1 - axis)).tolist() for axis in range(2)]
    return tuple(slice(max(0, at[0] - 1), at[-1] + 2) for at in spans) if spans[0] else None


def _pixels(cells: tuple[slice, ...], cell: int) -> tuple[slice, ...]:
    return tuple(slice(span.start * cell, span.stop * cell) for span in cells)


def _neighbours(mask: HostArray, cell: int) -> HostArray:
    """For each cell, the set pixels in it and in the eight around it."""
    rows, cols = (ceil_div(side, cell) for side in mask.shape)
    counter = np.min_scalar_type(9 * cell * cell)
    strips, cells = (
        np.zeros((rows, mask.shape[1]), counter),
        np.zeros((rows + 2, cols + 2), counter),
    )
    for start in range(cell):
        strips[: len(mask[start::cell])] += mask[start::cell].view(np.uint8)
    for start in range(cell):
        some = strips[:, start::cell]
        cells[1:-1, 1 : 1 + some.shape[1]] += some
    columns = cells[:-2] + cells[1:-1] + cells[2:]
    counts: HostArray = columns[:, :-2] + columns[:, 1:-1] + columns[:, 2:]
    return counts
