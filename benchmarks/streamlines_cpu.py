"""Streamlines on one core, against VTK's second-order Runge-Kutta stream tracer.

Both follow the same unit field with a step of half a pixel, and are compared in steps a second.
VTK gets a share of the seeds, and keeps each line's points. gpukernels also follows valleys, adds
up both rasters and allocates them. Compilation and building the field are excluded.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from _harness import CAN_PIN, Contender, Report, argument_parser, describe_machine, one_core, race
from _streamlines import add_dem_option, heights, rows_of_seeds
from numpy.typing import NDArray

from gpukernels.device.threads import default_threads
from gpukernels.streamlines import FlowField, fill_depressions, trace

AIM = 35
OURS, PEER = "gpukernels", "VTK, RK2"

_SEEDS_PER_PEER_SEED = 40
# VTK follows only the field, so the two can be compared only before a line meets a channel.
_COMPARED_LENGTH, _MOST_MEDIAN_DISTANCE = 5.0, 0.05


class VtkTracer:
    """`vtkStreamTracer` on one thread, with all that is optional turned off."""

    def __init__(self, field: FlowField, seeds: NDArray[np.float64], max_length: float) -> None:
        from vtkmodules.util import numpy_support
        from vtkmodules.vtkCommonCore import vtkPoints
        from vtkmodules.vtkCommonDataModel import vtkImageData, vtkPolyData
        from vtkmodules.vtkFiltersFlowPaths import vtkStreamTracer

        self._to_numpy = numpy_support.vtk_to_numpy
        image, points, source = vtkImageData(), vtkPoints(), vtkPolyData()
        image.SetDimensions(field.shape[1], field.shape[0], 1)
        vectors = numpy_support.numpy_to_vtk(_in_space(field.vectors), deep=True)
        vectors.SetName("flow")
        image.GetPointData().SetVectors(vectors)
        points.SetData(numpy_support.numpy_to_vtk(_in_space(seeds), deep=True))
        source.SetPoints(points)
        self._tracer = tracer = vtkStreamTracer()
        tracer.SetInputData(image)
        tracer.SetSourceData(source)
        tracer.SetIntegratorTypeToRungeKutta2()
        tracer.SetIntegrationStepUnit(vtkStreamTracer.LENGTH_UNIT)
        tracer.SetInitialIntegrationStep(0.5)
        tracer.SetMaximumPropagation(max_length)
        tracer.SetMaximumNumberOfSteps(int(2 * max_length) + 1)
        tracer.SetComputeVorticity(False)
        tracer.SetForceSerialExecution(True)

    def run(self) -> None:
        """Trace all seeds afresh."""
        self._tracer.Modified()
        self._tracer.Update()

    def steps(self) -> int:
        """Those of the latest run."""
        lines = self._tracer.GetOutput()
        return int(lines.GetNumberOfPoints() - lines.GetNumberOfLines())

    def ends(self) -> tuple[Any, Any]:
        """The seeds that gave a line, and where those ended."""
        lines = self._tracer.GetOutput()
        last = self._to_numpy(lines.GetLines().GetOffsetsArray())[1:] - 1
        last = self._to_numpy(lines.GetLines().GetConnectivityArray())[last]
        seeds = self._to_numpy(lines.GetCellData().GetArray("SeedIds"))
        return seeds, self._to_numpy(lines.GetPoints().GetData())[last, :2]


def _in_space(pairs: NDArray[Any]) -> NDArray[Any]:
    return np.pad(pairs.reshape(-1, 2), ((0, 0), (0, 1)))


def distance_from_peer(field: FlowField, seeds: NDArray[np.float64]) -> float:
    """The median distance between the two tracers' ends of short lines, in pixels."""
    peer = VtkTracer(field, seeds, _COMPARED_LENGTH)
    peer.run()
    traced, ends = peer.ends()
    ours = trace(field, seeds[traced], max_length=_COMPARED_LENGTH, sums=False, device="cpu")
    return float(np.median(np.hypot(*(ours.end - ends).T)))


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, side=900, every_row=10, repeats=5)
    add_dem_option(parser)
    options = parser.parse_args(argv)
    dem = heights(options.dem, options.side)
    field = FlowField.from_dem(dem)
    seeds = rows_of_seeds(field, options.every_row)
    few = seeds[::_SEEDS_PER_PEER_SEED]
    try:
        distance = distance_from_peer(field, few)
    except ImportError:
        parser.exit(2, "No figures: the peer is missing; install it with: pip install vtk\n")
    if not distance <= _MOST_MEDIAN_DISTANCE:
        raise SystemExit(f"No figures: our lines end {distance:.3f} pixels from VTK's.")

    steps: dict[str, int] = {}

    def ours(name: str, threads: int, **settings: Any) -> dict[str, Contender]:
        def run() -> None:
            lines = trace(field, seeds, device="cpu", threads=threads, **settings)
            steps[name] = int(lines.steps.sum())

        return {name: Contender(one_core()(run) if threads == 1 else run)}

    peer = VtkTracer(field, few, max_length=max(field.shape))
    contenders = {PEER: Contender(one_core()(peer.run))} | ours(OURS, 1)
    contenders |= ours(f"{OURS}, upslope", 1, direction="up")
    contenders |= ours(f"{OURS}, with jitter", 1, jitter=0.3)
    if (threads := default_threads()) > 1:
        contenders |= ours(f"{OURS}, {threads} threads", threads)
    machine = describe_machine("vtk")
    timings = race(contenders, options.repeats)
    steps[PEER] = peer.steps()

    settings = {"dem": options.dem.name if options.dem else "generated", "rows": dem.shape[0]}
    settings |= {"cols": dem.shape[1], "seeds": len(seeds), "repeats": options.repeats}
    settings |= {"pinned": CAN_PIN, "median_pixels_from_vtk": distance}
    report = Report("Streamlines on the CPU", machine, settings)
    rates = {name: steps[name] / timing.median for name, timing in timings.items()}
    for name, timing in timings.items():
        figures = {"million_steps_per_s": rates[name] / 1e6, "speed_up": rates[name] / rates[PEER]}
        report.add_row("tracing", contender=name, steps=steps[name], **figures, **timing.figures())
    preparing = {
        "filling": Contender(one_core()(lambda: fill_depressions(dem))),
        "the field": Contender(one_core()(lambda: FlowField.from_dem(dem, fill=False))),
    }
    for name, timing in race(preparing, options.repeats).items():
        per_million = timing.median / dem.size * 1e6
        report.add_row("preparing", stage=name, s_per_million_cells=per_million, **timing.figures())
    report.at_least("speed-up over VTK", rates[OURS] / rates[PEER], AIM)
    report.publish(options.json)


if __name__ == "__main__":
    main()
