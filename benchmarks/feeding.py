"""How fast one worker fills a batch buffer from each format, against the format's own library.

The frames are noisy JUNGFRAU-sized uint16, and the files are in the page cache, so this measures
decoding and copying, not the disk. Each contender reads pieces of 16 frames, on 1 and on 2 threads.
The last table is the time to open a folder of one-frame files for a dry run.
"""

import gzip
import json
import statistics
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import fabio
import h5py
import hdf5plugin
import mrcfile
import numpy as np
import tifffile
import zarr
from _harness import Contender, Report, argument_parser, describe_machine, race
from numpy.typing import NDArray
from PIL import Image

import gpuflow

PIECE_FRAMES = 16
THREADS = (1, 2)
PEERS = ("fabio", "h5py", "hdf5plugin", "mrcfile", "pillow", "tifffile")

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

    yield from stacks(folder, frames)
    yield from files_of_one_frame(folder, frames)


def one_by_one(frame_at: Callable[[int], Any]) -> Reader:
    """Read in a plain loop."""

    def read(piece: slice, out: Frames) -> None:
        for index, frame in enumerate(out, piece.start):
            frame[...] = frame_at(index)

    return read


def stacks(folder: Path, frames: Frames) -> Iterator[Format]:
    """TIFF, MRC, EDF and MIB, each as one file."""
    for name, options in {
        "TIFF": {},
        "OME-TIFF": {"ome": True},
        "TIFF, deflate": {"compression": "zlib"},
        "TIFF, LZW": {"compression": "lzw"},
    }.items():
        path = folder / "frames.tif"
        tifffile.imwrite(
            path, frames, photometric="minisblack", metadata={"axes": "TYX"}, **options
        )
        with tifffile.TiffFile(path) as tiff:
            tiff.filehandle.set_lock(True)
            pages = list(tiff.pages)
            peer = one_by_one(lambda index, pages=pages: pages[index].asarray(maxworkers=1))
            yield Format(name, path, "tifffile", peer)

    mrcfile.write(path := folder / "frames.mrcs", frames)
    with mrcfile.mmap(path) as file:
        yield Format("MRC", path, "mrcfile.mmap", sliced(file.data))

    image = fabio.edfimage.EdfImage(frames[0])
    for frame in frames[1:]:
        image.append_frame(data=frame)
    image.write(path := folder / "frames.edf")

    def read_edf(piece: slice, out: Frames) -> None:
        with fabio.open(path) as file:  # Anew, since it keeps every frame that it has read.
            one_by_one(lambda index: file.get_frame(index).data)(piece, out)

    yield Format("EDF", path, "fabio", read_edf)

    record = np.dtype([("header", "S384"), ("frame", ">u2", frames.shape[1:])])
    records = np.empty(len(frames), record)
    records["header"] = f"MQ1,000001,00384,01,{frames.shape[2]},{frames.shape[1]},U16,1x1,01,"
    records["frame"] = frames
    records.tofile(mib := folder / "frames.mib")
    yield Format("MIB", mib, "numpy.fromfile", from_file(mib, 0, record))


def files_of_one_frame(folder: Path, frames: Frames) -> Iterator[Format]:
    """Folders with a file for each frame."""

    def by_fabio(kind: str, dtype: str = "u2") -> Callable[[Path, Frames], None]:
        def write(path: Path, frame: Frames) -> None:
            image = fabio.factory(f"{kind}image")
            image.data = frame.astype(dtype)
            if kind == "mar345":
                image.byteorder = "<"
            image.write(str(plain := path.with_name(path.name.removesuffix(".gz"))))
            if plain != path:
                path.write_bytes(gzip.compress(plain.read_bytes(), 1))
                plain.unlink()

        return write

    peers = {
        "fabio": lambda path: fabio.open(path).data,
        "tifffile": tifffile.imread,
        "Pillow": lambda path: np.asarray(Image.open(path)),
    }
    for name, suffix, write, peer in (
        ("CBF", "cbf", by_fabio("cbf", "i4"), "fabio"),
        ("CBF, gzip", "cbf.gz", by_fabio("cbf", "i4"), "fabio"),
        ("EDF files", "edf", by_fabio("edf"), "fabio"),
        ("SMV", "img", by_fabio("dtrek"), "fabio"),
        ("Bruker", "sfrm", by_fabio("bruker100", "i4"), "fabio"),
        ("mar345", "mar2300", by_fabio("mar345", "u4"), "fabio"),
        ("TIFF files", "tif", tifffile.imwrite, "tifffile"),
        ("PNG", "png", lambda path, frame: Image.fromarray(frame).save(path), "Pillow"),
    ):
        with TemporaryDirectory(dir=folder) as run:
            paths = [Path(run, f"{index}.{suffix}") for index in range(len(frames))]
            for path, frame in zip(paths, frames, strict=True):
                write(path, frame)
            read = one_by_one(lambda index, paths=paths, peer=peer: peers[peer](paths[index]))
            yield Format(name, Path(run), peer, read)


def measure_opening(report: Report, folder: Path, count: int) -> None:
    """Add a row for a known suffix and one for an unknown."""
    tifffile.imwrite(sample := folder / "sample.tif", np.ones((8, 8), "u2"))
    content = sample.read_bytes()
    for pattern in ("frame_{}.tif", "frame.{:06}"):
        with TemporaryDirectory(dir=folder) as run:
            for index in range(count):
                Path(run, pattern.format(index)).write_bytes(content)
            start, cpu_start = time.perf_counter(), time.process_time()
            gpuflow.ingest(run, folder / "dry.zarr", dry_run=True, workers=0, quiet=True)
            report.add_row(
                "dry run",
                files=count,
                named=pattern.format(1),
                seconds=time.perf_counter() - start,
                cpu_seconds=time.process_time() - cpu_start,
            )


def measure(report: Report, form: Format, frames: Frames, threads: int, repeats: int) -> None:
    """Add one row."""
    source = gpuflow.open_frames(form.path)
    batch = np.empty(frames.shape, source.dtype)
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
    parser = argument_parser(__doc__, frames=192, rows=512, cols=1024, repeats=5, files=100_000)
    settings = vars(parser.parse_args(argv))
    json_path = settings.pop("json")
    report = Report("Feeding one worker", describe_machine(*PEERS), settings)
    rng = np.random.default_rng(0)
    frames = np.empty([settings[axis] for axis in ("frames", "rows", "cols")], np.uint16)
    pedestal = rng.normal(3000, 200, frames.shape[1:]).astype(np.float32)
    for frame in frames:
        frame[...] = pedestal + 12 * rng.standard_normal(frame.shape, np.float32)
    with TemporaryDirectory() as folder:
        for form in formats(Path(folder), frames):
            for threads in THREADS:
                measure(report, form, frames, threads, settings["repeats"])
        measure_opening(report, Path(folder), settings["files"])
    report.publish(json_path)


if __name__ == "__main__":
    main()
