"""How well `paint` colours a cut from its first drawing alone, with default options.

The generated cuts have other seeds than those that the weights were fitted to. ``--clip`` takes a
folder with the sub-folders ``line`` and ``painted`` instead.
"""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from _cuts import STYLES
from _harness import Report, argument_parser, describe_machine

from gpuflow import paint_frames
from gpuflow.jobs.paint.inputs import open_drawings
from gpukernels.paint.grading import accuracy
from gpukernels.paint.simulation import Cartoon

_FIRST_SEED = 1000


def figures(cuts: Iterable[Cartoon]) -> dict[str, float]:
    """Percentages, as the mean over the cuts."""
    rows = []
    for lines, truth in cuts:
        with tempfile.TemporaryDirectory() as folder:
            result = paint_frames(lines, f"{folder}/out", keys={1: truth[0]}, workers=0, quiet=True)
            painted, doubtful = result["painted"].values[1:], result["doubtful"].values[1:]
        guessed, strict = (accuracy(lines[1:], painted, truth[1:], b) for b in (None, doubtful))
        rows.append((guessed.segments, guessed.foreground, strict.segments, strict.wrong))
    names = ("segments", "foreground", "strict_right", "strict_wrong")
    return dict(zip(names, (100 * np.mean(rows, axis=0)).tolist(), strict=True))


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, cuts=8, drawings=6)
    parser.add_argument("--clip", type=Path, metavar="FOLDER", help="use this cut")
    options = parser.parse_args(arguments)
    report = Report("Painting from one key", describe_machine("opencv-python-headless"), {})
    if options.clip:
        stacks = (open_drawings(options.clip / name).fetch(()) for name in ("line", "painted"))
        report.add_row("percent", cuts=options.clip.name, **figures([Cartoon(*stacks)]))
    else:
        report.settings = {"cuts": options.cuts, "drawings": options.drawings}
        for style, draw in STYLES.items():
            cuts = (draw(_FIRST_SEED + n, options.drawings) for n in range(options.cuts))
            report.add_row("percent", cuts=style, **figures(cuts))
    report.publish(options.json)


if __name__ == "__main__":
    main()
