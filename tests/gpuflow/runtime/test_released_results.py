"""A result of an earlier release, finished or not, still accepts its own command.

That holds while the command gives the same parameters, inputs and stage keys, so a job leaves a
new option out of them when it has the value that behaves as before. released_results.json has
what version 0.1 stored. Add entries for new workflows. Change one only where its values have
changed, together with a key in its parameters that tells the two apart.
"""

import json
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image

import gpuflow
from gpuflow.cli import main
from gpuflow.jobs import families
from gpuflow.runtime import run
from gpuflow.runtime.resume.stage import Stage
from tests.gpuflow.helpers import files_under, write_zarr
from tests.gpuflow.io.raw_sets import write_raw_set
from tests.gpuflow.sum_job import SumJob, assert_total

RELEASED = json.loads(Path(__file__).with_name("released_results.json").read_text())
# Whole numbers from a formula, so that hashes of them are the same on any machine.
FRAMES = (np.arange(8 * 32 * 40).reshape(8, 32, 40) ** 2 % 97).astype("uint16")
BINS = "--bins 20 --range 0 100"
COMMANDS = {
    "ingest": "ingest frames.npy out --chunks 2",
    "pedestal": "pedestal frames.npy out",
    "histogram": f"histogram frames.npy out {BINS}",
    "histogram of Zarr": f"histogram frames.zarr out {BINS}",
    "histogram of HDF5": f"histogram frames.h5 out {BINS}",
    "histogram of TIFF": f"histogram frames.tif out {BINS}",
    "histogram of npz": f"histogram frames.npz out {BINS}",
    "histogram of binary": f"histogram frames.bin out {BINS} --shape 32 40 --dtype uint16",
    "histogram of a raw set": f"histogram raw out {BINS}",
    "histogram with maps": f"histogram frames.npy out {BINS} --pedestal map.npy --gain map.npy",
    "fit-peaks": "fit-peaks counts out --window 10 90 --model charge-sharing",
    "fit-scurves": "fit-scurves scan.npy out --values 100 2",
    "calibrate": "calibrate frames.npy out --pedestal map.npy --gain map.npy --sum 2",
    "clusters": "clusters frames.npy out --pedestal 48 --noise map.npy",
    "keypoints": "keypoints frames.npy out",
    "align": "align frames.npy out",
    "warp": "warp frames.npy out --transforms shifts.csv",
    "label": "label frames.npy out",
    "paint": "paint lines out --keys A1.png",
    "score-poses": "score-poses depth.npy out --rig rig.npz --pixel-size 2 --poses poses.npy",
    "track-pose": "track-pose mouse.npy out --rig rig.npz --pixel-size 2 --generations 2",
    "drainage": "drainage dem.npy out --channel-area 20",
    "streamlines": "streamlines dem.npy out",
    "hillslopes": "hillslopes dem.npy out --threshold 10",
}


