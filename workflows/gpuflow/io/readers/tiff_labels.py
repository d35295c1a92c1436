"""What each kind of TIFF writer says about its samples."""

import re
from dataclasses import replace
from importlib.util import find_spec
from math import hypot
from typing import Any
from warnings import catch_warnings
from xml.etree import ElementTree

import numpy as np

from gpuflow.errors import InputError, import_extra
from gpuflow.io.description import Description, PixelSize, Place, in_seconds, marks
from gpuflow.io.paths import is_local
from gpuflow.io.readers.files import open_file
from gpuflow.io.readers.headers import number_at, pilatus_description

_X_RESOLUTION_TAG, _Y_RESOLUTION_TAG = 282, 283
_GDAL_METADATA_TAG, _GDAL_NODATA_TAG = 42112, 42113
_PLACE_TAGS = (33550, 34264, 34735)
_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
_PRINT_DPI = (72, 75, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 360, 400, 600, 720, 1200)
_FINEST_PRINT_DPI = 2400
_INCH_M = 0.0254
_IMAGEJ_STRAIGHT_LINE = 0
_DECTRIS = re.compile(r"^# *Detector: *(Dectris )?(PILATUS|EIGER)", re.IGNORECASE | re.MULTILINE)
# Zeiss gives the pixel size for an image of this width.
_ZEISS_COLS = 1024


def image_rows(tiff: Any, page: Any) -> int:
    """The rows of a page, without the caption that FEI's microscopes put below the image."""
    said = (tiff.fei_metadata or {}).get("Image", {}) if page.is_fei else {}
    rows, cols = number_at(said, "ResolutionY") or 0, number_at(said, "ResolutionX")
    has_caption = 0 < rows < page.imagelength and cols in (None, page.imagewidth)
    return int(rows if has_caption else page.imagelength)


def page_description(location: str, tiff: Any, page: Any, axes: dict[str, int]) -> Description:
    """All but what OME says. `axes` has the length of each named axis that pages run along."""
    said = Description(pixel_size=_measured_resolution(page))
    if tiff.is_imagej:
        said = _imagej(location, tiff.imagej_metadata, page, axes)
    if page.is_pilatus or _DECTRIS.search(page.description):
        said = pilatus_description(page.description, page.dtype)
    if page.is_fei:
        scan = (tiff.fei_metadata or {}).get("Scan", {})
        rows, cols = (number_at(scan, key) or 0 for key in ("PixelHeight", "PixelWidth"))
        said = replace(said, pixel_size=PixelSize.of(rows, cols, "m"))
    if page.is_sem:
        said = replace(said, pixel_size=_zeiss_pixel_size(tiff.sem_metadata or {}, page))
    if tiff.is_eer:
        said = _eer(tiff.eer_metadata or {})
    if _GDAL_METADATA_TAG in page.tags or _GDAL_NODATA_TAG in page.tags:
        said = _with_gdal_tags(location, page, said)
    if is_placed(page) and can_place():
        said = _with_place(location, said)
    return said


def _sides(page: Any) -> tuple[float, float]:
    """Rows and columns, in units for a pixel. 0 if unknown."""
    ratios = [page.tags.valueof(tag, (0, 0)) for tag in (_Y_RESOLUTION_TAG, _X_RESOLUTION_TAG)]
    rows, cols = (r[1] / r[0] if isinstance(r, tuple) and r[0] else 0.0 for r in ratios)
    return rows or cols, cols


def _measured_resolution(page: Any) -> PixelSize | None:
    """The size that the resolution tags give, unless it is one for printing."""
    sides, unit = _sides(page), _RESOLUTION_UNITS.get(page.resolutionunit)
    if sides == (1, 1) or not (size := PixelSize.of(*sides, unit)):
        return None
    dpi = _INCH_M / size.cols
    if unit == "inch":
        return size if round(dpi) > _FINEST_PRINT_DPI else None
    return None if any(abs(dpi - usual) < 0.002 * usual for usual in _PRINT_DPI) else size


