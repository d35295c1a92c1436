"""The shapes that stand above a background in a few frames, and which could be an animal."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from gpukernels.device.arrays import HostArray
from gpukernels.pose.background import convex_hull

#: In mm, from a newborn mouse to a large rat.
RODENT_LENGTHS = (18.0, 450.0)
#: An outline is drawn at this share of the body's median height.
OUTLINE_LEVEL = 0.45

# Length over width, and area over their product: an ellipse has 0.79, and a wall's arc far less.
_MOST_ELONGATED, _LEAST_FILLED = 7.0, 0.4
# The top of a body, relative to the root of its area. The greatest is a rearing one's.
_RELATIVE_HEIGHTS = (0.15, 3.5)
# What is thinner than this share of a body's thickness is a tail or a cable.
_THINNEST = 0.28
# What is narrower than both is the flickering edge of a wall.
_SLIVER_MM, _SLIVER_PIXELS = 14.0, 5
_FEWEST_PIXELS, _MOST_SHAPES = 8, 12


class Shape(NamedTuple):
    """One connected shape, measured in mm.

    Attributes
    ----------
    box, mask
        Its pixels in the image.
    centre
        Their mean column and row, as one number.
    length, width
        Of the ellipse with its moments.
    median, top
        The 50th and 90th percentile of its heights.
    """

    box: tuple[slice, slice]
    mask: HostArray
    centre: complex
    area: float
    length: float
    width: float
    median: float
    top: float

    def of(self, image: HostArray) -> HostArray:
        """An image's values under the shape."""
        return np.asarray(image[self.box][self.mask])

    def painted(self, shape: tuple[int, ...], grown: int = 0) -> HostArray:
        """The shape as an image, wider by `grown` pixels all round."""
        image = np.zeros(shape, bool)
        image[self.box] = self.mask
        near = tuple(slice(max(0, span.start - grown), span.stop + grown) for span in self.box)
        image[near] = ndimage.maximum_filter(image[near], 2 * grown + 1)
        return image

    def fault(self, lengths: tuple[float, float], pixel_size: float) -> str | None:
        """Why this is no animal of such a length, if it is none."""
        relative_height = self.top / np.sqrt(self.area)
        faults = {
            "too small": self.length < lengths[0],
            "too large": self.length > lengths[1],
            "too narrow": self.length > _MOST_ELONGATED * self.width
            or self.width < min(_SLIVER_MM, _SLIVER_PIXELS * pixel_size)
            or self.area < _LEAST_FILLED * self.length * self.width,
            "too flat": relative_height < _RELATIVE_HEIGHTS[0],
            "too tall": relative_height > _RELATIVE_HEIGHTS[1],
        }
        return next((fault for fault, holds in faults.items() if holds), None)

    def __str__(self) -> str:
        sizes = (f"{float(f'{size:.3g}'):g}" for size in (self.length, self.width, self.top))
        return "{} mm long, {} mm wide and {} mm high".format(*sizes)


def find_shapes(
    heights: HostArray, allowed: HostArray, min_height: float, pixel_size: float
) -> list[Shape]:
    """The largest shapes within `allowed`, without their speckle, tails and cables.

    Missing pixels between parts of a shape belong to it.
    """
    missing = np.isnan(heights)
    n_above, n_missing = _count_around(heights > min_height), _count_around(missing)
    above = (2 * n_above > 9 - n_missing) & allowed
    labels, count = ndimage.label(above | (missing & (n_missing > 4) & allowed))
    areas = np.bincount(labels[above], minlength=count + 1)
    boxes, shapes = ndimage.find_objects(labels), []
    for label in np.argsort(-areas, kind="stable")[:_MOST_SHAPES]:
        if areas[label] < _FEWEST_PIXELS:
            break
        box = boxes[label - 1]
        own = labels[box] == label
        own &= convex_hull(own & above[box])
        if shape := _trimmed(heights[box], own, box, min_height, pixel_size):
            shapes.append(shape)
    return shapes


def _trimmed(
    heights: HostArray, own: HostArray, box: tuple[slice, slice], least: float, pixel_size: float
) -> Shape | None:
    body = _thick_part(own)
    values = heights[body & (heights > least)]
    if len(values) < _FEWEST_PIXELS:
        return None
    low = heights <= max(least, OUTLINE_LEVEL * np.median(values))
    body = _thick_part(own & ~low)
    values = heights[body & np.isfinite(heights)]
    if len(values) < _FEWEST_PIXELS:
        return None
    spread = np.cov(np.nonzero(body), bias=True) + np.eye(2) / 12
    width, length = 4 * pixel_size * np.sqrt(np.linalg.eigvalsh(spread))
    median, top = np.percentile(values, [50, 90])
    area = np.count_nonzero(body) * pixel_size**2
    sizes = (float(f"{value:.5g}") for value in (area, length, width, median, top))
    row, col = np.add(np.mean(np.nonzero(body), axis=1), (box[0].start, box[1].start))
    return Shape(box, body, complex(col, row), *sizes)


def _thick_part(mask: HostArray) -> HostArray:
    """The largest piece that an opening by a share of the thickest place leaves."""
    depth = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    radius = _THINNEST * depth.max()
    labels, count = ndimage.label(depth > radius)
    if not count:
        return mask
    core = labels == 1 + np.bincount(labels.ravel())[1:].argmax()
    return np.asarray(mask & (ndimage.distance_transform_edt(~core) <= radius + 0.5))


def _count_around(mask: HostArray) -> HostArray:
    """The set pixels of each 3 x 3 square."""
    padded = np.pad(mask.view(np.uint8), 1, "edge")
    columns = padded[:-2] + padded[1:-1] + padded[2:]
    return np.asarray(columns[:, :-2] + columns[:, 1:-1] + columns[:, 2:])
