"""Drainage on a GPU, against the Numba kernels on one core.

Each fills the DEM, routes across its flats, sums areas, orders the channels and labels the basins.
The clock stops once the GPU is idle, and compilation is excluded. The GPU must give the CPU's bits.
A second table has the time of each pass, of which "network" runs on the host.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from _harness import Contender, Report, argument_parser, describe_machine, gpu_or_exit, race
from _streamlines import add_dem_option, heights

from gpukernels.device.arrays import Array, HostArray, load_cupy
from gpukernels.device.transfers import to_device
from gpukernels.drainage import drain
from gpukernels.drainage.board import MemoryBoard, MemoryShelf, Pass
from gpukernels.drainage.engine import engine_for
from gpukernels.drainage.ground import Ground
from gpukernels.drainage.method import Marked, Request, run_drainage
from gpukernels.drainage.tiling import LARGEST_TILE, Tiling

TARGET_MILLION_CELLS_PER_S = 300
OURS, PEER = "DEM and results on the GPU", "Numba, one core"

_CHECK_SIDE = 20
_CPU_SIDE = 1500
_BREACH_CELLS = 10


@dataclass
class TimingBoard(MemoryBoard):
    """Waits for the GPU after each pass."""

    seconds: dict[str, float] = field(default_factory=dict)

    def run(self, work: Pass) -> MemoryShelf:
        """Note its time."""
        start = time.perf_counter()
        shelf = super().run(work)
        load_cupy().cuda.Device().synchronize()
        self.seconds[work.name] = time.perf_counter() - start
        return shelf


def require_the_cpus_bits(dem: HostArray) -> None:
    """Give no figures for a wrong answer."""
    on_gpu, on_cpu = (drain(dem, breach=_BREACH_CELLS, device=device) for device in ("gpu", "cpu"))
    for name, values in vars(on_cpu).items():
        if isinstance(values, np.ndarray) and values.tobytes() != getattr(on_gpu, name).tobytes():
            raise SystemExit(f"No figures: the GPU and the CPU differ in {name}.")


def contender(dem: Array, device: Any = "gpu", everything: bool = False) -> Contender:
    """One call of `drain`."""

    def run() -> None:
        drain(dem, sca=everything, distances=everything, device=device)
        load_cupy().cuda.Device().synchronize()

    return Contender(run)


def seconds_by_pass(dem: Array) -> dict[str, float]:
    """With breaching, `sca` and distances."""
    board, ground = TimingBoard(engine_for("gpu")), Ground(1, len(dem))
    source = MemoryShelf(board.engine, {"heights": board.engine.clean(dem, np.nan)[0]})
    request = Request.checked(ground, None, None, 0, _BREACH_CELLS)
    run_drainage(board, Tiling(dem.shape, LARGEST_TILE), ground, Marked(source), request)
    return board.seconds


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, side=6000, repeats=3)
    add_dem_option(parser)
    parser.add_argument("--check", action="store_true", help="compare a tiny DEM; give no rates")
    options = parser.parse_args(argv)
    gpu = gpu_or_exit(parser, options.check)

    dem = heights(None, _CHECK_SIDE) if options.check else heights(options.dem, options.side)
    corner, on_gpu = dem[:_CPU_SIDE, :_CPU_SIDE], to_device(dem)
    require_the_cpus_bits(corner)
    repeats = 1 if options.check else options.repeats
    contenders = {
        OURS: contender(on_gpu),
        "with sca and distances": contender(on_gpu, everything=True),
        "in whole metres": contender(to_device(np.rint(dem))),
        "DEM and results on the host": contender(dem),
        PEER: contender(corner, "cpu"),
    }
    report = Report(
        "Drainage on the GPU" + (": a check, with no rates" if options.check else ""),
        {"gpu": gpu.name, **describe_machine()},
        {"rows": dem.shape[0], "cols": dem.shape[1], "repeats": repeats},
    )
    timings = race(contenders, repeats)
    cells = {name: corner.size if name == PEER else dem.size for name in contenders}
    rates = {name: cells[name] / timing.median / 1e6 for name, timing in timings.items()}
    for name, timing in timings.items():
        figures = {"million_cells_per_s": rates[name], "speed_up": rates[name] / rates[PEER]}
        figures = {} if options.check else figures | timing.figures()
        report.add_row("draining", contender=name, cells=cells[name], **figures)
    for name, seconds in seconds_by_pass(on_gpu).items():
        report.add_row("passes", work=name, **({} if options.check else {"seconds": seconds}))
    if not options.check:
        name = "million cells a second (the target is for an H100)"
        report.at_least(name, rates[OURS], TARGET_MILLION_CELLS_PER_S)
    report.publish(options.json)


if __name__ == "__main__":
    main()
