"""The skinned mesh of a glTF 2 document, as the arrays of a rig."""

import struct
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from gpuflow.errors import InputError, import_extra
from gpuflow.io.gltf.accessors import MAX_BYTES, GltfError, item, read_accessor, read_buffer
from gpukernels.device.arrays import HostArray

_HEADER, _CHUNK = struct.Struct("<4sII"), struct.Struct("<I4s")
_COMPRESSIONS = {"draco": "Draco", "meshopt": "meshopt"}
_TRIANGLES, _STRIP, _FAN = 4, 5, 6
_Z_UP = np.eye(4)[[2, 0, 1, 3]]


class _Primitive(NamedTuple):
    vertices: HostArray
    faces: HostArray
    joints: HostArray
    weights: HostArray


def read_gltf(location: str, content: bytes, skin: int | None) -> dict[str, HostArray]:
    """The arguments of `Rig`, from a .glb or .gltf file's bytes."""
    library = import_extra("pygltflib", "gltf", "Reading a glTF rig")
    try:
        text, embedded = _split_glb(content) if content.startswith(b"glTF") else (content, None)
        document = library.GLTF2.from_json(text.decode("utf-8-sig"), infer_missing=True)
        _refuse_compression(location, document)
        buffer = cache(partial(read_buffer, location, document, embedded=embedded))
        read = partial(read_accessor, document, buffer=buffer)
        return _rig_arrays(document, _choose_skin(location, document, skin), read)
    except GltfError as error:
        raise InputError(f"In {location}, {error}; export the model again.") from None


def _split_glb(content: bytes) -> tuple[bytes, bytes | None]:
    """pygltflib would trust the lengths."""
    _, version, length = _HEADER.unpack(content[: _HEADER.size].ljust(_HEADER.size, b"\0"))
    if version != 2:
        raise GltfError(f"the version is {version} and not 2")
    chunks: dict[bytes, bytes] = {}
    end = _HEADER.size
    while length <= len(content) and end + _CHUNK.size <= length:
        size, kind = _CHUNK.unpack_from(content, end)
        end += _CHUNK.size + size
        chunks.setdefault(kind, content[end - size : end])
    if max(end, length) > len(content):
        raise GltfError(f"a header claims {max(end, length)} bytes of a file of {len(content)}")
    if b"JSON" not in chunks:
        raise GltfError("there is no JSON chunk")
    return chunks[b"JSON"], chunks.get(b"BIN\0")


def _refuse_compression(location: str, document: Any) -> None:
    primitives = (primitive for mesh in document.meshes for primitive in mesh.primitives)
    # An extension that is merely used has plain data beside it.
    needed = [*(document.extensionsRequired or ())]
    for primitive in primitives:
        if "KHR_draco_mesh_compression" in (primitive.extensions or ()):
            positions = item("accessors", document.accessors, primitive.attributes.POSITION)
            if positions.bufferView is None:
                needed.append("draco")
    for key, name in _COMPRESSIONS.items():
        if any(key in extension for extension in needed):
            raise InputError(f"{location} uses {name} compression; export it without.")


def _choose_skin(location: str, document: Any, wanted: int | None) -> int:
    used = sorted({n.skin for n in document.nodes if n.skin is not None and n.mesh is not None})
    if not used:
        raise InputError(f"{location} has no skin; export the mesh with its armature and weights.")
    if wanted in used or (wanted is None and len(used) == 1):
        return int(used[0] if wanted is None else wanted)
    raise InputError(
        f"{location} has the skins {used}; choose one by its number, as in {location}::{used[-1]}."
    )


def _rig_arrays(
    document: Any, skin_index: int, read: Callable[[int], HostArray]
) -> dict[str, HostArray]:
    skin = item("skins", document.skins, skin_index)
    joints = list(skin.joints or ())
    if not joints or len(set(joints)) < len(joints):
        raise GltfError(f"skins[{skin_index}] has no joints, or one twice")
    parents, rest_local = _skeleton(document, joints)
    inverse_bind = np.tile(np.eye(4), (len(joints), 1, 1))
    if skin.inverseBindMatrices is not None:
        stored = read(skin.inverseBindMatrices)
        if stored.shape[1] != 16 or len(stored) < len(joints):
            raise GltfError(f"skins[{skin_index}] lacks an inverse bind matrix for each joint")
        inverse_bind = stored[: len(joints)].reshape(-1, 4, 4).swapaxes(1, 2)

    meshes = {n.mesh for n in document.nodes if n.skin == skin_index and n.mesh is not None}
    mesh = _joined(_primitives(document, sorted(meshes), len(joints), read))
    order = _parents_first(parents)
    renumbered = np.append(np.argsort(order), -1)
    with np.errstate(invalid="ignore"):  # `Rig` names what is not finite
        turned = _Z_UP @ np.array([rest_local[order], inverse_bind[order]]) @ _Z_UP.T
    return {
        "vertices": mesh.vertices[:, [2, 0, 1]],
        "faces": mesh.faces,
        "parents": renumbered[parents[order]],
        "rest_local": turned[0],
        "inverse_bind": turned[1],
        "joint_index": renumbered[mesh.joints],
        "joint_weight": mesh.weights,
        "joint_names": np.array(
            [document.nodes[joints[old]].name or f"j{new}" for new, old in enumerate(order)]
        ),
    }


