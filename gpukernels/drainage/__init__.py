"""Catchment area, channels and basins of a DEM, in tiles and in time linear in the cells."""

from gpukernels.drainage.drainage import Drainage, drain, fill, flat_distances

__all__ = ["Drainage", "drain", "fill", "flat_distances"]
