"""The kernel that a Numba user would write."""

import numba


@numba.njit(nogil=True, cache=True)
def count_plainly(frames, counts):
    """Add each sample to its pixel's bins."""
    for frame in frames:
        for row in range(frame.shape[0]):
            for col in range(frame.shape[1]):
                if frame[row, col] < counts.shape[2]:
                    counts[row, col, frame[row, col]] += 1
