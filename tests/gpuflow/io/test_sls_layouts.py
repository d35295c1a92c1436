"""Where each detector's ports lie in a frame, and which of their samples are data."""

from dataclasses import replace

import numpy as np
import pytest

import gpuflow
from gpuflow.errors import GpuflowError
from gpuflow.io.description import PixelSize
from gpuflow.io.readers import open_frames
from tests.gpuflow.io.receivers import Run
from tests.gpuflow.io.test_read_arrays import assert_holds, read

RUN = {"workers": 0, "device": "cpu", "quiet": True}
SCAN = "[enabled\ndac vth1\nstart 1000\nstop 880\nstep -50\nsettleTime 1ms\n]"


def counts(shape, bits):
    sent = np.random.default_rng(0).integers(0, 2**bits, shape, np.uint64)
    sent[..., 0, 4] = 2**bits - 1
    return sent


def eiger(bits=16, geometry=(2, 2), entries=None, **options):
    sent = counts((geometry[0] * geometry[1], 2, 256, 512), bits)
    entries = {"Ten Giga": 0, "Quad": 0, **(entries or {})}
    return Run(
        "Eiger", sent, geometry, 4096 if entries["Ten Giga"] else 1024, bits, entries, **options
    )


def mythen(bits=32, mask=7, packet_bytes=7680, n_frames=6, entries=None, **options):
    sent = counts((2, n_frames, 1, 1280 * mask.bit_count()), min(bits, 24))
    entries = {"Ten Giga": 1, "Counter Mask": hex(mask), **(entries or {})}
    return Run("Mythen3", sent, (1, 2), packet_bytes, bits, entries, **options)


def gotthard(geometry=(1, 1), **options):
    return Run("Gotthard2", counts((max(geometry), 3, 1, 1280), 14), geometry, 2560, **options)


def jungfrau(entries=None, n_modules=1, **options):
    entries = {"Number of UDP Interfaces": 2, **(entries or {})}
    sent = counts((2 * n_modules, 2, 256, 1024), 14)
    return Run("Jungfrau", sent, (2 * n_modules, 1), 8192, 16, entries, **options)


def rois(*corners):
    keys = ["xmin", "xmax", "ymin", "ymax"]
    return {"Version": 8.0, "Receiver Rois": [dict(zip(keys, c, strict=True)) for c in corners]}


def disabled(*ports, types=("bottom", "top"), shape=(512, 1024)):
    entries = {"UDP Ports Type": types, "UDP Ports Disabled": ports, "Version": 8.1}
    return rois((0, shape[1] - 1, 0, shape[0] - 1)) | entries


def eiger_module(d0, d1, d2, d3):
    return np.block([[d0[:, ::-1], d1[:, ::-1]], [d2, d3]])


def strips(sent, n_counters):
    row = np.concatenate(sent, axis=-1)
    return np.stack([row[..., n::n_counters] for n in range(n_counters)], axis=-1)


def with_marks(run, mark):
    """Its ports' samples, with `mark` in each that had a bit in a lost packet."""
    sent = run.sent.copy()
    for port, frame, packet in run.lost:
        in_packet = np.arange(sent[0, 0].size * run.bits) // (8 * run.packet_bytes) == packet
        sent[port, frame][in_packet.reshape(*sent.shape[2:], run.bits).any(axis=-1)] = mark
    return sent


@pytest.mark.parametrize(
    ("bits", "ten_giga", "dtype", "saturation"),
    [
        (4, 0, "u1", 15),
        (8, 1, "u2", 255),
        (12, 0, "u2", 4095),
        (16, 1, "u4", 4095),
        (32, 0, "u8", 2**32 - 1),
    ],
)
def test_an_eiger_module(tmp_path, bits, ten_giga, dtype, saturation):
    entries = {"Ten Giga": ten_giga, "Threshold Energy": 4000, "Exptime": "5s"}
    run = eiger(bits, entries=entries, lost=[(0, 0, 1), (3, 1, 7)])
    source, mark = open_frames(run.write(tmp_path)), min(np.iinfo(dtype).max, 2**32)
    assert_holds(source, eiger_module(*with_marks(run, mark)).astype(dtype))
    said = source.description
    assert (source.invalid_value, said.saturation, source.warnings) == (mark, saturation, [])
    assert (said.facts, said.exposure) == ({"detector": "EIGER", "threshold_ev": 4000}, 5)


