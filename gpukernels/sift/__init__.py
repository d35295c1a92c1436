"""SIFT keypoints, matching, robust fits and warping.

1. Keypoints follow Lowe (IJCV 2004), with three scales an octave, and optionally RootSIFT
   (Arandjelovic and Zisserman, CVPR 2012). A peak midway between samples sends the quadratic fit
   round in circles. Unlike in OpenCV, it is kept if one of its five fits lies within 0.6 samples.
2. Matching finds the exact two nearest descriptors. `Aligner` keeps mutual matches, one a place.
3. The fit is seeded RANSAC, and then five refits that weight a pair at distance r by
   ``1 / (1 + (r / median r)^2)``.
4. Beads all look alike. So with under 50 inliers, bright spots are also paired by the triangles
   that they form. That fit is used if the other failed, or if it agrees and is clearly better.
5. The polish fits the motion, a gain and an offset to all pixels. See `polishing`.
"""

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
