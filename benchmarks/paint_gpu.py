"""The steps of painting that have CUDA kernels, on the GPU against one CPU core.

Each starts and ends on the host, as in the job, so copies are included. Compilation is not.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from _harness import (
    EMULATOR,
    Contender,
    Report,
    argument_parser,
    describe_machine,
    gpu_or_exit,
    race,
)

from gpukernels.paint import Sheet, cartoon, find_territories, read_ink
from gpukernels.paint.motion import Motion, View
from gpukernels.regions import Session

CHECK_SIZES = {"rows": 48, "cols": 64, "view": 32, "reach": 3, "repeats": 1}


def steps(kinds: Sequence[Any], pixels: int, reach: int, session: Session) -> dict[str, Callable]:
    """Each gives one array to compare."""
    one, other = (Sheet(find_territories(each, 2, None), each, session) for each in kinds)
    rows, cols = one.kinds.shape

    def view(sheet: Sheet) -> View:
        return View.of(sheet, complex(cols, rows) / 2, max(rows, cols), pixels)

    motion = Motion(view(one), view(other), np.full((pixels, pixels), 1.5 - 1j, np.complex64))
    search = (one.lines, other.lines, one.graph.boxes)
    return {
        "closing": lambda: find_territories(one.kinds, 2, session),
        "graph": lambda: Sheet(one.territories, one.kinds, session).graph.places,
        "view": lambda: view(one).masses,
        "fit of a flow": lambda: motion.fit(one),
        "shift search": lambda: session.find_shifts(*search, reach=reach).shifts,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, rows=1080, cols=1920, view=384, reach=48, repeats=15)
    parser.add_argument("--check", action="store_true", help="compare tiny answers; give no times")
    options = parser.parse_args(arguments)
    gpu = gpu_or_exit(parser, options.check)
    sizes = CHECK_SIZES if options.check else {name: getattr(options, name) for name in CHECK_SIZES}
    report = Report(
        "Painting on the GPU" + (": a check, with no times" if options.check else ""),
        {"gpu": gpu.name, **describe_machine()},
        sizes,
    )
    kinds = [read_ink(each).kinds for each in cartoon(2, (sizes["rows"], sizes["cols"]))[0]]
    warm_ups = 0 if gpu.name == EMULATOR else 2
    with Session("cpu", threads=1) as on_cpu, Session("gpu") as on_gpu:
        ours, theirs = (steps(kinds, sizes["view"], sizes["reach"], s) for s in (on_gpu, on_cpu))
        for name in ours:
            both = {"gpu": ours[name], "cpu": theirs[name]}
            contenders = {who: Contender(run, run, warm_ups=warm_ups) for who, run in both.items()}
            timings = race(contenders, sizes["repeats"])
            if options.check:
                report.add_row("the back ends agree", step=name)
                continue
            gpu_ms, cpu_ms = (1000 * timings[who].median for who in both)
            report.add_row(
                "a drawing", step=name, gpu_ms=gpu_ms, cpu_ms=cpu_ms, speed_up=cpu_ms / gpu_ms
            )
    report.publish(options.json)


if __name__ == "__main__":
    main()