@pytest.mark.parametrize(
    ("bits", "stored", "values"), [(4, "21", [1, 2]), (12, "214365", [0x321, 0x654])]
)
def test_the_order_of_packed_samples(tmp_path, bits, stored, values):
    master = eiger(bits).write(tmp_path)
    with (tmp_path / "run_d2_f0_0.raw").open("r+b") as file:
        file.seek(112)
        file.write(bytes.fromhex(stored))
    assert open_frames(master).frame()[256, :2].tolist() == values


def test_eiger_modules_run_down_the_columns(tmp_path):
    run = eiger(8, (4, 4))
    modules = [eiger_module(*run.sent[first : first + 4]) for first in range(0, 16, 4)]
    expected = np.block([[modules[0], modules[2]], [modules[1], modules[3]]])
    np.testing.assert_array_equal(read(open_frames(run.write(tmp_path))), expected)


@pytest.mark.parametrize("whole", [(0, 511, 0, 511), (0, 1023, 0, 255)])
def test_an_eiger_quad(tmp_path, whole):
    run = eiger(8, (2, 1), {"Quad": 1, **rois(whole)}, places={1: (1, 0)})
    source = open_frames(run.write(tmp_path))
    assert_holds(source, np.block([[run.sent[1, :, ::-1]], [run.sent[0]]]).astype("u2"))
    assert not source.warnings


@pytest.mark.parametrize("bits", [8, 32])
def test_ingest_keeps_wide_counts_and_their_place(tmp_path, bits):
    run = eiger(bits, entries=disabled(0, 1), kept={0: None, 1: None}, lost=[(2, 1, 0)])
    source = open_frames(run.write(tmp_path))
    gpuflow.ingest(source, tmp_path / "a.zarr", workers=0, quiet=True)
    ingested = open_frames(tmp_path / "a.zarr")
    np.testing.assert_array_equal(read(ingested), read(source))
    assert ingested.description == source.description


@pytest.mark.parametrize("bits", [8, 32])
def test_a_job_tells_a_full_counter_from_padding(tmp_path, bits):
    master = eiger(bits, (1, 2), lost=[(0, 1, 0)]).write(tmp_path)
    result = gpuflow.pixel_histogram(master, tmp_path / "a.zarr", n_bins=1, xmin=0, xmax=9, **RUN)
    assert result.at_saturation.values[255, [4, 516]].tolist() == [1, 2]
    assert result.invalid.values[255, [4, 516]].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("bits", "mask", "ten_giga", "packet_bytes", "dtype", "saturation"),
    [
        (32, 7, 1, 7680, "u4", 2**24 - 1),
        (32, 2, 1, 5120, "u4", 2**24 - 1),
        (16, 5, 1, 5120, "u4", 65535),
        (16, 3, 0, 1280, "u4", 65535),
        (8, 7, 0, 768, "u2", 255),
    ],
)
def test_mythen3_counters(tmp_path, bits, mask, ten_giga, packet_bytes, dtype, saturation):
    run = mythen(bits, mask, packet_bytes, entries={"Ten Giga": ten_giga}, lost=[(1, 2, 0)])
    source, n_counters = open_frames(run.write(tmp_path)), mask.bit_count()
    expected = strips(with_marks(run, np.iinfo(dtype).max), n_counters).astype(dtype)
    assert_holds(source, expected if n_counters > 1 else expected[..., 0])
    assert (source.description.saturation, source.warnings) == (saturation, [])


