import numpy as np
import zarr

from gpukernels.sift.simulation import drifting_frames


def write_stack(folder, scale):
    frames, matrices = drifting_frames(16 * scale, (96, 128))
    frames[5] = 0
    zarr.create_array(folder / "in.zarr", data=frames, chunks=(2, 96, 128))
    return str(folder / "in.zarr"), matrices


def keypoints(folder, scale=1):
    return ["keypoints", write_stack(folder, scale)[0], "{out}"]


def align(folder, scale=1):
    return ["align", write_stack(folder, scale)[0], "{out}", "--reference", "previous"]


def warp(folder, scale=1):
    stack, matrices = write_stack(folder, scale)
    names = ",".join(f"m{row}{column}" for row, column in np.ndindex(3, 3))
    np.savetxt(
        folder / "motion.csv", matrices.reshape(-1, 9), delimiter=",", header=names, comments=""
    )
    return ["warp", stack, "{out}", "--transforms", str(folder / "motion.csv"), "--margin", "4"]


CASES = {"keypoints": keypoints, "align": align, "warp": warp}
