"""From depth frames to windows that show one animal from straight above."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpukernels.device import Device, select_backend
from gpukernels.device.arrays import Array, HostArray, is_device_array, to_host
from gpukernels.device.threads import for_each_span, thread_count
from gpukernels.pose import cuda_sighting
from gpukernels.pose.blobs import HEIGHT_BINS, MOST_BLOBS, Cuts
from gpukernels.pose.following import Follower
from gpukernels.pose.survey import Layout

_STORED_TYPES = (np.uint8, np.uint16, np.float32)
# A cell's height, label, place in a queue or area, and two flags; and its three constants, twice.
_CELL_BYTES, _CONSTANT_BYTES = 14, 24
_FRAMES_PER_THREAD, _FRAMES_AT_ONCE = 4, 128


class Sighted(NamedTuple):
    """One row for each frame, or for each candidate. Lengths are in mm.

    Attributes
    ----------
    window
        (rows, side, side) float32 heights above the floor, without perspective and with y up. All
        but the animal is 0, and NaN is unknown.
    offset, centre
        (rows, 2): the x and y of the window's middle, and of the outline's.
    axis
        Of the outline, in degrees from x towards y. Either end may be the head.
    length, width, elongation
        Of the ellipse with the outline's moments, and their ratio.
    area, height
        Of the outline with its holes, and the 90th percentile of its heights.
    found
        Where False, the window and the offset are 0 and the measures NaN.
    n_animals
        In the frame. A candidate counts itself, unless it is over a wall.
    """

    window: HostArray
    offset: HostArray
    centre: HostArray
    axis: HostArray
    elongation: HostArray
    area: HostArray
    length: HostArray
    width: HostArray
    height: HostArray
    found: HostArray
    n_animals: HostArray


def sight(
    layout: Layout, frames: Array, *, device: Device = "auto", threads: int | None = None
) -> Sighted:
    """Follow the animal through (frames, rows, cols) as they are stored. `survey` gives `layout`.

    Examples
    --------
    >>> from gpukernels.pose import HeightCamera, make_rodent, simulate_video
    >>> from gpukernels.pose.survey import survey
    >>> camera = HeightCamera((100, 100), pixel_size=3.0)
    >>> frames, poses = simulate_video(make_rodent(), camera, 12, roam=70)
    >>> layout = survey(frames.__getitem__, len(frames), camera, min_height=6).layout
    >>> bool(sight(layout, frames, device="cpu").found.all())
    True
    """
    follower, parts = Follower(layout), []
    for start in range(0, max(1, len(frames)), _FRAMES_AT_ONCE):
        batch = frames[start : start + _FRAMES_AT_ONCE]
        frame, candidates = find_candidates(layout, batch, device=device, threads=threads)
        parts.append(followed(follower, len(batch), frame, candidates))
    return _joined(parts)


def find_candidates(
    layout: Layout, frames: Array, *, device: Device = "auto", threads: int | None = None
) -> tuple[HostArray, Sighted]:
    """Every shape of about the animal's size, and the index of its frame."""
    if frames.dtype not in _STORED_TYPES:
        with np.errstate(over="ignore"):
            frames = to_host(frames).astype(np.float32)
    if select_backend(device, frames) == "gpu":
        return _measured(layout, *cuda_sighting.cut_windows(layout, frames))
    from gpukernels.pose import cpu_sighting  # Numba takes a while to import.

    assert not is_device_array(frames)
    stack, parts = np.ascontiguousarray(frames), {}

    def work(start: int, stop: int) -> None:
        frame, found = _measured(layout, *cpu_sighting.cut_windows(layout, stack[start:stop]))
        parts[start] = frame + start, found

    for_each_span(work, len(stack), _FRAMES_PER_THREAD, thread_count(threads))
    indices, candidates = zip(*(parts[start] for start in sorted(parts)), strict=True)
    return np.concatenate(indices), _joined(candidates)


def followed(follower: Follower, n_frames: int, frame: HostArray, candidates: Sighted) -> Sighted:
    """Of the candidates of the next `n_frames`, the one in each that continues the track."""
    choice, n_animals = follower.choose(
        n_frames, frame, candidates.centre, candidates.area, candidates.n_animals > 0
    )
    found, columns = choice >= 0, {}
    for name, values in candidates._asdict().items():
        is_measure = values.dtype == np.float64 and name != "offset"
        column = np.full((n_frames, *values.shape[1:]), np.nan if is_measure else 0, values.dtype)
        column[found] = values[choice[found]]
        columns[name] = column
    return Sighted(**columns)._replace(n_animals=n_animals)


def windows_bytes(layout: Layout, n_frames: int) -> int:
    """The most that the candidates of some frames take."""
    measures = 256
    return n_frames * MOST_BLOBS * (4 * layout.side**2 + measures)


def searching_bytes(layout: Layout, n_frames: int) -> int:
    """The scratch for frames that are searched at once: a GPU's batch, or one for each thread."""
    return n_frames * layout.ground.size * (_CELL_BYTES + _CONSTANT_BYTES)


def _joined(parts: Sequence[Sighted]) -> Sighted:
    if len(parts) == 1:
        return parts[0]
    return Sighted(*map(np.concatenate, zip(*parts, strict=True)))


def _measured(
    layout: Layout, cuts: Cuts, windows: HostArray, sums: HostArray
) -> tuple[HostArray, Sighted]:
    kept = sums[:, 0] > 0
    if not kept.all():
        cuts, windows, sums = Cuts(*(column[kept] for column in cuts)), windows[kept], sums[kept]
    n, size, middle = sums[:, 0], layout.pixel_size, (layout.side - 1) / 2
    row, col, row_row, row_col, col_col = sums[:, 1:6].T / n
    # A pixel is a square, not a point.
    xx, yy, xy = col_col - col * col + 1 / 12, row_row - row * row + 1 / 12, row * col - row_col
    difference = np.sqrt((xx - yy) * (xx - yy) + 4 * xy * xy)
    length, width = (size * np.sqrt(8 * (xx + yy + sign * difference)) for sign in (1, -1))
    return cuts.frame, Sighted(
        window=windows,
        offset=cuts.offset,
        centre=cuts.offset + size * np.column_stack([col - middle, middle - row]),
        # Rounded, since NumPy's last bit may depend on an element's place in its array.
        axis=np.degrees(np.arctan2(2 * xy, xx - yy) / 2).round(4),
        elongation=length / width,
        area=n * float(size) ** 2,
        length=length,
        width=width,
        height=(sums[:, 6] + 0.5) * layout.rules.ceiling / HEIGHT_BINS,
        found=np.ones(len(n), bool),
        n_animals=cuts.on_floor.astype(np.uint8),
    )
