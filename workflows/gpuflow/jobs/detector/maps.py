"""Read calibration maps: our own results, arrays, and files of other programs."""

import os
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike, absolute, filesystem
from gpuflow.io.readers import open_frames
from gpuflow.io.readers.interpreting import with_nan
from gpuflow.io.result import ResultStore, naming_damage, open_result
from gpuflow.io.source import Source
from gpukernels.histogram.frames import N_STAGES

if TYPE_CHECKING:
    import xarray as xr

MapLike: TypeAlias = "xr.Dataset | PathLike | ArrayLike"
Planes: TypeAlias = NDArray[np.float64]

PIXELS = ("row", "col")
MAX_PIXELS = 1 << 27

# For each option, the array of a result that serves, and the command that makes one.
_IN_RESULTS = {
    "pedestal": ("pedestal", "pedestal"),
    "noise": ("noise", "pedestal"),
    "gain": ("gain", "fit-peaks --energy"),
    "gain reference": ("gain_reference", "ingest"),
    "mask": ("bad_pixels", "fit-peaks"),
}


def require_room_for_maps(rows: int, cols: int) -> None:
    """Maps are held whole, by the client and by each worker."""
    if rows * cols > MAX_PIXELS:
        raise InputError(
            f"Maps of {rows:,} x {cols:,} exceed the limit of {MAX_PIXELS:,} pixels; "
            "work on a region of interest at a time."
        )


def standard_error(noise: Planes, n_samples: Planes) -> Planes:
    """That of a pedestal, from its dark run."""
    error: Planes = noise / np.sqrt(n_samples.clip(1))
    return error


class MapReader:
    """Gives float64 maps (planes, rows, cols) for the pixels `rows` x `cols` of a frame.

    Attributes
    ----------
    sources
        The stored inputs that were read, by option.
    """

    def __init__(self, rows: ArrayLike, cols: ArrayLike, frame_shape: tuple[int, ...]) -> None:
        self._rows, self._cols = np.asarray(rows), np.asarray(cols)
        self._shape, self._frame_shape = (len(self._rows), len(self._cols)), frame_shape
        self.sources: dict[str, Source] = {}

    def read(self, option: str, given: "MapLike | None") -> Planes | None:
        """The map of one option: a result, a number, an array or a file."""
        if given is None:
            return None
        require_room_for_maps(*self._shape)
        if (result := self.result(option, given)) is not None:
            return self.from_result(option, result, _IN_RESULTS[option][0])
        if isinstance(given, Real):
            return np.full((1, *self._shape), float(given))
        if isinstance(given, str | os.PathLike):
            source = self.sources[option] = self._open(os.fspath(given))
            self._check_shape(option, source.shape, source.location)
            values = self._fetch(
                source.with_stored_marks() if option == "mask" else with_nan(source)
            )
        else:
            try:
                masked = np.ma.asarray(given).astype(float, casting="same_kind")
                values = np.ma.filled(masked, np.nan)
            except (TypeError, ValueError):
                raise InputError(
                    f"Give the {option} as a result, a file or an array of real numbers, "
                    f"not this {type(given).__name__}."
                ) from None
            values = values[None] if values.ndim == 2 else values
            self._check_shape(option, values.shape, "The array")
            if values.shape[1:] != self._shape:
                values = values[:, self._rows[:, None], self._cols]
        return np.array(values, np.float64, order="C")

    def result(self, option: str, given: "MapLike | None") -> "xr.Dataset | None":
        """`given` if it is a result that has the option's array, or None if it is no result."""
        if given is None or isinstance(given, Real | np.ndarray):
            return None  # Importing xarray would be a quarter of a small job.
        import xarray as xr

        name, command = _IN_RESULTS[option]
        if isinstance(given, str | os.PathLike) and "::" not in os.fspath(given):
            attributes = ResultStore(given).attributes()
            if attributes and attributes.get("workflow") != "ingest":
                given = open_result(given)
        if not isinstance(given, xr.Dataset):
            return None
        stored = given.encoding.get("source")
        if name not in given:
            raise InputError(
                f"{stored or 'The dataset'} holds no '{name}'; for the {option}, give a result of "
                f"'gpuflow {command}' or a plain array."
            )
        if stored and ResultStore(stored).attributes() and name in open_result(stored):
            self.sources[option] = open_frames(f"{stored}::{name}")
        return given

    def from_result(self, option: str, result: "xr.Dataset", name: str) -> Planes:
        """One array of a result, matched to our pixels by its coordinates."""
        array = result[name]
        for dim, wanted in (("row", self._rows), ("col", self._cols)):
            if dim not in array.dims or not np.isin(wanted, array[dim]).all():
                raise InputError(
                    f"The {option} does not cover {dim}s {wanted[0]} to {wanted[-1]}; "
                    "give one of these pixels, or narrow the region of interest."
                )
        array = array.transpose(..., *PIXELS)
        with naming_damage(result):
            chosen = array.compute().sel(row=self._rows, col=self._cols)
        return np.array(chosen, np.float64, order="C").reshape(-1, *self._shape)

    def _fetch(self, source: Source) -> NDArray[Any]:
        if source.shape[1:] == self._shape:
            return source.fetch(source.whole)
        rows, cols = (slice(int(at.min()), int(at.max()) + 1) for at in (self._rows, self._cols))
        box = source.fetch((source.whole[0], rows, cols))
        return box[:, self._rows[:, None] - rows.start, self._cols - cols.start]

    def _open(self, path: str) -> Source:
        """A ``.bin`` file is JUNGFRAU's: whole planes of float64, with no header."""
        if not path.lower().endswith(".bin"):
            return open_frames(path)
        system, name = filesystem(absolute(path))
        if not system.isfile(name):
            return open_frames(path)
        rows, cols = self._frame_shape
        if system.size(name) / (8 * rows * cols) not in (1, N_STAGES, N_STAGES + 1):
            raise InputError(
                f"{path} is not 1, 3 or 4 planes of {rows} x {cols} float64; give the file for "
                "this detector, or save the map as npy."
            )
        return open_frames(path, frame_shape=(rows, cols), dtype="<f8")

    def _check_shape(self, option: str, shape: tuple[int, ...], subject: str) -> None:
        is_single = option in ("mask", "gain reference")
        planes = (1,) if is_single else (1, N_STAGES, *[N_STAGES + 1] * (option == "gain"))
        sizes = dict.fromkeys((self._frame_shape, self._shape))
        if shape[1:] not in sizes or shape[0] not in planes:
            found = shape[1:] if shape[:1] == (1,) else shape
            stages = "" if is_single else ", or a plane for each of 3 gain stages"
            darks = "; run 'gpuflow pedestal' on dark frames" if option == "pedestal" else ""
            raise InputError(
                f"{subject} has shape {found}, but the {option} must be one map of "
                f"{' or '.join(map(str, sizes))}{stages}{darks}."
            )
