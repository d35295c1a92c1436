"""Catchment area, channels and basins of a DEM, in tiles and in time linear in the cells.

1. From each pit, the path of least digging to lower ground within reach is lowered to a steady
   fall. Pits are judged on the original heights and the deepest cut counts, so order is immaterial.
2. Cells are labelled by the pit that they drain to. Each group of pits then joins the one beyond
   its lowest pass, until all have reached the outside. No slope is added, so a lake stays level.
3. Flats are crossed towards their outlets and away from higher ground, so flow gathers mid-valley.
4. A cell's receiver is the steepest of eight neighbours, by distance on the ground. A cell beside
   the outside drains out only if it has no lower neighbour.
5. Area follows the receivers. The specific catchment area splits the flow between the two
   neighbours beside the steepest direction, as D-infinity does (Tarboton, 1997).

Each tile leaves a small graph of its rim, one task solves the joined graph, and a second pass
applies the answer. All sums are integers, so tiles, workers and the device change no bit. A CuPy
DEM with no voids and no sea stays on the GPU.
"""

from gpukernels.drainage.drainage import Drainage, drain, fill, flat_distances

__all__ = ["Drainage", "drain", "fill", "flat_distances"]
