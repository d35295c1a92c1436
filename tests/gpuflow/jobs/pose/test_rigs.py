import base64
import io
import json
import struct
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from gpuflow.errors import DamagedDataError, GpuflowError, InputError
from gpuflow.io.gltf.accessors import GltfError, read_accessor
from gpuflow.jobs.pose.rigs import load_rig
from gpukernels.pose import HeightCamera, forward_kinematics, make_rodent, render, skin
from tests.gpuflow.jobs.pose.gltf_builder import COMPONENTS, TYPES, Builder
from tests.gpukernels.pose import reference

RODENT = make_rodent(rings=3, sides=4)
SQUARE = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 0)]


def decode(builder, index):
    from pygltflib import GLTF2  # here, since a GPU host may lack it

    document = GLTF2.from_json(json.dumps(builder.document), infer_missing=True)
    return read_accessor(document, index, lambda buffer: builder.blob)


def arm():
    """An elbow listed before its shoulder, with plain nodes above and between them."""
    builder = Builder()
    add, document = builder.accessor, builder.document
    upper = {
        "POSITION": add(SQUARE[:3], "f4", gap=4, offset=8),
        "JOINTS_0": add([(1, 99, 0, 0)] * 3, "u1"),
        "WEIGHTS_0": add([(255, 0, 0, 0)] * 3, "u1", normalized=True),
    }
    lower = {
        "POSITION": add(SQUARE, "f4"),
        "JOINTS_0": add([(1, 0, 0, 0)] * 4, "u2"),
        "WEIGHTS_0": add([(0.1, 0, 0, 0)] * 4, "f4"),
        "JOINTS_1": add([(0, 0, 0, 0)] * 4, "u2"),
        "WEIGHTS_1": add([(0, 0, 0, 0.3)] * 4, "f4"),
    }
    indexed = {"attributes": lower, "indices": add([0, 1, 2, 2, 1, 3], "u2")}
    document["meshes"] = [{"primitives": [{"attributes": upper}, indexed]}]
    document["skins"] = [{"joints": [3, 1]}]
    document["nodes"] = [
        {"children": [1], "matrix": [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 7, 1]},
        {"name": "shoulder", "children": [2], "rotation": [0, 0, 0.5**0.5, 0.5**0.5]},
        {"children": [3], "scale": [2, 2, 2]},
        {"name": "elbow", "translation": [5, 0, 0]},
        {"mesh": 0, "skin": 0, "translation": [1000, 0, 0]},
    ]
    return builder


def load(tmp_path, content, name="rig.glb", **options):
    (tmp_path / name).write_bytes(content)
    return load_rig(tmp_path / name, **options)


@st.composite
def layouts(draw):
    dtype, width = draw(st.sampled_from(list(COMPONENTS))), draw(st.sampled_from(list(TYPES)))
    values = draw(arrays(dtype, (draw(st.integers(1, 6)), width)))
    return values, dtype, {"gap": draw(st.integers(0, 9)), "offset": draw(st.integers(0, 9))}


@settings(max_examples=60)
@given(layouts(), st.booleans())
def test_an_accessor_reads_back_in_any_layout(layout, normalized):
    values, dtype, spacing = layout
    builder = Builder()
    found = decode(builder, builder.accessor(values, dtype, normalized=normalized, **spacing))
    if normalized and dtype != "f4":
        top = {"i1": 127, "u1": 255, "i2": 32767, "u2": 65535, "u4": 2**32 - 1}[dtype]
        values = np.clip(values / top, -1, 1)
    np.testing.assert_array_equal(found, values)


@settings(max_examples=60)
@given(
    layouts(),
    st.sampled_from(
        [
            "accessors.count",
            "accessors.byteOffset",
            "bufferViews.byteLength",
            "bufferViews.byteOffset",
        ]
    ),
    st.integers(4, 2**70) | st.integers(-(2**70), -1000),
)
def test_a_length_that_claims_more_than_there_is_is_refused(layout, field, excess):
    values, dtype, spacing = layout
    builder = Builder()
    builder.accessor(values, dtype, **spacing)
    table, key = field.split(".")
    builder.document[table][0][key] += excess
    with pytest.raises(GltfError, match=rf"{table}\[0\]"):
        decode(builder, 0)


