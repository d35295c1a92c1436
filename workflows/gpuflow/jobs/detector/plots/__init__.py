"""Pictures of detector frames, pedestals, histograms and fits."""

from gpuflow.jobs.detector.plots.counts import plot_histogram
from gpuflow.jobs.detector.plots.fit import plot_fit
from gpuflow.jobs.detector.plots.pedestal import plot_pedestal
from gpuflow.jobs.frames.plots import plot_frames

PLOTTERS = {
    "ingest": plot_frames,
    "pedestal": plot_pedestal,
    "histogram": plot_histogram,
    "fit-peaks": plot_fit,
}
