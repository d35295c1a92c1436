"""Score candidate poses against depth frames, and track an animal through a video."""

from gpuflow.jobs.pose.scoring import score_poses
from gpuflow.jobs.pose.tracking import track_pose

__all__ = ["score_poses", "track_pose"]
