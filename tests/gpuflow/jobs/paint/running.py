"""Writing drawings to files, and painting them."""

from PIL import Image

import gpuflow


def save(folder, pictures):
    """Write ``{name: pixels}``, and return the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, pixels in pictures.items():
        Image.fromarray(pixels).save(folder / name)
    return folder


def paint(lines, out, keys, **options):
    options = {"workers": None if "client" in options else 0, "device": "cpu"} | options
    result = gpuflow.paint_frames(lines, out, keys=keys, quiet=True, **options)
    return result.compute(scheduler="synchronous")
