"""How well `paint` colours a cut from one key, with default options.

The generated cuts have other seeds than those that the weights were fitted to. ``--data`` adds the
hand-drawn cuts, from a folder that holds ``dwanko``, ``laughing_girl`` and ``children``. Each has
the sub-folders ``line`` and ``painted``, and ``labelled`` if a model gave the true colours.
"""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from _cuts import STYLES
from _harness import Report, argument_parser, describe_machine
from PIL import Image

from gpuflow import paint_frames
from gpukernels.paint.grading import Grade, grade
from gpukernels.paint.simulation import Cartoon

_FIRST_SEED = 1000
_KEYS = {"dwanko": "A0001.png", "laughing_girl": "0000.png", "children": "0019.png"}
_UNSCORED = (0, 255, 0, 255)


def graded(cut: Cartoon, key: int = 0) -> Grade:
    """Paint a cut from the drawing at position `key`, and grade the others."""
    with tempfile.TemporaryDirectory() as folder:
        keys = {key + 1: cut.painted[key]}
        result = paint_frames(cut.lines, f"{folder}/out", keys=keys, workers=0, quiet=True)
        stacks = cut.lines, result["painted"].values, cut.painted, result["doubtful"].values
    lines, painted, truth, doubtful = (np.delete(stack, key, axis=0) for stack in stacks)
    return grade(lines, painted, truth, doubtful, (truth == _UNSCORED).all(axis=-1))


def read_cut(folder: Path) -> tuple[Cartoon, list[str]]:
    """A cut with its true colours, and the names of its drawings."""
    drawings = sorted((folder / "line").glob("*.png"))
    cels = {cel.name: cel for kind in ("labelled", "painted") for cel in folder.glob(f"{kind}/*")}
    stacks = (
        np.array([Image.open(file).convert("RGBA") for file in files])
        for files in (drawings, [cels[drawing.name] for drawing in drawings])
    )
    return Cartoon(*stacks), [drawing.name for drawing in drawings]


def figures(grades: Iterable[Grade]) -> dict[str, int | str]:
    """The columns of the table, pooled over some cuts. Pix needs a fourth digit."""
    total = Grade(*map(sum, zip(*grades, strict=True)))
    percent = {f"{name}_percent": f"{value:.2f}" for name, value in total.percentages().items()}
    return {"segments": total.segments, **percent, "sure_and_wrong": total.sure_and_wrong}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, cuts=8, drawings=6)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="add the hand-drawn cuts")
    parser.add_argument("--every-key", action="store_true", help="and paint them from each drawing")
    options = parser.parse_args(arguments)
    settings = {"cuts": options.cuts, "drawings": options.drawings}
    report = Report("Painting from one key", describe_machine("opencv-python-headless"), settings)
    for name, key in _KEYS.items() if options.data else ():
        cut, names = read_cut(options.data / name)
        report.add_row("accuracy", cuts=name, **figures([graded(cut, names.index(key))]))
        if options.every_key and not (options.data / name / "labelled").exists():
            grades = (graded(cut, position) for position in range(len(names)))
            report.add_row("accuracy", cuts=f"{name}, each key in turn", **figures(grades))
    for style, draw in STYLES.items():
        cuts = (draw(_FIRST_SEED + n, options.drawings) for n in range(options.cuts))
        report.add_row("accuracy", cuts=style, **figures(map(graded, cuts)))
    report.publish(options.json)


if __name__ == "__main__":
    main()
