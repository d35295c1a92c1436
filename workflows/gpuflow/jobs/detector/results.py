"""Read a result of `find_clusters`, which may be larger than memory."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.exporters.arrays import blocks
from gpuflow.io.paths import PathLike
from gpuflow.io.result import as_dataset, naming_damage
from gpukernels.photons import count_etas, place_photons

if TYPE_CHECKING:
    import xarray as xr

CLUSTER = "cluster"
_CLUSTERS_AT_A_TIME = 1 << 16


def photon_positions(
    result: "xr.Dataset | PathLike", flat: "xr.Dataset | PathLike | None" = None
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Where each photon landed, finer than a pixel.

    Under even light every place is as likely as any other. So the share of the clusters whose eta
    is below a photon's is its distance from the centre of its block's first pixel.

    Parameters
    ----------
    result
        What `find_clusters` returned, or its path. It may be cut, as by ``isel(cluster=...)``.
    flat
        Likewise, for a run under even light, whose complete clusters are counted. By default
        `result`, which will do unless its light follows the pixels' own grid.

    Returns
    -------
    x, y : ndarray
        Column and row for each cluster, with pixel centres at whole numbers.

    Raises
    ------
    InputError
        If `result` has clusters, and `flat` has no complete one.
    """
    clusters = as_dataset(result)
    even = clusters if flat is None else as_dataset(flat)
    located = cluster_blocks(clusters, ("x", "y", "corner", "eta_x", "eta_y"))
    counted = cluster_blocks(even, ("eta_x", "eta_y", "incomplete"))
    x, y = np.empty((2, clusters.sizes[CLUSTER]))
    if not len(x):
        return x, y
    with naming_damage(even):
        table = sum(count_etas(*block) for block in counted)
    if not np.any(table):
        raise InputError(
            f"{even.encoding.get('source', 'The dataset')} has no complete cluster to learn the "
            "charge sharing from; give the clusters of a run under even light as flat."
        )
    start = 0
    with naming_damage(clusters):
        for columns, rows, corner, eta_x, eta_y in located:
            ours = slice(start, start + len(rows))
            x[ours], y[ours] = place_photons(columns, rows, corner, eta_x, eta_y, np.asarray(table))
            start = ours.stop
    return x, y


def cluster_blocks(result: "xr.Dataset", names: Sequence[str]) -> Iterator[list[NDArray[Any]]]:
    """These arrays for one run of clusters after another. No run is empty."""
    for name in names:
        if name not in result.variables or CLUSTER not in result[name].dims:
            raise InputError(
                f"{result.encoding.get('source', 'The dataset')} has no {name!r} for each "
                "cluster; give a result of 'gpuflow clusters', and one of its arrays."
            )
    first = result[names[0]]
    sizes = {CLUSTER: first.chunksizes.get(CLUSTER, _CLUSTERS_AT_A_TIME)}
    arrays = [
        result[name].transpose(CLUSTER, ...).chunk(dict.fromkeys(result[name].dims, -1) | sizes)
        for name in names
    ]
    runs = ([values for _, values in each] for each in zip(*map(blocks, arrays), strict=True))
    return (run for run in runs if len(run[0]))