@pytest.mark.parametrize(
    "entries",
    [
        {
            "Exptime1": "1s",
            "Exptime2": "2s",
            "Exptime3": "3ms",
            "Threshold Energies": "[4000, -1, 8000]",
        },
        {
            "Exposure Times": ["1s", "2s", "3ms"],
            "Threshold Energies": [4000, -1, 8000],
            "Counter Mask": 5,
        },
    ],
)
def test_each_counter_has_its_name_threshold_and_exposure(tmp_path, entries):
    run = mythen(32, 5, 5120, entries=entries)
    said = open_frames(run.write(tmp_path)).description
    assert (said.channels, said.exposure) == (("counter_0", "counter_2"), None)
    assert (said.facts["threshold_ev"], said.facts["exposure_s"]) == ([4000, 8000], [1, 0.003])
    assert_holds(
        open_frames(tmp_path, channel="counter_2"), strips(run.sent, 2)[..., 1].astype("u4")
    )


def test_many_small_records(tmp_path):
    run = mythen(n_frames=150, lost=[(0, 149, 1)])
    assert_holds(
        open_frames(run.write(tmp_path)), strips(with_marks(run, 2**32 - 1), 3).astype("u4")
    )


@pytest.mark.parametrize("has_vetoes", [False, True])
@pytest.mark.parametrize("geometry", [(1, 1), (1, 2), (2, 1)])
def test_gotthard2(tmp_path, geometry, has_vetoes):
    run = gotthard(geometry)
    master = run.write(tmp_path, files_per_port=1 + has_vetoes)
    for module in range(len(run.sent) * has_vetoes):
        (tmp_path / f"run_d{2 * module + 1}_f0_0.raw").write_bytes(bytes(3 * (112 + 160)))
    source, pitch = open_frames(master), 50e-6 / len(run.sent)
    assert_holds(source, np.stack(run.sent, axis=-1).reshape(3, 1, -1).astype("u2"))
    assert source.description.pixel_size == PixelSize(pitch, pitch, "m")
    assert (source.description.facts, source.warnings) == ({"detector": "GOTTHARD2"}, [])


def assert_crop(source, expected, origin, detector_shape):
    assert_holds(source, expected.astype(source.dtype))
    said = source.description
    assert (said.facts.get("origin"), said.facts.get("detector_shape")) == (origin, detector_shape)
    is_absent = (expected == source.invalid_value).all(axis=0)
    np.testing.assert_array_equal(False if said.mask is None else said.mask, is_absent)
    assert not source.warnings


def test_a_receiver_roi_across_ports(tmp_path):
    kept = {0: None, 1: np.s_[250:, 10:30], 2: np.s_[:9, 10:30], 3: None}
    entries = {"Receiver Roi": rois((10, 29, 506, 520))["Receiver Rois"][0], "Frames in File": 0}
    run = jungfrau(entries, 2, kept=kept, lost=[(1, 1, 62), (2, 0, 2)])
    whole = np.concatenate(with_marks(run, 65535), axis=1)
    assert_crop(open_frames(run.write(tmp_path)), whole[:, 506:521, 10:30], [506, 10], [1024, 1024])


def test_several_receiver_rois(tmp_path):
    run = jungfrau(
        rois((5, 9, 0, 3), (8, 20, 300, 301)), kept={0: np.s_[:4, 5:10], 1: np.s_[44:46, 8:21]}
    )
    expected = np.full((2, 302, 16), 65535)
    expected[:, :4, :5], expected[:, 300:, 3:] = (
        run.sent[0, :, :4, 5:10],
        run.sent[1, :, 44:46, 8:21],
    )
    assert_crop(open_frames(run.write(tmp_path)), expected, [0, 5], [512, 1024])