def write_inputs():
    np.save("frames.npy", FRAMES)
    np.savez("frames.npz", FRAMES)
    FRAMES.tofile("frames.bin")
    write_zarr("frames.zarr", FRAMES, (2, 32, 40))
    tifffile.imwrite("frames.tif", FRAMES)
    with h5py.File("frames.h5", "w") as file:
        file["frames"] = FRAMES
    Path("raw").mkdir()
    write_raw_set(Path("raw"), FRAMES.reshape(-1)[:8192].reshape(2, 4, 1024))
    np.save("map.npy", np.full((32, 40), 2.0))
    gpuflow.pixel_histogram("frames.npy", "counts", n_bins=20, xmin=0, xmax=100, quiet=True)
    curve = np.uint16([0] * 8 + [2, 23, 159, 500, 841, 977, 998] + [1000] * 8)
    np.save("scan.npy", np.tile(curve[:, None, None], (1, 4, 5)))
    Path("shifts.csv").write_text("1,0,2,0,1,3,0,0,1\n" * 8)

    drawing = np.full((32, 40, 3), 255, "uint8")
    drawing[[8, 24], 8:32] = drawing[8:25, [8, 31]] = 0
    Path("lines").mkdir()
    for number in (1, 2):
        Image.fromarray(drawing).save(f"lines/A{number}.png")
    drawing[9:24, 9:31] = (200, 0, 0)
    Image.fromarray(drawing).save("A1.png")

    depth = np.full((4, 32, 40), 600, "uint16")
    depth[:, 12:20, 10:30] = 580
    np.save("depth.npy", depth)
    frame, row, col = np.indices(depth.shape)
    ridge = np.minimum(24 - 2 * abs(col - 20), 24 - 4 * abs(row - 7 - 6 * frame)).clip(0)
    np.save("mouse.npy", np.uint16(600 - ridge))
    np.savez(
        "rig.npz",
        vertices=[(-20, -8, 0), (20, -8, 0), (20, 8, 0), (-20, 8, 0), (0, 0, 20)],
        faces=[(0, 1, 4), (1, 2, 4), (2, 3, 4), (3, 0, 4)],
        parents=[-1],
        rest_local=[np.eye(4)],
        inverse_bind=[np.eye(4)],
        joint_index=[[0]] * 5,
        joint_weight=[[1.0]] * 5,
    )
    np.save("poses.npy", np.float32([[0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 0]]))
    row, col = np.mgrid[:24, :32]
    np.save("dem.npy", np.float32(abs(row - 12) + col))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("released")):
        write_inputs()
    return folder


def stored_by(command, folder, out):
    """What a rerun of the command is compared with, and the stages that its work is filed under."""
    keys, begin = [], Stage.begin
    arguments = [str(out) if word == "out" else word for word in command.split()]
    with chdir(folder), patch.object(Stage, "begin", lambda s: (keys.append(s.key), begin(s))):
        main([*arguments, "--workers", "0", "--device", "cpu", "--quiet"])
    attributes = gpuflow.open_result(out).attrs
    stored = {
        name: attributes[name] for name in ("workflow", "parameters", "input", "other_inputs")
    }
    stored = json.loads(json.dumps(stored).replace(f"{folder}/", ""))
    # These hash the files' paths and times.
    for source in (stored["input"], *stored["other_inputs"].values()):
        source |= dict.fromkeys(
            source.keys() & {"stamp", "datasets_sha256", "drawings_sha256"}, "varies"
        )
    return stored | {"stages": keys}


def test_every_workflow_has_an_entry():
    workflows = {workflow for family in families() for workflow in family.workflows}
    assert {entry["workflow"] for entry in RELEASED.values()} == workflows


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_stores_what_it_did_when_it_was_released(name, inputs, tmp_path):
    assert stored_by(COMMANDS[name], inputs, tmp_path / "out") == RELEASED[name]


class Later(SumJob):
    """As a later release has it, with an option in its parameters or its input's fingerprint."""

    def __init__(self, source, place, option="as before"):
        super().__init__(source)
        new = {} if option == "as before" else {"option": option}
        if place == "parameters":
            self.parameters = lambda: new
        else:
            fingerprint = self.source.fingerprint()
            self.source.fingerprint = lambda: fingerprint | new


@pytest.mark.parametrize("place", ["parameters", "input"])
def test_a_missing_key_is_the_old_behaviour_and_equals_no_value(place, tmp_path):
    source, out = write_zarr(tmp_path / "in", FRAMES, (1, 32, 40)), tmp_path / "out"

    def assert_other_values_are_refused():
        before = files_under(out)
        for value in (None, False, 0, "", "unset", 3):
            with pytest.raises(gpuflow.ResultConflictError, match=f"option unset, not {value}"):
                run(Later(source, place, value), out)
        assert files_under(out) == before

    with pytest.raises(OSError, match="hiccupped"):
        run(SumJob(source, fail_at=(0, 6)), out)
    assert_other_values_are_refused()
    result = run(Later(source, place), out)
    assert result.units_reused == 6
    assert_total(result, FRAMES)

    assert_other_values_are_refused()
    assert run(Later(source, place), out).finished == result.finished

    run(Later(source, place, None), out, overwrite=True)
    with pytest.raises(gpuflow.ResultConflictError, match="option None, not unset"):
        run(Later(source, place), out)
