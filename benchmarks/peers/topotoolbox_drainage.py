"""DEM OUT: fill, route, order the channels, label the basins, and write the areas as a GeoTIFF."""

import sys

import topotoolbox

dem, out = sys.argv[1:]
flow = topotoolbox.FlowObject(topotoolbox.read_tif(dem))
topotoolbox.StreamObject(flow, threshold=1000, units="pixels").streamorder()
flow.drainagebasins()
topotoolbox.write_tif(flow.flow_accumulation(), out)
