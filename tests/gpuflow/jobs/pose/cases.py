"""Small runs of the pose workflows, for the tests that cover every workflow."""

import numpy as np

from gpukernels.pose import HeightCamera, make_rodent, simulate_video


def _scene(folder, n_frames):
    rig = make_rodent()
    frames, poses = simulate_video(rig, HeightCamera((64, 64), 2.0), n_frames)
    np.savez(folder / "rig.npz", **rig.arrays())
    np.save(folder / "depth.npy", np.nan_to_num(np.rint(600 - frames)).astype(np.uint16))
    options = ["--rig", str(folder / "rig.npz"), "--pixel-size", "2"]
    return [str(folder / "depth.npy"), "{out}", *options], poses


def score_poses(folder, scale=1):
    arguments, poses = _scene(folder, 16 * scale)
    candidates = np.tile(poses[0], (16_000, 1))
    candidates[:, [0, 1, 5]] += np.random.default_rng(0).normal(0, (8, 8, 40), (16_000, 3))
    np.save(folder / "poses.npy", np.float32(candidates))
    return ["score-poses", *arguments, "--poses", str(folder / "poses.npy"), "--table"]


def track_pose(folder, scale=1):
    arguments, _ = _scene(folder, 48 * scale)
    search = ["--scale", "1", "--population", "32", "--generations", "12"]
    return ["track-pose", *arguments, *search, "--segment", "6", "--overlap", "1"]


CASES = {"score-poses": score_poses, "track-pose": track_pose}