@pytest.mark.parametrize("bits", [4, 8])
def test_a_roi_of_eiger_lies_where_its_pixels_are_in_a_whole_frame(tmp_path, bits):
    kept = {0: np.s_[10:20, 500:], 1: np.s_[10:20, :8], 2: None, 3: None}
    run = eiger(bits, entries=rois((500, 519, 10, 19)), kept=kept)
    expected = eiger_module(*run.sent)[:, 236:246, 500:520]
    assert_crop(open_frames(run.write(tmp_path)), expected, [236, 500], [512, 1024])


def test_a_roi_of_strips(tmp_path):
    run = mythen(entries=rois((3001, 3899, -1, -1)), kept={0: np.s_[:, 3001:], 1: np.s_[:, :60]})
    expected = strips(run.sent, 3)[:, :, 1000:1300]
    expected[:, :, 0, 0] = 2**32 - 1
    assert_crop(open_frames(run.write(tmp_path)), expected, [0, 1000], [1, 2560])
    run = gotthard((1, 2), entries=rois((5, 10, -1, -1)), kept={0: np.s_[:, 3:6], 1: np.s_[:, 2:5]})
    expected = np.stack(run.sent, axis=-1).reshape(3, 1, -1)[..., 5:11]
    assert_crop(open_frames(run.write(tmp_path)), expected, [0, 5], [1, 2560])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"Quad": 1, **rois((0, 9, 0, 9))}, "Quad with a receiver ROI"),
        (rois((1, 8, 0, 9)), "cuts through the bytes"),
    ],
)
def test_rois_that_cannot_be_placed(tmp_path, entries, message):
    with pytest.raises(GpuflowError, match=message):
        open_frames(eiger(4, (1, 2), entries).write(tmp_path))


def test_disabled_ports(tmp_path):
    run = jungfrau(disabled(0, 2, shape=(1024, 1024)), 2, kept={0: None, 2: None})
    expected = np.concatenate([run.sent[1], np.full_like(run.sent[2], 65535), run.sent[3]], axis=1)
    assert_crop(open_frames(run.write(tmp_path)), expected, [256, 0], [1024, 1024])


def test_eiger_ports_that_an_older_master_does_not_list_as_disabled(tmp_path):
    run = eiger(8, kept={1: None})
    source = open_frames(run.write(tmp_path))
    run.sent[1] = 65535
    assert_holds(source, eiger_module(*run.sent).astype("u2"))
    assert "no files of port 1" in source.warnings[0]
    with pytest.raises(GpuflowError, match="no data files for port 1"):
        open_frames(replace(run, entries=disabled()).write(tmp_path))


@pytest.mark.parametrize("padding", [0, 1])
def test_a_partial_readout(tmp_path, padding):
    unsent = [(port, frame, k + 8 * port) for port, frame, k in np.ndindex(2, 2, 56)]
    run = jungfrau({"Number of rows": 64, "Frame Padding": padding}, lost=unsent)
    expected = np.concatenate(run.sent, axis=1).astype("u2")
    expected[:, :224] = expected[:, 288:] = 65535
    assert_holds(open_frames(run.write(tmp_path)), expected)


def write_text_master(folder, run, **lines):
    run.write_data(folder)
    entries = {k: v for k, v in run.master().items() if not isinstance(v, dict)}
    entries["Image Size"] = f"{entries.pop('Image Size in bytes')} bytes"
    entries |= {"Version": 6.2, "Pixels": list(run.sent.shape[:1:-1]), **lines}
    text = "".join(f"{key:27}: {value}\n" for key, value in entries.items())
    ending = "TimeStamp : Wed Oct  7 16:02:31 2020\n\n\n#Frame Header\nFrame Number : 8 bytes\n"
    (folder / "run_master_0.raw").write_text(text + ending)
    return folder / "run_master_0.raw"


