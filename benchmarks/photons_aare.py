"""Calibrating frames and finding clusters on one core, against PSI's aare.

aare needs Python 3.12 or later: pip install aare. Our times include preparing the maps, and eta.
aare gets its maps in float32, for which it is quickest, and its dark frames beforehand. It always
tracks the pedestal, so ours is timed both ways, and clusters are compared on the first frame.
Compilation is excluded.
"""

import importlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from _harness import Contender, Report, argument_parser, describe_machine, one_core, race
from _photons import NOISE, Run, sparse_run, staged_run

from gpukernels.histogram import Drift
from gpukernels.photons import calibrate, find_clusters

OURS, TRACKING, AARE = "gpukernels", "gpukernels, tracking", "aare"
CALIBRATE_TARGET = 4.0
#: The window, the photons in 400 x 400 pixels, and the speed-up to reach.
SEARCHES = ((3, 2300, 6.0), (3, 100, 6.0), (9, 1000, 20.0))

_N_DARKS = 1000


def report_race(
    report: Report, title: str, contenders: Mapping[str, Contender], n_samples: int, target: float
) -> None:
    """Add one table and its target."""
    timings = race(contenders, report.settings["repeats"])
    for name, timing in timings.items():
        report.add_row(
            title,
            contender=name,
            ns_per_sample=timing.median / n_samples * 1e9,
            speed_up=timings[AARE].median / timing.median,
            **timing.figures(),
        )
    speed_up = timings[AARE].median / timings[OURS].median
    report.at_least(f"{title}, speed-up over aare", speed_up, target)


def measure_calibration(report: Report, aare: Any, run: Run) -> None:
    """Three gain stages."""
    maps = [np.asarray(planes, np.float32) for planes in (run.pedestal, run.gain)]
    ours = partial(calibrate, run.frames, *maps, device="cpu", threads=1)
    theirs = partial(aare.apply_calibration, run.frames, pd=maps[0], cal=maps[1], n_threads=1)
    contenders = {OURS: Contender(ours, answer=ours), AARE: Contender(theirs, answer=theirs)}
    report_race(report, "calibrate", contenders, run.frames.size, CALIBRATE_TARGET)


def aare_finder(aare: Any, run: Run, size: int, dtype: Any) -> Any:
    """One whose dark frames have just the run's pedestal and noise."""
    finder = aare.ClusterFinder(run.pedestal.shape, cluster_size=(size, size), dtype=dtype)
    for dark in [(run.pedestal + step).astype(np.uint16) for step in (-NOISE, NOISE)] * 500:
        finder.push_pedestal_frame(dark)
    return finder


def compare_clusters(aare: Any, run: Run, size: int) -> int:
    """The number of clusters that both find in the first frame. aare keeps both of two equals."""
    finder = aare_finder(aare, run, size, np.int32)
    finder.find_clusters(run.frames[0])
    theirs = np.array(finder.steal_clusters())
    patches = theirs["data"].reshape(len(theirs), -1)
    theirs = theirs[patches.argmax(axis=1) == size * size // 2]
    ours = find_clusters(run.frames[0], run.pedestal, NOISE, size=size, device="cpu")
    pairs = [(ours.x, theirs["x"]), (ours.y, theirs["y"]), (ours.patch, theirs["data"])]
    if not all(np.array_equal(mine.ravel(), other.ravel()) for mine, other in pairs):
        raise SystemExit(f"No figures: aare finds other clusters of {size} x {size}.")
    return len(ours)


def measure_search(report: Report, aare: Any, run: Run, size: int, title: str, goal: float) -> None:
    """One window and one brightness."""
    report.add_row("same clusters", search=title, clusters=compare_clusters(aare, run, size))
    finder = aare_finder(aare, run, size, np.int32)

    def theirs() -> None:
        for frame in run.frames:
            finder.find_clusters(frame)
        finder.steal_clusters(realloc_same_capacity=True)

    drift = Drift(run.pedestal * _N_DARKS, _N_DARKS, np.full(run.pedestal.shape, NOISE), 2)
    ours = partial(find_clusters, run.frames, noise=NOISE, size=size, device="cpu", threads=1)
    contenders = {
        OURS: Contender(partial(ours, pedestal=run.pedestal)),
        TRACKING: Contender(partial(ours, pedestal=None, drift=drift)),
        AARE: Contender(theirs),
    }
    report_race(report, title, contenders, run.frames.size, goal)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, frames=200, side=400, module_rows=512, repeats=5)
    settings = vars(parser.parse_args(argv))
    json_path = settings.pop("json")
    try:
        aare = importlib.import_module("aare")
    except ImportError:
        parser.exit(2, "No figures: aare is missing; on Python 3.12 or later, pip install aare.\n")
    report = Report("Calibration and clusters against aare", describe_machine("aare"), settings)
    n_frames, side, rows = settings["frames"], settings["side"], settings["module_rows"]
    with one_core():
        measure_calibration(report, aare, staged_run(n_frames, rows, 2 * rows))
        for size, in_400, goal in SEARCHES:
            n_photons = max(1, round(in_400 * (side / 400) ** 2))
            title = f"{size} x {size} clusters, {n_photons:,} photons"
            measure_search(report, aare, sparse_run(n_frames, side, n_photons), size, title, goal)
    report.publish(json_path)


if __name__ == "__main__":
    main()
