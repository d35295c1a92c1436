"""The record of one registration, and how the motions of two are combined.

A link's motion takes a point p of the reference to ``matrix @ (p + field(p))`` in the frame.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpukernels.correlation.geometry import Floats, Geometry

#: A structured array of `link_dtype`. One link is an array of length 1.
Links: TypeAlias = NDArray[Any]

_INVERTING_STEPS = 8


def link_dtype(geometry: Geometry) -> np.dtype[np.void]:
    """`Correlator.register` describes the fields."""
    return np.dtype(
        [
            ("matrix", "f8", (3, 3)),
            ("reference", "i8"),
            ("rms", "f8"),
            ("field", "f4", geometry.field_shape),
            ("score", "f4"),
            ("likeness", "f4"),
            ("rival", "f4"),
            ("matches", "i4"),
            ("inliers", "i4"),
            ("status", "u1"),
            ("polished", "?"),
        ],
    )


def unmoved(geometry: Geometry, count: int = 1) -> Links:
    """Links with no motion, no keypoints and the status OK."""
    links = np.zeros(count, link_dtype(geometry))
    links["matrix"], links["rms"] = np.eye(3), np.nan
    return links


def after(geometry: Geometry, links: Links, first: Links) -> Links:
    """`links`, with the motion of the link `first` before theirs."""
    combined = links.copy()
    matrix = first["matrix"][0]
    product = (links["matrix"][..., None] * matrix).sum(axis=2)  # BLAS rounds by the batch's size.
    combined["matrix"] = product / product[:, 2:, 2:]
    if geometry.patch:
        nodes, back = _nodes(geometry), np.linalg.inv(matrix)
        between = _mapped(matrix, nodes + first["field"][0])
        for field in combined["field"]:
            field[...] = _mapped(back, between + _field_at(geometry, field, between)) - nodes
    return combined


def inverse(geometry: Geometry, link: Links) -> Links:
    """The link whose motion undoes this one's."""
    back = link.copy()
    matrix = link["matrix"][0]
    back["matrix"] = np.linalg.inv(matrix)
    if geometry.patch:
        nodes = _nodes(geometry)
        target = origin = _mapped(back["matrix"][0], nodes)
        for _ in range(_INVERTING_STEPS):
            origin = target - _field_at(geometry, link["field"][0], origin)
        back["field"] = _mapped(matrix, origin) - nodes
    return back


def displaced(geometry: Geometry, link: Links, points: Floats) -> Floats:
    """Where a link with a field takes (..., 2) points."""
    return _mapped(link["matrix"][0], points + _field_at(geometry, link["field"][0], points))


def copy_motion(source: Links, target: Links) -> None:
    """Give `target` the matrices and fields of `source`."""
    target["matrix"], target["field"] = source["matrix"], source["field"]


def _nodes(geometry: Geometry) -> Floats:
    y, x = np.indices(geometry.field_shape[:2]) * geometry.node_spacing
    return np.stack([x, y], axis=-1)


def _mapped(matrix: Floats, points: Floats) -> Floats:
    mapped = (points[..., None, :] * matrix[:, :2]).sum(axis=-1) + matrix[:, 2]
    return np.asarray(mapped[..., :2] / mapped[..., 2:])


def _field_at(geometry: Geometry, field: NDArray[Any], points: Floats) -> Floats:
    """Bilinear, and level beyond the nodes."""
    last = np.array(field.shape[1::-1]) - 1
    places = np.fmin(np.fmax(points / geometry.node_spacing, 0), last)
    first = np.minimum(places.astype(np.intp), last - 1)
    (x, y), (across, down) = np.moveaxis(first, -1, 0), np.split(places - first, 2, axis=-1)
    upper, lower = (field[k, x] * (1 - across) + field[k, x + 1] * across for k in (y, y + 1))
    return np.asarray(upper + down * (lower - upper))
