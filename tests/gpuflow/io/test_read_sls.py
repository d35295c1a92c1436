"""slsDetectorPackage raw sets."""

import json
import os

import fsspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuflow
from gpuflow.errors import DamagedDataError, GpuflowError, InputError
from gpuflow.io.readers import open_frames, sls_ports
from tests.gpuflow.io.raw_sets import LOST, write_raw_set
from tests.gpuflow.io.test_read_arrays import assert_holds, read

DETECTORS = {"Jungfrau": ((512, 1024), 4), "Moench": ((400, 400), 8)}  # and rows per packet


def adc(shape=(7, 8, 6), seed=0):
    return np.random.default_rng(seed).integers(0, 2**14, shape, "u2")


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


@pytest.mark.parametrize("version", [7.2, 8.1])
@pytest.mark.parametrize("ports", [(1, 1), (2, 1), (4, 2)])
def test_ports_and_files_are_joined(tmp_path, version, ports):
    frames = adc((23, 8, 6))
    master = write_raw_set(tmp_path, frames, ports=ports, version=version, per_file=2)  # f0 to f11
    write_raw_set(tmp_path, adc(seed=1), name="run_2")
    source = open_frames(master)
    assert_holds(source, frames)
    assert (source.invalid_value, source.warnings) == (LOST, [])
    assert len(source.local_paths()) == 1 + 12 * ports[0] * ports[1]


