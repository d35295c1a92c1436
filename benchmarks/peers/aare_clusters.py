"""RUN DARKS OUT: a raw set to a file of 3 x 3 clusters, by aare's finder on two threads.

That finder cannot load a pedestal, so it reads the dark frames, and it always tracks their drift.
"""

import sys

import aare

run, dark_run, out = sys.argv[1:]
darks, file = aare.File(dark_run), aare.File(run)
finder = aare.ClusterFinderMT(
    (darks.rows, darks.cols), n_threads=2, capacity=4096, min_pedestal_samples=darks.total_frames
)
sink = aare.ClusterFileSink(finder, out)
for _ in range(darks.total_frames):
    finder.push_pedestal_frame(darks.read_frame())
finder.sync()
for number in range(file.total_frames):
    finder.find_clusters(file.read_frame(), number)
finder.stop()
sink.stop()
