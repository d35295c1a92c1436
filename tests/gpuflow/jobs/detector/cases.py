"""Small runs of the detector workflows."""

import numpy as np

import gpuflow
from gpukernels.histogram.scan_simulation import CountingDetector
from gpukernels.histogram.simulation import CU_K_ALPHA, Detector
from gpukernels.photons.simulation import SmallPixelDetector

_QUIETLY = {"workers": 0, "device": "cpu", "quiet": True}
_BINS = ["--bins", "100", "--range", "-40", "260"]


def _stored(frames, path, chunks=64):
    gpuflow.ingest(frames, path, chunks=chunks, workers=0, quiet=True)
    return str(path)


def pedestal(folder, scale=1):
    darks = _stored(Detector(96, 128).darks(1024 * scale), folder / "darks.zarr")
    return ["pedestal", darks, "{out}", "--frames", "5", str(1024 * scale)]


def histogram(folder, scale=1):
    frames = _stored(Detector(96, 128).frames(1024 * scale), folder / "frames.zarr")
    return ["histogram", frames, "{out}", "--bins", "400", "--range", "900", "1300"]


def tracked_histogram(folder, scale=1):
    detector = Detector(96, 128)
    gpuflow.measure_pedestal(detector.darks(50), folder / "dark.zarr", **_QUIETLY)
    frames = _stored(detector.frames(1024 * scale, drift=5), folder / "frames.zarr")
    tracking = ["--pedestal", str(folder / "dark.zarr"), "--track-drift", "--n-sigma", "2"]
    return ["histogram", frames, "{out}", *_BINS, *tracking]


def fit_peaks(folder, scale=1):
    detector, counts = Detector(32, 128), folder / "histogram.zarr"
    # Eight tiles or more, all alike, since simulating is slower than fitting.
    frames = detector.frames(600)[:, [*range(32)] * 8 * scale]
    maps = {
        name: getattr(detector, name)[[*range(32)] * 8 * scale] for name in ("pedestal", "noise")
    }
    stack = _stored(frames, folder / "frames.zarr", (300, 32, 128))
    gpuflow.pixel_histogram(stack, counts, n_bins=100, xmin=-40, xmax=260, **maps, **_QUIETLY)
    return ["fit-peaks", str(counts), "{out}", "--window", "90", "210", "--energy", str(CU_K_ALPHA)]


def fit_scurves(folder, scale=1):
    frames = np.tile(CountingDetector(32, 128).scan(np.arange(30, 90, 1.5)), (1, 4 * scale, 1))
    return [
        "fit-scurves",
        _stored(frames, folder / "scan.zarr", 4),
        "{out}",
        "--values",
        "30",
        "1.5",
    ]


def _photons(folder, scale, drift=0):
    detector = SmallPixelDetector(32, 48)
    gpuflow.measure_pedestal(detector.darks(50), folder / "dark.zarr", **_QUIETLY)
    frames = _stored(detector.expose(384 * scale, drift=drift).frames, folder / "frames.zarr")
    return [frames, "{out}", "--pedestal", str(folder / "dark.zarr"), "--gain", "60"]


def calibrate(folder, scale=1):
    return ["calibrate", *_photons(folder, scale), "--sum", "4", "--frames", "4", str(384 * scale)]


def tracked_clusters(folder, scale=1):
    return ["clusters", *_photons(folder, scale, drift=5), "--track-drift"]


CASES = {
    "pedestal": pedestal,
    "histogram": histogram,
    "histogram-tracked": tracked_histogram,
    "fit-peaks": fit_peaks,
    "fit-scurves": fit_scurves,
    "calibrate": calibrate,
    "clusters": tracked_clusters,
}
