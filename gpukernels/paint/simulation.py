"""Generated cuts with known colours, for the demo, tests and benchmarks.

A cut shows jointed creatures whose limbs swing across one another. Each drawing is also warped a
little, as no two drawings by hand are alike.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

PAPER = (255, 255, 255, 0)
_BLACK, _RED, _BLUE = (0, 0, 0, 255), (255, 0, 0, 255), (0, 0, 255, 255)
_N_COLOURS = 7
_SHADOW, _HIGHLIGHT = 1, 2
_DRAWINGS_PER_CYCLE = 8


class Cartoon(NamedTuple):
    """Line drawings and their finished cels, each (frames, rows, cols, 4) uint8 RGBA."""

    lines: NDArray[np.uint8]
    painted: NDArray[np.uint8]


@dataclass
class _Part:
    """A rounded shape hinged at one end. Points are complex, with the parent's axis along x."""

    joint: complex
    angle: float
    length: float
    width: float
    colour: int
    depth: float
    swing: complex = 0
    squareness: float = 2.0
    taper: float = 0.0
    cuff: tuple[float, int] | None = None  # where it starts along the part, and its colour
    tone: int = 0
    children: list["_Part"] = field(default_factory=list)


def cartoon(
    n_frames: int = 8,
    shape: tuple[int, int] = (540, 720),
    *,
    seed: int = 0,
    creatures: int = 1,
    motion: float = 1.0,
    line_width: int = 2,
    gaps: int = 0,
) -> Cartoon:
    """Draw a cut.

    Parameters
    ----------
    motion
        Scales all movement. At 1, limbs swing by up to 25 degrees between drawings.
    gaps
        Breaks of 3 pixels in each drawing's lines.
    """
    rng = np.random.default_rng(seed)
    palette = rng.integers(90, 215, (_N_COLOURS, 1, 3)) + np.array([[0], [-35], [35]])
    colours = np.vstack([PAPER, np.insert(palette.reshape(-1, 3), 3, 255, axis=1)]).astype(np.uint8)
    size = min(shape[0], shape[1] / creatures**0.5) * 0.3
    cast = [_creature(rng, size) for _ in range(creatures)]
    lines, painted = np.empty((2, n_frames, *shape, 4), np.uint8)
    for frame in range(n_frames):
        canvas = _Canvas(shape, rng, size)
        beat = np.exp(2j * np.pi * frame / _DRAWINGS_PER_CYCLE)
        for place, body in enumerate(cast):
            centre = shape[1] * (place + 0.5) / creatures + 0.5j * shape[0]
            sway = motion * size * (0.25 * beat.imag + 0.06j * (beat**2).real)
            canvas.pose(body, centre + sway + 0.4j * size, 0.0, motion * beat)
        lines[frame], painted[frame] = canvas.ink(colours, line_width, gaps)
    return Cartoon(lines, painted)


def _creature(rng: np.random.Generator, size: float) -> _Part:
    def colour() -> int:
        return int(rng.integers(_N_COLOURS))

    def part(joint: complex, angle: float, length: float, width: float, **rest: Any) -> _Part:
        shape: dict[str, Any] = {
            "squareness": rng.uniform(1.7, 4),
            "taper": rng.uniform(-0.3, 0.3),
            "tone": rng.choice([0, 0, 0, _SHADOW, _SHADOW, _HIGHLIGHT]),
        }
        return _Part(joint, angle, length, width, **shape | rest)

    def swing(radians: float) -> complex:
        return complex(radians * np.exp(2j * np.pi * rng.random()))

    def limb(joint: complex, angle: float, depth: float, look: NDArray[Any]) -> _Part:
        """Paired limbs share their `look`: thickness, then colours from the body outwards."""
        length, width = 0.48 * size, look[0] * size
        end = part(
            0.9 * length, 0.5, 0.2 * size, 0.9 * width, colour=int(look[3]), depth=depth - 0.2
        )
        lower = part(
            0.85 * length, 0.3, length, 0.85 * width, colour=int(look[2]), depth=depth - 0.1
        )
        upper = part(joint, angle, length, width, colour=int(look[1]), depth=depth)
        upper.swing, lower.swing, end.swing = swing(0.55), swing(0.45), swing(0.3)
        upper.children, lower.children = [lower], [end]
        return upper

    skin, width = colour(), rng.uniform(0.22, 0.36) * size
    body = part(0, -np.pi / 2, size, width, colour=colour(), depth=0, swing=swing(0.12))
    body.cuff = (rng.uniform(0.3, 0.6), colour())
    for along, spread in ((0.8, 2.2), (0.12, 2.8)):
        look = np.array([rng.uniform(0.06, 0.11), colour(), rng.choice([skin, colour()]), colour()])
        for side in (-1, 1):
            body.children.append(
                limb(along * size + 0.5j * side * width, side * spread, side, look)
            )
    tail = part(0.2 * size, 1.5, 0.9 * size, 0.06 * size, colour=skin, depth=-2, swing=swing(0.4))
    tail.cuff = (0.7, colour())
    radius = rng.uniform(0.24, 0.34) * size
    head = part(0.9 * size, 0, 2 * radius, radius, colour=skin, depth=2, swing=swing(0.2))
    body.children += [tail, head]

    ear, eye, pupil, trim = colour(), colour(), colour(), colour()
    for side in (-1, 1):
        tip, socket = radius * (1.6 + 0.5j * side), radius * (0.9 + 0.42j * side)
        head.children += [
            part(tip, 0.6 * side, radius, 0.25 * radius, colour=ear, depth=1.5, swing=swing(0.4)),
            part(socket, 0, 0.6 * radius, 0.24 * radius, colour=eye, depth=3, tone=0),
            part(
                socket + 0.1 * radius, 0, 0.3 * radius, 0.11 * radius, colour=pupil, depth=4, tone=0
            ),
        ]
    for owner in (head, body, body, body)[: rng.integers(1, 5)]:
        joint = owner.length * rng.uniform(0.2, 0.7) + 1j * owner.width * rng.uniform(-0.4, 0.4)
        extent = rng.uniform(0.07, 0.16) * size
        badge = part(
            joint, rng.uniform(-3, 3), extent, extent / 3, colour=trim, depth=owner.depth + 0.5
        )
        owner.children.append(badge)
    return body


