"""Compressed frames are decoded on the GPU, where that has proved right and faster."""

import fsspec
import numpy as np
import pytest
import zarr
from numcodecs import Blosc
from zarr.codecs import BloscCodec

import gpuflow
from gpuflow.runtime import FrameMap, Memory, Output, run
from gpukernels.codecs.cuda import CudaDecoder
from gpukernels.device.arrays import fill_with_zeros, is_device_array
from gpukernels.histogram import peak_model
from gpukernels.pose import HeightCamera, make_rodent, simulate_video
from gpukernels.sift.simulation import drifting_frames
from tests.gpuflow.cases import assert_same_bits
from tests.gpuflow.helpers import (
    assert_histogram,
    flip_a_bit,
    ingested,
    random_frames,
    write_bitshuffle,
    write_zarr,
)

pytestmark = pytest.mark.cuda

FRAMES = random_frames((23, 70, 66), high=3) * (random_frames((23, 70, 66), seed=1) == 0)
BINS = {"n_bins": 3, "xmin": 0, "xmax": 3}
ON_GPU = {"device": "gpu", "workers": 0, "quiet": True}


def histogram(source, out, **options):
    return gpuflow.pixel_histogram(source, out, **BINS, **ON_GPU | options)


def decoders(result):
    return [each["decoder"] for each in result.decoders]


def zarr_2(folder):
    """Zarr 2's default compressor: Blosc with LZ4 and a byte shuffle."""
    options = {"chunks": (4, 70, 66), "compressors": Blosc(), "zarr_format": 2}
    zarr.create_array(folder / "in.zarr", data=FRAMES, **options)
    return folder / "in.zarr"


def with_spare_axes(folder):
    options = {"chunks": (1, 5, 1, 70, 66), "compressors": BloscCodec(cname="lz4")}
    zarr.create_array(folder / "in.zarr", data=FRAMES[None, :, None], **options)
    return folder / "in.zarr"


def at_a_url(folder):
    url = f"memory://{folder.name}/in.zarr"
    fsspec.filesystem("memory").put(
        str(ingested(folder / "in.zarr", FRAMES, 4)), url, recursive=True
    )
    return url


def dectris_series(folder):
    """A master file and its data files, whose last chunks are only partly filled."""
    import h5py

    with h5py.File(folder / "run_master.h5", "w") as master:
        for number, start in enumerate(range(0, len(FRAMES), 10), start=1):
            name = f"run_data_{number:06d}.h5"
            write_bitshuffle(folder / name, FRAMES[start : start + 10], (3, 70, 66))
            master[f"entry/data/data_{number:06d}"] = h5py.ExternalLink(name, "entry/data/data")
    return folder / "run_master.h5"


