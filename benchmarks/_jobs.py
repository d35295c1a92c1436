"""Each family's whole job: its input file, its command, its peers, and how answers compare.

``build(folder, n, sources)`` writes an input of `n` frames, drawings or thousands of cells. Long
inputs repeat a short one, because simulating is slower than the work.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from _histogram import FrameMaker
from _photons import write_raw_set
from _regions import LINE_ART, masks
from _streamlines import heights
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

import gpuflow
from gpuflow import simulate
from gpukernels.pose import HeightCamera

Command = Sequence[object]

_DISTINCT_FRAMES, _N_DARKS, _N_BINS, _FRAME_RATE = 50, 100, 256, 30


class Peer(NamedTuple):
    """Another tool's job. `difference` compares its files with our result."""

    package: str
    command: Command
    difference: Callable[[], float]


@dataclass(frozen=True)
class Job:
    """Every command writes under ``folder / "out"``, and ours to ``ours.zarr`` there.

    Attributes
    ----------
    measure, tolerance
        What a peer's `difference` is, and the most that still counts as the same answer.
    recording_seconds
        The baseline of a job that has no peer, and should keep up with its camera.
    """

    input: str
    ours: Command
    peers: Mapping[str, Peer]
    measure: str = ""
    tolerance: float = 0.0
    recording_seconds: float | None = None


class Sources(NamedTuple):
    """Optional folders: real data, and a checkout of version 0.1."""

    data: Path | None = None
    baseline: Path | None = None


def _ours(folder: Path, name: str, source: object, *options: object) -> Command:
    where = [folder / "out/ours.zarr", "--device", "cpu", "--quiet"]
    return [sys.executable, "-m", "gpuflow", name, source, *where, *options]


def _script(name: str, *arguments: object) -> Command:
    return [sys.executable, Path(__file__).parent / "peers" / f"{name}.py", *arguments]


def _result(folder: Path) -> Any:
    return gpuflow.open_result(folder / "out/ours.zarr")


def _repeated_npy(path: Path, frames: NDArray[Any], n: int) -> Path:
    header = np.lib.format.header_data_from_array_1_0(frames) | {"shape": (n, *frames.shape[1:])}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, n, len(frames)):
            frames[: n - start].tofile(file)
    return path


def _to_and_fro(frames: NDArray[Any], n: int) -> NDArray[Any]:
    return frames[np.resize(np.r_[: len(frames), len(frames) - 2 : 0 : -1], n)]


def histogram(folder: Path, n: int, sources: Sources) -> Job:
    """Every pixel's spectrum."""
    frames = FrameMaker("narrow", 400, 400, _N_BINS).fill(np.empty((min(n, 200), 400, 400), "u2"))
    stack = _repeated_npy(folder / "frames.npy", frames, n)

    def peer(package: str) -> Peer:
        out = folder / f"out/{package}.npy"

        def difference() -> float:
            return np.count_nonzero(np.load(out) != _result(folder).counts.values)

        return Peer(package, _script(f"{package}_histogram", stack, out, _N_BINS), difference)

    ours = _ours(folder, "histogram", stack, "--bins", _N_BINS, "--range", -0.5, _N_BINS - 0.5)
    peers = {"dask.array": peer("dask"), "LiberTEM": peer("libertem")}
    return Job(f"{n:,} frames of 400 x 400", ours, peers, "bins that differ")


def calibrate(folder: Path, n: int, sources: Sources, summed: int = 1) -> Job:
    """A JUNGFRAU module with one sample in ten in a lower gain."""
    rng, shape = np.random.default_rng(0), (512, 1024)
    pedestal = rng.normal([[[3000]], [[14000]], [[15000]]], 100, (3, *shape))
    gain = rng.normal([[[40]], [[-1.5]], [[-0.1]]], [[[1]], [[0.04]], [[0.003]]], (3, *shape))
    stages = rng.choice(3, (min(n, _DISTINCT_FRAMES), *shape), p=(0.9, 0.07, 0.03))
    values = np.take_along_axis(pedestal, stages, 0) + rng.normal(0, 12, stages.shape)
    frames = np.uint16(np.rint(values)) | np.uint16([0, 1 << 14, 3 << 14])[stages]
    maps, theirs = (folder / "pedestal.npy", folder / "gain.npy"), folder / "out/energies.bin"
    for path, planes in zip(maps, (pedestal, gain), strict=True):
        np.save(path, planes)
    run = write_raw_set(folder / "run", "Jungfrau", frames, n)

    def difference() -> float:
        ends = np.memmap(theirs, np.float32, "r").reshape(-1, *shape)[[0, -1]]
        return np.abs(_result(folder).energy[[0, -1]].values - ends).max()

    options = ["--pedestal", maps[0], "--gain", maps[1], "--sum", summed]
    peer = Peer("aare", _script("aare_calibrate", run, *maps, theirs, summed), difference)
    ours = _ours(folder, "calibrate", run, *options)
    return Job(f"{n:,} JUNGFRAU frames", ours, {"aare": peer}, "keV at most", 1e-3)


