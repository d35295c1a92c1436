"""Calibrating frames and finding clusters on a GPU, against the link and all CPU cores.

Frames come from pinned memory and results go to the host, or both stay on the GPU. The maps are
prepared beforehand, and compilation is excluded.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from _harness import Contender, Report, argument_parser, describe_machine, gpu_or_exit, race
from _photons import NOISE, sparse_run
from histogram_job_gpu import link_rate

from gpukernels.device import Workspace
from gpukernels.device.arrays import Array, HostArray, load_cupy, to_host
from gpukernels.device.transfers import to_device
from gpukernels.histogram import Corrections
from gpukernels.photons import Calibrator, ClusterFinder

CPU, PINNED, RESIDENT = "CPU, all cores", "GPU, from the host", "GPU, frames on the GPU"
CHECK_SIZES = {"frames": 2, "side": 12, "photons": 3, "repeats": 1}
LINK_SHARE_TARGET = 0.9

# Simulating is slower than searching, so further frames are copies.
_SIMULATED_FRAMES = 50


def contender(stream: Calibrator | ClusterFinder, frames: Array) -> Contender:
    """Its answer is every byte of the result."""
    latest: list[Array] = []

    def run() -> None:
        if isinstance(stream, Calibrator):
            latest[:] = [stream.convert(frames).values]
        else:
            found = stream.find(frames, first_frame=0)
            latest[:] = [found.cluster_frame, found.y, found.x, found.patch, found.eta_x]
        if stream.device == "gpu":
            load_cupy().cuda.get_current_stream().synchronize()

    def answer() -> HostArray:
        return np.concatenate([to_host(array).ravel().view(np.uint8) for array in latest])

    return Contender(run, answer=answer, prepare=latest.clear)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argument_parser(__doc__, frames=2000, side=400, photons=2300, repeats=3)
    parser.add_argument("--check", action="store_true", help="compare tiny results; give no rates")
    settings = vars(parser.parse_args(argv))
    json_path, is_check = settings.pop("json"), settings.pop("check")
    gpu = gpu_or_exit(parser, is_check)
    settings = CHECK_SIZES if is_check else settings
    report = Report(
        "Calibration and clusters on the GPU" + (": a check, with no rates" if is_check else ""),
        {"gpu": gpu.name, **describe_machine()},
        settings,
    )
    n_frames, side = settings["frames"], settings["side"]
    run = sparse_run(min(n_frames, _SIMULATED_FRAMES), side, settings["photons"])
    given: Any = (side, side, np.uint16, Corrections(run.pedestal, np.full((side, side), 75.0)))
    noise = np.full((side, side), NOISE)
    tasks: dict[str, Callable[..., Calibrator | ClusterFinder]] = {
        "3 x 3 clusters": partial(ClusterFinder, *given, noise),
        "9 x 9 clusters": partial(ClusterFinder, *given, noise, size=9),
        "energy": partial(Calibrator, *given),
        "one sum of photons": partial(Calibrator, *given, photon_energy=8, n_summed=n_frames),
    }
    with Workspace() as workspace:
        frames = workspace.pinned_empty((n_frames, side, side), np.uint16)
        run.frames.take(np.arange(n_frames), axis=0, out=frames, mode="wrap")
        inputs = {CPU: frames, PINNED: frames, RESIDENT: to_device(frames)}
        link_seconds = 0 if is_check else frames.nbytes / link_rate(frames.nbytes)
        for title, create in tasks.items():
            with ExitStack() as streams:
                contenders = {}
                for name, stack in inputs.items():
                    device = "cpu" if name == CPU else "gpu"
                    stream = create(device=device, batch_size=n_frames if is_check else None)
                    contenders[name] = contender(streams.enter_context(stream), stack)
                timings = race(contenders, settings["repeats"])
            if is_check:
                report.add_row("results agree", task=title, peer="the CPU")
                continue
            for name, timing in timings.items():
                rates = {
                    "frames_per_s": n_frames / timing.median,
                    "share_of_link": link_seconds / timing.median,
                }
                report.add_row(title, contender=name, **rates, **timing.figures())
            if title == "3 x 3 clusters":
                share = link_seconds / timings[PINNED].median
                report.at_least(f"{title}, share of the link", share, LINK_SHARE_TARGET)
    report.publish(json_path)


if __name__ == "__main__":
    main()
