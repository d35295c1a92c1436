"""Single photons, each as a window of pixels about its largest signal."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from gpuflow.errors import InputError, as_input_errors
from gpuflow.io.paths import PathLike
from gpuflow.io.pieces import Layout
from gpuflow.io.readers import SourceLike
from gpuflow.io.source import Source
from gpuflow.jobs._reading import JobOptions, opened
from gpuflow.jobs.detector.keys import By
from gpuflow.jobs.detector.maps import MapLike
from gpuflow.jobs.detector.results import CLUSTER
from gpuflow.jobs.detector.selection import InvalidValue, Selection, Span, select
from gpuflow.jobs.detector.signals import MapOptions, SignalJob, SignalTask, either
from gpuflow.runtime import Arrays, Context, Output, Plan, RowMap, Setting, Stages, run, step_length
from gpuflow.runtime.api.row_saver import MOST_SAVERS, RowSaver
from gpukernels._checks import positive_number, whole_number
from gpukernels._needs import Needs
from gpukernels.device.arrays import Array
from gpukernels.histogram.stages import GainStages
from gpukernels.photons import (
    ClusterFinder,
    cluster_bytes,
    clustering_memory,
    most_clusters,
)
from gpukernels.photons.records import CLUSTER_DTYPES, SIZES

if TYPE_CHECKING:
    import xarray as xr

# A step's clusters are saved as one file. At their densest they take 17 bytes a sample.
_STEP_SAMPLES = 1 << 23
_FEWEST_STEPS = 16
_CLUSTERS_PER_CHUNK = {3: 1 << 18, 5: 1 << 17, 7: 1 << 16, 9: 1 << 15}
_SECONDS_PER_SAMPLE = 5e-9
_LONG_NAMES = {
    "cluster_frame": "frame of the input",
    "y": "row of the centre",
    "x": "column of the centre",
    "patch": "signals in the window",
    "total": "sum of the window",
    "corner": "2 x 2 block with the largest sum",
    "eta_x": "share of the right pixel, on the centre's row of that block",
    "eta_y": "share of the lower pixel, on the centre's column of that block",
    "incomplete": "whether the window has a pixel that is invalid or outside",
}
_CORNERS = {"flag_values": [0, 1, 2, 3], "flag_meanings": "up_left up_right down_left down_right"}


def find_clusters(
    source: SourceLike,
    out: PathLike,
    *,
    pedestal: "MapLike | None" = None,
    gain: "MapLike | None" = None,
    size: int = 3,
    n_sigma: float = 5,
    gain_reference: "MapLike | None" = None,
    mask: "MapLike | None" = None,
    noise: "MapLike | None" = None,
    gain_stages: GainStages | None = None,
    hg0: bool | None = None,
    by: By = "auto",
    track_drift: bool = False,
    drift_sigma: float | None = None,
    n_darks: int | None = None,
    invalid_value: InvalidValue = "auto",
    frames: Span | None = None,
    roi: Sequence[Span] | None = None,
    **options: Unpack[JobOptions],
) -> "xr.Dataset | Plan":
    """Find every photon in sparse frames. `photon_positions` then places each within its pixel.

    A valid pixel is a centre if its signal is the largest in its window, the first of equals, and
    either exceeds ``t = n_sigma * noise / abs(gain)`` or lies in a window whose total exceeds
    ``size * t``. Pixels that are invalid or outside count as 0. No bit depends on the device, the
    chunking or the number of workers.

    Parameters
    ----------
    source, out, pedestal, noise
        As for `pixel_histogram`. A result of `measure_pedestal` brings its noise.
    gain
        Likewise. Signals are in keV with it, and in ADU without.
    size
        The window's side: 3, 5, 7 or 9.
    n_sigma
        The threshold, in units of the noise of gain stage 0.
    drift_sigma
        With `track_drift`, the pedestal follows samples within so many times the noise (default 2).
    gain_reference, mask, gain_stages, hg0, by, track_drift, n_darks
        As for `pixel_histogram`.
    invalid_value, frames, roi, options
        Likewise.

    Returns
    -------
    xarray.Dataset
        ``cluster_frame``, ``y``, ``x``, ``total``, ``corner``, ``eta_x``, ``eta_y`` and
        ``incomplete`` (cluster), and ``patch`` (cluster, dy, dx), in the order of frame, y and x.
        ``hits`` (row, col) and ``n_clusters`` (frame) count them. ``below`` is each frame's share
        of negative signals, and ``status`` is 0, or 1 if that is too far from a half, or 2 without
        a valid sample. With ``dry_run=True``, the `Plan`.

    Examples
    --------
    >>> import tempfile
    >>> frames = np.uint16([[[120, 40], [30, 10]]])
    >>> with tempfile.TemporaryDirectory() as out:
    ...     found = find_clusters(frames, out, pedestal=0, noise=10, quiet=True).compute()
    >>> found.total.values, found.eta_x.values
    (array([200.], dtype=float32), array([0.25], dtype=float32))
    """
    source, running = opened(source, options)
    selection = select(source, frames, roi, invalid_value)
    with as_input_errors():
        if whole_number("size", size) not in SIZES:
            raise InputError(f"size must be 3, 5, 7 or 9, not {size!r}.")
        n_sigma = positive_number("n_sigma", n_sigma)
    maps = MapOptions(
        pedestal=pedestal,
        gain=gain,
        gain_reference=gain_reference,
        mask=mask,
        noise=noise,
        gain_stages=gain_stages,
        hg0=hg0,
        by=by,
        track_drift=track_drift,
        drift_sigma=drift_sigma,
        n_darks=n_darks,
    )
    return run(ClustersJob(selection, maps, int(size), n_sigma), out, **running)


class ClustersJob(SignalJob, RowMap):
    """A row for each cluster."""

    name = "clusters"

    def __init__(self, selection: Selection, maps: MapOptions, size: int, n_sigma: float) -> None:
        super().__init__(selection, maps, _step_frames(selection.cropped()))
        self.size, self.n_sigma = size, n_sigma
        if self.calibration.noise is None:
            raise InputError(
                f"{self.subject('pedestal')} comes without the noise, which sets the threshold; "
                "give a result of 'gpuflow pedestal', or add --noise."
            )
        for option in ("pedestal", "gain", "noise"):
            if (stages := self.stages_of(option)) and 0 not in stages:
                raise InputError(
                    f"{self.subject(option)} has a map only for gain stage {either(stages)}, but "
                    "single photons are found in stage 0; give one that was measured there."
                )

    def parameters(self) -> dict[str, Any]:
        return {"size": self.size, "n_sigma": self.n_sigma, **super().parameters()}

    def cpu_seconds(self) -> float:
        """Searching and saving, besides reading."""
        searching = _SECONDS_PER_SAMPLE * len(self.frames) * prod(self.source.shape[1:])
        return 0.0 if self.sequential else max(searching, super().cpu_seconds())

    def tallies(self) -> list[Output]:
        return [
            *super().tallies(),
            self.by_frame("n_clusters", "i8", long_name="clusters in the frame"),
            self.by_pixel("hits", "u8", long_name="clusters centred here", units="count"),
        ]

    def kernel_memory(self, setting: Setting) -> Needs:
        rows, cols = self.source.shape[1:]
        n_frames = min(self.step_frames, len(self.frames))
        needs = clustering_memory(
            rows,
            cols,
            self.source.dtype,
            size=self.size,
            map_stages=self.calibration.map_stages,
            n_frames=n_frames,
            backend=setting.backend,
            threads=setting.threads,
        )
        densest = n_frames * most_clusters(rows, cols, self.size) * cluster_bytes(self.size)
        chunk = _CLUSTERS_PER_CHUNK[self.size] * cluster_bytes(self.size)
        # Each saver holds the steps under a chunk, and the chunk as it is encoded.
        saving = (min(setting.writers, MOST_SAVERS) + 1) * (densest + 3 * chunk)
        return Needs({**needs.host, "clusters being saved": saving}, needs.gpu)

    def start(self, parts: range, context: Context) -> "_Finder":
        """A stream that starts from the maps, or from where tracking had got."""
        return _Finder(self, parts, context)

    def columns(self, n_rows: int, found: Mapping[str, Layout]) -> Sequence[Output]:
        units, pixel = self.signal_units, {"units": "pixel"}
        more = {"patch": units, "total": units, "x": pixel, "y": pixel, "corner": _CORNERS}
        chunk, outputs = min(n_rows, _CLUSTERS_PER_CHUNK[self.size]), []
        for name, dtype in CLUSTER_DTYPES.items():
            sides = {"dy": self.size, "dx": self.size} if name == "patch" else {}
            shape, chunks = (n_rows, *sides.values()), (chunk, *sides.values())
            attrs = {"long_name": _LONG_NAMES[name], **more.get(name, {})}
            column = Output(name, (CLUSTER, *sides), shape, dtype, chunks, attrs)
            outputs.append(replace(column, shuffled=name != "cluster_frame"))
        return outputs

    def conduct(self, stages: Stages) -> None:
        result = stages.compute(self)
        n_clusters = self.join(stages, result)
        offsets = np.arange(self.size) - self.size // 2
        stages.store(*(Output.coordinate(dim, offsets, units="pixel") for dim in ("dy", "dx")))
        self.store_frame_coordinates(stages, [*CLUSTER_DTYPES, "dy", "dx"])
        per_frame = n_clusters / len(self.frames)
        stages.summarise(clusters=n_clusters, clusters_per_frame=per_frame)
        if not (np.asarray(self.calibration.noise)[..., 0, :, :] > 0).any():
            stages.warn(
                "No pixel has any noise, so none has a threshold or can be a centre; give a dark "
                "run of several frames, or --noise."
            )
        outcome = f"Clusters: {n_clusters:,}, or {per_frame:,.1f} a frame."
        self.judge(stages, result, outcome, " Too much light looks the same.")


class _Finder(SignalTask):
    def __init__(self, job: ClustersJob, parts: range, context: Context) -> None:
        super().__init__(job, parts, context)
        self._job = job
        (rows, cols), (top, left) = job.source.shape[1:], job.detector_pixels
        noise = np.asarray(job.calibration.noise)
        finder = ClusterFinder(
            rows,
            cols,
            job.source.dtype,
            self._corrections(),
            noise[0] if noise.ndim == 3 else noise,
            size=job.size,
            n_sigma=job.n_sigma,
            origin=(top.start, left.start),
            batch_size=min(job.step_frames, len(job.frames)),
            device=context.backend,
            threads=context.threads,
        )
        self._finder = context.resources.enter_context(finder)
        self._hits = np.zeros((rows, cols), np.uint64)
        self._saver = RowSaver(job, context)

    def take(self, step: int, frames: slice, batch: Array) -> None:
        found = self._finder.find(batch, self._keys(frames), first_frame=frames.start)
        self._clipped.add(batch)
        rows = found.arrays()
        self._saver.save(step, rows)
        replace(found, y=rows["y"], x=rows["x"]).add_hits(self._hits)  # They are fetched once.
        self._append(below=found.below, status=found.status, n_clusters=found.n_clusters)

    def snapshot(self) -> list[Arrays]:
        """A step counts only once its clusters are saved."""
        self._saver.flush()
        return super().snapshot()

    def by_pixel(self) -> Arrays:
        if not self._job.sequential:
            return {"hits": self._hits.copy()}
        return {"hits": self._hits.copy(), "pedestal": np.asarray(self._finder.drift().total)}


def _step_frames(source: Source) -> int:
    """An equal share of a chunk of the source, or several chunks if they are small and many."""
    most = max(1, _STEP_SAMPLES // prod(source.shape[1:]))
    n_chunks = min(most, source.shape[0] // _FEWEST_STEPS) // source.chunks[0]
    return n_chunks * source.chunks[0] or step_length(source, most)
