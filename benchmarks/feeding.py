"""How fast one worker fills a batch buffer from each format, against the format's own library.

The frames are noisy JUNGFRAU-sized uint16, and the files are in the page cache, so this measures
decoding and copying, not the disk. Each contender reads pieces of 16 frames, on 1 and on 2 threads.
"""

import json
import statistics
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import h5py
import hdf5plugin
import numpy as np
import zarr
from _harness import Contender, Report, argument_parser, describe_machine, race
from numpy.typing import NDArray

import gpuflow

PIECE_FRAMES = 16
THREADS = (1, 2)

Frames = NDArray[np.uint16]
# Fills the array with the frames of the slice.
Reader = Callable[[slice, Frames], object]


class Format(NamedTuple):
    """The frames in one format, and the usual way to read it."""

    name: str
    path: Path
    peer_name: str
    peer: Reader


def sliced(array: Any) -> Reader:
    """Read by slicing."""
    return lambda piece, out: np.copyto(out, array[piece])


def from_file(path: Path, header_bytes: int, record: np.dtype[Any]) -> Reader:
    """Read records that end in a frame with numpy.fromfile."""

    def read(piece: slice, out: Frames) -> None:
        offset = header_bytes + piece.start * record.itemsize
        out[...] = np.fromfile(path, record, len(out), offset=offset)["frame"]

    return read


def write_raw_set(folder: Path, frames: Frames) -> Path:
    """A JUNGFRAU run of one port and one file, with no packet lost."""
    with (folder / "run_d0_f0_0.raw").open("wb") as file:
        for number, frame in enumerate(frames):
            file.write(struct.pack("<Q4xI96x", number, -(-frame.nbytes // 8192)) + frame.tobytes())
    master = {
        "Detector Type": "Jungfrau",
        "Geometry": {"x": 1, "y": 1},
        "Pixels": {"x": frames.shape[2], "y": frames.shape[1]},
        "Image Size": frames[0].nbytes,
    }
    (folder / "run_master_0.json").write_text(json.dumps(master))
    return folder / "run_master_0.json"


def formats(folder: Path, frames: Frames) -> Iterator[Format]:
    """Write the frames in each format in turn."""
    frame = ("frame", "<u2", frames.shape[1:])
    path = folder / "ingested.zarr"
    gpuflow.ingest(frames, path, chunks=PIECE_FRAMES, workers=0, quiet=True)
    yield Format("Zarr from ingest", path, "zarr", sliced(zarr.open_array(path / "frames")))

    path, chunks = folder / "plain.zarr", (PIECE_FRAMES, *frames.shape[1:])
    array = zarr.create_array(path, data=frames, chunks=chunks, compressors=None)
    yield Format("Zarr, uncompressed", path, "zarr", sliced(array))

    np.save(path := folder / "frames.npy", frames)
    header_bytes = path.stat().st_size - frames.nbytes
    yield Format("npy", path, "numpy.fromfile", from_file(path, header_bytes, np.dtype([frame])))

    path, record = write_raw_set(folder, frames), np.dtype([("header", "V112"), frame])
    peer = from_file(folder / "run_d0_f0_0.raw", 0, record)
    yield Format("raw set", path, "numpy.fromfile", peer)

    path, chunks = folder / "frames.h5", (1, *frames.shape[1:])
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=frames, chunks=chunks, **hdf5plugin.Bitshuffle())
    with h5py.File(path) as file:
        data = file["data"]
        yield Format(
            "HDF5, bitshuffle-LZ4", path, "h5py", lambda at, out: data.read_direct(out, at)
        )


def measure(report: Report, form: Format, frames: Frames, threads: int, repeats: int) -> None:
    """Add one row."""
    source, batch = gpuflow.open_frames(form.path), np.empty_like(frames)
    starts = range(0, len(frames), PIECE_FRAMES)
    pieces = [slice(start, min(start + PIECE_FRAMES, len(frames))) for start in starts]
    readers: dict[str, Reader] = {
        "ours": lambda piece, out: source.read((piece, *source.whole[1:]), out),
        "peer": form.peer,
    }
    cpu_seconds: dict[str, list[float]] = {name: [] for name in readers}

    def contender(name: str) -> Contender:
        def run() -> None:
            start = time.process_time()
            list(pool.map(lambda piece: readers[name](piece, batch[piece]), pieces))
            cpu_seconds[name].append(time.process_time() - start)

        return Contender(run, answer=lambda: batch, prepare=lambda: batch.fill(0))

    with ThreadPoolExecutor(threads) as pool:
        written = Contender(lambda: None, answer=lambda: frames)
        timings = race({"written": written} | {name: contender(name) for name in readers}, repeats)
    megabytes = frames.nbytes / 1e6
    report.add_row(
        f"{threads} thread{'s' * (threads > 1)}",
        format=form.name,
        mb_per_s=megabytes / timings["ours"].median,
        mb_per_cpu_s=megabytes / statistics.median(cpu_seconds["ours"]),
        peer=form.peer_name,
        peer_mb_per_s=megabytes / timings["peer"].median,
        peer_mb_per_cpu_s=megabytes / statistics.median(cpu_seconds["peer"]),
        speed_up=timings["peer"].median / timings["ours"].median,
        **timings["ours"].figures(),
    )


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, frames=192, rows=512, cols=1024, repeats=9)
    settings = vars(parser.parse_args(argv))
    json_path = settings.pop("json")
    report = Report("Feeding one worker", describe_machine("h5py", "hdf5plugin"), settings)
    rng = np.random.default_rng(0)
    frames = np.empty([settings[axis] for axis in ("frames", "rows", "cols")], np.uint16)
    pedestal = rng.normal(3000, 200, frames.shape[1:]).astype(np.float32)
    for frame in frames:
        frame[...] = pedestal + 12 * rng.standard_normal(frame.shape, np.float32)
    with TemporaryDirectory() as folder:
        for form in formats(Path(folder), frames):
            for threads in THREADS:
                measure(report, form, frames, threads, settings["repeats"])
    report.publish(json_path)


if __name__ == "__main__":
    main()
