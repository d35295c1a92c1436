"""Streamlines on a GPU, against the Numba kernels on all of this host's cores.

Every cell is a seed, and the sums are included. The clock stops once the GPU is idle. Compilation
and the field's upload are excluded. The CPU traces some of the rows, and must give the same bits.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from _harness import (
    Contender,
    Report,
    argument_parser,
    describe_machine,
    gpu_or_exit,
    race,
)
from _streamlines import add_dem_option, heights, rows_of_seeds

from gpukernels.device.arrays import Array, load_cupy, to_host
from gpukernels.streamlines import FlowField, Tracer, TraceSettings, trace

TARGET_BILLION_STEPS_PER_S = 5
OURS, PEER = "seeds and results on the host", "Numba, all cores"

_CHECK_SIDE = 20
_ROWS_PER_CPU_ROW = 16


def require_the_cpus_bits(field: FlowField, seeds: Array) -> None:
    """Give no figures for a wrong answer."""
    on_gpu, on_cpu = (trace(field, seeds, device=device) for device in ("gpu", "cpu"))
    for name in ("length", "steps", "end", "status", "sca", "mean_length"):
        if not np.array_equal(getattr(on_gpu, name), getattr(on_cpu, name), equal_nan=True):
            raise SystemExit(f"No figures: the GPU and the CPU differ in {name}.")


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, side=1500, repeats=3)
    add_dem_option(parser)
    parser.add_argument("--check", action="store_true", help="compare a tiny DEM; give no rates")
    options = parser.parse_args(argv)
    gpu = gpu_or_exit(parser, options.check)

    dem = heights(None, _CHECK_SIDE) if options.check else heights(options.dem, options.side)
    field, cupy = FlowField.from_dem(dem), load_cupy()
    seeds, few = rows_of_seeds(field, 1), rows_of_seeds(field, _ROWS_PER_CPU_ROW)
    require_the_cpus_bits(field, few)
    repeats = 1 if options.check else options.repeats
    latest: dict[str, Array] = {}

    def contender(name: str, given: Array, **settings: Any) -> dict[str, Contender]:
        tracer = Tracer(field, TraceSettings(), **settings)

        def run() -> None:
            latest[name] = tracer.trace(given).steps
            cupy.cuda.Device().synchronize()

        return {name: Contender(run)}

    contenders = contender(OURS, seeds, device="gpu")
    contenders |= contender("seeds and results on the GPU", cupy.asarray(seeds), device="gpu")
    contenders |= contender("without sums", seeds, device="gpu", sums=False)
    contenders |= contender(PEER, few, device="cpu")
    report = Report(
        "Streamlines on the GPU" + (": a check, with no rates" if options.check else ""),
        {"gpu": gpu.name, **describe_machine()},
        {"rows": dem.shape[0], "cols": dem.shape[1], "seeds": len(seeds), "repeats": repeats},
    )
    timings = race(contenders, repeats)
    steps = {name: int(to_host(counts).sum()) for name, counts in latest.items()}
    rates = {name: steps[name] / timing.median / 1e9 for name, timing in timings.items()}
    for name, timing in timings.items():
        figures = {"billion_steps_per_s": rates[name], "speed_up": rates[name] / rates[PEER]}
        figures = {} if options.check else figures | timing.figures()
        report.add_row("tracing", contender=name, steps=steps[name], **figures)
    if not options.check:
        name = "billion steps a second, sums included (the target is for an H100)"
        report.at_least(name, rates[OURS], TARGET_BILLION_STEPS_PER_S)
    report.publish(options.json)


if __name__ == "__main__":
    main()
