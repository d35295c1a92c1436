"""Files are read in the order that their user means, and channels never become frames."""

import random
from pathlib import Path

import numpy as np
import pytest
import tifffile

import gpuflow
from gpuflow.io.readers.ordering import by_value, numbering_gaps

HERE = {"workers": 0, "quiet": True, "device": "cpu"}


@pytest.mark.parametrize(
    "names",
    [
        "tilt_-10.5 tilt_-3.0 tilt_0.0 tilt_3.0 tilt_10.5",
        "tilt_-60 tilt_-30 tilt_-3",
        "z_-3 z_-2 z_-1",
        "-20 -5 0 +5 10",
        "z-2 z-1 z0 z1 z10",
        "z-20 z-10 z+0 z+10",
        "z--2 z--1 z-0 z-1",
        "z\u22122 z\u22121",
        "t_-020deg t_-010deg t_+000deg t_+010deg",
        "a_-1.5_x a_-1.25_y a_0.5_z",
        "z0.5 z1 z1.05 z1.25 z1.5 z2.0 z10",
        "z1.09 z1.10 z1.11",
        "z0.01 z0.1 z0.11 z0.2 z0.9",
        "ts_1_0.0 ts_2_3.0 ts_3_-3.0",
        "x_-1_y_-2 x_-1_y_1 x_1_y_-2",
        "T=-5/a T=0/a T=5/a",
        "frame-1 frame-2 frame-10",
        "frame-0.5 frame-1.25 frame-1.5",
        "img_-0001 img_-0002 img_-0003",
        "img--001 img--002 img--003",
        "2023-12-31 2024-01-05 2024-01-06 2024-02-01",
        "s_2024-01-05T10-00-09 s_2024-01-05T10-00-10",
        "2024.1.9 2024.1.10 2024.2.1",
        "v1.2.9 v1.2.10 v1.10.0",
        "v1.2 v1.11",
        "shot1.1 shot1.2 shot1.10 shot1.11 shot2.1",
        "shot1.98 shot1.99 shot1.100 shot1.101",
        "a.9 a.10 A.11 b.1",
    ],
)
def test_numbers_are_ordered_by_value(names):
    files = [f"/run-1/{name}.tif" for name in names.split()]
    assert by_value(random.Random(0).sample(files, len(files))) == files
    assert by_value(files[::-1]) == files


def test_a_gap_among_signed_numbers_is_named_and_none_among_decimals():
    assert numbering_gaps([f"t_{n}.tif" for n in (-9, -6, 0, 3)]) == ["-3"]
    assert numbering_gaps([f"t_{n}.tif" for n in (0.1, 0.2, 0.25)]) == []


def save(folder, names):
    """Each file is flat, with its place among `names` as its value."""
    paths = [folder / f"{name}.tif" for name in names.split()]
    for value, path in enumerate(paths):
        tifffile.imwrite(path, np.full((4, 5), value, "u1"))
    return paths


def values(source):
    return source.fetch(())[:, 0, 0].tolist()


def test_a_list_in_an_order_of_its_own_is_read_as_given(tmp_path):
    files = save(tmp_path, " ".join(f"f{n}" for n in range(12)))
    for order in ([2, 0, 1], [10, 9, 1], [0, 1, 0]):
        source = gpuflow.open_frames([files[at] for at in order])
        assert (values(source), list(source.warnings)) == (order, [])
    words = save(tmp_path, "Before after")
    assert values(gpuflow.open_frames(words)) == [0, 1]


def test_a_list_from_sorted_or_from_glob_is_read_by_its_numbers(tmp_path, monkeypatch):
    files = save(tmp_path, " ".join(f"f{n}" for n in range(12)))
    listed = [files[at] for at in (7, 2, 11, 0, 5, 9, 1, 10, 4, 8, 3, 6)]
    monkeypatch.setattr("os.listdir", lambda folder: [file.name for file in listed])
    for accident in (sorted(files), sorted(files[9:11]), listed):
        source = gpuflow.open_frames(accident)
        assert values(source) == sorted(map(files.index, accident))
        assert "read in that of its numbers" in source.warnings[0]
    assert (
        gpuflow.open_frames(sorted(files)).fingerprint() == gpuflow.open_frames(files).fingerprint()
    )


def test_a_run_in_another_order_is_neither_resumed_nor_drawn_with_these_frames(
    tmp_path, monkeypatch
):
    (folder := tmp_path / "in").mkdir()
    save(folder, "t_-2 t_-1 t_0 t_1")
    how = {"transforms": np.tile(np.eye(3), (4, 1, 1)), **HERE}
    with monkeypatch.context() as patch:
        patch.setattr("gpuflow.io.readers.listing.by_value", sorted)
        earlier = gpuflow.warp_stack(folder, tmp_path / "out", **how)
    assert earlier.aligned.values[:, 0, 0].tolist() == [1, 0, 2, 3]
    with pytest.raises(gpuflow.ResultConflictError):
        gpuflow.warp_stack(folder, tmp_path / "out", **how)
    assert "recovered" in gpuflow.plot(earlier).axes[0].get_title()


@pytest.mark.parametrize(
    ("names", "channels"),
    [
        ("s_t9_ch00 s_t9_ch01 s_t10_ch00 s_t10_ch01", ("ch00", "ch01")),
        (
            "img_channel0_t1 img_channel1_t1 img_channel0_t2 img_channel1_t2",
            ("channel0", "channel1"),
        ),
        ("e_w1DAPI_t1 e_w2GFP_t1 e_w1DAPI_t2 e_w2GFP_t2", ("w1DAPI", "w2GFP")),
        ("t1_dapi t1_gfp t2_dapi t2_gfp", ("dapi", "gfp")),
        ("t1c1 t1c2 t2c1 t2c2", ("c1", "c2")),
    ],
)
def test_a_file_for_each_channel_gives_channels(tmp_path, names, channels):
    save(tmp_path, names)
    source = gpuflow.open_frames(tmp_path)
    assert (values(source), source.description.channels) == ([[0, 1], [2, 3]], channels)
    assert not source.warnings
    assert values(gpuflow.open_frames(tmp_path, channel=1)) == [1, 3]
    assert values(gpuflow.open_frames(f"{tmp_path}/*{channels[0]}*")) == [0, 2]


@pytest.mark.parametrize(
    "names", ["c1 c2 c3", "r0_c0 r0_c1 r1_c0 r1_c1", "batch1 batch2", "ch1_t1 ch1_t2", "c1_5 c2_7"]
)
def test_other_numbers_are_no_channels(tmp_path, names):
    count = len(save(tmp_path, names))
    assert values(gpuflow.open_frames(tmp_path)) == list(range(count))


def test_channels_that_do_not_pair_up_are_refused(tmp_path):
    save(tmp_path, "t1_ch0 t1_ch1 t2_ch0")
    with pytest.raises(gpuflow.InputError, match=r"2 of ch0, 1 of ch1.*'\*ch0\*'"):
        gpuflow.open_frames(Path(tmp_path))


def test_many_channels_in_an_ome_file_for_each_time_stay_channels(tmp_path):
    for time in range(2):
        planes = np.full((1, 6, 4, 5), time, "u1")
        tifffile.imwrite(tmp_path / f"t{time}.ome.tif", planes, metadata={"axes": "TCYX"})
    assert values(gpuflow.open_frames(tmp_path)) == [[0] * 6, [1] * 6]
