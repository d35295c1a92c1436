"""NPY OUT BINS: count blocks with a Numba loop on dask.array's threads, and sum them as a tree."""

import sys

import dask.array as da
import numpy as np
from counting import count_plainly

stack, out, n_bins = *sys.argv[1:3], int(sys.argv[3])
stored = np.load(stack, mmap_mode="r")
# Each block costs a whole histogram, so they are few.
frames = da.from_array(stored, (-(-len(stored) // 2), -1, -1), name=False, asarray=False)


def count_block(block: np.ndarray) -> np.ndarray:
    """The histogram of some frames."""
    counts = np.zeros((1, *block.shape[1:], n_bins), np.uint32)
    count_plainly(np.asarray(block), counts[0])
    return counts


chunks = ((1,) * frames.numblocks[0], *frames.chunks[1:], (n_bins,))
blocks = frames.map_blocks(count_block, new_axis=3, chunks=chunks, dtype=np.uint32)
np.save(out, blocks.sum(axis=0, dtype=np.uint32).compute())
