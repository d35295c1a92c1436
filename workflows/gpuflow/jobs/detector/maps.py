"""Read calibration maps: our own results, arrays, and files of other programs."""

import os
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike
from gpuflow.io.readers import open_frames
from gpuflow.io.readers.interpreting import with_nan
from gpuflow.io.result import ResultStore, naming_damage, open_result, open_unchunked
from gpuflow.io.source import Source
from gpuflow.jobs.detector import map_files
from gpuflow.jobs.detector.keys import KEY
from gpuflow.jobs.detector.selection import Readout

if TYPE_CHECKING:
    import xarray as xr

MapLike: TypeAlias = "xr.Dataset | PathLike | Sequence[PathLike] | ArrayLike"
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


def unchanged_at(result: "xr.Dataset", name: str) -> str | None:
    """Where a result is stored, unless the user has cut or changed this array since opening it."""
    array, location = result[name].data, result.encoding.get("source")
    if location and hasattr(array, "dask") and ResultStore(location).attributes():
        stored = open_result(location)
        if name in stored and array.name == stored[name].data.name:
            return str(location)
    return None


def standard_error(noise: Planes, n_samples: Planes) -> Planes:
    """That of a pedestal, from its dark run."""
    error: Planes = noise / np.sqrt(n_samples.clip(1))
    return error


class KeyedMap(NamedTuple):
    """Maps (keys, planes, rows, cols). One that is the same for all frames has no `keys`.

    Attributes
    ----------
    key_name
        What the keys are, if the map says.
    subject
        What to call it in a message.
    unit
        That of the values, if the map says.
    """

    planes: Planes
    subject: str
    keys: NDArray[Any] | None = None
    key_name: str | None = None
    unit: str | None = None