@settings(max_examples=60)
@given(st.data())
def test_any_pattern_of_missing_frames(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("raw")
    ports = data.draw(st.sampled_from([(1, 1), (2, 1), (2, 2)]))
    numbers = sorted(data.draw(st.sets(st.integers(0, 30) | st.integers(0, 2**48), min_size=1)))
    n_ports, frames = ports[0] * ports[1], adc((len(numbers), 4, 6))
    dropped = data.draw(
        st.sets(st.tuples(st.integers(0, n_ports - 1), st.integers(0, len(numbers) - 1)))
    )
    master = write_raw_set(
        folder,
        frames,
        ports=ports,
        numbers=numbers,
        dropped=dropped,
        per_file=data.draw(st.integers(1, 40)),
        entries={"Frames in File": 0},
    )
    expected = frames.copy()
    for port, index in dropped:
        tiles = expected[index].reshape(ports[0], 4 // ports[0], ports[1], -1)
        tiles[port % ports[0], :, port // ports[0]] = LOST
    expected = expected[(expected != LOST).any(axis=(1, 2))]
    source = open_frames(master)
    np.testing.assert_array_equal(read(source), expected)
    region = tuple(slice(*data.draw(st.slices(n)).indices(n)[:2]) for n in expected.shape)
    if all(0 <= cut.start <= cut.stop for cut in region):
        np.testing.assert_array_equal(read(source, region), expected[region])
    assert any("missing from some" in text for text in source.warnings) == (expected == LOST).any()


@settings(max_examples=150)
@given(st.data())
def test_any_damage_gives_frames_or_a_plain_error(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("raw")
    master = write_raw_set(folder, adc((5, 2, 2)), ports=(2, 1))
    victim = data.draw(st.sampled_from([master, *sorted(folder.iterdir())]))
    offset = data.draw(st.integers(0, victim.stat().st_size) | st.sampled_from([0, 7, 116, 232]))
    if content := data.draw(st.binary(max_size=8)):
        overwrite(victim, offset, content)
    else:
        os.truncate(victim, offset)
    try:
        frames = read(open_frames(master))
    except GpuflowError:
        return
    assert frames.shape[1:] == (2, 2)
    assert len(frames) <= 10


@pytest.mark.parametrize("padding", [b"\xff", b"\x01"])
@pytest.mark.parametrize("detector", DETECTORS)
def test_lost_packets_are_invalid(tmp_path, detector, padding):
    (rows, cols), packet_rows = DETECTORS[detector]
    frames = adc((2, rows, cols))
    lost = [(0, 0, 0), (1, 1, 9), (1, 1, 24)]
    master = write_raw_set(
        tmp_path, frames, ports=(2, 1), detector=detector, lost=lost, padding=padding
    )
    for port, index, packet in lost:
        frames[index, port * rows // 2 + packet * packet_rows :][:packet_rows] = LOST
    np.testing.assert_array_equal(read(open_frames(master)), frames)
    region = (slice(1, 2), slice(rows // 2 + 9 * packet_rows + 1, rows), slice(5, 9))
    np.testing.assert_array_equal(read(open_frames(master), region), frames[region])


def test_lost_packets_without_padding_or_a_mask_are_refused(tmp_path):
    frames = adc((2, 8, 1024))
    master = write_raw_set(tmp_path, frames, lost=[(0, 1, 1)], entries={"Frame Padding": 0})
    overwrite(tmp_path / "run_d0_f0_0.raw", 112 + frames[0].nbytes + 48, b"\0")
    source = open_frames(master)
    np.testing.assert_array_equal(source.fetch((slice(0, 1),)), frames[:1])
    with pytest.raises(InputError, match=r"run_d0_f0_0\.raw has lost packets in frame 2"):
        read(source)


def test_a_cut_record_and_a_missing_file(tmp_path):
    frames = adc((9, 8, 6))
    master = write_raw_set(tmp_path, frames, ports=(2, 1))
    for port in range(2):
        os.truncate(tmp_path / f"run_d{port}_f2_0.raw", 2 * 160 + 150)
    (tmp_path / "run_d1_f1_0.raw").unlink()
    frames[3:6, 4:] = LOST
    source = open_frames(master)
    assert_holds(source, frames[:8])
    for part in ["counts 9 frames, but", "3 in port 1", "cut record of 150 bytes", "first f1"]:
        assert part in " ".join(source.warnings)


def test_headers_that_place_the_ports_otherwise(tmp_path):
    frames = adc()
    master = write_raw_set(tmp_path, frames, ports=(2, 1), per_file=9)
    overwrite(tmp_path / "run_d0_f0_0.raw", 34, b"\1")
    overwrite(tmp_path / "run_d1_f0_0.raw", 34, b"\0")
    source = open_frames(master)
    np.testing.assert_array_equal(read(source), frames)
    assert "another order" in source.warnings[0]


@pytest.mark.parametrize("numbers", [[1, 3, 2, 4, 5, 6], [1, 2, 3, 3, 4, 5], [1, 2, 2, 3, 4, 5]])
def test_frames_out_of_order_are_not_matched(tmp_path, numbers):
    for per_file in (3, 6):
        folder = tmp_path / str(per_file)
        folder.mkdir()
        options = {"ports": (2, 1), "numbers": numbers, "per_file": per_file}
        master = write_raw_set(folder, adc((6, 2, 2)), **options)
        with pytest.raises(DamagedDataError, match="frame number"):
            read(open_frames(master))


def test_opening_reads_few_headers(tmp_path, monkeypatch):
    master = write_raw_set(
        tmp_path, adc((2000, 2, 2)), ports=(2, 1), per_file=2000, dropped={(1, 7)}
    )
    offsets, header_at = [], sls_ports.header_at
    monkeypatch.setattr(
        sls_ports, "header_at", lambda f, at: offsets.append(at) or header_at(f, at)
    )
    assert open_frames(master).shape == (2000, 2, 2)
    assert len(offsets) < 20


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"Detector Type": "Gotthard"}, "'Gotthard'.*aare"),
        ({"Detector Type": "Eiger"}, "each half module two ports"),
        ({"Detector Type": "Mythen3", "Counter Mask": 3}, '"Counter Mask" does not fit'),
        ({"UDP Ports Disabled": [0]}, "none of its ports"),
        ({"UDP Ports Disabled": "top"}, "not a list"),
        ({"Detector Type": "ChipTestBoard"}, "'ChipTestBoard'"),
        ({"Detector Type": "Moench", "Analog Samples": 5000}, "MOENCH analog samples"),
        ({"Dynamic Range": 32}, "dynamic range of 32"),
        ({"Receiver Roi": {"xmin": 0, "xmax": 6, "ymin": 0, "ymax": 7}}, "not within its 6 x 8"),
        ({"Receiver Rois": [{"xmin": 1, "xmax": 5, "ymin": 0, "ymax": 7}] * 2}, "several of its"),
        ({"Image Size in bytes": 98}, "98 bytes does not fit"),
        ({"Pixels": {"x": 10**9, "y": 10**9}}, '"Pixels" is 1000000000 x'),
        ({"Pixels": {"x": 4096, "y": 4096}, "Image Size": 2**25}, "no whole record"),
        ({"Pixels": None}, '"Pixels" is missing'),
        ({"Geometry": {"x": 1, "y": 1.5}}, '"y" is missing or is not a whole number'),
        ({"Geometry": {"x": 1024, "y": 1024}}, "no data files for port 1; put run_d1_f0_0.raw"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, entries, message):
    with pytest.raises(GpuflowError, match=message):
        open_frames(write_raw_set(tmp_path, adc(), entries=entries))


def test_a_master_file_saved_by_an_editor(tmp_path):
    master = write_raw_set(tmp_path, adc(), entries={"Pixels": {"X": "6", "Y": 8.0}})
    master.write_text(master.read_text().lower(), "utf-16", newline="\r\n")
    assert_holds(open_frames(master), adc())


def test_folders_patterns_and_data_files(tmp_path):
    write_raw_set(tmp_path, adc(), name="dark 2")
    (tmp_path / "preview.png").touch()
    assert_holds(open_frames(tmp_path), adc())
    with pytest.raises(InputError, match=r"give .*/dark 2_master_0\.json"):
        open_frames(tmp_path / "dark 2_d0_f1_0.raw")
    write_raw_set(tmp_path, adc(seed=1), name="dark 10", entries={"Frames in File": 8})
    with pytest.raises(InputError, match=r"several runs \(dark 2_master_0.json, dark 10_"):
        open_frames(tmp_path)
    joined = open_frames(tmp_path / "dark*")
    assert_holds(joined, np.concatenate([adc(), adc(seed=1)]))
    assert (joined.invalid_value, len(joined.warnings)) == (LOST, 1)
    names = [stamp.name for stamp in joined.stamps((slice(6, 8), *joined.whole[1:]))]
    assert names == [f"{tmp_path}/dark 2_d0_f2_0.raw", f"{tmp_path}/dark 10_d0_f0_0.raw"]
    (tmp_path / "old_master_0.raw").write_text("Version : 3.0")
    with pytest.raises(InputError, match="plain-text master"):
        open_frames(tmp_path / "old_master_0.raw")


def test_a_set_at_a_url(tmp_path):
    write_raw_set(tmp_path, adc(), ports=(2, 1))
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"{tmp_path}/", recursive=True)
    assert_holds(open_frames(f"memory://{tmp_path}/run_master_0.json"), adc())


@pytest.mark.filterwarnings("ignore::gpuflow.errors.GpuflowWarning")
def test_lost_data_is_still_invalid_after_ingest(tmp_path):
    master = write_raw_set(tmp_path, adc(), ports=(2, 1), dropped={(1, 2)})
    ingested = gpuflow.ingest(master, tmp_path / "frames.zarr", workers=0)
    assert "1 in port 1" in json.dumps(ingested.attrs)
    assert open_frames(tmp_path / "frames.zarr").invalid_value == LOST
    assert open_frames(ingested).shared_through(tmp_path).invalid_value == LOST


@pytest.mark.parametrize("version", [7.2, 8.1])
@pytest.mark.parametrize(
    ("detector", "modules", "halves"),
    [
        ("Jungfrau", (1, 1), 1),
        ("Jungfrau", (1, 1), 2),
        ("Jungfrau", (2, 2), 2),
        ("Moench", (1, 1), 1),
    ],
)
def test_aare_reads_the_same_frames(tmp_path, version, detector, modules, halves):
    aare = pytest.importorskip("aare", reason="aare is not installed; it needs Python 3.12")
    frames = adc((5, *np.multiply(DETECTORS[detector][0], modules)))
    ports = (modules[0] * halves, modules[1])
    master = write_raw_set(
        tmp_path, frames, ports=ports, detector=detector, version=version, lost=[(0, 3, 5)]
    )
    _, theirs = aare.RawFile(master).read_n(5)
    assert (theirs == LOST).any()
    np.testing.assert_array_equal(read(open_frames(master)), theirs)
