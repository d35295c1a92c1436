"""MoSeq's sessions and lossless depth video."""

import json
import pickle
from fractions import Fraction

import numpy as np
import pytest

import gpuflow
from gpuflow import DamagedDataError, InputError, open_frames

FRAMES = np.random.default_rng(0).integers(0, 2**16, (30, 18, 22), dtype="u2")
NUMBERS = np.r_[0:10, 12:20, 21:33]  # Three frames were dropped.
SECONDS = 5 + np.arange(30) / 30
RUN = {"workers": 0, "quiet": True}


def lines(values, form="{:.4f} 0"):
    return "".join(form.format(value) + "\n" for value in values)


def session(folder, frames=FRAMES, times=SECONDS, **settings):
    frames.tofile(folder / "depth.dat")
    about = {"DepthResolution": frames.shape[:0:-1], "DepthDataType": "UInt16[]", **settings}
    (folder / "metadata.json").write_text(json.dumps(about))
    if times is not None:
        (folder / "depth_ts.txt").write_text(lines(1000 * times))
    return folder / "depth.dat"


def video(path, tracks=None, codec="ffv1", pixels="gray16le", ticks=None, rate=30, **options):
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        streams = {}
        for title, frames in (tracks or {"": FRAMES}).items():
            stream = container.add_stream(codec, rate=rate, options=options)
            stream.height, stream.width, stream.pix_fmt = *frames.shape[1:], pixels
            if title:
                stream.metadata["title"] = title
            streams[stream] = frames
        for index, tick in enumerate(range(len(frames)) if ticks is None else ticks):
            for stream, frames in streams.items():
                frame = av.VideoFrame.from_ndarray(frames[index], "gray16le")
                frame.pts, frame.time_base = int(tick), Fraction(1, rate)
                container.mux(stream.encode(frame))
        for stream in streams:
            container.mux(stream.encode())
    return path


def element(name, *parts):
    body = b"".join(
        part.to_bytes(8)
        if isinstance(part, int)
        else part.encode()
        if isinstance(part, str)
        else part
        for part in parts
    )
    return bytes.fromhex(name) + (1 << 56 | len(body)).to_bytes(8) + body


def azure_kinect(path, tracks, microseconds, fourcc=b"b16g", order=">u2"):
    """As k4arecorder writes it: raw tracks under a bitmap header, timed in microseconds."""
    rows, cols = FRAMES.shape[1:]
    bitmap = np.array([40, cols, rows, 1 | 16 << 16], "<u4").tobytes() + fourcc + bytes(20)
    entries = [
        element(
            "ae",
            *(element(name, value) for name, value in [("d7", n), ("73c5", n), ("83", 1)]),
            element("536e", title),
            element("86", "V_MS/VFW/FOURCC"),
            element("63a2", bitmap),
            element("e0", element("b0", cols), element("ba", rows)),
        )
        for n, title in enumerate(tracks, 1)
    ]
    clusters = [
        element(
            "1f43b675",
            element("e7", int(time)),
            *(
                element("a3", bytes([128 + n, 0, 0, 128]), frames[at].astype(order).tobytes())
                for n, frames in enumerate(tracks.values(), 1)
            ),
        )
        for at, time in enumerate(microseconds)
    ]
    head = element("1549a966", element("2ad7b1", 1000)), element("1654ae6b", *entries)
    path.write_bytes(
        element("1a45dfa3", element("4282", "matroska")) + element("18538067", *head, *clusters)
    )
    return path


def everything(source):
    return source.fetch(source.whole)


def times_of(source):
    return source.description.per_frame["time"]


def test_a_session_is_the_same_by_its_file_its_folder_and_a_link(tmp_path):
    (folder := tmp_path / "session").mkdir()
    path = session(folder, SubjectName="m1", StartTime="2018-05-03T13:10:52-04:00")
    (folder / "nidaq.dat").write_bytes(bytes(4000))
    (folder / "rgb.mp4").write_bytes(b"\0\0\0\x20ftypisom")
    (tmp_path / "link.dat").symlink_to(path)
    for route in (path, folder, [path], tmp_path / "*" / "depth.dat", tmp_path / "link.dat"):
        source = open_frames(route)
        assert np.array_equal(everything(source), FRAMES)
        assert np.allclose(times_of(source), SECONDS, rtol=0, atol=1e-7)
        assert source.description.facts["subject"] == "m1"
        assert not source.warnings
    with pytest.raises(InputError, match="no format"):
        open_frames(folder / "nidaq.dat")


def test_sidecars_beside_a_link_or_a_renamed_recording_are_found(tmp_path):
    (folder := tmp_path / "session").mkdir()
    session(folder).rename(tmp_path / "0a1b2c")
    (folder / "mouse 1.dat").symlink_to(tmp_path / "0a1b2c")
    for route in (folder / "mouse 1.dat", folder):
        assert np.allclose(times_of(open_frames(route)), SECONDS)