class MapReader:
    """Gives float64 maps (planes, rows, cols) for the pixels `rows` x `cols` of a detector.

    Its frames have `frame_shape`, and are all of the detector unless `readout` says otherwise.

    Attributes
    ----------
    sources
        The stored inputs that were read, by option.
    """

    def __init__(
        self,
        rows: ArrayLike,
        cols: ArrayLike,
        frame_shape: tuple[int, ...],
        readout: Readout | None = None,
    ) -> None:
        self._rows, self._cols = np.asarray(rows), np.asarray(cols)
        self._shape, self._frame_shape = (len(self._rows), len(self._cols)), frame_shape
        self._origin, self._detector_shape = readout or Readout((0, 0), frame_shape)
        self.sources: dict[str, Source] = {}

    @classmethod
    def for_result(cls, result: "xr.Dataset") -> Self:
        """For the pixels of a result of ``pedestal`` or ``histogram``."""
        rows, cols = (result[dim].to_numpy() for dim in PIXELS)
        detector = _detector_shape(result) or (int(rows.max()) + 1, int(cols.max()) + 1)
        frame = tuple(result.attrs.get("input", {}).get("shape", (0, *detector))[1:3])
        origin = tuple(result[dim].attrs.get("readout_start", 0) for dim in PIXELS)
        return cls(rows, cols, frame, Readout(origin, detector))

    def read(self, option: str, given: "MapLike | None") -> Planes | None:
        """The map of one option: a result, a number, an array, a file, or a file per module."""
        found = self.read_keyed(option, given)
        return None if found is None else _without_keys(option, found)

    def read_keyed(self, option: str, given: "MapLike | None") -> KeyedMap | None:
        """Like `read`, for a map that may differ from key to key."""
        if given is None:
            return None
        require_room_for_maps(*self._shape)
        if (result := self.result(option, given)) is not None:
            return self.keyed_from_result(option, result, _IN_RESULTS[option][0])
        if isinstance(given, Real):
            return KeyedMap(np.full((1, 1, *self._shape), float(given)), f"The {option} {given}")
        if isinstance(given, str | os.PathLike):
            return self._from_file(option, os.fspath(given))
        if isinstance(given, list | tuple) and given and all(map(_is_path, given)):
            paths = [os.fspath(path) for path in given]
            if len(paths) == 1:
                return self.read_keyed(option, paths[0])
            return self._from_modules(option, paths)
        return self._from_array(option, given, "The array")

    def result(self, option: str, given: "MapLike | None") -> "xr.Dataset | None":
        """`given` if it is a result that has the option's array, or None if it is no result."""
        if given is None or isinstance(given, Real | np.ndarray):
            return None  # Importing xarray would be a third of a small job.
        name, command = _IN_RESULTS[option]
        if isinstance(given, str | os.PathLike):
            attributes = None if "::" in os.fspath(given) else ResultStore(given).attributes()
            if not attributes or attributes.get("workflow") == "ingest":
                return None
            given = open_unchunked(given)
        import xarray as xr

        if isinstance(given, xr.DataArray) and {KEY, *PIXELS} <= set(given.dims):
            return given.to_dataset(name=name)
        if not isinstance(given, xr.Dataset):
            return None
        stored = given.encoding.get("source")
        if name not in given:
            raise InputError(
                f"{stored or 'The dataset'} holds no '{name}'; for the {option}, give a result of "
                f"'gpuflow {command}' or a plain array."
            )
        if stored and ResultStore(stored).attributes() and name in open_unchunked(stored):
            self.sources[option] = open_frames(f"{stored}::{name}")
        return given

    def from_result(self, option: str, result: "xr.Dataset", name: str) -> Planes:
        """One array of a result, matched to our pixels by its coordinates."""
        return _without_keys(option, self.keyed_from_result(option, result, name))

    def keyed_from_result(self, option: str, result: "xr.Dataset", name: str) -> KeyedMap:
        """Like `from_result`, with the result's keys if it has any."""
        array, subject = result[name], result.encoding.get("source", f"The {option}")
        if set(PIXELS) <= set(array.dims):
            self._require_our_detector(option, result, subject)
        for dim, wanted in (("row", self._rows), ("col", self._cols)):
            if dim not in array.dims or not np.isin(wanted, array[dim]).all():
                named = f" in {subject}" if "source" in result.encoding else ""
                raise InputError(
                    f"The {option} does not cover {dim}s {wanted[0]} to {wanted[-1]}{named}; "
                    "give one of these pixels, or narrow the region of interest."
                )
        is_keyed = KEY in array.dims
        array = array.transpose(KEY, ..., *PIXELS, missing_dims="ignore")
        n_keys = array.sizes.get(KEY, 1)
        require_room_for_maps(n_keys * self._shape[0], self._shape[1])
        with naming_damage(result):
            chosen = array.compute().sel(row=self._rows, col=self._cols)
        planes = np.array(chosen, np.float64, order="C").reshape(n_keys, -1, *self._shape)
        self._check_shape(option, planes.shape[1:], subject)
        found = KeyedMap(planes, subject, unit=_unit_of(array))
        if not is_keyed:
            return found
        return found._replace(
            keys=array[KEY].to_numpy(), key_name=array[KEY].attrs.get("long_name")
        )

    def _require_our_detector(self, option: str, result: "xr.Dataset", subject: str) -> None:
        theirs, ours = _detector_shape(result), self._detector_shape
        at = [result[dim].to_numpy() for dim in PIXELS]
        if theirs is None:  # It is at least this large.
            reach = tuple(int(each.max(initial=0)) + 1 for each in at)
            theirs = ours if all(np.less_equal(reach, ours)) else reach
        # Whoever cuts a result to the very pixels of some frames has said where they belong.
        spans = result.attrs.get("parameters", {}).get("roi", ())
        is_cut = [len(each) for each in at] != [stop - start for start, stop in spans]
        is_ours = all(map(np.array_equal, at, (self._rows, self._cols)))
        if theirs != ours and not (is_ours and is_cut):
            raise InputError(
                f"{subject} is from a detector of shape {theirs}, but the frames are from one of "
                f"{ours}; give the {option} of this detector."
            )

    def _from_file(self, option: str, path: str) -> KeyedMap:
        datasets = map_files.datasets_in(path)
        if option == "gain" and "noise" in datasets:
            raise InputError(f"{path} is a pedestal file, since it has gainsRMS; give a gain file.")
        if datasets and option in ("noise", "mask") and option not in datasets:
            raise InputError(f"{path} holds no {option}; give a pedestal file, or name a dataset.")
        if map_files.is_binary(path):
            source = map_files.open_binary(path, [self._frame_shape, self._detector_shape])
        else:
            source = open_frames(datasets.get(option, path))
        self.sources[option], said = source, source.description
        n_keys = next(iter(said.scan.values())) if len(said.scan) == 2 else None
        if KEY in said.per_frame:
            n_keys = n_keys or source.shape[0]
        shape = (source.shape[0] // (n_keys or 1), *source.shape[1:])
        self._check_shape(option, shape, source.location)
        require_room_for_maps((n_keys or 1) * self._shape[0], self._shape[1])
        values = self._fetch(source.with_stored_marks() if option == "mask" else with_nan(source))
        planes = np.array(values, np.float64, order="C").reshape(-1, shape[0], *self._shape)
        if n_keys is None or (n_keys == 1 and KEY not in said.per_frame):
            return KeyedMap(planes, source.location, unit=_unit_of(source))
        keys = said.per_frame[KEY][:: shape[0]] if KEY in said.per_frame else np.arange(n_keys)
        return KeyedMap(planes, source.location, keys, unit=_unit_of(source))

    def _from_modules(self, option: str, paths: Sequence[str]) -> KeyedMap:
        """Modules run down the columns, like the ports of a raw set."""
        n_down, _ = map_files.module_grid(paths, self._detector_shape)
        height, width = map_files.MODULE
        planes: Planes | None = None
        units = set()
        for index, path in enumerate(paths):
            column, row = divmod(index, n_down)
            module = MapReader(range(height), range(width), map_files.MODULE)
            found = module._from_file(option, path)
            values = _without_keys(option, found)
            units |= {found.unit} - {None}
            if len(units) > 1:
                raise InputError(
                    f"{path} is in {found.unit}, unlike an earlier module's file; give all in one "
                    "unit."
                )
            self.sources[f"{option} of module {index}"] = module.sources[option]
            if planes is None:
                planes = np.empty((len(values), *self._shape))
            if len(values) != len(planes):
                raise InputError(
                    f"{path} has {len(values)} planes and {paths[0]} has {len(planes)}; give "
                    "files with the same gain stages."
                )
            rows = np.flatnonzero(self._rows // height == row)[:, None]
            cols = np.flatnonzero(self._cols // width == column)
            planes[:, rows, cols] = values[:, self._rows[rows] % height, self._cols[cols] % width]
        assert planes is not None
        return KeyedMap(planes[None], paths[0], unit=next(iter(units), None))

    def _from_array(self, option: str, given: Any, subject: str) -> KeyedMap:
        try:
            masked = np.ma.asarray(given).astype(float, casting="same_kind")
            values = np.ma.filled(masked, np.nan)
        except (TypeError, ValueError):
            raise InputError(
                f"Give the {option} as a result, a file or an array of real numbers, "
                f"not this {type(given).__name__}."
            ) from None
        keys = np.arange(len(values)) if values.ndim == 4 and len(values) else None
        if keys is None:
            values = values[None, None] if values.ndim == 2 else values[None]
        self._check_shape(option, values.shape[1:], subject)
        if values.shape[2:] != self._shape:
            rows, cols = self._indices(values.shape[2:])
            values = values[:, :, rows[:, None], cols]
        return KeyedMap(
            np.array(values, np.float64, order="C"), subject, keys, unit=_unit_of(given)
        )

    def _indices(self, shape: tuple[int, ...]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Of our pixels, in a map of the frame or of the detector."""
        top, left = (0, 0) if shape == self._detector_shape else self._origin
        return self._rows - top, self._cols - left

    def _fetch(self, source: Source) -> NDArray[Any]:
        if source.shape[1:] == self._shape:
            return source.fetch(source.whole)
        rows, cols = self._indices(source.shape[1:])
        spans = (slice(int(at.min()), int(at.max()) + 1) for at in (rows, cols))
        box = source.fetch((source.whole[0], *spans))
        return box[:, rows[:, None] - rows.min(), cols - cols.min()]

    def _check_shape(self, option: str, shape: tuple[int, ...], subject: str) -> None:
        is_single = option in ("mask", "gain reference")
        planes = (1,) if is_single else (1, *map_files.STAGED_PLANES)
        sizes = dict.fromkeys((self._detector_shape, self._frame_shape, self._shape))
        if shape[1:] not in sizes or shape[0] not in planes:
            found = shape[1:] if shape[:1] == (1,) else shape
            stages = "" if is_single else ", or a plane for each of 3 gain stages"
            darks = "; run 'gpuflow pedestal' on dark frames" if option == "pedestal" else ""
            raise InputError(
                f"{subject} has shape {found}, but the {option} must be one map of "
                f"{' or '.join(map(str, sizes))}{stages}{darks}."
            )


def _unit_of(array: object) -> str | None:
    unit = getattr(array, "attrs", {}).get("units")
    return unit if isinstance(unit, str) else None


def _is_path(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def _detector_shape(result: "xr.Dataset") -> tuple[int, ...] | None:
    """That of the detector behind a result, if it says."""
    if all("detector_size" in result[dim].attrs for dim in PIXELS):
        return tuple(int(result[dim].attrs["detector_size"]) for dim in PIXELS)
    if result.attrs.get("workflow") in ("pedestal", "histogram") and "input" in result.attrs:
        return tuple(result.attrs["input"]["shape"][1:3])
    return None


def _without_keys(option: str, found: KeyedMap) -> Planes:
    if len(found.planes) > 1:
        raise InputError(
            f"{found.subject} has a map for each {found.key_name or KEY}, but here the {option} "
            "must be one map; give it to 'gpuflow histogram' as the pedestal, or select one key."
        )
    planes: Planes = found.planes[0]
    return planes