class _Canvas:
    """One drawing in the making: which patch and which colour lie on top at each pixel."""

    def __init__(self, shape: tuple[int, int], rng: np.random.Generator, size: float) -> None:
        self._rng = rng
        self._depth = np.full(shape, -np.inf)
        self._patch, self._colour = np.zeros((2, *shape), np.int32)
        self._n_parts = 0
        ys, xs = np.ogrid[: shape[0], : shape[1]]
        waves = [np.sin(rng.uniform(3, 8) * at / size + rng.uniform(0, 7)) for at in (ys, xs) * 2]
        self._points = (
            xs + 1j * ys + 0.012 * size * (waves[0] + waves[1] + 1j * (waves[2] + waves[3]))
        )

    def pose(self, part: _Part, origin: complex, heading: float, beat: complex) -> None:
        """Draw a part and all that hang on it."""
        joint = origin + part.joint * np.exp(1j * heading)
        heading += part.angle + (part.swing * beat).imag
        middle = joint + part.length / 2 * np.exp(1j * heading)
        reach = 0.7 * part.length + part.width
        window = tuple(
            slice(max(0, int(at - reach)), max(0, int(at + reach)))
            for at in (middle.imag, middle.real)
        )
        local = (self._points[window] - middle) * np.exp(-1j * heading)
        along = local.real / (part.length / 2)
        across = local.imag / (part.width * (1 + part.taper * along.clip(-1, 1)))
        inside = np.abs(along) ** part.squareness + np.abs(across) ** part.squareness < 1
        inside &= self._depth[window] <= part.depth
        in_cuff = along > (2 * part.cuff[0] - 1 if part.cuff else np.inf)
        colour = np.where(in_cuff, part.cuff[1] if part.cuff else 0, part.colour)
        tone = part.tone * (across + 0.3 * along**2 > 0.5 + 0.1 * beat.real)
        self._n_parts += 1
        self._depth[window][inside] = part.depth
        self._patch[window][inside] = (2 * self._n_parts + in_cuff)[inside]
        self._colour[window][inside] = (1 + 3 * colour + tone)[inside]
        for child in part.children:
            self.pose(child, joint, heading, beat)

    def ink(
        self, colours: NDArray[np.uint8], line_width: int, gaps: int
    ) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """The line drawing and the finished cel."""

        def borders(image: NDArray[Any]) -> NDArray[Any]:
            extent = line_width + 1
            highest = ndimage.maximum_filter(image, extent)
            return np.asarray(highest != ndimage.minimum_filter(image, extent))

        main, trace = borders(self._patch), borders(self._colour)
        trace &= ~main
        toned = ndimage.maximum_filter(self._colour, line_width + 1)
        spots = np.argwhere(main)
        for y, x in self._rng.permutation(spots)[:gaps]:
            main[max(0, y - 1) : y + 2, max(0, x - 1) : x + 2] = False
        lines = np.empty((*main.shape, 4), np.uint8)
        lines[:] = PAPER
        lines[trace] = np.where((toned[trace, None] - 1) % 3 == _HIGHLIGHT, _RED, _BLUE)
        painted = colours[np.where(trace, toned, self._colour)]
        lines[main] = painted[main] = _BLACK
        return lines, painted