def _imagej(location: str, said: dict[str, Any], page: Any, axes: dict[str, int]) -> Description:
    def text(key: str, default: str = "") -> str:
        return re.sub(
            r"\\u([0-9A-Fa-f]{4})", lambda m: chr(int(m[1], 16)), str(said.get(key, default))
        )

    unit, (rows, cols) = text("unit"), _sides(page)
    tagged = _RESOLUTION_UNITS.get(page.resolutionunit)
    size = PixelSize.of(rows, cols, "cm" if (tagged, unit) == ("cm", "um") else unit)
    if size and (down := PixelSize.of(rows, rows, text("yunit"))) and down.unit == size.unit:
        size = replace(size, rows=down.rows)
    step = in_seconds(number_at(said, "finterval") or 0, text("tunit", "s"))
    per_frame = {}
    if step and "t" in axes:
        per_frame["time"] = np.repeat(step * np.arange(axes["t"]), axes.get("z", 1))
    spacing = abs(number_at(said, "spacing") or 0) if "z" in axes else 0
    depth = PixelSize.of(spacing, spacing, text("zunit") or unit)
    # Each page has a label. They name the channels if they repeat with them.
    labels = said.get("Labels") if isinstance(said.get("Labels"), list) else []
    names = list(dict.fromkeys(labels or []))
    are_names = names and labels == names * (len(labels or []) // len(names))
    scale, offset = _calibration(location, said, page)
    return Description(
        channels=tuple(names) if are_names and "c" in axes else (),
        scale=scale,
        offset=offset,
        pixel_size=size if unit else _measured_resolution(page),
        per_frame=per_frame,
        facts={"z_step_m": depth.rows} if depth and depth.unit == "m" else {},
    )


def _calibration(location: str, said: dict[str, Any], page: Any) -> tuple[float, float]:
    """ImageJ's, which it applies only to grey integers."""
    if "cf" not in said or page.dtype.kind == "f" or page.samplesperpixel > 1:
        return 1.0, 0.0
    offset, scale = float(said.get("c0", 0)), float(said.get("c1", 1))
    is_clipped = said.get("zeroclip") and min(offset, scale) < 0
    if said["cf"] != _IMAGEJ_STRAIGHT_LINE or is_clipped:
        raise InputError(
            f"{location} has an ImageJ calibration that is no straight line (cf={said['cf']}); "
            "apply it with Image > Type > 32-bit, or remove it with Analyze > Calibrate."
        )
    # ImageJ makes signed samples unsigned as it reads them, and calibrates those.
    return scale, offset + (scale * 2**15 if page.dtype == np.int16 else 0)


def _zeiss_pixel_size(said: dict[str, Any], page: Any) -> PixelSize | None:
    side, unit = (*said.get("ap_image_pixel_size", ()), None, None, None)[1:3]
    if isinstance(side, int | float) and unit:
        return PixelSize.of(side, side, unit)
    # Older versions have only the fourth of the unnamed numbers that come first.
    side = (*said.get("", ()), None, None, None, None)[3]
    side = side * _ZEISS_COLS / page.imagewidth if isinstance(side, float) else 0
    return PixelSize.of(side, side, "m")


def _eer(said: dict[str, Any]) -> Description:
    rows, cols = (number_at(said, f"sensorPixelSize.{side}") or 0 for side in ("height", "width"))
    total, count = number_at(said, "exposureTime"), number_at(said, "numberOfFrames")
    return Description(
        pixel_size=PixelSize.of(rows, cols, said.get("sensorPixelSize.width.unit", "m")),
        exposure=total / count if total and count else None,
    )


def _with_gdal_tags(location: str, page: Any, said: Description) -> Description:
    items = ElementTree.fromstring(page.tags.valueof(_GDAL_METADATA_TAG) or "<none/>")
    of_band = {(item.get("role"), item.get("sample")): item.text for item in items}
    bands = list(map(str, range(page.samplesperpixel)))
    packings = {
        (float(of_band.get(("scale", band)) or 1), float(of_band.get(("offset", band)) or 0))
        for band in bands
    }
    if len(packings) > 1:
        raise InputError(
            f"The bands of {location} differ in scale or offset; apply them with gdal_translate "
            "-unscale -ot Float32."
        )
    scale, offset = packings.pop()
    names = [of_band.get(("description", band)) for band in bands]
    nodata = str(page.tags.valueof(_GDAL_NODATA_TAG, "")).strip().replace(",", ".") or "nan"
    return replace(
        said,
        scale=scale,
        offset=offset,
        invalid=marks(int(nodata) if nodata.lstrip("-").isdecimal() else float(nodata)),
        channels=tuple(name or str(n) for n, name in enumerate(names)) if any(names) else (),
    )


def is_placed(page: Any) -> bool:
    """Whether a page has GeoTIFF's tags."""
    return any(tag in page.tags for tag in _PLACE_TAGS)


def can_place() -> bool:
    """Whether rasterio is there to make sense of them."""
    return find_spec("rasterio") is not None


def _with_place(location: str, said: Description) -> Description:
    rasterio = import_extra("rasterio", "geotiff", "Reading a GeoTIFF's place")

    def open_remote(path: str, mode: str = "rb") -> Any:
        if path != "stack.tif":  # GDAL looks for many kinds of file beside it.
            raise FileNotFoundError(path)
        return open_file(location)

    path, opener = (location, None) if is_local(location) else ("stack.tif", open_remote)
    with (
        catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
        rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"),
        rasterio.open(path, driver="GTiff", opener=opener) as file,
    ):
        grid, crs = file.transform, file.crs
    transform = None if grid.is_identity else (grid.a, grid.b, grid.c, grid.d, grid.e, grid.f)
    if not (transform or crs):
        return said
    size = None
    if transform and crs and crs.is_projected:
        metres = crs.linear_units_factor[1]
        size = PixelSize.of(hypot(grid.b, grid.e) * metres, hypot(grid.a, grid.d) * metres, "m")
    place = Place(transform, crs.to_wkt() if crs else None, bool(crs and crs.is_geographic))
    return replace(said, place=place, pixel_size=size)
