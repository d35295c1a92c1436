"""PixelHistogram on a GPU, against the link's copy rate and against plain CuPy.

The clock stops once the GPU is idle. Compilation and tuning are excluded, and reading the counts
back is timed separately. The sizes shrink if the card or the host has too little memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import psutil
from _harness import (
    EMULATOR,
    Contender,
    Report,
    Timing,
    argument_parser,
    describe_machine,
    gpu_or_exit,
    race,
)
from _histogram import KINDS, FrameMaker, scatter_add

from gpukernels.device.arrays import Array, HostArray, copy_to_device, load_cupy, to_host
from gpukernels.device.pinning import page_aligned_empty
from gpukernels.histogram import PixelHistogram
from gpukernels.histogram.histogram import default_batch_size

TARGET_SHARE_OF_COPY_RATE = 0.85
COPY = "pinned copy alone"
REGISTERED = "gpukernels, registered buffer"
PEER = "plain CuPy, registered buffer"

# The tuner tries up to four launch shapes twice each, for every length of batch.
_TUNING_RUNS = 10
_USABLE_SHARE_OF_MEMORY = 0.7
_FEWEST_FRAMES = 2000


@dataclass(frozen=True)
class Sizes:
    """The size of the work."""

    frames: int
    rows: int
    cols: int
    bins: int

    @property
    def frame_bytes(self) -> int:
        """Of one uint16 frame."""
        return self.rows * self.cols * 2

    @property
    def batch_size(self) -> int:
        """PixelHistogram's default, which the peer uses too."""
        return min(self.frames, default_batch_size(self.frame_bytes, "gpu"))

    def fitted(self, gpu_bytes: int, host_bytes: int) -> "Sizes":
        """Halve the frames, and then the rows, until everything fits in the memory given."""
        stack, batch = self.frames * self.frame_bytes, self.batch_size * self.frame_bytes
        counts = self.rows * self.cols * (self.bins + 1) * 4
        # Our two batches, and on each of the peer's two streams up to six batches of temporaries.
        on_gpu = stack + 2 * counts + 14 * batch
        on_host = 2 * stack + 5 * counts + 2 * batch
        if max(on_gpu / gpu_bytes, on_host / host_bytes) <= _USABLE_SHARE_OF_MEMORY:
            return self
        if self.frames >= 2 * _FEWEST_FRAMES:
            return replace(self, frames=self.frames // 2).fitted(gpu_bytes, host_bytes)
        if self.rows > 1:
            return replace(self, rows=self.rows // 2).fitted(gpu_bytes, host_bytes)
        raise SystemExit(
            "Even one row does not fit in memory; free some or lower --cols or --bins."
        )


CHECK_SIZES = Sizes(frames=11, rows=3, cols=13, bins=20)


class Bench:
    """The buffers and contenders around one open histogram."""

    def __init__(self, histogram: PixelHistogram, sizes: Sizes, emulated: bool) -> None:
        self._cupy = load_cupy()
        self._histogram, self._sizes = histogram, sizes
        shape = (sizes.frames, sizes.rows, sizes.cols)
        self._pinned = page_aligned_empty(shape, np.uint16)
        self._pageable = np.empty(shape, np.uint16)
        self._on_device = self._cupy.empty(shape, np.uint16)
        self._pinned_out = page_aligned_empty(histogram.shape, np.uint32)
        self._pageable_out = np.empty(histogram.shape, np.uint32)
        histogram.register_input_buffer(self._pinned)
        histogram.register_output_buffer(self._pinned_out)
        # The emulator has no array arithmetic.
        self._xp = np if emulated else self._cupy
        self._peer_counts = self._xp.zeros((sizes.rows * sizes.cols, sizes.bins + 1), np.uint32)
        self._peer_streams = [self._cupy.cuda.Stream(), self._cupy.cuda.Stream()]

    def load(self, kind: str) -> None:
        """Put the same frames in pinned, pageable and device memory."""
        FrameMaker(kind, self._sizes.rows, self._sizes.cols, self._sizes.bins).fill(self._pinned)
        self._pageable[...] = self._pinned
        self._finished(self._upload)()

    def fills(self, tuning_runs: int) -> dict[str, Contender]:
        """The ways to count all frames, and the copy that bounds those that start on the host."""
        return {
            COPY: Contender(self._finished(self._upload)),
            REGISTERED: self._fill_from(self._pinned, tuning_runs),
            "gpukernels, pageable memory": self._fill_from(self._pageable, 1),
            "gpukernels, frames on the GPU": self._fill_from(self._on_device, tuning_runs),
            PEER: self._peer(),
        }

    def read_backs(self) -> dict[str, Contender]:
        """The ways to fetch the counts of the latest fill."""
        return {
            "values(), registered buffer": self._read_into(self._pinned_out),
            "values(), pageable memory": self._read_into(self._pageable_out),
        }

    def _upload(self) -> None:
        copy_to_device(self._on_device, self._pinned, self._cupy.cuda.get_current_stream())

    def _fill_from(self, frames: Array, warm_ups: int) -> Contender:
        histogram = self._histogram

        def run() -> None:
            histogram.fill_histogram(frames)
            histogram.underflow()  # the cheapest read: it sends off the last, partial batch

        return Contender(
            self._finished(run),
            answer=lambda: histogram.values(out=self._pinned_out).reshape(-1, self._sizes.bins),
            prepare=self._finished(histogram.reset),
            warm_ups=warm_ups,
        )

    def _peer(self) -> Contender:
        samples, counts = self._pinned.reshape(self._sizes.frames, -1), self._peer_counts

        def run() -> None:
            scatter_add(self._xp, samples, counts, self._sizes.batch_size, self._peer_streams)

        return Contender(
            self._finished(run),
            answer=lambda: to_host(counts)[:, :-1],
            prepare=self._finished(lambda: counts.fill(0)),
        )

    def _read_into(self, out: HostArray) -> Contender:
        run = self._finished(lambda: self._histogram.values(out=out))
        return Contender(run, answer=lambda: out, prepare=lambda: out.fill(0))

    def _finished(self, work: Callable[[], object]) -> Callable[[], None]:
        def run() -> None:
            work()
            self._cupy.cuda.Device().synchronize()

        return run


def add_rates(
    report: Report, kind: str, sizes: Sizes, fills: dict[str, Timing], reads: dict[str, Timing]
) -> None:
    """Add the tables and the target for one kind of data."""
    for name, timing in fills.items():
        report.add_row(
            kind,
            contender=name,
            frames_per_s=sizes.frames / timing.median,
            gb_per_s=sizes.frames * sizes.frame_bytes / timing.median / 1e9,
            share_of_copy_rate=fills[COPY].median / timing.median,
            speed_up_over_cupy=None if name == COPY else fills[PEER].median / timing.median,
            **timing.figures(),
        )
    for name, timing in reads.items():
        rate = sizes.rows * sizes.cols * sizes.bins * 4 / timing.median / 1e9
        report.add_row(f"{kind}, read-back", contender=name, gb_per_s=rate, **timing.figures())
    share = fills[COPY].median / fills[REGISTERED].median
    name = f"{kind}, share of the pinned copy rate from a registered buffer"
    report.at_least(name, share, TARGET_SHARE_OF_COPY_RATE)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, frames=8000, rows=400, cols=400, bins=1000, repeats=5)
    parser.add_argument("--check", action="store_true", help="compare tiny counts; give no rates")
    options = parser.parse_args(argv)
    gpu = gpu_or_exit(parser, options.check)
    emulated = gpu.name == EMULATOR

    asked = Sizes(options.frames, options.rows, options.cols, options.bins)
    asked, repeats = (CHECK_SIZES, 1) if options.check else (asked, options.repeats)
    sizes = asked.fitted(gpu.free_memory, psutil.virtual_memory().available)
    report = Report(
        "Per-pixel histograms on the GPU" + (": a check, with no rates" if options.check else ""),
        {"gpu": gpu.name, "gpu_free_gb": gpu.free_memory / 1e9, **describe_machine()},
        {**asdict(sizes), "dtype": "uint16", "repeats": repeats, "sized_down": sizes != asked},
    )
    with PixelHistogram(
        sizes.rows, sizes.cols, sizes.bins, -0.5, sizes.bins - 0.5, "uint16", device="gpu"
    ) as histogram:
        bench = Bench(histogram, sizes, emulated)
        for kind in KINDS:
            bench.load(kind)
            fills = race(bench.fills(1 if options.check else _TUNING_RUNS), repeats)
            reads = race(bench.read_backs(), repeats)
            if options.check:
                peer = "NumPy" if emulated else "CuPy"
                report.add_row("counts agree", data=kind, peer=peer)
            else:
                add_rates(report, kind, sizes, fills, reads)
    report.publish(options.json)


if __name__ == "__main__":
    main()