@pytest.mark.parametrize("backed", [True, False])
def test_sparse_accessors(backed):
    builder = Builder()
    indices = {"bufferView": builder.view(bytes([1, 3])), "componentType": 5121}
    values = {"bufferView": builder.view(struct.pack("<2f", 7, 9))}
    builder.accessor([5] * 4, "f4", sparse={"count": 2, "indices": indices, "values": values})
    if not backed:
        del builder.document["accessors"][0]["bufferView"]
    assert decode(builder, 0).ravel().tolist() == [5 * backed, 7, 5 * backed, 9]
    builder.document["accessors"][0]["count"] = 3 if backed else 10**12
    with pytest.raises(GltfError, match=r"accessors\[0\]"):
        decode(builder, 0)


def test_a_skeleton_is_sorted_folded_and_turned_upright(tmp_path):
    rig = load(tmp_path, arm().glb())
    assert (rig.joint_names, rig.parents.tolist()) == (("shoulder", "elbow"), [-1, 0])
    assert rig.faces.tolist() == [[0, 1, 2], [3, 4, 5], [5, 4, 6]]
    joints = forward_kinematics(rig, rig.rest_pose()).joints
    np.testing.assert_allclose(joints, [(7, 0, 0), (7, 0, 10)], atol=1e-6)
    x, y, _ = np.transpose(SQUARE)
    by_shoulder = np.column_stack([7 + 0 * x, -y, x])
    by_elbow = np.column_stack([7 + 0 * x, -2 * y, 10 + 2 * x])
    expected = np.vstack([by_shoulder[:3], 0.25 * by_shoulder + 0.75 * by_elbow])
    np.testing.assert_allclose(skin(rig, rig.rest_pose()), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("mode", "faces"), [(5, [[3, 4, 5], [4, 6, 5]]), (6, [[4, 5, 3], [5, 6, 3]]), (1, [])]
)
def test_strips_fans_and_lines(tmp_path, mode, faces):
    builder = arm()
    builder.document["meshes"][0]["primitives"][1] |= {"mode": mode, "indices": None}
    assert load(tmp_path, builder.glb()).faces[1:].tolist() == faces


def test_buffers_beside_the_file_or_inside_it(tmp_path):
    builder = arm()
    expected = load(tmp_path, builder.glb()).vertices
    (tmp_path / "my arm.bin").write_bytes(builder.blob)

    def with_uri(uri):
        builder.document["buffers"][0]["uri"] = uri
        return load(tmp_path, json.dumps(builder.document).encode(), "arm.gltf")

    inline = "data:application/octet-stream;base64," + base64.b64encode(builder.blob).decode()
    for uri in "my%20arm.bin", inline:
        assert np.array_equal(with_uri(uri).vertices, expected)
    for uri in f"../{tmp_path.name}/my arm.bin", f"{tmp_path}/my arm.bin", "memory://arm.bin":
        with pytest.raises(InputError, match="outside its folder"):
            with_uri(uri)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(extensionsRequired=["KHR_draco_mesh_compression"]), "Draco"),
        (lambda d: d["nodes"][4].pop("skin"), "has no skin"),
        (
            lambda d: d["meshes"][0]["primitives"][1]["attributes"].pop("WEIGHTS_1"),
            r"primitives\[1\]",
        ),
        (lambda d: d["skins"][0].update(joints=[3]), r"JOINTS\[0, 0\] is 1, out of the range"),
        (lambda d: d["skins"][0].update(joints=[3, -2]), r"nodes\[-2\] does not exist"),
        (lambda d: d["nodes"][3].update(children=[0]), "is in a cycle"),
        (lambda d: d["nodes"][1].update(rotation=[0] * 4), r"nodes\[1\] has the rotation"),
        (lambda d: d["nodes"][3].update(translation=[np.nan] * 3), r"rest_local\[1, 0, 0\] is nan"),
        (lambda d: d["nodes"].append({"mesh": 0, "skin": 1}), r"skins \[0, 1\]; choose"),
    ],
)
def test_a_bad_document_is_named(tmp_path, change, message):
    builder = arm()
    change(builder.document)
    with pytest.raises(InputError, match=message):
        load(tmp_path, builder.glb())


def test_a_glb_header_that_claims_too_much_is_refused(tmp_path):
    whole = arm().glb()
    long_chunk = whole[:12] + struct.pack("<I", 2**32 - 1) + whole[16:]
    for content in whole[:-1], whole[:30], long_chunk:
        with pytest.raises(InputError, match="a header claims"):
            load(tmp_path, content)


