"""Writes a tiny result of every workflow in the present format: python -m tests.stored.write

Run it once for each new format version. The archives of earlier versions must never change.
"""

import hashlib
import json
import warnings
import zipfile
from pathlib import Path

import fsspec
import numpy as np

import gpuflow
from gpuflow import simulate
from gpuflow.io.result import FORMAT_VERSION
from gpukernels.pose import HeightCamera

# In memory, so that no result records a path.
ROOT = "memory://stored"


def digests(result):
    """A hash of each array's values."""
    lists = {name: array.values.tolist() for name, array in result.variables.items()}
    return {
        name: hashlib.sha256(repr(values).encode()).hexdigest()[:16]
        for name, values in lists.items()
    }


def results():
    detector, rig = simulate.Detector(3, 4), simulate.make_rodent(rings=4, sides=4)
    depth, poses = simulate.simulate_video(rig, HeightCamera((24, 24), 6.0), 3)
    frames, matrices = simulate.drifting_frames(2, (48, 48))
    lines, painted = simulate.cartoon(2, (80, 90))
    dem = np.hypot(*np.mgrid[:9, :11]) + np.cos(np.arange(11))
    scene, bins = {"rig": rig, "pixel_size": 6}, {"n_bins": 50, "xmin": -40, "xmax": 260}
    jobs = {
        "ingest": (gpuflow.ingest, detector.darks(3), {}),
        "pedestal": (gpuflow.measure_pedestal, detector.darks(50), {}),
        "histogram": (
            gpuflow.pixel_histogram,
            detector.frames(3000),
            {**bins, "pedestal": f"{ROOT}/pedestal"},
        ),
        "fit-peaks": (gpuflow.fit_peaks, f"{ROOT}/histogram", {"window": (90, 210), "energy": 8}),
        "score-poses": (gpuflow.score_poses, depth, {**scene, "poses": poses}),
        "track-pose": (gpuflow.track_pose, depth, {**scene, "scale": 1}),
        "streamlines": (gpuflow.trace_streamlines, dem, {"n_paths": 3}),
        "hillslopes": (gpuflow.measure_hillslopes, dem, {"threshold": 8}),
        "keypoints": (gpuflow.find_keypoints, frames, {"max_keypoints": 5}),
        "align": (gpuflow.align_stack, frames, {}),
        "warp": (gpuflow.warp_stack, frames, {"transforms": matrices}),
        "label": (gpuflow.label_regions, lines[..., 3], {"invert": True}),
        "paint": (gpuflow.paint_frames, lines, {"keys": {1: painted[0]}}),
    }
    for name, (job, source, options) in jobs.items():
        yield name, job(source, f"{ROOT}/{name}", **options, device="cpu", workers=0, quiet=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", gpuflow.GpuflowWarning)
    expected = {name: digests(result) for name, result in results()}
    path = Path(__file__).with_name(f"format-{FORMAT_VERSION}.zip")
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("digests.json", json.dumps(expected))
        for name, content in (
            fsspec.filesystem("memory").cat(ROOT, recursive=True, on_error="omit").items()
        ):
            archive.writestr(name.removeprefix("/stored/"), content)