def virtual_modules(folder):
    """Two modules side by side, of which one is a window on a larger dataset."""
    import h5py

    write_bitshuffle(folder / "left.h5", FRAMES[..., :30], (2, 35, 16), "data")
    write_bitshuffle(folder / "right.h5", np.pad(FRAMES[..., 30:], 3), (2, 35, 16), "data")
    layout = h5py.VirtualLayout(FRAMES.shape, FRAMES.dtype)
    layout[..., :30] = h5py.VirtualSource("left.h5", "data", (23, 70, 30))
    layout[..., 30:] = h5py.VirtualSource("right.h5", "data", (29, 76, 42))[3:-3, 3:-3, 3:-3]
    with h5py.File(folder / "in.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    return folder / "in.h5"


def a_file_a_frame(folder):
    for number, frame in enumerate(FRAMES):
        write_bitshuffle(folder / f"frame_{number}.h5", frame, frame.shape)
    return folder / "frame_*.h5"


PACKED = {
    "ingest": lambda folder: ingested(folder / "in.zarr", FRAMES, 4),
    "ingest in tiles": lambda folder: ingested(folder / "in.zarr", FRAMES, (5, 33, 20)),
    "hdf5": lambda folder: write_bitshuffle(folder / "in.h5", FRAMES, maxshape=(None, 70, 66)),
    **{
        write.__name__: write
        for write in (
            zarr_2,
            with_spare_axes,
            at_a_url,
            dectris_series,
            virtual_modules,
            a_file_a_frame,
        )
    },
}


@pytest.mark.usefixtures("gpu_wins")
@pytest.mark.parametrize("layout", PACKED)
def test_every_layout_whole_and_in_part(tmp_path, layout, monkeypatch):
    monkeypatch.setattr("gpuflow.jobs.detector.selection.SelectionJob.steps_within", lambda *_: 2)
    source = PACKED[layout](tmp_path)
    for name, cuts in {"whole": np.s_[:, :, :], "part": np.s_[3:21, 9:50, 17:65]}.items():
        result = histogram(source, tmp_path / name, frames=cuts[0], roi=cuts[1:])
        assert_histogram(result, FRAMES[cuts], **BINS)
        assert (decoders(result), result.decoded_bytes) == (["gpu"], {"gpu": FRAMES[cuts].nbytes})


def big_endian(folder):
    return write_bitshuffle(folder / "in.h5", FRAMES.astype(">u2"))


def behind_a_user_block(folder):
    import h5py

    h5py.File(folder / "in.h5", "w", userblock_size=512).close()
    return write_bitshuffle(folder / "in.h5", FRAMES)


def zstd(folder):
    return write_zarr(folder / "in.zarr", FRAMES, (4, 70, 66))


@pytest.mark.parametrize("write", [zstd, big_endian, behind_a_user_block])
def test_all_else_stays_on_the_host(tmp_path, write):
    result = histogram(write(tmp_path), tmp_path / "out")
    assert_histogram(result, FRAMES, **BINS)
    assert (result.decoders, result.decoded_bytes) == ([], {"host": FRAMES.nbytes})


@pytest.mark.usefixtures("gpu_wins")
def test_a_batch_with_a_chunk_left_out_is_read_by_the_host(tmp_path):
    frames = FRAMES.copy()
    frames[:4] = frames[12:16] = 0
    options = {"chunks": (4, 70, 66), "compressors": BloscCodec(cname="lz4")}
    zarr.create_array(tmp_path / "in.zarr", data=frames, **options)
    with pytest.warns(gpuflow.GpuflowWarning, match="lacks chunks"):
        result = gpuflow.map_frames(tmp_path / "in.zarr", tmp_path / "out", lambda f: f, **ON_GPU)
    np.testing.assert_array_equal(result.result, frames)
    assert result.decoded_bytes == {"host": frames[:8].nbytes, "gpu": frames[8:].nbytes}


def depth_video(folder):
    frames, poses = simulate_video(make_rodent(), HeightCamera((48, 48), 3.0), 3)
    depth = np.nan_to_num(np.rint(600 - frames)).astype("uint16")
    return ingested(folder / "in.zarr", depth, 2), {"rig": make_rodent(), "pixel_size": 3}, poses


def score_poses(folder):
    source, scene, poses = depth_video(folder)
    return lambda out, **how: gpuflow.score_poses(source, out, poses=poses, **scene, **how)


def track_pose(folder):
    source, scene, _ = depth_video(folder)
    scene |= {"scale": 1, "population": 8, "generations": 1}
    return lambda out, **how: gpuflow.track_pose(source, out, **scene, **how)


def fit_peaks(folder):
    spectrum = peak_model(np.arange(40), 20, sigma=3, amplitude=1, sharing=0.1)
    frames = np.random.default_rng(0).choice(40, (400, 2, 3), p=spectrum / spectrum.sum())
    bins = {"n_bins": 40, "xmin": -0.5, "xmax": 39.5, "device": "cpu"}
    gpuflow.pixel_histogram(frames.astype("uint8"), folder / "counts", **bins)
    return lambda out, **how: gpuflow.fit_peaks(folder / "counts", out, window=(5, 35), **how)


def on_images(job, *arguments, **options):
    def prepare(folder):
        source = ingested(folder / "in.zarr", drifting_frames(3, (48, 56))[0], 1)
        return lambda out, **how: job(source, out, *arguments, **options, **how)

    return prepare


JOBS = {
    "pedestal": on_images(gpuflow.measure_pedestal),
    "keypoints": on_images(gpuflow.find_keypoints, upsample=False),
    "align": on_images(gpuflow.align_stack, reference="previous", polish=True, upsample=False),
    "warp": on_images(gpuflow.warp_stack, transforms=[[[1, 0, 0.5], [0, 1, 2], [0, 0, 1]]] * 3),
    "label": on_images(gpuflow.label_regions, threshold=100),
    "map": on_images(
        gpuflow.map_frames, lambda block: {"a": block[:, ::2], "b": block.sum(axis=1)}
    ),
    "reduce": on_images(gpuflow.reduce_frames, lambda block: block.sum(axis=0)),
    **{job.__name__: job for job in (fit_peaks, score_poses, track_pose)},
}


@pytest.mark.usefixtures("gpu_wins")
@pytest.mark.filterwarnings("ignore::gpuflow.GpuflowWarning")  # about inputs this small
@pytest.mark.parametrize("job", JOBS)
def test_every_job_uses_it_and_no_bit_changes(tmp_path, job, monkeypatch):
    start = JOBS[job](tmp_path)
    result = start(tmp_path / "gpu", **ON_GPU)
    assert (set(decoders(result)), set(result.decoded_bytes)) == ({"gpu"}, {"gpu"})

    monkeypatch.setattr("gpuflow.io.readers.layout.Layout.packing", lambda *_: None)
    assert set(start(tmp_path / "host", **ON_GPU).decoded_bytes) == {"host"}
    assert_same_bits(tmp_path / "gpu", tmp_path / "host")


class Copy(FrameMap):
    """A user's job that knows nothing of frames on the GPU."""

    name = "copy"

    def parameters(self):
        return {}

    def outputs(self):
        return [Output("copy", ("frame", "row", "col"), FRAMES.shape, "uint16", (4, 70, 66))]

    def memory(self, parts, setting):
        return Memory(self.reading_memory(parts, setting))

    def mapper(self, parts, context):
        def copy(steps, frames):
            assert not is_device_array(frames)
            context.result.write("copy", self.region(parts, steps), frames)

        return copy


@pytest.mark.usefixtures("gpu_wins")
def test_a_users_job_still_gets_numpy_arrays(tmp_path):
    source = gpuflow.open_frames(PACKED["ingest"](tmp_path))
    result = run(Copy(source), tmp_path / "out", **ON_GPU)
    np.testing.assert_array_equal(result["copy"], FRAMES)
    assert decoders(result) == ["gpu"]


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("speed", "decoder", "reason"),
    [("1e12", "gpu", "agreed and was faster"), ("1", "host", "was slower")],
)
def test_the_faster_decoder_is_kept(tmp_path, monkeypatch, command, speed, decoder, reason):
    monkeypatch.setenv("GPU_EMULATOR_SPEED", speed)
    result = histogram(PACKED["ingest"](tmp_path), tmp_path / "out")
    (choice,) = result.decoders
    assert (choice["decoder"], choice["speed_up"] > 1) == (decoder, decoder == "gpu")
    assert (result.decoded_bytes, result.warnings) == ({decoder: FRAMES.nbytes}, [])
    assert_histogram(result, FRAMES, **BINS)
    assert f"as the GPU's decoder {reason}" in command("info", tmp_path / "out")[1]


