"""What a painter is told about the keys, the drawings and the doubts."""

from collections.abc import Mapping, Sequence

import numpy as np

from gpuflow.jobs.paint.inputs import Drawings
from gpuflow.jobs.paint.palette import code
from gpuflow.jobs.paint.reading import UNFINISHED, Facts, Habits
from gpuflow.jobs.paint.results import Doubts
from gpuflow.jobs.paint.stages import Pictures
from gpuflow.runtime import Stages
from gpukernels.paint import MOST_REGIONS, Key
from gpukernels.paint.handover import FREE
from gpukernels.paint.ink import CLEAR

_A_KEY_FITS, _FULL_ENOUGH = 0.8, 0.8
_COLOURS_NAMED = 6


def warn_of_keys(
    stages: Stages, pictures: Pictures, habits: Sequence[Habits], keys: Mapping[int, Key]
) -> None:
    """Of those that are unfinished, lie off their lines, or have paint that cannot be used."""
    files = pictures.by_frame(pictures.keys)
    for frame, share in (entry for own in habits for entry in own.fullness.items()):
        opening = f"The key {files[frame]} is only {share:.0%} as fully painted as another"
        if share < UNFINISHED:
            stages.warn(
                f"{opening}, so it is taken as unfinished: its paint counts as corrections, and "
                "the rest is filled in."
            )
        elif share < _FULL_ENOUGH:
            stages.warn(
                f"{opening}, and its unpainted regions stay clear; if it is unfinished, give it "
                "as --corrections."
            )
    for frame, key in keys.items():
        sheet = pictures.model_sheet
        picture = sheet.items[0] if sheet and pictures.is_pose(frame) else files[frame]
        n_loose, x, y, colour = key.loose.tolist()
        if key.fit < _A_KEY_FITS and frame in files:
            stages.warn(
                f"The key {picture} does not fit its lines: only {key.fit:.0%} of its edges "
                f"lie along those of {pictures.drawings.items[frame]}; check its number and its "
                "position, and that lines bound all its paint."
            )
        elif n_loose and frame in files:
            stages.warn(
                f"The key {picture} has {n_loose:,} pixels of paint that no line bounds, such as "
                f"{pictures.palette.name_of(colour)} at x {x}, y {y}, and the other cels will lack "
                "it; draw a trace line round it in each drawing, or close the gap there."
            )
        elif not key.colours.any():
            stages.warn(f"The key {picture} has no painted region; check that it is the key.")
        outside = np.setdiff1d(key.colours, np.append(pictures.palette.colours, CLEAR)).tolist()
        if pictures.palette.names and outside:
            named = ", ".join(map(code, outside[:_COLOURS_NAMED])) + (
                ", ..." if outside[_COLOURS_NAMED:] else ""
            )
            stages.warn(
                f"The key {picture} has colours that the palette lacks ({named}); they are used "
                "as they are."
            )


def warn_of_drawings(stages: Stages, pictures: Pictures, facts: Mapping[int, Facts]) -> None:
    """Of those with too many regions, and of corrections that cannot all hold."""
    items, dabs = pictures.drawings.items, pictures.by_frame(pictures.dabs)
    if crowded := [n for n in range(len(items)) if len(facts[n].areas) >= MOST_REGIONS]:
        stages.warn(
            f"{len(crowded)} drawings, first {items[crowded[0]]}, have over "
            f"{MOST_REGIONS - 1} regions, so the smallest were filled from their neighbours; "
            "clean the scans or raise the threshold."
        )
    for frame, item in enumerate(items):
        fact, is_corrected = facts[frame], (facts[frame].corrections != FREE).any()
        for x, y in fact.clashes[:1].tolist():
            stages.warn(
                f"The correction at x {x}, y {y} of {item} replaces another in the same region; if "
                "they are meant for two regions, close the gap between them."
            )
        if frame in dabs and not is_corrected:
            stages.warn(
                f"The correction {dabs[frame]} has no dab of paint; check that it is the right "
                "picture."
            )
        if is_corrected and fact.is_blank:
            stages.warn(f"{item} is blank, so its corrections were left out; check their number.")


def remark_on_doubts(stages: Stages, drawings: Drawings, doubts: Doubts) -> None:
    """Name the drawing that holds the most doubt, which is the best to paint as a further key."""
    if len(doubts.frames):
        best = drawings.items[int(np.bincount(doubts.frames, doubts.importance).argmax())]
        name = f"{best.cut}/{best.name}" if best.cut else best.name
        stages.summarise(best_next_key=name)
        stages.say(f"Doubtful regions: {len(doubts.frames):,}. The best next key is {name}.")
    else:
        stages.say("Doubtful regions: 0.")
