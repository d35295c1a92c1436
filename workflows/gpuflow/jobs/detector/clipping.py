"""Count the samples that reach the detector's saturation value, beside a job's own work."""

from math import prod

from gpuflow.jobs.detector.selection import SelectionJob
from gpuflow.runtime import Context, Memory, Setting
from gpukernels.device.arrays import Array, HostArray, to_host
from gpukernels.histogram import Corrections, PixelHistogram

CLIPPED = "at_saturation"
CLIPPED_ATTRIBUTES = {"long_name": "valid samples at the detector's limit", "units": "count"}
_BYTES_PER_PIXEL = 64
_PURPOSE = "counting saturation"


def clipping_memory(job: SelectionJob, parts: range, setting: Setting) -> Memory:
    """That of a `ClippedCounter`, which has batches of its own on a GPU."""
    if job.saturation is None:
        return Memory()
    counters = _BYTES_PER_PIXEL * prod(job.frame_shape(parts))
    if setting.backend == "cpu":
        return Memory({_PURPOSE: counters})
    both = {_PURPOSE: counters + 2 * job.batch_frames(setting) * job.frame_bytes(parts)}
    return Memory(both, both)


class ClippedCounter:
    """A histogram of one bin that starts at the job's saturation. Without one it does nothing."""

    def __init__(self, job: SelectionJob, parts: range, context: Context) -> None:
        self._histogram = None
        if (limit := job.saturation) is not None:
            rows, cols = job.frame_shape(parts)
            histogram = PixelHistogram(
                rows,
                cols,
                n_bins=1,
                xmin=limit,
                xmax=limit + max(1, abs(limit)),
                dtype=job.source.dtype,
                corrections=Corrections(invalid_value=job.invalid_value),
                storage_dtype="uint64",
                batch_size=job.batch_frames(context) if context.backend == "gpu" else 1,
                device=context.backend,
                threads=context.threads,
            )
            self._histogram = context.resources.enter_context(histogram)

    def add(self, batch: Array) -> None:
        """Count a batch of frames."""
        if self._histogram is not None:
            self._histogram.fill_histogram(batch)

    def arrays(self) -> dict[str, HostArray]:
        """The map so far, for a snapshot."""
        if self._histogram is None:
            return {}
        at_the_limit = to_host(self._histogram.values())[..., 0]
        return {CLIPPED: at_the_limit + to_host(self._histogram.overflow())}
