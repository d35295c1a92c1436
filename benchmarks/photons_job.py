"""The whole commands calibrate and clusters on a raw set, on one core, beside aare's same job.

aare needs Python 3.12 or later: pip install aare. Each run is a process of its own, so its start
counts. The input was just written, and may be in the page cache. aare writes plain binary files,
while gpuflow compresses and checksums. aare's cluster finder cannot load a pedestal, so it also
reads the 100 dark frames, and it always tracks the pedestal. All goes in a temporary folder (see
TMPDIR).
"""

import json
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from _harness import Report, Usage, argument_parser, describe_machine, one_core, usage_of
from numpy.typing import NDArray

import gpuflow
from gpuflow.simulate import SmallPixelDetector

OURS = "gpuflow"
TARGET_MEMORY_GROWTH = 1.1
_LONGER_BY = 4
_DISTINCT_FRAMES, _N_DARKS, _SUMMED = 50, 100, 50
_PACKET_BYTES = {"Jungfrau": 8192, "Moench": 6400}
_HEADER = np.dtype(
    {
        "names": ["number", "packets", "mask"],
        "formats": ["<u8", "<u4", "64u1"],
        "offsets": [0, 12, 48],
        "itemsize": 112,
    }
)

_AARE_CALIBRATE = """
import sys, aare, numpy as np
run, pedestal, gain, out, n = *sys.argv[1:5], int(sys.argv[5])
pedestal, gain = (np.load(path).astype("f4") for path in (pedestal, gain))
file, batch = aare.File(run), max(n, 10)
with open(out, "wb") as stored:
    for start in range(0, file.total_frames, batch):
        raw = file.read_n(min(batch, file.total_frames - start))
        energy = aare.apply_calibration(raw, pd=pedestal, cal=gain, n_threads=1)
        (energy.sum(axis=0, dtype="f8").astype("f4") if n > 1 else energy).tofile(stored)
"""
_AARE_CLUSTERS = """
import sys, aare
run, darks, out, size = *sys.argv[1:4], (int(sys.argv[4]),) * 2
darks = aare.File(darks)
shape, n_darks = (darks.rows, darks.cols), darks.total_frames
finder = aare.ClusterFinder(shape, cluster_size=size, min_pedestal_samples=n_darks)
for _ in range(n_darks):
    finder.push_pedestal_frame(darks.read_frame())
finder.update_threshold()
file = aare.File(run)
with aare.ClusterFile(out, cluster_size=size, mode="w") as stored:
    for number in range(file.total_frames):
        finder.find_clusters(file.read_frame(), number)
        stored.write_frame(finder.steal_clusters(realloc_same_capacity=True))
"""


def write_raw_set(folder: Path, detector: str, frames: NDArray[Any], n_frames: int) -> str:
    """`frames` over and over, as slsDetectorPackage's receiver stores one port."""
    folder.mkdir()
    header = np.zeros(1, _HEADER)
    header["packets"] = n_packets = frames[0].nbytes // _PACKET_BYTES[detector]
    header["mask"] = np.packbits(np.arange(512) < n_packets, bitorder="little")
    with (folder / "run_d0_f0_0.raw").open("wb") as file:
        for index in range(n_frames):
            header["number"] = index + 1
            file.writelines([header.data, frames[index % len(frames)].data])
    master = {
        "Version": 7.2,
        "Detector Type": detector,
        "Timing Mode": "auto",
        "Geometry": {"x": 1, "y": 1},
        "Image Size in bytes": frames[0].nbytes,
        "Pixels": {"x": frames.shape[2], "y": frames.shape[1]},
        "Max Frames Per File": n_frames,
        "Frame Discard Policy": "nodiscard",
        "Frame Padding": 1,
        "Total Frames": n_frames,
        "Frames in File": n_frames,
        "Number of UDP Interfaces": 1,
        "Exptime": "10us",
        "Period": "1ms",
        "Receiver Roi": dict.fromkeys(["xmin", "xmax", "ymin", "ymax"], 2**32 - 1),
    }
    (folder / "run_master_0.json").write_text(json.dumps(master))
    return str(folder / "run_master_0.json")


def ours(*arguments: object) -> list[str]:
    """A command that stays in one process."""
    running = ["--workers", "0", "--device", "cpu", "--overwrite", "--quiet"]
    return [sys.executable, "-m", "gpuflow", *map(str, arguments), *running]


def aare(script: str, *arguments: object) -> list[str]:
    """Likewise."""
    return [sys.executable, "-c", script, *map(str, arguments)]


def compare(
    report: Report,
    title: str,
    n_frames: int,
    commands: Mapping[str, Sequence[str]],
    agree: Callable[[], bool],
) -> None:
    """Time the commands in turn. Ours has a run beforehand, which compiles."""
    if not find_spec("aare"):
        commands = {name: each for name, each in commands.items() if name.startswith(OURS)}
    usages: dict[str, list[Usage]] = {name: [] for name in commands}
    cpu_seconds: dict[str, list[float]] = {name: [] for name in commands}
    for name in commands:
        if name.startswith(OURS):
            usage_of([*commands[name], "--frames", "0", str(min(n_frames, _SUMMED))])
    for _ in range(report.settings["repeats"]):
        for name, command in commands.items():
            before = _cpu_seconds_of_children()
            usages[name].append(usage_of(command))
            cpu_seconds[name].append(_cpu_seconds_of_children() - before)
    if "aare" in commands and not agree():
        raise SystemExit(f"No figures: gpuflow and aare give different answers for {title}.")
    seconds = {name: statistics.median(each.seconds for each in usages[name]) for name in usages}
    for name, median in seconds.items():
        report.add_row(
            title,
            contender=name,
            median_s=median,
            cpu_s=statistics.median(cpu_seconds[name]),
            frames_per_s=n_frames / median,
            peak_mb=max(each.peak_bytes for each in usages[name]) / 1e6,
            times_aare=seconds["aare"] / median if "aare" in seconds else None,
        )