def wrong_in_one_sample(decode):
    def wrongly(self, out):
        decode(self, out)
        last = np.flatnonzero(FRAMES[:4])[-1]
        fill_with_zeros(out.reshape(-1)[last : last + 1], self._workspace.stream)
        self._workspace.wait()

    return wrongly


def failing_after(n_calls):
    def spoil(decode, calls=iter(range(99))):  # noqa: B008
        def sometimes(self, out):
            if next(calls) >= n_calls:
                raise RuntimeError("no kernel image")
            decode(self, out)

        return sometimes

    return spoil


@pytest.mark.usefixtures("gpu_wins")
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (wrong_in_one_sample, "gave other values than the host's"),
        (failing_after(0), r"failed \(no kernel image\)"),
        (failing_after(2), r"failed \(no kernel image\)"),
    ],
    ids=["disagrees", "fails at once", "fails later"],
)
def test_a_faulty_decoder_is_dropped(tmp_path, monkeypatch, spoil, message):
    monkeypatch.setattr(CudaDecoder, "decode", spoil(CudaDecoder.decode))
    with pytest.warns(gpuflow.GpuflowWarning, match=f"on the host, because .* {message}"):
        result = histogram(PACKED["ingest"](tmp_path), tmp_path / "out")
    assert (decoders(result), result.decoded_bytes) == (["host"], {"host": FRAMES.nbytes})
    assert_histogram(result, FRAMES, **BINS)


