"""Pictures of detector frames, pedestals, histograms and fits."""

from gpuflow.plots.frames import plot_frames
from gpuflow.plots.histogram.counts import plot_histogram
from gpuflow.plots.histogram.fit import plot_fit
from gpuflow.plots.histogram.pedestal import plot_pedestal

PLOTTERS = {
    "ingest": plot_frames,
    "pedestal": plot_pedestal,
    "histogram": plot_histogram,
    "fit-peaks": plot_fit,
}
