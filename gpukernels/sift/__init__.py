"""SIFT keypoints, matching, robust fits and warping."""

from gpukernels.sift.fitting import Fit, fit_transform, transform_points
from gpukernels.sift.matching import Matches, match
from gpukernels.sift.plan import MemoryNeed, SiftOptions, SiftPlan
from gpukernels.sift.polishing import polish
from gpukernels.sift.records import (
    KEYPOINT,
    DeviceKeypoints,
    from_opencv,
    from_silx,
    to_opencv,
    to_silx,
)
from gpukernels.sift.registration import Aligner, AlignStatus, Registration, View
from gpukernels.sift.warping import warp, warp_batch

__all__ = [
    "KEYPOINT",
    "AlignStatus",
    "Aligner",
    "DeviceKeypoints",
    "Fit",
    "Matches",
    "MemoryNeed",
    "Registration",
    "SiftOptions",
    "SiftPlan",
    "View",
    "fit_transform",
    "from_opencv",
    "from_silx",
    "match",
    "polish",
    "to_opencv",
    "to_silx",
    "transform_points",
    "warp",
    "warp_batch",
]