def _cpu_seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def memory(report: Report, title: str, commands: Mapping[int, Sequence[str]]) -> None:
    """The peak of the whole process, for a short run and for a long one."""
    peaks = [usage_of(command).peak_bytes for command in commands.values()]
    for n_frames, peak in zip(commands, peaks, strict=True):
        report.add_row("peak memory", command=title, frames=n_frames, peak_mb=peak / 1e6)
    growth = peaks[1] / peaks[0]
    report.at_most(f"{title}, memory for {_LONGER_BY}x the frames", growth, TARGET_MEMORY_GROWTH)


def calibrating(report: Report, folder: Path, n_frames: int, rows: int) -> None:
    """A JUNGFRAU module with one sample in ten in a lower gain."""
    rng, shape = np.random.default_rng(0), (rows, 1024)
    pedestal = rng.normal([[[3000]], [[14000]], [[15000]]], 100, (3, *shape))
    gain = rng.normal([[[40]], [[-1.5]], [[-0.1]]], [[[1]], [[0.04]], [[0.003]]], (3, *shape))
    stages = rng.choice(3, (_DISTINCT_FRAMES, *shape), p=(0.9, 0.07, 0.03))
    values = np.take_along_axis(pedestal, stages, 0) + rng.normal(0, 12, stages.shape)
    frames = np.uint16(np.rint(values)) | np.uint16([0, 1 << 14, 3 << 14])[stages]
    maps, out, theirs = (folder / "pedestal.npy", folder / "gain.npy"), folder / "out", folder / "e"
    for path, planes in zip(maps, (pedestal, gain), strict=True):
        np.save(path, planes)
    lengths = (max(1, n_frames // _LONGER_BY), n_frames)
    runs = {n: write_raw_set(folder / f"run{n}", "Jungfrau", frames, n) for n in lengths}

    def command(run: str, n: int) -> list[str]:
        return ours("calibrate", run, out, "--pedestal", maps[0], "--gain", maps[1], "--sum", n)

    def agree() -> bool:
        last = np.memmap(theirs, np.float32, "r").reshape(-1, *shape)[-1]
        return np.allclose(gpuflow.open_result(out)["energy"][-1], last, 1e-6, 1e-4)

    for n, title in ((1, "calibrate"), (_SUMMED, f"calibrate --sum {_SUMMED}")):
        peer = aare(_AARE_CALIBRATE, runs[n_frames], *maps, theirs, n)
        compare(report, title, n_frames, {OURS: command(runs[n_frames], n), "aare": peer}, agree)
    memory(report, "calibrate", {n: command(run, 1) for n, run in runs.items()})


def clustering(report: Report, folder: Path, n_frames: int, rows: int) -> None:
    """MOENCH, with 2,300 photons a frame for windows of 3 and 1,000 for windows of 9."""
    detector, out, theirs = SmallPixelDetector(rows, 400), folder / "out", folder / "aare.clust"
    darks = write_raw_set(folder / "darks", "Moench", detector.darks(_N_DARKS), _N_DARKS)
    gpuflow.measure_pedestal(darks, folder / "dark", workers=0, quiet=True)
    for size, photons, length in ((3, 2300, n_frames), (9, 1000, max(1, n_frames // _LONGER_BY))):
        frames = detector.expose(_DISTINCT_FRAMES, rate=photons / 400**2).frames
        run = write_raw_set(folder / f"run{size}", "Moench", frames, length)
        options = [out, "--pedestal", folder / "dark", "--size", size]
        commands = {
            OURS: ours("clusters", run, *options),
            f"{OURS}, tracking": ours("clusters", run, *options, "--track-drift"),
            "aare": aare(_AARE_CLUSTERS, run, darks, theirs, size),
        }

        def agree(size: int = size, length: int = length) -> bool:
            """aare counts ties twice, and tracks by another rule."""
            n_theirs = (theirs.stat().st_size - 8 * length) / (4 + 4 * size**2)
            return abs(gpuflow.open_result(out).sizes["cluster"] / n_theirs - 1) < 0.02

        compare(report, f"clusters --size {size}", length, commands, agree)
        if size == 3:
            fewer = max(1, length // _LONGER_BY)
            short = write_raw_set(folder / "short", "Moench", frames, fewer)
            runs = {fewer: ours("clusters", short, *options), length: commands[OURS]}
            memory(report, "clusters", runs)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    sizes = {"jungfrau_frames": 2000, "moench_frames": 12_000, "repeats": 3}
    settings = vars(argument_parser(__doc__, **sizes).parse_args(argv))
    json_path = settings.pop("json")
    report = Report(
        "Calibrated frames and clusters, end to end", describe_machine("aare"), settings
    )
    if not find_spec("aare"):
        print("aare is not installed, and is left out.", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="gpuflow-benchmark-") as scratch, one_core():
        for job, name, rows in ((calibrating, "jungfrau", 512), (clustering, "moench", 400)):
            (folder := Path(scratch, name)).mkdir()
            job(report, folder, settings[f"{name}_frames"], rows)
            shutil.rmtree(folder)
    report.publish(json_path)


if __name__ == "__main__":
    main()