def test_a_plain_text_master(tmp_path):
    places = dict(enumerate(np.ndindex(2, 2)))
    run = eiger(
        8, entries={"Exptime": "10us", "Scan Parameters": SCAN, "Total Frames": 3}, places=places
    )
    source = open_frames(write_text_master(tmp_path, run))
    assert_holds(source, eiger_module(*run.sent).astype("u2"))
    assert source.description.per_frame["scan_value"].tolist() == [1000, 950]
    assert (source.description.exposure, source.warnings) == (1e-5, [])
    with pytest.raises(GpuflowError, match=r"give .*run_master_0\.raw"):
        open_frames(tmp_path / "run_d0_f0_0.raw")


def test_a_plain_text_master_whose_headers_place_no_port(tmp_path):
    with pytest.raises(GpuflowError, match="add a line such as 'Geometry"):
        open_frames(write_text_master(tmp_path, mythen()))
    assert open_frames(write_text_master(tmp_path, mythen(), Geometry=[2, 1])).shape == (
        6,
        1,
        2560,
        3,
    )


def test_a_plain_text_master_of_gotthard2_with_vetoes(tmp_path):
    run, veto = gotthard(), bytearray(112 + 160)
    veto[34] = 1
    (tmp_path / "run_d1_f0_0.raw").write_bytes(3 * veto)
    assert_holds(open_frames(write_text_master(tmp_path, run)), run.sent[0].astype("u2"))


@pytest.mark.parametrize(
    ("numbers", "planned", "steps", "warning"),
    [
        ([41, 42, 43, 44, 45, 46], 6, [0, 0, 1, 1, 2, 2], None),
        ([1, 2, 1, 2, 1, 2], 6, [0, 0, 1, 1, 2, 2], None),
        ([41, 44, 46], 6, [0, 1, 2], None),
        ([1, 2, 3], 6, [0, 0, 1], None),
        ([2, 3, 6], 6, [0, 1, 2], None),
        ([41, 42, 43], 6, [0, 0, 1], "taken to be the start"),
        ([1, 2, 3, 4], 4, None, "do not fit the 3 steps"),
    ],
)
def test_the_steps_of_a_threshold_scan(tmp_path, numbers, planned, steps, warning):
    entries = {"Scan Parameters": SCAN, "Total Frames": planned}
    run = mythen(n_frames=len(numbers), entries=entries, numbers=numbers)
    source = open_frames(replace(run, sent=run.sent[:1], geometry=(1, 1)).write(tmp_path))
    found = source.description.per_frame
    assert [warning in text for text in source.warnings] == ([True] if warning else [])
    if steps is None:
        assert "scan_step" not in found
    else:
        assert found["scan_step"].tolist() == steps
        assert found["scan_value"].tolist() == [1000 - 50 * step for step in steps]


@pytest.mark.parametrize(
    ("make", "shape", "placed"),
    [
        (lambda: eiger(8, (1, 2)), (256, 1024), [np.s_[:, :512], np.s_[:, 512:]]),
        (lambda: eiger(12, (1, 2)), (256, 1024), [np.s_[:, :512], np.s_[:, 512:]]),
        (
            lambda: mythen(entries={"Scan Parameters": SCAN}),
            (1, 7680),
            [np.s_[:, :3840], np.s_[:, 3840:]],
        ),
        (lambda: gotthard((1, 2)), (1, 2560), [np.s_[:, 0::2], np.s_[:, 1::2]]),
    ],
)
def test_hdf5_has_the_samples_and_the_meaning_of_the_raw_set(tmp_path, make, shape, placed):
    run = replace(make(), lost=[(1, 1, 0)])
    raw, hdf5 = (
        open_frames(run.write(tmp_path)),
        open_frames(run.write_hdf5(tmp_path, shape, placed)),
    )
    expected = read(raw).reshape(-1, *shape)[:, :: -1 if run.detector == "Eiger" else 1]
    is_lost = expected == raw.invalid_value
    assert is_lost.any()
    assert_holds(hdf5, np.where(is_lost, hdf5.invalid_value, expected).astype(hdf5.dtype))
    ours = replace(hdf5.description, invalid=(), channels=raw.description.channels)
    facts = raw.description.facts
    facts |= {"halves_are_unturned": True} if facts["detector"] == "EIGER" else {}
    assert ours.summary() == replace(raw.description, invalid=(), facts=facts).summary()


