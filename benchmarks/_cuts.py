"""Generated cuts in three styles, to fit and to measure the painter on."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage

from gpukernels.device.arrays import HostArray
from gpukernels.paint.simulation import PAPER, Cartoon, cartoon

_BLACK = (0, 0, 0, 255)
_PENS = np.array([(0, 0, 255, 255), (255, 0, 0, 255), (0, 0, 255, 255)], np.uint8)
_MARKS_PER_SHAPE = 16


def figures(seed: int, n_frames: int) -> Cartoon:
    """Jointed creatures at several sizes and speeds."""
    rng = np.random.default_rng([seed, 1])
    rows, creatures = int(rng.choice([400, 540, 700])), int(rng.choice([1, 1, 1, 2]))
    return cartoon(
        n_frames,
        (rows, int(rows * (1 + 0.4 * creatures))),
        seed=seed,
        creatures=creatures,
        motion=rng.uniform(0.5, 1.8),
        line_width=int(rng.integers(1, 4)),
        gaps=int(rng.choice([0, 3, 8])),
    )


@dataclass
class _Shape:
    """A polygon hinged on its parent. Marks are (kind, place, size, angle, colour, pen)."""

    parent: int | None
    corners: HostArray
    joint: complex
    angle: float
    swing: complex
    colour: int
    is_round: bool
    merges: bool
    marks: list[tuple[str, complex, float, float, int, int]]


def free_shapes(seed: int, n_frames: int) -> Cartoon:
    """Trees of shapes, redrawn each time, with spots, bands, loose strokes and late arrivals."""
    rng = np.random.default_rng([seed, 2])
    rows, cols = int(rng.choice([420, 560, 720])), int(rng.choice([640, 800]))
    palette, motion = _palette(rng, rng.integers(5, 16)), rng.uniform(0.4, 1.6)
    boil, width, zoom = rng.uniform(0.01, 0.08), rng.integers(1, 4), rng.choice([0, 0, 0.05, -0.05])
    shapes: list[_Shape] = []
    n_trees = rng.choice([1, 1, 2, 3])
    for tree in range(n_trees):
        place = cols * (tree + 0.5) / n_trees + 1j * rows * rng.uniform(0.4, 0.6)
        _grow(shapes, rng, len(palette), None, place, rows * rng.uniform(0.12, 0.2) / n_trees**0.4)
    drifts = 0.04 * rows * motion * _scatter(rng, len(shapes))
    arrivals = np.where(rng.random(len(shapes)) < 0.04, rng.integers(n_frames, size=len(shapes)), 0)
    order, pictures = rng.permutation(len(shapes)), []
    for frame in range(n_frames):
        poses: list[tuple[complex, complex, int]] = []
        for shape, drift in zip(shapes, drifts, strict=True):
            turn = np.exp(1j * (shape.angle + motion * (shape.swing * np.exp(0.9j * frame)).imag))
            if shape.parent is None:
                turn *= 1 + zoom * frame
                place = shape.joint + drift * (frame - n_frames / 2) - shape.corners.mean() * turn
                poses.append((place, turn, len(poses) + 1))
            else:
                origin, axis, group = poses[shape.parent]
                group = group if shape.merges else len(poses) + 1
                poses.append((origin + axis * shape.joint, axis * turn, group))
        layers = np.zeros((4, rows, cols), np.int32)
        for index in order[arrivals[order] <= frame]:
            _draw(layers, shapes[index], poses[index], rng, boil, width)
        pictures.append(_ink(*layers, palette, width, rng))
    return Cartoon(*np.stack(pictures, axis=1))


def _grow(
    shapes: list[_Shape],
    rng: np.random.Generator,
    n_colours: int,
    parent: int | None,
    joint: complex,
    size: float,
    level: int = 0,
) -> None:
    n_corners, stretch = rng.integers(4, 10), rng.choice([1, 1.5, 2.5, 4]) ** 0.5
    ring = np.exp(2j * np.pi * np.arange(n_corners) / n_corners) * rng.uniform(0.6, 1.2, n_corners)
    corners = size * ((ring.real + 0.8) * stretch + 1j * ring.imag / stretch)
    middle, marks = corners.mean(), []
    mark_colours = rng.integers(1, n_colours, 3)
    for _ in range(rng.choice([0, 0, 1, 1, 2, 4]) if size > 20 else 0):
        place, extent = middle + 0.4 * size * _scatter(rng), size * rng.uniform(0.08, 0.3)
        kind, pen = rng.choice(["spot", "band", "cut", "stroke"]), rng.choice([0, 0, 1, 2])
        marks.append((kind, place, extent, rng.uniform(0, 7), rng.choice(mark_colours), pen))
    angle, swing = rng.uniform(-3, 3), 0.1 * _scatter(rng)
    colour, merges = rng.integers(1, n_colours), False
    if parent is not None:
        angle = np.angle(joint - shapes[parent].corners.mean()) + rng.normal(0, 0.5)
        swing *= 3.2
        if rng.random() < 0.35:
            colour, merges = shapes[parent].colour, rng.random() < 0.6
    shapes.append(
        _Shape(parent, corners, joint, angle, swing, colour, rng.random() < 0.7, merges, marks)
    )
    index = len(shapes) - 1
    for _ in range(rng.integers(2, 6) if level == 0 else rng.integers(3) * (level < 3)):
        hinge = middle + (rng.choice(corners) - middle) * rng.uniform(0.6, 0.95)
        _grow(shapes, rng, n_colours, index, hinge, size * rng.uniform(0.4, 0.75), level + 1)


def _draw(
    layers: HostArray,
    shape: _Shape,
    pose: tuple[complex, complex, int],
    rng: np.random.Generator,
    boil: float,
    width: int,
) -> None:
    """The layers are patch, colour, pen and loose strokes."""
    origin, axis, group = pose
    size = np.abs(shape.corners - shape.corners.mean()).mean()
    outline = origin + axis * (shape.corners + boil * size * _scatter(rng, len(shape.corners)))
    for _ in range(3 * shape.is_round):
        edges = np.roll(outline, -1) - outline
        outline = (outline[:, None] + edges[:, None] * [0.25, 0.75]).ravel()
    inside = np.zeros(layers.shape[1:], np.uint8)
    cv2.fillPoly(inside, [np.column_stack([outline.real, outline.imag]).astype(np.int32)], 1)
    ys, xs = np.nonzero(inside)
    points = (xs + 1j * ys - origin) / axis
    values = np.repeat([[group * _MARKS_PER_SHAPE], [shape.colour], [0], [0]], len(ys), axis=1)
    for number, (kind, place, extent, angle, colour, pen) in enumerate(shape.marks, start=1):
        turn = np.exp(1j * (angle + rng.normal(0, 2 * boil)))
        local = (points - place - boil * size * _scatter(rng)) * turn
        extent *= np.exp(rng.normal(0, 2 * boil))
        bent = local.real + local.imag**2 / size / 4
        if kind == "stroke":
            values[3] |= (np.abs(bent) < 0.6 * width + 0.3) & (np.abs(local.imag) < 3 * extent)
            continue
        spot = np.hypot(local.real, 1.5 * local.imag) < extent
        marked = {"spot": spot, "band": np.abs(local.real) < 0.7 * extent, "cut": bent > extent}[
            kind
        ]
        values[1, marked] = colour
        values[2 if pen else 0, marked] = pen or group * _MARKS_PER_SHAPE + number
    layers[:, ys, xs] = values


def tiles(seed: int, n_frames: int) -> Cartoon:
    """Grids, cells, balls and wheels, where only the place tells one region from the next."""
    rng = np.random.default_rng([seed, 3])
    rows, cols = int(rng.choice([300, 420])), int(rng.choice([420, 560]))
    palette, width = _palette(rng, rng.integers(4, 20)), rng.integers(1, 3)
    colours = np.r_[0, rng.integers(1, len(palette), 1000)]
    ys, xs = np.ogrid[:rows, :cols]
    scenery = np.zeros((rows, cols), np.int32)
    if rng.random() < 0.4:
        sites = rng.uniform(0, cols, 10) + 1j * rng.uniform(0, rows, 10)
        scenery += 1 + np.abs((xs + 1j * ys)[..., None] - sites).argmin(axis=-1)
    patterns, sizes, spread = [
        (["grid"], (0.25, 0.5), 0.1),
        (["cells"], (0.25, 0.45), 0.1),
        (["ball"] * rng.integers(4, 12), (0.07, 0.07 + 0.02 * rng.integers(2)), 0.4),
        (rng.choice(["grid", "rings", "wheel"], rng.integers(2, 5)), (0.12, 0.22), 0.4),
    ][seed % 4]
    things = [
        (
            pattern,
            complex(*np.array([cols, rows]) * rng.uniform(0.5 - spread, 0.5 + spread, 2)),
            rows * rng.uniform(*sizes),
            rng.choice([3, 8, 16]) * _scatter(rng),
            rng.choice([0, rng.normal(0, 0.15)]),
            (rng.integers(2, 7), rng.integers(1, 5), 0.5 * _scatter(rng, rng.integers(6, 25))),
        )
        for pattern in patterns
    ]
    pictures = []
    for frame in range(n_frames):
        patch, phases = scenery.copy(), rng.uniform(0, 7, 2)
        wobble = rng.uniform(0, 2) * (
            np.sin(ys / 30 + phases[0]) + 1j * np.sin(xs / 30 + phases[1])
        )
        for number, (pattern, place, size, speed, spin, layout) in enumerate(things):
            offsets = xs + 1j * ys + wobble - place - speed * (frame - n_frames / 2)
            local = offsets * np.exp(1j * spin * frame) / size
            square = np.maximum(np.abs(local.real), np.abs(local.imag))
            inside = (square if pattern == "grid" else np.abs(local)) < 1
            patch[inside] = 20 + 60 * number + _tile_at(local[inside], pattern, *layout)
        pictures.append(_ink(patch, colours[patch], 0 * patch, 0 * patch, palette, width, rng))
    return Cartoon(*np.stack(pictures, axis=1))


def _tile_at(
    points: HostArray, pattern: str, across: int, down: int, sites: HostArray
) -> HostArray:
    if pattern == "grid":
        return (points.real + 1) * across // 2 * 7 + (points.imag + 1) * down // 2
    if pattern == "cells":
        return np.abs(points[:, None] - sites).argmin(axis=1)
    if pattern == "wheel":
        return (np.angle(points) / np.pi + 1) * across // 2 % across
    return np.abs(points) * (min(across, 4) if pattern == "rings" else 1) // 1


def _ink(
    patch: HostArray,
    colour: HostArray,
    pen: HostArray,
    strokes: HostArray,
    palette: HostArray,
    width: int,
    rng: np.random.Generator,
) -> tuple[HostArray, HostArray]:
    def borders(image: HostArray) -> HostArray:
        return ndimage.maximum_filter(image, width + 1) != ndimage.minimum_filter(image, width + 1)

    main = borders(patch) | (strokes > 0)
    trace = borders(colour) & ~main
    for y, x in rng.permutation(np.argwhere(main))[: rng.choice([0, 0, 2, 5])]:
        main[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2] = False
    lines, painted = palette[0 * colour], palette[colour]
    lines[trace] = _PENS[ndimage.maximum_filter(pen, width + 1)[trace]]
    lines[main] = painted[main] = _BLACK
    return lines, painted


def _palette(rng: np.random.Generator, n_colours: int) -> HostArray:
    paints = np.insert(rng.integers(70, 210, (n_colours, 3)), 3, 255, axis=1)
    return np.vstack([PAPER, paints]).astype(np.uint8)


def _scatter(rng: np.random.Generator, size: int | None = None) -> HostArray:
    return rng.normal(size=size) + 1j * rng.normal(size=size)


STYLES = {"jointed figures": figures, "free shapes": free_shapes, "repeated tiles": tiles}