def clusters(folder: Path, n: int, sources: Sources) -> Job:
    """MÖNCH, with 2,300 photons a frame."""
    detector, theirs = simulate.SmallPixelDetector(400, 400), folder / "out/aare.clust"
    darks = write_raw_set(folder / "darks", "Moench", detector.darks(_N_DARKS), _N_DARKS)
    gpuflow.measure_pedestal(darks, folder / "dark.zarr", workers=0, quiet=True)
    frames = detector.expose(min(n, _DISTINCT_FRAMES), rate=2300 / 400**2).frames
    run = write_raw_set(folder / "run", "Moench", frames, n)

    def difference() -> float:
        """aare counts ties twice, and tracks the pedestal."""
        n_theirs = (theirs.stat().st_size - 8 * n) / (4 + 4 * 9)
        return abs(_result(folder).sizes["cluster"] / n_theirs - 1)

    ours = _ours(folder, "clusters", run, "--pedestal", folder / "dark.zarr")
    peer = Peer("aare", _script("aare_clusters", run, darks, theirs), difference)
    return Job(f"{n:,} MÖNCH frames", ours, {"aare": peer}, "of the number of clusters", 0.02)


def drainage(folder: Path, n: int, sources: Sources) -> Job:
    """From a GeoTIFF of heights to one of areas. Ours stores ten more rasters, and the links."""
    import rasterio

    dem = heights(sources.data and sources.data / "streamlines/gabilan_1m.tif", 900)
    if abs((times := 1000 * n / dem.size) - 1) > 0.05:
        dem = ndimage.zoom(dem, times**0.5, order=3, mode="nearest")
    source, (rows, cols) = folder / "dem.tif", dem.shape
    place = {"crs": "EPSG:32610", "transform": rasterio.Affine(1, 0, 5e5, 0, -1, 4e6)}
    with rasterio.open(source, "w", "GTiff", cols, rows, 1, dtype="float32", **place) as file:
        file.write(dem, 1)
    areas = folder / "out/ours.tif", folder / "out/theirs.tif"

    def largest(path: Path) -> float:
        with rasterio.open(path) as file:
            return float(file.read(1).max())

    def difference() -> float:
        """Routes across flats and along the edge differ between programs."""
        return abs(largest(areas[0]) / largest(areas[1]) - 1)

    ours = _ours(folder, "drainage", source, "--export", areas[0])
    peer = Peer("topotoolbox", _script("topotoolbox_drainage", source, areas[1]), difference)
    what = f"{dem.size / 1e6:.1f} million cells{' of lidar' if sources.data else ''}"
    return Job(what, ours, {"TopoToolbox": peer}, "of the largest area", 0.03)


def _aligning(folder: Path, frames: NDArray[Any], what: str, tolerance: float) -> Job:
    import tifffile

    tifffile.imwrite(stack := folder / "frames.tif", frames, photometric="minisblack")

    def peer(name: str, package: str) -> Peer:
        files = folder / f"out/{name}.tif", folder / f"out/{name}.npy"

        def difference() -> float:
            from _correlation import distance

            return distance(_result(folder).matrix.values, np.load(files[1]), frames.shape[1:])

        return Peer(package, _script(f"{name}_align", stack, *files), difference)

    peers = {"OpenCV's ECC": peer("opencv", "cv2"), "pystackreg": peer("pystackreg", "pystackreg")}
    return Job(what, _ours(folder, "align", stack), peers, "pixels on average", tolerance)