def test_a_given_shape_still_reads_plain_binary(tmp_path):
    source = open_frames(session(tmp_path), frame_shape=(9, 22), dtype="u2")
    assert source.shape == (60, 9, 22)
    assert source.local_paths() == [str(tmp_path / "depth.dat")]


def test_the_byte_order_is_that_of_the_settings(tmp_path):
    path = session(tmp_path, FRAMES.astype(">u2"), IsLittleEndian=False)
    assert np.array_equal(everything(open_frames(path)), FRAMES)


def test_a_kinect_v2_is_known_by_its_size_and_needs_no_settings(tmp_path):
    path = session(tmp_path, np.ones((2, 424, 512), "u2"), SECONDS[:2])
    (tmp_path / "metadata.json").unlink()
    assert open_frames(path).description.facts["camera"]["fx"] == 365
    (tmp_path / "depth_ts.txt").unlink()
    with pytest.raises(InputError, match=r"no metadata\.json"):
        open_frames(path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"DepthResolution": [22]}, "columns and rows"),
        ({"DepthResolution": [-22, 18]}, "columns and rows"),
        ({"DepthDataType": "Single[]"}, "DepthDataType"),
    ],
)
def test_bad_settings_are_named(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        open_frames(session(tmp_path, **settings))


@pytest.mark.parametrize(
    ("name", "text", "warning"),
    [
        ("depth_ts.txt", lines(1000 * SECONDS, "{:.4f}\t0\r"), None),
        ("timestamps.csv", lines(SECONDS, "{:.7f}"), None),
        ("timestamps.csv", lines(SECONDS, "{:.7f},2020-01-01T10:00:00"), None),
        ("timestamps.csv", "frame,Time\n" + lines(SECONDS, "7,{:.7f}"), None),
        ("timestamps.csv", "".join(f"{n},{t:.7f}\n" for n, t in enumerate(SECONDS)), None),
        ("timestamps.csv", lines(1e6 * SECONDS, "{:.0f}"), "read as microseconds"),
        ("depth_ts.txt", lines(SECONDS, "{:.7f}"), "read as seconds"),
        ("depth_ts.txt", lines(1000 * np.r_[SECONDS, 7, 8]), "32 times for 30 frames"),
        ("depth_ts.txt", lines(1000 * SECONDS[:25]), "25 times for 30 frames"),
        ("depth_ts.txt", lines(1000 * SECONDS[:29]) + "59", "29 times for 30 frames"),
        ("depth_ts.txt", lines(1000 * SECONDS[np.r_[:8, 7, 9:30]]), "first at frame 8"),
    ],
    ids=lambda value: str(value)[:14],
)
def test_times_as_labs_have_them(tmp_path, name, text, warning):
    path = session(tmp_path, times=None)
    (tmp_path / name).write_text(text)
    source = open_frames(path)
    assert np.allclose(times_of(source), SECONDS, rtol=0, atol=1e-6)
    assert [warning in each for each in source.warnings] == ([True] if warning else [])


def test_an_empty_file_of_times_is_named_and_a_clock_that_restarts_is_refused(tmp_path):
    source = open_frames(session(tmp_path, times=SECONDS[:0]))
    assert not source.description.per_frame
    assert "0 times for 30 frames" in source.warnings[0]
    with pytest.raises(InputError, match=r"go back by .* at frame 20"):
        open_frames(session(tmp_path, times=np.r_[SECONDS[:20], SECONDS[:10]]))


def test_dropped_frames_are_counted_and_late_ones_are_not(tmp_path):
    source = open_frames(session(tmp_path, times=np.round(NUMBERS / 30, 3)))
    assert source.description.facts["dropped_frames"] == 3
    assert "3 dropped frames; the longest gap is 0.1 s, after frame 9" in source.warnings[0]
    late = SECONDS + 0.02 * (np.arange(30) % 7 == 3)
    source = open_frames(session(tmp_path, times=late))
    assert (source.description.facts["dropped_frames"], list(source.warnings)) == (0, [])


def test_a_cut_last_frame_is_left_out(tmp_path):
    path = session(tmp_path)
    path.write_bytes(path.read_bytes()[:-101])
    source = open_frames(path)
    assert np.array_equal(everything(source), FRAMES[:-1])
    assert np.allclose(times_of(source), SECONDS[:-1])
    assert ["cut short" in each for each in source.warnings] == [True]


def test_a_job_keeps_the_times_spares_the_sidecars_and_sees_them_change(tmp_path):
    (folder := tmp_path / "session").mkdir()
    session(folder)
    result = gpuflow.ingest(folder, tmp_path / "out.zarr", **RUN)
    assert np.array_equal(result.frames, FRAMES)
    assert np.allclose(result.time, SECONDS)
    with pytest.raises(gpuflow.GpuflowError):
        gpuflow.ingest(folder, folder / "depth_ts.txt", overwrite=True, **RUN)
    (folder / "depth_ts.txt").write_text(lines(2000 * SECONDS))
    with pytest.raises(gpuflow.ResultConflictError):
        gpuflow.ingest(folder, tmp_path / "out.zarr", **RUN)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("depth.avi", {"slices": "4", "slicecrc": "1"}),
        ("depth.avi", {"level": "1", "g": "7"}),
        ("depth.mkv", {"level": "3"}),
        ("depth.avi", {"codec": "ffvhuff"}),
    ],
)
def test_any_run_of_a_video_is_read_bit_for_bit(tmp_path, name, options):
    source = open_frames(video(tmp_path / name, ticks=NUMBERS, **options))
    assert np.allclose(times_of(source), NUMBERS / 30, atol=6e-4)  # Matroska counts milliseconds.
    assert source.description.facts["dropped_frames"] == 3
    assert len(source.warnings) == 1
    source = pickle.loads(pickle.dumps(source))
    for start in reversed(range(30)):
        region = slice(start, min(start + 3, 30)), slice(2, 17), slice(1, 20)
        assert np.array_equal(source.fetch(region), FRAMES[region])


