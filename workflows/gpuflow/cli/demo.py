"""The ``demo`` command: the main job, on simulated frames."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import gpuflow
from gpuflow.cli.arguments import Commands, add_command, add_device_and_workers

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_SHAPE = (4000, 128, 128)
_N_BINS = 512
_CHECKED_PIXELS = 256


def add_commands(commands: Commands) -> None:
    """Add ``demo``."""
    parser = add_command(commands, "demo", _demo)
    parser.add_argument(
        "folder", nargs="?", default="gpuflow-demo", metavar="FOLDER", help="default: gpuflow-demo"
    )
    add_device_and_workers(parser)


def _demo(arguments: argparse.Namespace) -> int:
    """Histogram simulated detector frames on a local cluster, and draw the result."""
    import numpy as np

    from gpuflow.jobs.simulation import photon_frames
    from gpuflow.runtime.resources import local_resources

    folder = Path(arguments.folder)
    stack, histogram = folder / "frames.zarr", folder / "histogram.zarr"
    resources = local_resources(arguments.device, arguments.workers, None)
    # A job this small would otherwise run in this process, with no dashboard to see.
    workers = 0 if resources.in_process else len(resources.devices)

    print(
        f"Simulating {_SHAPE[0]} frames of a {_SHAPE[1]} x {_SHAPE[2]} X-ray detector.", flush=True
    )
    frames = photon_frames(_SHAPE)
    gpuflow.ingest(frames, stack, chunks=250, workers=0, overwrite=True, quiet=True)
    gpuflow.pixel_histogram(
        stack,
        histogram,
        n_bins=_N_BINS,
        xmin=-0.5,
        xmax=_N_BINS - 0.5,
        device=arguments.device,
        workers=workers,
        overwrite=True,
    )
    result = gpuflow.open_result(histogram)
    if not _agrees_with_numpy(frames, np.asarray(result["counts"])):
        print(
            "gpuflow: error: the counts differ from NumPy's; please report this.", file=sys.stderr
        )
        return 1
    gpuflow.plot(result, folder / "histogram.png")
    print(f"The counts of {_CHECKED_PIXELS} random pixels equal NumPy's.")
    print(f"Result:  {histogram}\nPicture: {folder / 'histogram.png'}")
    return 0


def _agrees_with_numpy(frames: "NDArray[np.uint16]", counts: "NDArray[np.uint32]") -> bool:
    import numpy as np

    pixels = np.random.default_rng(0).integers(frames.shape[1:], size=(_CHECKED_PIXELS, 2))
    return all(
        np.array_equal(
            counts[row, col], np.bincount(frames[:, row, col], minlength=_N_BINS)[:_N_BINS]
        )
        for row, col in pixels
    )