@settings(max_examples=60)
@given(st.integers(0, len(arm().glb()) - 1), st.integers(0, 255))
def test_any_damaged_byte_gives_a_rig_or_a_plain_error(tmp_path, at, byte):
    content = bytearray(arm().glb())
    content[at] = byte
    try:
        outcome = repr(load(tmp_path, content))
    except GpuflowError as error:
        outcome = str(error)
    assert outcome.startswith("<Rig") or "rig.glb" in outcome


def test_npz_round_trip_and_faults(tmp_path):
    def saved(**change):
        file = io.BytesIO()
        contents = RODENT.arrays() | change
        np.savez_compressed(file, **{k: v for k, v in contents.items() if v is not None})
        return file.getvalue()

    again = load(tmp_path, saved(notes=np.arange(3)), "rig.npz").arrays()
    assert all(np.array_equal(again[name], array) for name, array in RODENT.arrays().items())
    for change, message in (
        ({"joint_weight": None}, "no skin; add the array joint_weight"),
        ({"faces": RODENT.faces + 1}, r"rig.npz, faces\[\d+, \d\] is 14"),
        ({"parents": np.array([print])}, "parents is pickled"),
    ):
        with pytest.raises(InputError, match=message):
            load(tmp_path, saved(**change), "rig.npz")
    with (
        zipfile.ZipFile(tmp_path / "vast.npz", "w") as archive,
        archive.open("vertices.npy", "w") as f,
    ):
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**12, 3)}
        np.lib.format.write_array_header_1_0(f, header)
    with pytest.raises(DamagedDataError, match="cut short"):
        load_rig(tmp_path / "vast.npz")
    with pytest.raises(InputError, match="is not a rig"):
        load(tmp_path, b"v 0 0 0", "rig.obj")
    with pytest.raises(InputError, match="Cannot read"):
        load_rig(tmp_path / "absent.npz")


def test_the_fox_rests_where_it_is_stored(device, sample_data):
    rig = load_rig(sample_data("pose/Fox.glb"))
    assert (len(rig.vertices), len(rig.faces), rig.n_joints) == (1728, 576, 24)
    # The file's own matrices leave 2e-5, and float32 as much again on a model 155 long.
    np.testing.assert_allclose(skin(rig, rig.rest_pose(), device=device), rig.vertices, atol=1e-4)
    assert np.ptp(rig.vertices, axis=0).argsort().tolist() == [1, 2, 0]
    assert_draws_as_the_reference(rig, 1, device)


def test_the_figure_stands_at_its_known_size(device, sample_data):
    rig = load_rig(sample_data("pose/RiggedFigure.glb"))
    assert (len(rig.vertices), len(rig.faces), rig.n_joints) == (370, 256, 19)
    rest = skin(rig, rig.rest_pose(), device=device)
    expected = [(-0.131, -0.589, 0), (0.195, 0.589, 1.45)]
    np.testing.assert_allclose([rest.min(axis=0), rest.max(axis=0)], expected, atol=1e-3)
    assert_draws_as_the_reference(rig, 120, device)


def assert_draws_as_the_reference(rig, scale, device):
    pose, camera = reference.random_poses(rig, 1)[0], HeightCamera((48, 48), 4.0)
    pose[6:9] = scale
    expected = reference.image(reference.vertices(rig, pose), rig.faces, camera)
    assert np.count_nonzero(expected) > 100
    np.testing.assert_allclose(render(rig, pose, camera, device=device), expected, atol=0.05)


def test_a_path_can_name_a_skin(tmp_path):
    builder = arm()
    builder.document["skins"].append({"joints": [2, 1]})
    builder.document["nodes"].append({"mesh": 0, "skin": 1})
    path = tmp_path / "rig.glb"
    with pytest.raises(InputError, match=r"rig\.glb::1\.$"):
        load(tmp_path, builder.glb())
    assert "elbow" in load_rig(f"{path}::0").joint_names
    assert "elbow" not in load_rig(f"{path}::1").joint_names
    np.savez(tmp_path / "rig.npz", **RODENT.arrays())
    for given_path, options, message in [
        (f"{path}::2", {}, r"the skins \[0, 1\]"),
        (f"{path}::1", {"skin": 0}, "only one of them"),
        (f"{tmp_path}/rig.npz::1", {}, "leave out ::1"),
    ]:
        with pytest.raises(InputError, match=message):
            load_rig(given_path, **options)
