"""PixelHistogram on one core, against ihist and numpy.bincount tiled by hand.

Each peer runs at the tile width that suits it best on a slice of the same frames. All outputs are
cleared, and so touched, before the clock starts. Compilation is excluded.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from _harness import CAN_PIN, Contender, Report, argument_parser, describe_machine, one_core, race
from _histogram import (
    KINDS,
    FrameMaker,
    bincount_tiled,
    ihist_components,
    ihist_packed,
    peer_counts,
)
from numpy.typing import NDArray

from gpukernels.device.threads import default_threads
from gpukernels.histogram import PixelHistogram

TARGET_SPEED_UP = 3.0
OURS = "gpukernels"
IHISTS = ("ihist, a component per pixel", "ihist, pixel packed in high bits")

_TRIAL_PIXELS = 8192

Peer = Callable[[NDArray[np.uint16], NDArray[np.uint32], int], None]


def peers(slots: int) -> dict[str, tuple[Peer, list[int]]]:
    """Each peer, with the tile widths to try."""
    widest_packed = min(512, 65_536 // slots)
    return {
        IHISTS[0]: (ihist_components, [32, 64, 128, 256, 512]),
        IHISTS[1]: (ihist_packed, [max(1, widest_packed // 2), widest_packed]),
        "numpy.bincount": (bincount_tiled, [16, 32, 64, 128, 256, 512]),
    }


def peer_contender(
    peer: Peer, samples: NDArray[np.uint16], counts: NDArray[np.uint32], width: int, n_bins: int
) -> Contender:
    """A peer on one core."""
    run = one_core()(partial(peer, samples, counts, width))
    return Contender(run, answer=lambda: counts[:, :n_bins], prepare=lambda: counts.fill(0))


def our_contender(frames: NDArray[np.generic], n_bins: int, threads: int) -> Contender:
    """`PixelHistogram`, pinned if it has one thread."""
    _, rows, cols = frames.shape
    histogram = PixelHistogram(
        rows, cols, n_bins, -0.5, n_bins - 0.5, frames.dtype, device="cpu", threads=threads
    )

    def run() -> None:
        histogram.fill_histogram(frames)
        histogram.values(copy=False)  # counts any frames still waiting for a full batch

    return Contender(
        one_core()(run) if threads == 1 else run,
        answer=lambda: histogram.values(copy=False).reshape(-1, n_bins),
        prepare=histogram.reset,
    )


def best_width(peer: Peer, widths: list[int], samples: NDArray[np.uint16], n_bins: int) -> int:
    """The width with the quickest run on the first pixels."""
    trial = samples[:, :_TRIAL_PIXELS]
    counts = peer_counts(trial.shape[1], n_bins)
    timings = race({str(w): peer_contender(peer, trial, counts, w, n_bins) for w in widths}, 3)
    return min(widths, key=lambda width: min(timings[str(width)].seconds))


def measure(
    report: Report, kind: str, frames: NDArray[np.uint16], n_bins: int, repeats: int
) -> None:
    """Add the table and the targets for one kind of data."""
    samples = frames.reshape(len(frames), -1)
    counts = peer_counts(samples.shape[1], n_bins)
    contenders, widths = {OURS: our_contender(frames, n_bins, 1)}, {}
    for name, (peer, candidates) in peers(counts.shape[1]).items():
        widths[name] = best_width(peer, candidates, samples, n_bins)
        contenders[name] = peer_contender(peer, samples, counts, widths[name], n_bins)
    contenders[f"{OURS}, float32 input"] = our_contender(frames.astype(np.float32), n_bins, 1)
    contenders[f"{OURS}, all cores"] = our_contender(frames, n_bins, default_threads())

    timings = race(contenders, repeats)
    for name, timing in timings.items():
        report.add_row(
            kind,
            contender=name,
            tile_width=widths.get(name),
            ns_per_sample=timing.median / frames.size * 1e9,
            time_over_ours=timing.median / timings[OURS].median,
            **timing.figures(),
        )
    for name in IHISTS:
        speed_up = timings[name].median / timings[OURS].median
        report.at_least(f"{kind}, speed-up over {name}", speed_up, TARGET_SPEED_UP)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, frames=2000, rows=400, cols=400, bins=1000, repeats=9)
    settings = vars(parser.parse_args(argv))
    json_path = settings.pop("json")
    report = Report(
        "Per-pixel histograms on the CPU",
        describe_machine("ihist"),
        {**settings, "dtype": "uint16", "pinned": CAN_PIN, "all_cores": default_threads()},
    )
    rows, cols, n_bins = settings["rows"], settings["cols"], settings["bins"]
    frames = np.empty((settings["frames"], rows, cols), np.uint16)
    for kind in KINDS:
        FrameMaker(kind, rows, cols, n_bins).fill(frames)
        measure(report, kind, frames, n_bins, settings["repeats"])
    report.publish(json_path)


if __name__ == "__main__":
    main()
