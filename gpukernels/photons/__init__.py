"""Use a detector's calibration: frames as energy or photon counts, and single photons."""

from gpukernels.photons.calibration import (
    Calibrated,
    Calibrator,
    calibrate,
    calibrating_memory,
)
from gpukernels.photons.check import FrameStatus, frame_status, share_below
from gpukernels.photons.clusters import ClusterFinder, clustering_memory, find_clusters
from gpukernels.photons.positions import count_etas, place_photons
from gpukernels.photons.records import Clusters, cluster_bytes, most_clusters
from gpukernels.photons.sums import INVALID_COUNT

__all__ = [
    "INVALID_COUNT",
    "Calibrated",
    "Calibrator",
    "ClusterFinder",
    "Clusters",
    "FrameStatus",
    "calibrate",
    "calibrating_memory",
    "cluster_bytes",
    "clustering_memory",
    "count_etas",
    "find_clusters",
    "frame_status",
    "most_clusters",
    "place_photons",
    "share_below",
]
