"""The histogram job on one GPU, from `ingest`'s store to a result, against the link's copy rate.

It runs in this process, on all cores: once as users get it, and once with the host decoding. The
peer is plain CuPy, fed by Zarr. The store repeats its chunks by hard links, so all are in the page
cache. Each contender runs on two lengths of input, and the steady rate is from their difference:
that leaves out pinning, the trial of the decoders and storing the counts.
"""

import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import zarr
from _harness import (
    EMULATOR,
    Contender,
    Report,
    argument_parser,
    describe_machine,
    gpu_or_exit,
    race,
)
from _histogram import FrameMaker, scatter_add
from _workloads import repeated

import gpuflow
from gpukernels.device import Workspace
from gpukernels.device.arrays import copy_to_device, load_cupy, to_host

TARGET_SHARE_OF_LINK = 0.85
OURS, HOST, PEER = "gpuflow", "gpuflow, decoding on the host", "plain CuPy, fed by Zarr"
_DISTINCT_CHUNKS = 16
_LENGTHENED = 4
# The slower contenders get this much less input, to end within the check's time.
_SHORTER = {OURS: 1, HOST: 2, PEER: 16}


def link_rate(n_bytes: int) -> float:
    """Bytes a second from pinned memory."""
    with Workspace() as workspace:
        source = workspace.pinned_empty((n_bytes,), np.uint8)
        target = workspace.empty((n_bytes,), np.uint8, "the copy")

        def copy() -> None:
            copy_to_device(target, source, workspace.stream)
            workspace.stream.synchronize()

        return n_bytes / race({"copy": Contender(copy)}, 5)["copy"].median


def with_gpuflow(store: Path, out: Path, n_bins: int, *, decoder: str) -> None:
    """The job, which is kept from the GPU's decoder unless that is `decoder`."""
    source = gpuflow.open_frames(store)
    if decoder == "host":
        source.packing = None
    bins = {"n_bins": n_bins, "xmin": -0.5, "xmax": n_bins - 0.5}
    gpuflow.pixel_histogram(source, out, **bins, device="gpu", workers=0, quiet=True)


def with_cupy(store: Path, out: Path, n_bins: int, *, emulated: bool) -> None:
    """Zarr decodes a few chunks on its threads, and CuPy adds them to the counts."""
    xp = np if emulated else load_cupy()  # The emulator has no array arithmetic.
    frames = zarr.open_array(store, mode="r")
    counts = xp.zeros((np.prod(frames.shape[1:]), n_bins + 1), np.uint32)
    at_once = _DISTINCT_CHUNKS * frames.chunks[0]
    for start in range(0, frames.shape[0], at_once):
        samples = frames[start : start + at_once].reshape(-1, len(counts))
        scatter_add(xp, samples, counts, 2 * frames.chunks[0])
    zarr.create_array(out / "counts", data=to_host(counts)[:, :-1].reshape(*frames.shape[1:], -1))


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    sizes = {"rows": 512, "cols": 1024, "bins": 256, "chunk_frames": 16, "times": 64, "repeats": 2}
    parser = argument_parser(__doc__, **sizes)
    parser.add_argument("--check", action="store_true", help="compare tiny counts; give no rates")
    settings = vars(parser.parse_args(argv))
    json_path, checking = settings.pop("json"), settings.pop("check")
    gpu = gpu_or_exit(parser, checking)
    if checking:
        settings = {"rows": 3, "cols": 13, "bins": 20, "chunk_frames": 2, "times": 1, "repeats": 1}
    title = "The histogram job on a GPU" + (": a check, with no rates" if checking else "")
    report = Report(title, {"gpu": gpu.name, **describe_machine()}, settings)
    frame, n_bins = (settings["rows"], settings["cols"]), settings["bins"]
    frames = np.empty((_DISTINCT_CHUNKS * settings["chunk_frames"], *frame), np.uint16)
    FrameMaker("narrow", *frame, n_bins).fill(frames)
    first_row = (frames[:, 0, :, None] == np.arange(n_bins)).sum(axis=0)
    link = link_rate(frames.nbytes)
    runs: dict[str, Callable[[Path, Path, int], None]] = {
        OURS: partial(with_gpuflow, decoder="gpu"),
        HOST: partial(with_gpuflow, decoder="host"),
        PEER: partial(with_cupy, emulated=gpu.name == EMULATOR),
    }

    with TemporaryDirectory(prefix="gpuflow-benchmark-") as scratch:
        folder, out = Path(scratch), Path(scratch, "out.zarr")
        short = folder / "short.zarr"
        gpuflow.ingest(frames, short, chunks=settings["chunk_frames"], workers=0, quiet=True)
        stored = sum(file.stat().st_size for file in short.glob("frames/c/*/*/*"))

        def seconds(name: str, times: int, warm_ups: int) -> float:
            store = repeated(short, folder / f"{name}, {times}.zarr", times)
            counting = Contender(
                partial(runs[name], store, out, n_bins),
                answer=lambda: zarr.open_array(out / "counts", mode="r")[0],
                prepare=lambda: shutil.rmtree(out, ignore_errors=True),
                warm_ups=warm_ups,
            )
            given = Contender(lambda: None, answer=lambda: times * first_row)
            return race({"NumPy": given, name: counting}, settings["repeats"])[name].median

        for name in runs:
            times = max(1, settings["times"] // _SHORTER[name])
            brief, long = seconds(name, times, 1), seconds(name, _LENGTHENED * times, 0)
            trials = gpuflow.open_result(out).attrs["decoders"] if name == OURS else []
            decoder = trials[0]["decoder"] if trials else "host"
            if checking:
                report.add_row("counts agree", contender=name, decoder=decoder)
                continue
            per_second = (_LENGTHENED - 1) * times / (long - brief)
            crossing = stored if decoder == "gpu" else frames.nbytes
            report.add_row(
                f"{frames.nbytes / stored:.2f} to 1, on a link of {link / 1e9:.1f} GB/s",
                contender=name,
                decoder=decoder,
                frames_gb=_LENGTHENED * times * frames.nbytes / 1e9,
                whole_job_s=long,
                steady_gb_per_s=per_second * frames.nbytes / 1e9,
                share_of_link=per_second * crossing / link,
            )
            if name == OURS:
                share = per_second * stored / link
                report.at_least("stored bytes, as a share of the link", share, TARGET_SHARE_OF_LINK)
    report.publish(json_path)


if __name__ == "__main__":
    main()