@pytest.mark.emulator
def test_a_decoder_that_cost_a_worker_its_gpu_is_not_tried_again(tmp_path, monkeypatch):
    from gpu_emulator import timeline

    source = PACKED["ingest"](tmp_path)
    monkeypatch.setattr(CudaDecoder, "launch", lambda *_: timeline.inject_error())
    with pytest.raises(RuntimeError, match=r"(?i)illegal_?address"):
        histogram(source, tmp_path / "out")
    timeline.finish()  # as in a new process
    with pytest.warns(gpuflow.GpuflowWarning, match="the GPU's decoder failed"):
        assert_histogram(histogram(source, tmp_path / "out"), FRAMES, **BINS)


@pytest.mark.emulator
def test_a_gpu_with_no_room_for_the_decoder_does_without(tmp_path, monkeypatch):
    monkeypatch.setenv("GPU_EMULATOR_MEMORY", "700000")
    result = histogram(PACKED["ingest"](tmp_path), tmp_path / "out")
    assert (result.tasks, result.decoded_bytes) == (1, {"host": FRAMES.nbytes})
    assert_histogram(result, FRAMES, **BINS)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


def spoil_last_stream(path, end=0):
    content = bytearray(path.read_bytes())
    content[end - 40 : end or None] = b"\xff" * 40
    path.write_bytes(content)


def spoil_hdf5(folder):
    import h5py

    with h5py.File(folder / "in.h5") as file:
        chunk = file["entry/data/data"].id.get_chunk_info(21)
    spoil_last_stream(folder / "in.h5", chunk.byte_offset + chunk.size - 8)


@pytest.mark.usefixtures("gpu_wins")
@pytest.mark.parametrize(
    ("layout", "spoil"),
    [
        ("ingest", lambda folder: flip_a_bit(folder / "in.zarr/frames/c/5/0/0")),
        ("ingest", lambda folder: cut_short(folder / "in.zarr/frames/c/5/0/0")),
        ("ingest", lambda folder: (folder / "in.zarr/frames/c/5/0/0").write_bytes(b"")),
        ("ingest", lambda folder: (folder / "in.zarr/frames/c/5/0/0").unlink()),
        ("zarr_2", lambda folder: cut_short(folder / "in.zarr/5.0.0")),
        ("zarr_2", lambda folder: spoil_last_stream(folder / "in.zarr/5.0.0")),
        ("hdf5", spoil_hdf5),
    ],
    ids=["checksum", "cut", "empty", "missing", "cut, no checksum", "bad stream", "hdf5"],
)
def test_a_damaged_chunk_gets_the_hosts_refusal(tmp_path, monkeypatch, layout, spoil):
    monkeypatch.setattr("gpuflow.jobs.detector.selection.SelectionJob.steps_within", lambda *_: 2)
    source, messages, decoded, decode = PACKED[layout](tmp_path), [], [], CudaDecoder.decode
    monkeypatch.setattr(CudaDecoder, "decode", lambda *given: decoded.append(decode(*given)))
    spoil(tmp_path)
    for device in ("cpu", "gpu"):
        with pytest.raises(gpuflow.DamagedDataError, match=r"Cannot read (the )?chunk") as caught:
            histogram(source, tmp_path / device, device=device)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    assert len(decoded) > 2  # The GPU's decoder was at work beyond its trial.
