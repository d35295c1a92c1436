"""The picture of a dark run: pedestal and noise, for each gain stage."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from gpuflow.jobs.detector.plots._region import Region, frames_used
from gpuflow.plotting.maps import add_colour_bar, describe_stack, map_aspect, robust_limits, say


def plot_pedestal(result: xr.Dataset) -> Figure:
    """Draw the pedestal and the noise of a result of `gpuflow.measure_pedestal`.

    Returns
    -------
    Figure
        With axes labelled ``"pedestal"`` and ``"noise"``, or ``"pedestal 0"`` and so on for
        gain stages.
    """
    maps = result[["pedestal", "noise"]].compute(scheduler="threads")
    region, shape = Region(result), (result.sizes["row"], result.sizes["col"])
    stages = maps["stage"].to_numpy().tolist() if "stage" in maps.dims else [None]
    height = 3.7 * min(1.0, map_aspect(*shape)) + 0.9
    figure = Figure((10.5, len(stages) * height + 0.4), layout=ConstrainedLayoutEngine(w_pad=0.12))
    figure.suptitle(f"Dark run: {describe_stack(frames_used(result), *shape)}")
    for panels, stage in zip(figure.subplots(len(stages), 2, squeeze=False), stages, strict=True):
        for axes, name in zip(panels, ("pedestal", "noise"), strict=True):
            values = (maps if stage is None else maps.sel(stage=stage))[name].to_numpy()
            title = name.capitalize() if stage is None else f"Stage {stage} {name}"
            axes.set_label(name if stage is None else f"{name} {stage}")
            if is_measured := not np.isnan(values).all():
                title += f": median {np.nanmedian(values):.5g}"
            image = region.draw(axes, values, title, robust_limits(values))
            if is_measured:
                add_colour_bar(axes, image, values, "ADU")
            else:
                say(axes, "No valid samples")
    return figure
