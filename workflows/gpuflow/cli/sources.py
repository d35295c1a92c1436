"""A source's description in words."""

from collections.abc import Iterator, Mapping
from typing import Any

_METRES = (("km", 1e3), ("m", 1.0), ("mm", 1e-3), ("um", 1e-6), ("nm", 1e-9), ("pm", 1e-12))


def description_rows(said: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A label and a line for each part of a `Description.summary`."""
    if "scan" in said:
        yield "Scan", " x ".join(f"{length} {name}" for name, length in said["scan"])
    if "channels" in said:
        yield "Channels", ", ".join(f"{n}: {name}" for n, name in enumerate(said["channels"]))
    if "scale" in said:
        yield "Packing", f"a sample stands for {said['offset']:g} + {said['scale']:g} x its value"
    if "invalid" in said:
        spans = (str(low) if low == high else f"{low} to {high}" for low, high in said["invalid"])
        yield "Not data", ", ".join(spans)
    if "mask" in said:
        applied = ", which the frames mark already" if said.get("mask_is_applied") else ""
        yield "Mask", f"{said['mask']['pixels']:,} pixels{applied}"
    if "saturation" in said:
        yield "Saturation", f"from {said['saturation']:,.10g}"
    if "pixel_size" in said:
        yield "Pixel size", _pixel_size(**said["pixel_size"])
    if place := said.get("place"):
        numbers = ", ".join(f"{number:.10g}" for number in place["transform"] or ())
        yield "Place", f"transform {numbers or 'unknown'}; CRS {(place['crs'] or 'unknown')[:80]}"
    if "exposure" in said:
        yield "Exposure", f"{said['exposure']:g} s"
    for index, (name, values) in enumerate(said.get("per_frame", {}).items()):
        ends = ["unknown" if end is None else f"{end:.15g}" for end in values.get("from_to", ())]
        unit = " s" if name == "time" and ends else ""
        yield "" if index else "Per frame", f"{name} {' to '.join(ends)}{unit}".rstrip()
    for index, (name, fact) in enumerate(said.get("facts", {}).items()):
        yield "" if index else "Also", f"{name} {fact}"


def _pixel_size(rows: float, cols: float, unit: str) -> str:
    factor = 1.0
    if unit == "m":
        unit, factor = next((each for each in _METRES if min(rows, cols) >= each[1]), _METRES[-1])
    return f"{rows / factor:.6g} {unit} between rows, {cols / factor:.6g} {unit} between columns"