def test_a_video_of_one_frame(tmp_path):
    source = open_frames(video(tmp_path / "a.mkv", {"": FRAMES[:1]}))
    assert np.array_equal(everything(source), FRAMES[:1])
    assert not source.warnings


def test_a_video_takes_the_times_beside_it(tmp_path):
    session(tmp_path).unlink()
    video(tmp_path / "depth.avi")
    video(tmp_path / "ir.avi", {"": ~FRAMES})
    source = open_frames(tmp_path)
    assert np.array_equal(everything(source), FRAMES)
    assert np.allclose(times_of(source), SECONDS)
    names = [stamp.name.rpartition("/")[2] for stamp in source.frame_stamps(0)]
    assert names == ["depth.avi", "metadata.json", "depth_ts.txt"]


@pytest.mark.parametrize("name", ["depth.avi", "depth.mkv"])
def test_a_cut_video_gives_its_whole_frames(tmp_path, name):
    path = video(tmp_path / name)
    path.write_bytes(path.read_bytes()[:-9000])
    source = open_frames(path)
    assert 15 < source.shape[0] < 30
    assert np.array_equal(source.frame(14), FRAMES[14])
    assert np.array_equal(everything(source), FRAMES[: source.shape[0]])
    assert "cut short" in source.warnings[0]


def test_an_avi_without_its_index_is_read_whole(tmp_path):
    path = video(tmp_path / "depth.avi")
    path.write_bytes(path.read_bytes().rpartition(b"idx1")[0])
    source = open_frames(path)
    assert np.array_equal([source.frame(at) for at in range(30)], FRAMES)
    assert not source.warnings


def test_a_flipped_bit_in_a_video_is_not_concealed(tmp_path):
    path = video(tmp_path / "depth.avi", slices="4", slicecrc="1")
    content = bytearray(path.read_bytes())
    content[-3000] ^= 1
    path.write_bytes(content)
    with pytest.raises(DamagedDataError, match=r"frame 2\d of"):
        everything(open_frames(path))


@pytest.mark.parametrize("label", [(b"b16g", ">u2"), (b"YUY2", "<u2")])
def test_an_azure_kinect_gives_its_depth_track(tmp_path, label):
    pytest.importorskip("av")
    microseconds = 200_000 + NUMBERS * 33_333
    tracks = {"IR": ~FRAMES, "DEPTH": FRAMES}
    source = open_frames(azure_kinect(tmp_path / "out.mkv", tracks, microseconds, *label))
    assert np.array_equal(source.fetch((slice(11, 30),)), FRAMES[11:])
    assert np.allclose(times_of(source), microseconds / 1e6, rtol=0, atol=1e-9)
    with pytest.raises(InputError, match="no depth track"):
        open_frames(azure_kinect(tmp_path / "ir.mkv", {"IR": FRAMES}, microseconds))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pixels": "gray"}, r"8-bit video \(ffv1"),
        ({"codec": "mpeg4", "pixels": "yuv420p"}, r"8-bit colour video \(mpeg4"),
        ({"codec": "jpeg2000"}, r"16-bit, perhaps lossy video \(jpeg2000"),
        ({"tracks": {"a": FRAMES, "b": FRAMES}}, "2 16-bit tracks"),
    ],
)
def test_video_that_is_not_depth_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        open_frames(video(tmp_path / "depth.mkv", **options))
