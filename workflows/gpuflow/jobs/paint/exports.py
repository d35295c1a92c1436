"""Painted cels as PNG or TGA, and their doubts as CSV."""

from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from gpuflow.errors import InputError, import_extra
from gpuflow.io.exporters.tables import write_table
from gpuflow.io.exporters.target import Target
from gpuflow.io.result import flag_names, values_of
from gpuflow.jobs.paint.results import box_columns

_SAVE_OPTIONS = {"png": {}, "tga": {"compression": "tga_rle"}}


def export_cels(result: xr.Dataset, target: Target, format: str | None = None) -> None:
    """A folder gets each cel under its drawing's name, and ``doubts.csv``, which can go alone."""
    if target.suffix not in ("", ".csv"):
        raise target.unknown_format("", ".csv")
    if format is not None and format.lower() not in _SAVE_OPTIONS:
        raise InputError(f"Cels cannot be written as {format!r}; choose png or tga.")
    write_table(target.file(None if target.suffix else "doubts.csv"), _doubts(result))
    if target.suffix:
        return
    pillow = import_extra("PIL.Image", "images", "Writing PNG or TGA")
    cuts, files, heights, widths = (result[n].values for n in ("cut", "file", "height", "width"))
    paths = [
        target.file(_cel_name(cut, Path(file), format))
        for cut, file in zip(cuts, files, strict=True)
    ]
    for frame, path in enumerate(paths):
        pixels = values_of(result["painted"][frame, : heights[frame], : widths[frame]])
        # Where white stands for paper, painting programs expect no alpha channel.
        pixels = pixels[..., :3] if pixels[..., 3].min() == 255 else pixels
        pillow.fromarray(pixels).save(path, **_SAVE_OPTIONS[path.suffix[1:].lower()])


def _cel_name(cut: str, drawing: Path, format: str | None) -> str:
    own = drawing.suffix[1:].lower()
    chosen = (format or (own if own in _SAVE_OPTIONS else "png")).lower()
    name = drawing.name if chosen == own else f"{drawing.stem}.{chosen}"
    return f"{cut}/{name}" if cut else name


def _doubts(result: xr.Dataset) -> pd.DataFrame:
    frames, guesses = result["doubt_index"].values, result["doubt_guess"].values
    return pd.DataFrame(
        {
            "cut": result["cut"].values[frames].tolist(),
            "frame": result["doubt_frame"].values,
            "file": result["file"].values[frames].tolist(),
            **box_columns(result["doubt_box"]),
            "area": result["doubt_area"].values,
            "reason": flag_names(result["doubt_reason"]),
            "confidence": result["doubt_confidence"].values.astype(np.float64).round(3),
            "guess": [f"#{rgba.tobytes().hex()}" for rgba in guesses],
            "painted": np.full(len(frames), int(not result.attrs["parameters"]["strict"])),
        }
    )