def test_hdf5_of_a_roi(tmp_path):
    run = jungfrau(rois((5, 9, 2, 3)), kept={0: np.s_[2:4, 5:10]})
    source = open_frames(run.write_hdf5(tmp_path, (2, 5), [np.s_[:, :]]))
    assert_crop(source, run.sent[0, :, 2:4, 5:10], [2, 5], [512, 1024])
    run = replace(run, lost=[(0, 1, 0)], entries=run.entries | {"Frame Padding": 0})
    with pytest.raises(GpuflowError, match="lost packets that cannot be told from data"):
        read(open_frames(run.write_hdf5(tmp_path, (2, 5), [np.s_[:, :]])))


def test_hdf5_of_packed_samples_is_refused(tmp_path):
    run = eiger(4, (1, 2), kept={0: np.s_[:, :256]})
    with pytest.raises(GpuflowError, match="4 bits, two to a byte"):
        open_frames(run.write_hdf5(tmp_path, (256, 256), [np.s_[:, :]]))


EIGER_SIDES = {"types": ("left", "right")}
READ_BY_AARE = {
    **{f"eiger {bits}": lambda bits=bits: eiger(bits) for bits in (8, 16, 32)},
    "eiger 2M": lambda: eiger(8, (4, 4)),
    "eiger half module": lambda: eiger(16, (1, 2)),
    "eiger quad": lambda: eiger(16, (2, 1), {"Quad": 1}),
    "eiger left disabled": lambda: eiger(
        entries=disabled(0, 2, **EIGER_SIDES), kept={0: None, 2: None}
    ),
    "eiger half disabled": lambda: eiger(
        entries=disabled(2, 3, **EIGER_SIDES), kept={2: None, 3: None}
    ),
    "eiger roi": lambda: eiger(
        entries=rois((500, 519, 266, 275)),
        kept={0: None, 1: None, 2: np.s_[10:20, 500:], 3: np.s_[10:20, :8]},
    ),
    "mythen3 32": mythen,
    "mythen3 16": lambda: mythen(16, 5, 5120),
    "mythen3 8": lambda: mythen(8, 1, 1280),
    "mythen3 roi": lambda: mythen(
        entries=rois((3000, 3899, -1, -1)), kept={0: np.s_[:, 3000:], 1: np.s_[:, :60]}
    ),
    "gotthard2": gotthard,
    "jungfrau roi": lambda: jungfrau(
        rois((10, 29, 250, 264)), kept={0: np.s_[250:, 10:30], 1: np.s_[:9, 10:30]}
    ),
    "jungfrau d0 disabled": lambda: jungfrau(disabled(0), kept={0: None}),
    "jungfrau d1 disabled": lambda: jungfrau(disabled(1), kept={1: None}),
    "jungfrau partial": lambda: jungfrau(lost=list(np.ndindex(1, 2, 56))),
    "plain text": lambda: eiger(places=dict(enumerate(np.ndindex(2, 2)))),
}


@pytest.mark.parametrize("name", READ_BY_AARE)
def test_aare_reads_the_same_layout(tmp_path, name):
    aare = pytest.importorskip("aare", reason="aare is not installed; it needs Python 3.12")
    run = READ_BY_AARE[name]()
    master = write_text_master(tmp_path, run) if name == "plain text" else run.write(tmp_path)
    _, theirs = aare.RawFile(master).read_n(run.sent.shape[1])
    ours = read(open_frames(master))
    # aare leaves a strip's counters side by side.
    np.testing.assert_array_equal(ours.reshape(*ours.shape[:2], -1), theirs)
