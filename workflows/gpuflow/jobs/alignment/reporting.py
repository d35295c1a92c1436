"""What an alignment says of itself, from its stored arrays, a run of frames at a time."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gpuflow.jobs._closing import status_line
from gpuflow.runtime import ResultStore, Stages
from gpukernels._arithmetic import ceil_div
from gpukernels.sift import AlignStatus

_FRAMES_NAMED = 5
_FRAMES_AT_A_TIME = _MOST_FRAMES_IN_A_MEDIAN = 1 << 15
_MEDIANS = {"score": "median_score", "inliers": "median_inliers", "rms": "median_rms_pixels"}
_CAUSES = {
    AlignStatus.NO_FEATURES: "without features",
    AlignStatus.TOO_FEW_INLIERS: "with too few inliers (try --method auto)",
    AlignStatus.NO_MATCH: "with no match",
    AlignStatus.AMBIGUOUS: "ambiguous (try a smaller --max-shift, or --mask)",
    AlignStatus.TWO_MOTIONS: "with two motions (something stays put while the sample moves, so "
    "hide it with --mask or correct the flat field)",
}


@dataclass
class _Tally:
    count: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, frames: NDArray[np.int64]) -> None:
        self.count += len(frames)
        self.first += frames[: _FRAMES_NAMED - len(self.first)].tolist()

    def named(self) -> str:
        return ", ".join(map(str, self.first)) + (", ..." if self.count > len(self.first) else "")


def is_nothing_aligned(n_aligned: int, n_frames: int, reference: int | str) -> bool:
    """A frame that is the reference does not count, unless there is no other."""
    return n_aligned < (1 if reference == "image" else min(2, n_frames))


def report(
    stages: Stages,
    result: ResultStore,
    n_frames: int,
    reference: int | str,
    polishes: bool,
    model_needed: str | None,
) -> None:
    """Give the summary and the warnings."""
    failed, misfits, breaks, unsettled = _Tally(), _Tally(), _Tally(), _Tally()
    counts = np.zeros(len(AlignStatus), int)
    samples: defaultdict[str, list[NDArray[np.float64]]] = defaultdict(list)
    for start in range(0, n_frames, _FRAMES_AT_A_TIME):
        frames = np.arange(start, min(start + _FRAMES_AT_A_TIME, n_frames))
        place = (slice(start, start + len(frames)),)
        run = {n: result.read(n, place) for n in ("status", "reference", "polished", *_MEDIANS)}
        good, has_keypoints = run["status"] == AlignStatus.OK, run["inliers"] > 0
        counts += np.bincount(run["status"], minlength=len(counts))
        is_misfit = run["status"] == AlignStatus.MISFIT
        has_failed = ~good & ~is_misfit
        failed.add(frames[has_failed])
        misfits.add(frames[is_misfit])
        breaks.add(
            frames[has_failed & (run["reference"] == frames) & (frames != reference) & (frames > 0)]
        )
        unsettled.add(frames[good & has_keypoints & ~run["polished"]])
        good &= frames % ceil_div(n_frames, _MOST_FRAMES_IN_A_MEDIAN) == 0
        for name in _MEDIANS:
            samples[name].append(run[name][good if name == "score" else good & has_keypoints])

    n_aligned = int(counts[AlignStatus.OK])
    stages.summarise(frames_aligned=n_aligned, frames_flagged=n_frames - n_aligned)
    for name, fact in _MEDIANS.items():
        if len(values := np.concatenate(samples[name])):
            stages.summarise(**{fact: round(float(np.median(values)), 4)})
    causes = {status: int(counts[status]) for status in _CAUSES if counts[status]}
    named = {status.name.lower(): n for status, n in causes.items()}
    if misfits.count:
        named["misfit"] = misfits.count
        stages.warn(
            f"{misfits.count:,} of {n_frames:,} frames ({misfits.named()}) move in a way that the "
            "model cannot express, such as a zoom, and are aligned only as far as it can; give "
            f"--model {model_needed}."
        )
    stages.summarise(**{f"frames_{name}": n for name, n in named.items()})
    stages.say(status_line("Frames", {"aligned": n_aligned, **named}))
    if failed.count:
        nothing = is_nothing_aligned(n_frames - failed.count, n_frames, reference)
        stages.warn(
            ("Nothing was aligned. " if nothing else "")
            + f"{failed.count:,} of {n_frames:,} frames ({failed.named()}) could not be "
            "registered and kept the last good matrix: "
            + "; ".join(f"{n:,} {_CAUSES[status]}" for status, n in causes.items())
            + ". See status and score."
        )
    if breaks.count and counts[AlignStatus.TWO_MOTIONS] != failed.count:
        stages.warn(
            f"A new chain begins at frame {breaks.named()}: the frames from there on are aligned "
            "to each other, and not to those before."
        )
    if polishes and unsettled.count:
        stages.warn(
            f"{unsettled.count:,} of {n_frames:,} frames ({unsettled.named()}) kept the feature "
            "fit: the polish did not settle."
        )
