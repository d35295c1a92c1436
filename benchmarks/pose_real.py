"""Tracking a real mouse: accuracy against its outline, speed on one core, and memory.

`--data` holds real_mouse.npz, with 450 frames of `heights` in mm at 1.86 mm a pixel. No measure
uses the fit's own cost. The outline is the largest shape over 12 mm that is 5 pixels thick, and
its head is the end that leads when it walks. Compilation is excluded.

Memory is the peak of the whole command, in one process, on those frames played back and forth.
Its searches are cut short, which changes no array's size, unless `--full-search` is given.
"""

import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
import zarr
from _harness import CAN_PIN, Report, argument_parser, describe_machine, one_core, usage_of
from numpy.typing import NDArray
from scipy import ndimage

import gpuflow
from gpukernels.pose import HeightCamera, make_rodent, render

PIXEL_MM, RATE = 1.86, 30
_OUTLINE_MM, _DISC = 12, np.hypot(*np.mgrid[-2:3, -2:3]) <= 2.3
_WALKING_MM_PER_S, _ELONGATED = 100, 1.5
_CHUNK_FRAMES = 50
# Between a run whose batches are full and a long one, for a few numbers a frame.
_MOST_GROWTH_BYTES_PER_FRAME = 1000
_FULL_BATCHES = 4500


class Shapes(NamedTuple):
    """By frame: the centre in mm and the long axis, both as x + iy, and length over width."""

    centre: NDArray[Any]
    axis: NDArray[Any]
    elongation: NDArray[Any]


def outlines_of(heights: NDArray[Any]) -> NDArray[np.bool_]:
    """The animal in each frame."""
    masks = []
    for frame in heights:
        labels, _ = ndimage.label(ndimage.binary_opening(frame >= _OUTLINE_MM, _DISC))
        masks.append(labels == 1 + np.bincount(labels[labels > 0] - 1).argmax())
    return np.array(masks)


def shapes_of(masks: NDArray[np.bool_]) -> Shapes:
    """From their moments."""
    found = []
    for mask in masks:
        rows, cols = np.nonzero(mask)
        at = PIXEL_MM * (cols + 0.5 - mask.shape[1] / 2 + 1j * (mask.shape[0] / 2 - rows - 0.5))
        long, both = np.mean((at - at.mean()) ** 2), np.var(at)
        elongation = np.sqrt((both + abs(long)) / (both - abs(long)))
        found.append((at.mean(), np.exp(0.5j * np.angle(long)), elongation))
    return Shapes(*map(np.array, zip(*found, strict=True)))


def reference_heads(shapes: Shapes) -> NDArray[Any]:
    """The end that leads in the nearest walk, carried from frame to frame through the stops."""
    swaps = np.append(False, (shapes.axis[1:] * shapes.axis[:-1].conj()).real < 0)
    axis = shapes.axis * (-1) ** np.cumsum(swaps)
    velocity = np.pad((shapes.centre[6:] - shapes.centre[:-6]) * RATE / 6, 3)
    walks = np.flatnonzero((abs(velocity) > _WALKING_MM_PER_S) & (shapes.elongation > _ELONGATED))
    # The axis is lost where the outline is round, so each stretch between has its own vote.
    stretch = np.cumsum(shapes.elongation < 1.15)
    leads = np.bincount(stretch[walks], (velocity * axis.conj()).real[walks], stretch[-1] + 1)
    nearest = walks[np.abs(np.arange(len(axis))[:, None] - walks).argmin(axis=1)]
    votes = np.where(leads[stretch] != 0, leads[stretch], leads[stretch[nearest]])
    return np.asarray(axis * np.sign(votes))