def align(folder: Path, n: int, sources: Sources) -> Job:
    """A scene that drifts and turns."""
    frames = _to_and_fro(simulate.drifting_frames(min(n, _DISTINCT_FRAMES), (512, 512))[0], n)
    return _aligning(folder, frames, f"{n:,} frames of 512 x 512", 0.2)


def align_movie(folder: Path, n: int, sources: Sources) -> Job | None:
    """Shot noise rules each frame, so even the two peers differ by most of a pixel."""
    if sources.data is None:
        return None
    frames = _to_and_fro(np.load(sources.data / "align/two_photon.npz")["frames"], n)
    return _aligning(folder, frames, f"{n:,} two-photon frames of 128 x 256", 1.5)


def label(folder: Path, n: int, sources: Sources) -> Job:
    """The paper of a drawing."""
    drawing = sources.data and sources.data / "paint/dwanko/line/A0001.png"
    paper = masks(1080, 1920, drawing)[LINE_ART].view(np.uint8)
    stack = _repeated_npy(folder / "paper.npy", np.array([paper, paper[::-1]]), n)
    files = folder / "out/labels.bin", folder / "out/table.npy"

    def difference() -> float:
        result, last = _result(folder), np.memmap(files[0], "u4", "r")[-paper.size :]
        areas = np.count_nonzero(result.area.values != np.load(files[1])[:, 1])
        return areas + np.count_nonzero(result.labels[-1].values.ravel() != last)

    peers = {"cc3d": Peer("cc3d", _script("cc3d_label", stack, *files), difference)}
    what = f"{n:,} {'real ' if drawing else ''}drawings at 1080p"
    return Job(what, _ours(folder, "label", stack), peers, "labels or areas that differ")


def track(folder: Path, n: int, sources: Sources) -> Job:
    """A rodent in an arena."""
    if sources.data:
        frames, pixel = np.load(sources.data / "pose/real_mouse.npz")["heights"], 1.86
    else:
        camera = HeightCamera((238, 238), pixel := 2.0)
        frames = simulate.simulate_video(simulate.make_rodent(), camera, min(n, 450))[0]
    np.save(video := folder / "heights.npy", _to_and_fro(frames, n))
    ours = _ours(folder, "track-pose", video, "--pixel-size", pixel)
    what = f"{n:,} frames of a {'real' if sources.data else 'simulated'} mouse"
    return Job(what, ours, {}, recording_seconds=n / _FRAME_RATE)


def paint(folder: Path, n: int, sources: Sources) -> Job:
    """Generated, since a real cut that is repeated would be painted only once."""
    lines, painted = simulate.cartoon(n, (540, 720))
    (folder / "lines").mkdir()
    for number, drawing in enumerate(lines, start=1):
        Image.fromarray(drawing).save(folder / f"lines/A{number:04d}.png")
    Image.fromarray(painted[0]).save(key := folder / "A0001.png")
    ours, peers = _ours(folder, "paint", folder / "lines", "--keys", key), {}
    if old := sources.baseline:
        theirs = folder / "out/theirs.zarr"

        def difference() -> float:
            cels = gpuflow.open_result(theirs).painted.values
            return (cels != _result(folder).painted.values).any(axis=-1).mean()

        command = [theirs if word == folder / "out/ours.zarr" else word for word in ours]
        there = ["env", "-C", old, f"PYTHONPATH={old}:{old}/workflows"]
        peers["version 0.1"] = Peer("gpuflow", [*there, *command], difference)
    return Job(f"{n:,} drawings of 720 x 540", ours, peers, "of the pixels", 0.05)


#: Each job's builder, and its usual size.
JOBS: dict[str, tuple[Callable[[Path, int, Sources], Job | None], int]] = {
    "histogram": (histogram, 3000),
    "calibrate": (calibrate, 300),
    "calibrate-sum": (partial(calibrate, summed=50), 1000),
    "clusters": (clusters, 2000),
    "track-pose": (track, 450),
    "drainage": (drainage, 790),
    "align": (align, 50),
    "align-movie": (align_movie, 200),
    "label": (label, 100),
    "paint": (paint, 6),
}
