"""Results to plot, made with NumPy alone."""

import numpy as np
import xarray as xr


def histogram_result(frames, n_bins, xmin, xmax, dtype="uint32", chunks=None):
    frames = np.asarray(frames, float)
    _, rows, cols = frames.shape
    edges = np.linspace(xmin, xmax, n_bins + 1)
    slots = np.where(np.isnan(frames), n_bins + 2, np.searchsorted(edges, frames, side="right"))
    tally = np.zeros((rows, cols, n_bins + 3), np.uint64)
    np.add.at(tally, (*np.indices((rows, cols)), slots), 1)
    in_bins = tally[..., 1:-2]
    kept = np.minimum(in_bins, np.iinfo(dtype).max) if np.dtype(dtype).kind == "u" else in_bins
    maps = {
        "underflow": tally[..., 0],
        "overflow": tally[..., -2],
        "invalid": tally[..., -1],
        "saturated": (in_bins - kept).sum(axis=2),
    }
    return xr.Dataset(
        {
            "counts": (("row", "col", "bin"), kept.astype(dtype)),
            **{name: (("row", "col"), values) for name, values in maps.items()},
        },
        coords={
            "row": np.arange(rows),
            "col": np.arange(cols),
            "bin": (edges[:-1] + edges[1:]) / 2,
            "bin_edges": ("edge", edges),
        },
        attrs={"workflow": "histogram", "input": {"shape": list(frames.shape)}},
    ).chunk(chunks or {})


def ingest_result(frames):
    dims = ("frame", "row", "col", "channel")[: frames.ndim]
    return xr.Dataset({"frames": (dims, frames)}, attrs={"workflow": "ingest"}).chunk(frame=1)
