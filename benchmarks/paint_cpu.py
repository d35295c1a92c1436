"""CPU seconds a drawing for the whole painting job on one core, files included.

Compilation and imports are excluded. The share in kernels counts only the time inside Numba
kernels that have a CUDA form, so a GPU can gain at most 1 / (1 - share).
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from _harness import Report, argument_parser, describe_machine, one_core
from PIL import Image

from gpukernels.paint import cartoon

HERE = Path(__file__).resolve().parent
OF_THE_BASELINE, IN_KERNELS, OF_THE_FIRST_RUN = 1 / 2, 2 / 3, 1 / 4
# Any other cut is painted from its first painted drawing.
KEYS = {"children": "0019.png"}
_ONE_THREAD = dict.fromkeys(("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def generate(folder: Path, drawings: int, shape: tuple[int, int]) -> None:
    """Write a cut as the real ones are laid out."""
    lines, cels = cartoon(drawings, shape, gaps=3)
    for name, pictures in (("line", lines), ("painted", cels[:1])):
        (folder / name).mkdir(parents=True)
        for number, picture in enumerate(pictures, start=1):
            Image.fromarray(picture).save(folder / name / f"{number:04d}.png")


@one_core()
def measure(checkout: Path, cut: Path, repeats: int) -> dict[str, float]:
    """The median seconds a drawing of each part, with that checkout's code in a new process."""
    key = cut / "painted" / KEYS.get(cut.name, min(os.listdir(cut / "painted")))  # noqa: PTH208
    paths = os.pathsep.join(map(str, (checkout, checkout / "workflows")))
    command = [sys.executable, HERE / "_painting.py", cut / "line", key, str(repeats)]
    environment = os.environ | _ONE_THREAD | {"PYTHONPATH": paths}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(f"No figures: {checkout} failed to paint {cut}.")
    imported, runs = json.loads(done.stdout)
    if not Path(imported).is_relative_to(checkout / "workflows"):
        raise SystemExit(f"No figures: {checkout} is not a checkout of gpuflow.")
    return {part: statistics.median(run[part] for run in runs) for part in runs[0]}


def add_cut(report: Report, name: str, ours: dict[str, float], before: float | None) -> None:
    """One row, and its targets."""
    total = ours["all"]
    rerun = ours["rerun"] / total if "rerun" in ours else None
    report.add_row(
        "CPU seconds a drawing",
        cut=name,
        seconds=total,
        baseline_seconds=before,
        kernels_percent=100 * ours["kernels"] / total,
        optical_flow_percent=100 * ours["flow"] / total,
        rerun_of_first_run=rerun,
    )
    if before is not None:
        report.at_most(f"{name}, time over the baseline's", total / before, OF_THE_BASELINE)
    report.at_least(f"{name}, share in kernels", ours["kernels"] / total, IN_KERNELS)
    if rerun is not None:
        report.at_most(f"{name}, rerun after a correction", rerun, OF_THE_FIRST_RUN)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, drawings=6, rows=1080, cols=1920, repeats=3)
    parser.add_argument(
        "--data", type=Path, metavar="FOLDER", help="real cuts: CUT/line/ and CUT/painted/"
    )
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="time this one too")
    options = parser.parse_args(arguments)
    if options.drawings < 2:
        parser.error("--drawings must be 2 or more")
    cuts = []
    if options.data:
        cuts = [path.parent for path in sorted(options.data.glob("*/line"))]
        if not cuts or not all(any(cut.glob("painted/*")) for cut in cuts):
            parser.error(f"{options.data} must hold cuts, each with line/ and a key in painted/")

    settings = {name: getattr(options, name) for name in ("drawings", "rows", "cols", "repeats")}
    report = Report("Painting on one core", describe_machine("opencv-python-headless"), settings)
    with tempfile.TemporaryDirectory() as folder:
        generated = Path(folder, "generated")
        generate(generated, options.drawings, (options.rows, options.cols))
        for cut in (generated, *cuts):
            ours, before = measure(HERE.parent, cut, options.repeats), None
            if options.baseline:
                before = measure(options.baseline.resolve(), cut, options.repeats)["all"]
            add_cut(report, cut.name, ours, before)
    report.publish(options.json)


if __name__ == "__main__":
    main()
