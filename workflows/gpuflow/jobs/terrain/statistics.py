"""The summary of each direction's lines, kept so that merging is exactly associative."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.runtime import Arrays
from gpukernels.streamlines import Lines, LineStatus

_QUANTITIES = ("length", "steps", "length_per_step")
_WORD = 32


def tally(lines: Lines | None, pixel: float) -> dict[str, NDArray[Any]]:
    """The statistics of some lines, or of none. Those with no steps are only counted."""
    statistics: dict[str, NDArray[Any]] = {
        "statuses": np.zeros(len(LineStatus), np.int64),
        "moving": np.zeros(1, np.int64),
        "totals": np.zeros((len(_QUANTITIES), 2), np.int64),  # high and low words
        "least": np.full(len(_QUANTITIES), np.inf),
        "most": np.full(len(_QUANTITIES), -np.inf),
    }
    if lines is None:
        return statistics
    statistics["statuses"] += np.bincount(lines.status, minlength=len(LineStatus))
    moving = lines.steps > 0
    length, steps = lines.length[moving], lines.steps[moving]
    statistics["moving"] += len(steps)
    if not len(steps):
        return statistics
    for i, values in enumerate((length, steps, length / steps)):
        statistics["least"][i], statistics["most"][i] = values.min(), values.max()
        whole = np.rint(values / _units(pixel)[i]).astype(np.int64)
        statistics["totals"][i] = (whole >> _WORD).sum(), (whole & (1 << _WORD) - 1).sum()
    return _carried(statistics)


def merge_tallies(earlier: Arrays, later: Arrays) -> dict[str, NDArray[Any]]:
    """The statistics of both sets of lines."""
    merged = {name: earlier[name] + later[name] for name in ("statuses", "moving", "totals")}
    merged["least"] = np.minimum(earlier["least"], later["least"])
    merged["most"] = np.maximum(earlier["most"], later["most"])
    return _carried(merged)


def measures(statistics: Arrays, pixel: float) -> list[dict[str, Any]]:
    """A row of minimum, mean and maximum for each quantity."""
    count, rows = int(statistics["moving"][0]), []
    for i, name in enumerate(_QUANTITIES):
        high, low = statistics["totals"][i].tolist()
        mean = ((high << _WORD) + low) / max(1, count) * _units(pixel)[i]
        values = {"min": statistics["least"][i], "mean": mean, "max": statistics["most"][i]}
        rows.append({"quantity": name} | {k: v if count else None for k, v in values.items()})
    return rows


def status_counts(statistics: Arrays) -> dict[str, int]:
    """The number of lines, and how many ended in each way."""
    counts = statistics["statuses"].tolist()
    return {"lines": sum(counts)} | {status.name.lower(): counts[status] for status in LineStatus}


def _units(pixel: float) -> NDArray[np.float64]:
    """Each quantity is summed as a whole number of these."""
    return np.array([pixel * 2.0**-16, 1, pixel * 2.0**-32])


def _carried(statistics: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    totals = statistics["totals"]
    totals[:, 0] += totals[:, 1] >> _WORD
    totals[:, 1] &= (1 << _WORD) - 1
    return statistics
