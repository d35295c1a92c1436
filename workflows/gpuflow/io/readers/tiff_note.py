"""A whole description in a private TIFF tag, since the public ones hold only parts of it."""

import base64
import json
import zlib
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from gpuflow.io.description import Description
from gpuflow.io.readers.labels import as_attributes, labelled
from gpuflow.io.readers.layout import Layout

TAG = 65117
_START = '{"gpuflow": '


def as_note(description: Description, shape: tuple[int, ...]) -> str:
    """The tag's text, for a stack of this shape."""
    attrs = as_attributes(description)
    if description.is_packed:
        attrs |= {"scale_factor": description.scale, "add_offset": description.offset}
    note: dict[str, Any] = {
        "shape": shape,
        "attrs": attrs,
        "per_frame": {name: values.tolist() for name, values in description.per_frame.items()},
    }
    if (mask := description.mask) is not None:
        bits = base64.b64encode(zlib.compress(np.packbits(mask).tobytes())).decode()
        note["mask"] = {"rank": mask.ndim, "bits": bits}
    return json.dumps({"gpuflow": note})


def noted(location: str, page: Any, layout: Layout) -> Description | None:
    """What the tag says, unless another program has changed the stack's shape since."""
    text = page.tags.valueof(TAG)
    if not (isinstance(text, str) and text.startswith(_START)):
        return None
    note = json.loads(text)["gpuflow"]
    if tuple(note["shape"]) != layout.shape:
        return None
    per_frame = {k: np.reshape(v, layout.shape[:1]) for k, v in note["per_frame"].items()}
    said = replace(labelled(location, layout, note["attrs"]), per_frame=per_frame)
    if "mask" not in note:
        return said
    shape = layout.shape[1 : 1 + note["mask"]["rank"]]
    bits = zlib.decompressobj().decompress(base64.b64decode(note["mask"]["bits"]), prod(shape))
    mask = np.unpackbits(np.frombuffer(bits, np.uint8))[: prod(shape)].reshape(shape) != 0
    return replace(said, mask=mask, mask_is_applied="pixel_mask_applied" in note["attrs"])