def measure_accuracy(report: Report, heights: NDArray[Any], track: xr.Dataset) -> None:
    """Add the targets for accuracy. Errors are medians over the tracked frames."""
    masks, tracked = outlines_of(heights), track["status"].to_numpy() == 0
    shapes = shapes_of(masks)
    heads = reference_heads(shapes)[tracked]
    pose, joints = track["pose"].to_numpy()[tracked], track["joints"].to_numpy()[tracked]
    masks, heights, centre = masks[tracked], heights[tracked], shapes.centre[tracked]
    long = shapes.elongation[tracked] > _ELONGATED
    drawn = render(make_rodent(), pose, HeightCamera(heights.shape[1:], PIXEL_MM), device="cpu")
    body = drawn >= _OUTLINE_MM
    spine = (joints[:, -1, :2] - joints[:, 0, :2]) @ (1, 1j)
    iou = (body & masks).sum(axis=(1, 2)) / (body | masks).sum(axis=(1, 2))
    residual = np.where(masks, np.abs(drawn - heights), 0).sum(axis=(1, 2)) / masks.sum(axis=(1, 2))

    def off_axis(direction: NDArray[Any]) -> float:
        return float(np.median(np.abs(np.angle((direction / heads)[long] ** 2, deg=True))) / 2)

    report.at_least("frames tracked", int(tracked.sum()), round(430 / 450 * len(tracked)))
    reversed_percent = 100 * np.mean((spine / heads).real[long] < 0)
    report.at_most("head and tail reversed, %", reversed_percent, 2)
    report.at_most(
        "rz against the long axis, degrees", off_axis(np.exp(1j * np.radians(pose[:, 5]))), 10
    )
    report.at_most("rump-to-head line against it, degrees", off_axis(spine), 4)
    report.at_most(
        "frames with a joint under the floor", int((joints[..., 2] < 0).any(axis=1).sum()), 0
    )
    off_centre = float(np.median(np.abs(shapes_of(body).centre - centre)))
    report.at_most("centre of the drawn body, error in mm", off_centre, 1.5)
    report.at_least("silhouette IoU", float(np.median(iou)), 0.83)
    report.at_least("silhouette IoU, 5th percentile", float(np.quantile(iou, 0.05)), 0.7)
    report.at_most("height residual in the outline, mm", float(np.median(residual)), 3)
    path = np.abs(np.diff(pose[:, :2] @ (1, 1j))).sum() / np.abs(np.diff(centre)).sum()
    report.add_row(
        "track",
        path_over_the_outlines=float(path),
        evaluations_per_frame=float(track["evaluations"].mean()),
        rearing_frames=int(track["rearing"].sum()),
        warnings=len(track.attrs["warnings"]),
    )


def measure_speed(report: Report, heights: NDArray[Any], folder: Path) -> xr.Dataset:
    """Add the target for the whole job on one core, and return its result."""
    options: dict[str, Any] = {"pixel_size": PIXEL_MM, "workers": 0, "device": "cpu", "quiet": True}
    with one_core():
        gpuflow.track_pose(heights[:40], folder / "warm.zarr", **options)
        wall, cpu = time.perf_counter(), time.process_time()
        track = gpuflow.track_pose(heights, folder / "track.zarr", **options)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    report.add_row("whole job", frames_per_s=len(heights) / wall, per_cpu_s=len(heights) / cpu)
    report.at_least("frames a second on one core", len(heights) / wall, 30)
    assert isinstance(track, xr.Dataset)
    return track


def measure_memory(
    report: Report, heights: NDArray[Any], longest: int, full: bool, folder: Path
) -> None:
    """Add the table and the target for memory."""
    there_and_back, peaks = np.concatenate([heights, heights[::-1]]), {}
    for n_frames in sorted({len(heights), min(_FULL_BATCHES, longest), longest}):
        source, shape = folder / f"{n_frames}.zarr", heights.shape[1:]
        frames = zarr.create_array(
            source, shape=(n_frames, *shape), dtype=heights.dtype, chunks=(_CHUNK_FRAMES, *shape)
        )
        for start in range(0, n_frames, len(there_and_back)):
            frames[start : start + len(there_and_back)] = there_and_back[: n_frames - start]
        command = [sys.executable, "-m", "gpuflow", "track-pose", str(source), f"{source}.out"]
        command += ["--pixel-size", str(PIXEL_MM), "--workers", "0", "--device", "cpu", "--quiet"]
        usage = usage_of(
            command if full else [*command, "--population", "16", "--generations", "6"]
        )
        peaks[n_frames] = usage.peak_bytes
        report.add_row(
            "memory", frames=n_frames, peak_mb=usage.peak_bytes / 1e6, seconds=usage.seconds
        )
    if longest > _FULL_BATCHES:
        growth = (peaks[longest] - peaks[_FULL_BATCHES]) / (longest - _FULL_BATCHES)
        report.at_most("growth of the peak, bytes a frame", growth, _MOST_GROWTH_BYTES_PER_FRAME)
    report.at_most(
        "longest run's peak over the shortest's", peaks[longest] / min(peaks.values()), 1.25
    )


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, frames=450, longest=54_000)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER", help="see above")
    parser.add_argument("--no-memory", action="store_true", help="skip the long runs")
    parser.add_argument("--full-search", action="store_true", help="in the long runs too")
    options = parser.parse_args(argv)
    files = sorted(options.data.glob("**/real_mouse.npz"))
    if not files:
        parser.error(f"{options.data} holds no real_mouse.npz; give the folder of the sample data")
    heights = np.load(files[0])["heights"][: options.frames]
    report = Report(
        "Tracking a real mouse, with no mask",
        describe_machine(),
        {"frames": len(heights), "pinned": CAN_PIN},
    )
    with tempfile.TemporaryDirectory() as name:
        measure_accuracy(report, heights, measure_speed(report, heights, Path(name)))
        if not options.no_memory:
            measure_memory(report, heights, options.longest, options.full_search, Path(name))
    report.publish(options.json)


if __name__ == "__main__":
    main()
