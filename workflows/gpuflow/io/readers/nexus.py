"""What a NeXus file says of the detector that took its frames, as NXmx and Dectris write it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from math import ceil, isfinite, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuflow.errors import InputError
from gpuflow.io.description import Description, PixelSize, Span, in_seconds, marks
from gpuflow.io.readers import listing
from gpuflow.io.readers.hdf5_choice import Choice
from gpuflow.io.readers.hdf5_links import BrokenLinkError, Node
from gpuflow.io.readers.layout import Layout, some

#: The higher bits of a pixel mask tag pixels that are still data, such as interpolated ones.
INVALID_BITS = 0xFFFF
_MASK_NAME = re.compile(r"pixel_mask(_\d+)?")
_DECTRIS = re.compile("dectris|eiger|pilatus", re.IGNORECASE)
_DATA_FILE = re.compile(r"(.*_data_)\d{6}\.h5")
_SPECIFIC = "detectorSpecific"
_ELECTRONVOLTS = {"ev": 1.0, "kev": 1e3}
_DEGREES = {"deg": 1.0, "degree": 1.0, "degrees": 1.0, "rad": 180 / np.pi}
_CORRECTIONS = (
    "countrate_correction",
    "flatfield",
    "flatfield_correction",
    "efficiency_correction",
    "virtual_pixel_correction",
    "virtual_pixel_interpolation",
    "angular_calibration",
)


class Detector:
    """The NXdetector group of some frames.

    Attributes
    ----------
    frame_masks
        Masks that have the shape of the frames, and so no place in a description.
    """

    def __init__(self, entry: Node, group: Node, choice: Choice) -> None:
        self._entry, self._group, self._warnings = entry, group, choice.warnings
        links = choice.link_numbers
        self._is_from_start = links == list(range(1, len(links) + 1))
        self.frame_masks: list[Node] = []

    def describe(
        self, said: Description, layout: Layout, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Description:
        """Add to what the labels of an array of this stored `shape` and type have `said`."""
        # Dectris has a channel axis even for one threshold.
        channels = [self._group.get(f"{name}_channel") for name in said.channels]
        if not channels:
            channels = [g for name, g in self._group.groups() if name.endswith("_channel")]
            channels = channels if len(channels) == 1 else []
        is_applied = all(
            (group and group.value("pixel_mask_applied")) or self._value("pixel_mask_applied")
            for group in channels or [None]
        )
        if said.mask is None and (mask := self._mask(layout, shape, channels)) is not None:
            said = replace(said, mask=mask, mask_is_applied=is_applied)
        saturation = self._number("saturation_value", "countrate_correction_count_cutoff")
        numbers = said.per_frame.get("frame_number")
        return replace(
            said,
            invalid=tuple(dict.fromkeys([*said.invalid, *self._invalid(dtype)])),
            saturation=said.saturation or saturation or None,
            pixel_size=said.pixel_size or self._pixel_size(),
            exposure=said.exposure or _seconds(self._group, "count_time"),
            per_frame={**dict(self._per_frame(layout, shape, numbers)), **_renamed(said.per_frame)},
            facts={**self._facts(channels), **said.facts},
        )

    def planned_frames(self) -> int | None:
        """How many frames the detector was set to take."""
        images = self._number("nimages")
        return int(images * (self._number("ntrigger") or 1)) if images else None

    def _value(self, name: str) -> Any:
        value = self._group.value(name)
        return self._group.value(f"{_SPECIFIC}/{name}") if value is None else value

    def _number(self, *names: str) -> float | None:
        return next((v for v in map(self._value, names) if _is_number(v)), None)

    def _invalid(self, dtype: np.dtype[Any]) -> Iterator[Span]:
        if dtype.kind not in "iu":
            return
        limits = np.iinfo(dtype)
        maker = f"{self._value('description')} {self._entry.value('program_name')}"
        if dtype.kind == "i" and "pilatus" in maker.casefold():
            yield from marks(-1, -2)
        elif _DECTRIS.search(maker) or self._group.get(_SPECIFIC):
            yield from marks(limits.max)
        if (least := self._number("underload_value")) is not None and least > limits.min:
            yield limits.min, ceil(least) - 1

    def _mask(
        self, layout: Layout, shape: tuple[int, ...], channels: list[Node | None]
    ) -> NDArray[np.bool_] | None:
        shared = self._masks_in(self._group, layout, shape)
        shared += self._masks_in(self._group.get(_SPECIFIC), layout, shape)
        each = [shared + self._masks_in(group, layout, shape) for group in channels] or [shared]
        if not any(each):
            return None
        planes = [np.any([np.zeros(layout.shape[1:3], bool), *masks], axis=0) for masks in each]
        mask = np.stack(planes, axis=-1) if len(planes) > 1 else planes[0]
        return mask if mask.any() else None

    def _masks_in(
        self, group: Node | None, layout: Layout, shape: tuple[int, ...]
    ) -> list[NDArray[np.bool_]]:
        if group is None or not group.is_group:
            return []
        found, pixels = [], layout.shape[1:3]
        for name in filter(_MASK_NAME.fullmatch, map(str, group.handle)):
            try:
                node = group.files.follow(group, ".", name, group.file)
            except BrokenLinkError as error:
                self._warnings.append(f"The pixel mask is not used: {error}")
                continue
            if not node.shape or not node.handle.size or node.handle.dtype.kind not in "buif":
                continue
            if node.shape in (pixels, (1, *pixels)):
                found.append(is_masked(node.handle[...].reshape(pixels)))
            elif node.shape == shape:
                self.frame_masks.append(node)
            else:
                self._warnings.append(
                    f"The mask {node.location} is not used, since its shape {node.shape} is not "
                    f"that of the frames, {pixels}."
                )
        return found

    def _pixel_size(self) -> PixelSize | None:
        for names in (
            ("y_pixel_size", "x_pixel_size"),
            ("module/slow_pixel_direction", "module/fast_pixel_direction"),
        ):
            rows, cols = (_metres(self._group, name) for name in names)
            if rows and cols:
                return PixelSize(rows, cols, "m")
        return None

    def _per_frame(
        self, layout: Layout, shape: tuple[int, ...], numbers: NDArray[Any] | None
    ) -> Iterator[tuple[str, NDArray[Any]]]:
        count, lengths = layout.shape[0], tuple(shape[axis] for axis in layout.frame_axes) or (1,)
        places = np.arange(count)
        if not self._is_from_start:  # Its frames must keep their own times and angles.
            if numbers is None:
                return
            places = numbers.astype(np.int64) - 1

        def along_frames(node: Node | None) -> NDArray[Any] | None:
            if not (node and node.shape and node.handle.dtype.kind in "iuf"):
                return None
            if node.shape == lengths:
                return np.ravel(node.handle[: count // prod(lengths[1:])])
            # An aborted run has an angle for each frame that was planned.
            fits = node.shape in ((prod(lengths),), (self.planned_frames(),))
            is_within = count and 0 <= places.min() <= places.max() < node.shape[0]
            return node.handle[: places.max() + 1][places] if fits and is_within else None

        starts, period = self._group.get("start_time"), _seconds(self._group, "frame_time")
        if starts and (values := along_frames(starts)) is not None:
            if (times := in_seconds(values, _unit(starts) or "s")) is not None:
                yield "time", times
        # Nothing says when a later trigger came, or how long a scan's line takes.
        elif period and len(lengths) == 1 and (self._number("ntrigger") or 1) == 1:
            yield "time", period * places
        for name in ("image_key", "frame_number"):
            if (values := along_frames(self._group.get(name))) is not None:
                yield name, values
        for node in self._rotations():
            factor, values = _DEGREES.get(_unit(node).casefold()), along_frames(node)
            if factor and values is not None and len(np.unique(values)) > 1:
                yield "angle_deg", factor * values.astype(np.float64)
                break

    def _rotations(self) -> Iterator[Node]:
        names = [
            f"sample/{group}/{axis}"
            for group in ("transformations", "goniometer")
            for axis in ("omega", "phi", "chi", "kappa")
        ]
        return filter(None, map(self._entry.get, ["sample/rotation_angle", *names]))

    def _facts(self, channels: list[Node | None]) -> dict[str, Any]:
        thresholds = [_thresholds(group) for group in channels or [self._group]]
        wavelengths = (
            _metres(self._entry, f"{beam}/incident_wavelength")
            for beam in ("instrument/beam", "sample/beam")
        )
        flags = {name: self._value(f"{name}_applied") for name in _CORRECTIONS}
        facts = {
            "detector": self._value("description"),
            "sensor_material": self._value("sensor_material"),
            "sensor_thickness_m": _metres(self._group, "sensor_thickness"),
            "distance_m": _metres(self._group, "distance")
            or _metres(self._group, "detector_distance"),
            "wavelength_m": next(filter(None, wavelengths), None),
            "period_s": _seconds(self._group, "frame_time"),
            "threshold_ev": thresholds if any(thresholds) and thresholds[1:] else thresholds[0],
            **{f"{name}_applied": bool(flag) for name, flag in flags.items() if _is_number(flag)},
        }
        return {name: v for name, v in facts.items() if _is_number(v) or isinstance(v, str | list)}


def is_masked(bits: NDArray[Any]) -> NDArray[np.bool_]:
    """Where a NeXus pixel mask says that there is no data."""
    return np.asarray(bits.astype(np.int64) & INVALID_BITS != 0)


def find_detector(root: Node, choice: Choice) -> Detector | None:
    """The one that the chosen array belongs to, if the file makes that clear."""
    for home in choice.homes if choice.is_image else ():
        steps = home.path.strip("/").split("/")
        entry = root.get(steps[0])
        if not steps[0] or not entry:
            continue
        if home.group.nx_class == "NXdetector":
            return Detector(entry, home.group, choice)
        detectors = {
            name: group
            for place, instrument in entry.groups()
            if place == "instrument" or instrument.nx_class == "NXinstrument"
            for name, group in instrument.groups()
            if name == "detector" or group.nx_class == "NXdetector"
        }
        own = {name: group.get("data") for name, group in detectors.items()}
        identity = choice.datasets[0].identity
        names = [name for name, data in own.items() if data and data.identity == identity]
        if not names and len(steps) == 2 and home.group.nx_class in ("NXdata", ""):
            free = [name for name, data in own.items() if not data or data.shape == choice.shape]
            names = [steps[1]] if steps[1] in free else free
        if len(names) == 1:
            return Detector(entry, detectors[names[0]], choice)
    return None


def with_image_numbers(
    said: Description, datasets: list[Node], count: int, dtype: np.dtype[Any]
) -> Description:
    """A Dectris data file says little, but it numbers its images and so shows who wrote it."""
    firsts: list[Any] = [each.attrs.get("image_nr_low") for each in datasets]
    if not all(isinstance(first, int) for first in firsts) or len(datasets[0].handle.shape) < 3:
        return said
    lengths = [min(len(each.handle), count) for each in datasets]
    numbers = np.concatenate([a + np.arange(n) for a, n in zip(firsts, lengths, strict=True)])
    if len(numbers) >= count and not said.scan and "image_id" not in said.per_frame:
        said = replace(said, per_frame={"frame_number": numbers[:count], **said.per_frame})
    if dtype.kind == "u" and not said.invalid:
        said = replace(said, invalid=marks(np.iinfo(dtype).max))
    return said


def shortfalls(root: Node, choice: Choice, files: tuple[str, ...]) -> Iterator[str]:
    """Warnings about data files that belong to a master file and are not read."""
    if choice.is_one_link:
        return
    numbers = choice.link_numbers
    if absent := sorted(set(range(1, max(numbers, default=0))) - set(numbers)):
        listed = some([f"data_{number:06}" for number in absent])
        yield f"{choice.node.location} lacks the links {listed}, so their frames are left out."
    used = {listing.name_of(file): file for file in files if file != root.file}
    stems = {found[1] for name in used if (found := _DATA_FILE.fullmatch(name))}
    if not stems:
        return
    folder = next(file for name, file in used.items() if _DATA_FILE.fullmatch(name))
    try:
        beside = map(listing.name_of, listing.entries(folder.rpartition("/")[0] or "/"))
    except InputError:  # Some servers and folders give no listing.
        return
    if unlinked := [
        name
        for name in beside
        if name not in used and (found := _DATA_FILE.fullmatch(name)) and found[1] in stems
    ]:
        yield (
            f"{root.file} does not link to {some(unlinked)}, so those frames are left out; give "
            "the data files as a pattern to read them all."
        )


def _renamed(per_frame: Any) -> dict[str, NDArray[Any]]:
    """Dectris's axes under the names that all formats share."""
    names = {"image_id": "frame_number", "start_time": "time"}
    return {
        name if names.get(name) in per_frame else names.get(name, name): values
        for name, values in per_frame.items()
    }


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and isfinite(value)


def _unit(node: Node | None) -> str:
    return str(node.attrs.get("units", "")) if node else ""


def _metres(group: Node, path: str) -> float | None:
    if not _is_number(value := group.value(path)):
        return None
    size = PixelSize.of(value, value, _unit(group.get(path)))
    return size.rows if size and size.unit == "m" else None


def _seconds(group: Node, path: str) -> float | None:
    if not _is_number(value := group.value(path)) or value <= 0:
        return None
    seconds = in_seconds(value, _unit(group.get(path)) or "s")
    return None if seconds is None else float(f"{float(seconds):.7g}")  # It is often a float32.


def _thresholds(group: Node | None) -> float | list[float] | None:
    """In electronvolts. The difference of two thresholds has both."""
    node = group.get("threshold_energy") if group else None
    factor = _ELECTRONVOLTS.get(_unit(node).casefold() or "ev")
    if not (node and factor and node.shape in ((), (1,), (2,))):
        return None
    values = [factor * v for v in np.ravel(node.handle[()]).tolist() if _is_number(v)]
    return values[0] if len(values) == 1 else values or None
