"""NPY OUT TABLE: label each frame, and list each region's area, box and centroid."""

import sys
from pathlib import Path

import cc3d
import numpy as np

stack, out, table = sys.argv[1:]
rows = []
with Path(out).open("wb") as stored:
    for number, frame in enumerate(np.load(stack, mmap_mode="c")):
        labels = cc3d.connected_components(frame, connectivity=4, out_dtype=np.uint32)
        found = cc3d.statistics(labels, no_slice_conversion=True)
        columns = [found[name][1:] for name in ("voxel_counts", "bounding_boxes", "centroids")]
        rows.append(np.column_stack([np.full(len(columns[0]), number), *columns]))
        labels.tofile(stored)
np.save(table, np.concatenate(rows))
