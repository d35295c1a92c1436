"""Peak memory of `gpuflow histogram` on a short run and on a long one.

The stores go in a temporary folder (see TMPDIR), one at a time. Wall time is one run of the whole
command, start-up included, on a store that was just written and may be in the page cache. A
small run beforehand fills Numba's cache, so compilation is excluded.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import zarr
from _harness import Report, Usage, argument_parser, describe_machine, usage_of
from _histogram import FrameMaker
from numpy.typing import NDArray
from zarr.codecs import BloscCodec

TARGET_GROWTH = 1.1


def write_store(
    path: Path, shape: tuple[int, int, int], chunk_frames: int, n_bins: int
) -> NDArray[np.int64]:
    """Write narrow frames, and return the counts of the last row as NumPy finds them."""
    n_frames, rows, cols = shape
    store = zarr.create_array(
        str(path),
        shape=shape,
        chunks=(chunk_frames, rows, cols),
        dtype="uint16",
        compressors=BloscCodec(cname="lz4", shuffle="bitshuffle"),
        config={"write_empty_chunks": True},
    )
    maker = FrameMaker("narrow", rows, cols, n_bins)
    buffer = np.empty((chunk_frames, rows, cols), np.uint16)
    last_row = np.zeros((cols, n_bins), np.int64)
    for start in range(0, n_frames, chunk_frames):
        frames = maker.fill(buffer[: n_frames - start])
        store[start : start + len(frames)] = frames
        np.add.at(last_row, (np.arange(cols), frames[:, -1]), 1)
    return last_row


def check_counts(result: Path, n_frames: int, last_row: NDArray[np.int64]) -> None:
    """Stop unless every pixel has all its samples, and the last row has NumPy's counts."""
    counts = np.asarray(zarr.open_array(str(result / "counts"), mode="r")[...])
    if not ((counts.sum(axis=2) == n_frames).all() and np.array_equal(counts[-1], last_row)):
        raise SystemExit(f"No figures: the counts of {n_frames} frames differ from NumPy's.")


def measure(shape: tuple[int, int, int], chunk_frames: int, n_bins: int) -> Usage:
    """Run the command on a new store of this shape, and check its counts."""
    with tempfile.TemporaryDirectory(prefix="gpuflow-benchmark-") as folder:
        store, result = Path(folder, "frames.zarr"), Path(folder, "histogram.zarr")
        last_row = write_store(store, shape, chunk_frames, n_bins)
        job = [sys.executable, "-m", "gpuflow", "histogram", str(store), str(result)]
        bins = ["--bins", str(n_bins), "--range", "-0.5", str(n_bins - 0.5)]
        usage = usage_of([*job, *bins, "--workers", "0", "--device", "cpu", "--quiet"])
        check_counts(result, shape[0], last_row)
    return usage


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(
        __doc__, frames=2000, long_frames=20_000, rows=400, cols=400, bins=1000, chunk_frames=52
    )
    settings = vars(parser.parse_args(argv))
    json_path = settings.pop("json")
    report = Report("Peak memory of gpuflow histogram", describe_machine(), settings)
    rows, cols = settings["rows"], settings["cols"]
    chunk_frames, n_bins = settings["chunk_frames"], settings["bins"]

    measure((chunk_frames, 8, 8), chunk_frames, n_bins)
    peaks = []
    for n_frames in (settings["frames"], settings["long_frames"]):
        usage = measure((n_frames, rows, cols), chunk_frames, n_bins)
        peaks.append(usage.peak_bytes)
        report.add_row(
            "in one process, on the CPU",
            frames=n_frames,
            input_mb=n_frames * rows * cols * 2 / 1e6,
            peak_rss_mb=usage.peak_bytes / 1e6,
            wall_s=usage.seconds,
            frames_per_s=n_frames / usage.seconds,
        )
    report.at_most("peak of the long run over the short run's", peaks[1] / peaks[0], TARGET_GROWTH)
    report.publish(json_path)


if __name__ == "__main__":
    main()
