"""Writes glTF documents by hand, with no glTF library."""

import json
import struct

import numpy as np

COMPONENTS = {"i1": 5120, "u1": 5121, "i2": 5122, "u2": 5123, "u4": 5125, "f4": 5126}
TYPES = {1: "SCALAR", 2: "VEC2", 3: "VEC3", 4: "VEC4", 16: "MAT4"}


class Builder:
    def __init__(self):
        self.blob = b""
        self.document = {"asset": {"version": "2.0"}, "accessors": [], "bufferViews": []}

    def view(self, content, **fields):
        self.blob += b"\xee" * 4
        place = {"buffer": 0, "byteOffset": len(self.blob), "byteLength": len(content)}
        self.document["bufferViews"].append(place | fields)
        self.blob += content + b"\xee" * (-len(content) % 4)
        self.document["buffers"] = [{"byteLength": len(self.blob)}]
        return len(self.document["bufferViews"]) - 1

    def accessor(self, values, dtype, *, gap=0, offset=0, **fields):
        values = np.asarray(values, "<" + dtype).reshape(len(values), -1)
        content = b"\xdd" * offset + (b"\xcc" * gap).join(row.tobytes() for row in values)
        stride = {"byteStride": values[0].nbytes + gap} if gap else {}
        self.document["accessors"].append(
            {
                "bufferView": self.view(content, **stride),
                "byteOffset": offset,
                "componentType": COMPONENTS[dtype],
                "count": len(values),
                "type": TYPES[values.shape[1]],
                **fields,
            }
        )
        return len(self.document["accessors"]) - 1

    def glb(self):
        text = json.dumps(self.document).encode()
        chunks = [(text + b" " * (-len(text) % 4), b"JSON"), (self.blob, b"BIN\0")]
        body = b"".join(struct.pack("<I4s", len(data), kind) + data for data, kind in chunks)
        return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body
