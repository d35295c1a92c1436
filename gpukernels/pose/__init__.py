"""Render a rigged model in many poses, score the poses against depth frames, and track a video."""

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
