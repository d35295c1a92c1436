"""Keypoints of every frame, and the alignment of stacks."""

from gpuflow.jobs.alignment.alignment import align_stack
from gpuflow.jobs.alignment.keypoints import find_keypoints, frame_keypoints
from gpuflow.jobs.alignment.warping import warp_stack

__all__ = ["align_stack", "find_keypoints", "frame_keypoints", "warp_stack"]