def _skeleton(document: Any, joints: list[int]) -> tuple[HostArray, HostArray]:
    """Each joint's nearest ancestor among `joints`, and its transform with those between."""
    above: dict[int, int] = {}
    for index, node in enumerate(document.nodes):
        for child in node.children or ():
            if above.setdefault(child, index) != index:
                raise GltfError(f"nodes[{child}] has two parents")
    numbers = {node: number for number, node in enumerate(joints)}
    parents, matrices = [], []
    for joint in joints:
        matrix, node, seen = _local_matrix(document, joint), joint, {joint}
        while (node := above.get(node, -1)) != -1 and node not in numbers:
            if node in seen:
                raise GltfError(f"nodes[{node}] is in a cycle")
            seen.add(node)
            matrix = _local_matrix(document, node) @ matrix
        parents.append(numbers.get(node, -1))
        matrices.append(matrix)
    return np.array(parents), np.array(matrices)


def _local_matrix(document: Any, index: int) -> HostArray:
    node = item("nodes", document.nodes, index)
    if node.matrix is not None:
        return np.array(node.matrix, float).reshape(4, 4).T
    quaternion = np.array(node.rotation or (0, 0, 0, 1), float)
    if not 0 < np.linalg.norm(quaternion) < np.inf:
        raise GltfError(f"nodes[{index}] has the rotation {node.rotation}")
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat(quaternion).as_matrix() * (node.scale or (1, 1, 1))
    matrix[:3, 3] = node.translation or (0, 0, 0)
    return matrix


def _parents_first(parents: HostArray) -> list[int]:
    """The file's order, with each parent moved up to before its first child."""
    placed = {-1: None}
    for joint in range(len(parents)):
        line = [joint]
        while line[-1] not in placed:
            if len(line) > len(parents):
                raise GltfError(f"joints[{line[-1]}] is in a cycle")
            line.append(int(parents[line[-1]]))
        placed |= dict.fromkeys(reversed(line))
    return list(placed)[1:]


def _primitives(
    document: Any, meshes: list[int], n_joints: int, read: Callable[[int], HostArray]
) -> Iterator[_Primitive]:
    for mesh in meshes:
        for number, primitive in enumerate(item("meshes", document.meshes, mesh).primitives):
            if primitive.mode in (None, _TRIANGLES, _STRIP, _FAN):  # points and lines draw nothing
                name = f"meshes[{mesh}].primitives[{number}]"
                yield _read_primitive(name, primitive, n_joints, read)


def _read_primitive(
    name: str, primitive: Any, n_joints: int, read: Callable[[int], HostArray]
) -> _Primitive:
    attributes = {k: v for k, v in vars(primitive.attributes).items() if v is not None}
    sets = list(takewhile(lambda n: f"JOINTS_{n}" in attributes, count()))
    if not sets or not attributes.keys() >= {"POSITION", *(f"WEIGHTS_{n}" for n in sets)}:
        raise GltfError(f"{name} has no skin: it lacks POSITION, JOINTS or WEIGHTS")
    vertices = read(attributes["POSITION"])
    joints, weights = (
        [read(attributes[f"{kind}_{n}"]) for n in sets] for kind in ("JOINTS", "WEIGHTS")
    )
    if vertices.shape[1] != 3 or {a.shape for a in joints + weights} != {(len(vertices), 4)}:
        raise GltfError(f"the attributes of {name} differ in length or have the wrong type")
    weight = np.hstack(weights)
    # Exporters leave anything in the slots that have no weight.
    joint = _in_range(f"{name}.JOINTS", np.hstack(joints) * (weight != 0), n_joints)
    corners = np.arange(len(vertices))
    if primitive.indices is not None:
        corners = _in_range(f"{name}.indices", read(primitive.indices).ravel(), len(vertices))
    return _Primitive(vertices, _faces(name, corners, primitive.mode), joint, weight)


def _in_range(name: str, indices: HostArray, stop: int) -> HostArray:
    if indices.dtype.kind != "u":
        raise GltfError(f"{name} holds {indices.dtype}, not unsigned integers")
    for at in np.argwhere(indices >= stop)[:1].tolist():
        raise GltfError(f"{name}{at} is {indices[tuple(at)]}, out of the range 0 to {stop - 1}")
    return indices.astype(np.int64)


def _faces(name: str, corners: HostArray, mode: int | None) -> HostArray:
    first = np.arange(len(corners) - 2)
    if mode == _STRIP:
        triples = np.column_stack([first, first + 1 + first % 2, first + 2 - first % 2])
        return np.asarray(corners[triples])
    if mode == _FAN:
        return corners[np.column_stack([first + 1, first + 2, 0 * first])]
    if len(corners) % 3:
        raise GltfError(f"{name} has {len(corners)} corners, which is not a multiple of 3")
    return corners.reshape(-1, 3)


def _joined(primitives: Iterator[_Primitive]) -> _Primitive:
    parts, n_vertices, n_bytes = [], 0, 0
    for part in primitives:
        parts.append(part._replace(faces=part.faces + n_vertices))
        n_vertices += len(part.vertices)
        # Primitives may share accessors, so a small file can describe any amount.
        if (n_bytes := n_bytes + sum(array.nbytes for array in part)) > MAX_BYTES:
            raise GltfError("the mesh is too large for a rig")
    if not parts:
        raise GltfError("the skin has no triangles")
    width = max(part.joints.shape[1] for part in parts)

    def widened(slots: HostArray) -> HostArray:
        return np.pad(slots, ((0, 0), (0, width - slots.shape[1])))

    padded = (p._replace(joints=widened(p.joints), weights=widened(p.weights)) for p in parts)
    return _Primitive(*map(np.concatenate, zip(*padded, strict=True)))
