"""Render a rigged model in many poses, score the poses against depth frames, and track a video.

Drawing
    Vertices snap to 1/256 pixel, and integer edge functions with the top-left rule decide coverage,
    so faces that share an edge cover each pixel once. On the GPU a block draws a pose into shared
    memory. On the CPU, eight poses go through every stage together as SIMD lanes.
Cost
    The sum over valid pixels of ``min(|rendered - observed|, tau)``. The background counts, or a
    shrunken model would win. Only the pixels under the model are visited, as corrections to the
    cost of the empty scene. Sums are fixed point, so no launch shape changes a bit.
Outline
    A window of at most 96 pixels a side is cut about each shape above the background, and
    reprojected to a view from straight above. The tracker sees only the followed animal's windows.
Head and tail
    A mouse that moves at over 100 mm/s and is 1.5 times as long as wide goes head first. Every
    eighth frame is also fitted both ways round and searched for a tail; a stop counts as one such
    vote, however long it lasts. Changing ends is cheap while the outline is round or unseen, and
    all but barred while it lies straight. The cheapest path through the recording decides.
    Confidence grows with the cost of the best path that reverses a frame, and is no probability.
Search
    Each frame gets a CMA-style search from the last pose, moved as the outline has moved. At a
    segment's start, after a gap, and when the misfit jumps, the model is also laid afresh along
    the heading.
Priors
    The search pays for leaving the animal's usual shape and posture, for a sudden change of them,
    and for a joint near the floor. These count in full for a real animal, and hardly at all if the
    rig matches the outline exactly.
"""

from gpukernels.pose.cameras import Camera, HeightCamera, PinholeCamera
from gpukernels.pose.rendering import Skeleton, forward_kinematics, rasterize, render, skin
from gpukernels.pose.rig import Rig
from gpukernels.pose.rodent import make_rodent
from gpukernels.pose.scoring import Score, likelihood, score
from gpukernels.pose.settings import TrackSettings
from gpukernels.pose.simulation import simulate_video
from gpukernels.pose.tracker import TrackStatus
from gpukernels.pose.tracking import Track, fit_scale, track

__all__ = [
    "Camera",
    "HeightCamera",
    "PinholeCamera",
    "Rig",
    "Score",
    "Skeleton",
    "Track",
    "TrackSettings",
    "TrackStatus",
    "fit_scale",
    "forward_kinematics",
    "likelihood",
    "make_rodent",
    "rasterize",
    "render",
    "score",
    "simulate_video",
    "skin",
    "track",
]
