"""Decoding chunks on a GPU, against decoding them on all the host's cores and copying the frames.

Every contender ends with the frames on the GPU, and the clock stops once it is idle. Rates are of
decoded bytes. Blosc chunks are `ingest`'s, of 16 frames; bitshuffle-LZ4 chunks are of one frame.
The host decodes the latter only if hdf5plugin is installed.
"""

from collections.abc import Callable, Sequence
from itertools import cycle, islice

import numpy as np
from _harness import Contender, Report, argument_parser, describe_machine, gpu_or_exit, race
from _histogram import FrameMaker

from gpukernels.codecs import Codec, cpu, cuda
from gpukernels.device import Workspace
from gpukernels.device.arrays import HostArray, copy_to_device, fill_with_zeros, to_host
from gpukernels.device.threads import default_threads, for_each_span
from tests.gpukernels.codecs.encoders import as_bitshuffle, as_blosc

TARGET_GB_PER_S = 100
KERNELS = "kernels, chunks on the GPU"
HOST = "host's cores, then a pinned copy"
_FRAMES_PER_CHUNK: dict[Codec, int] = {"blosc": 16, "bitshuffle-lz4": 1}
_DISTINCT_FRAMES = 32


def frames_of_each_kind(rows: int, cols: int) -> dict[str, HostArray]:
    """An integrating detector's noise, and a counting detector's few photons."""
    shape = (_DISTINCT_FRAMES, rows, cols)
    return {
        "noisy": FrameMaker("narrow", rows, cols, 1000).fill(np.empty(shape, np.uint16)),
        "sparse": np.random.default_rng(0).poisson(0.02, shape).astype(np.uint16),
    }


def measure(report: Report, kind: str, frames: HostArray, codec: Codec, checking: bool) -> None:
    """Add one table."""
    distinct = frames.reshape(-1, _FRAMES_PER_CHUNK[codec], *frames.shape[1:])
    count, threads = max(1, report.settings["frames"] // distinct.shape[1]), default_threads()
    encode = as_blosc if codec == "blosc" else as_bitshuffle
    chunks = list(islice(cycle(np.frombuffer(encode(c), np.uint8) for c in distinct), count))
    expected = distinct[np.arange(count) % len(distinct)]

    with Workspace() as workspace:
        out = workspace.empty(expected.shape, np.uint16, "the frames")
        on_host = workspace.pinned_empty(expected.shape, np.uint16)
        staging = workspace.pinned_empty((cuda.staging_bytes(count, expected[0].nbytes),), np.uint8)
        decoder = cuda.CudaDecoder(workspace, codec, out.shape[1:], out.dtype, count, staging)

        def put_span(start: int, stop: int) -> None:
            for index in range(start, stop):
                decoder.put(index, chunks[index])

        def from_pageable() -> None:
            decoder.begin(count)
            for_each_span(put_span, count, 1, threads)
            if decoder.decode(out):
                raise SystemExit("No figures: the kernels left sound chunks to the host.")

        def by_host() -> None:
            cpu.decode_all(chunks, codec, on_host, threads)
            copy_to_device(out, on_host, workspace.stream)

        def contender(*steps: Callable[[], object]) -> Contender:
            def run() -> None:
                for step in (*steps, workspace.stream.synchronize):
                    step()

            def clear() -> None:
                fill_with_zeros(out, workspace.stream)
                workspace.stream.synchronize()

            return Contender(run, answer=lambda: to_host(out), prepare=clear)

        # In this order, since each uses what the one before has staged or sent.
        contenders = {
            "given": Contender(lambda: None, answer=lambda: expected),
            "staging, copy and kernels": contender(from_pageable),
            "pinned copy and kernels": contender(decoder.send, lambda: decoder.launch(out)),
            KERNELS: contender(lambda: decoder.launch(out)),
        }
        if codec == "blosc" or cpu.bitshuffle_function():
            contenders[HOST] = contender(by_host)
        timings = race(contenders, report.settings["repeats"])

    del timings["given"]
    title = f"{codec}, {kind}"
    if checking:
        report.add_row("frames agree", chunks=title)
        return
    for name, timing in timings.items():
        report.add_row(
            f"{title}, {expected.nbytes / sum(map(len, chunks)):.1f} to 1",
            contender=name,
            gb_per_s=expected.nbytes / timing.median / 1e9,
            speed_up_over_host=timings[HOST].median / timing.median if HOST in timings else None,
            **timing.figures(),
        )
    rate = expected.nbytes / timings[KERNELS].median / 1e9
    report.at_least(f"{title}, GB/s decoded", rate, TARGET_GB_PER_S)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, frames=512, rows=512, cols=1024, repeats=7)
    parser.add_argument("--check", action="store_true", help="compare tiny frames; give no rates")
    settings = vars(parser.parse_args(argv))
    json_path, checking = settings.pop("json"), settings.pop("check")
    gpu = gpu_or_exit(parser, checking)
    if checking:
        settings = {"frames": 48, "rows": 8, "cols": 40, "repeats": 1}
    title = "Decoding on the GPU" + (": a check, with no rates" if checking else "")
    report = Report(title, {"gpu": gpu.name, **describe_machine("numcodecs")}, settings)
    for kind, frames in frames_of_each_kind(settings["rows"], settings["cols"]).items():
        for codec in _FRAMES_PER_CHUNK:
            measure(report, kind, frames, codec, checking)
    report.publish(json_path)


if __name__ == "__main__":
    main()
