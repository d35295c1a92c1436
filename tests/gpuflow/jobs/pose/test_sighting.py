from dataclasses import replace

import numpy as np
import pytest

from gpuflow import open_frames
from gpuflow.errors import GpuflowWarning, InputError
from gpuflow.jobs.pose import sighting
from gpuflow.jobs.pose.results import stored_view
from gpuflow.jobs.pose.scene import Scene
from gpuflow.runtime import Workflow, run
from gpukernels.pose import PinholeCamera, make_rodent
from gpukernels.pose.sighting import sight
from tests.gpuflow.helpers import write_zarr
from tests.gpukernels.pose.scenes import filmed, pinhole, ray_traced, walk

RIG = make_rodent(rings=4, sides=4)


class Sightings(Workflow):
    name = "sightings"

    def __init__(self, source, pixel_size=None, camera=None, floor="auto"):
        self.scene = Scene(source, RIG, pixel_size, camera, floor, 1.0, None, for_tracking=True)
        self.source, self.sighting = self.scene.source, sighting.Sighting(self.scene, 6.0)

    def parameters(self):
        return self.scene.parameters()

    def outline(self, fits):
        return self.sighting.outline()

    def conduct(self, stages):
        self.sighted = self.sighting.conduct(stages).read(slice(None))


def test_chunks_and_an_interruption_change_no_bit(tmp_path, monkeypatch):
    # The animal that is followed is the less typical from the second frame on.
    heights = walk(12, turn=100)[1] + walk(12, start=180, turn=100)[1]
    heights[0] = walk(1, start=180)[1]
    heights[1:, 50:] *= 0.7
    frames = filmed(heights)
    monkeypatch.setattr(sighting, "_FRAMES_PER_PIECE", 5)
    monkeypatch.setattr(sighting, "_FRAMES_PER_CHUNK", 4)
    monkeypatch.setattr(sighting, "_WINDOWS_PER_CHUNK", 4)
    add, calls = sighting._Following.add, []

    def fail_once(self, steps, batch):
        calls.append(steps.start)
        if calls == [0, 1]:
            raise RuntimeError("the power went")
        add(self, steps, batch)

    monkeypatch.setattr(sighting._Following, "add", fail_once)
    workflow = Sightings(write_zarr(tmp_path / "frames", frames, (3, 50, 120)), 3.0)
    options = {"workers": 0, "device": "cpu", "quiet": True, "checkpoint_every": 0}
    with pytest.raises(RuntimeError, match="the power went"):
        run(workflow, tmp_path / "out", **options)
    with pytest.warns(GpuflowWarning, match="second animal.* 11 frames, first in frame 1;"):
        result = run(workflow, tmp_path / "out", **options)
    assert calls == [0, 1, 1, 2]
    expected = sight(workflow.sighting.survey().layout, frames, device="cpu")
    np.testing.assert_equal(workflow.sighted, expected)
    assert (expected.centre[1:, 1] < 0).all()
    assert result.arena[50, 60]
    assert not result.arena[0, 0]


def test_a_source_that_names_its_lens_needs_no_option(tmp_path):
    camera, centres = pinhole(8)[0], np.linspace(-150, 150, 4) + 70j
    source = open_frames(ray_traced(camera, centres))
    lens = {"name": "Toy", "fx": 200, "fy": 200, "cx": 99.5, "cy": 44.5}
    source.description = replace(source.description, facts={"camera": lens})
    workflow = Sightings(source)
    result = run(workflow, tmp_path / "out", workers=0, device="cpu", quiet=True)
    assert abs(workflow.sighted.centre @ (1, 1j) - centres).max() < 2
    summary = result.attrs["summary"]
    assert (summary["camera"], summary["camera_tilt_degrees"]) == ("Toy", 8)
    stored = stored_view(result)[0]
    np.testing.assert_allclose(stored.world_to_camera, camera.world_to_camera, atol=0.1)


def test_the_camera_and_floor_that_a_scene_takes():
    kinect = np.ones((1, 424, 512), np.uint16)
    scene = Sightings(kinect).scene
    assert (scene.assumed_camera, scene.camera.fx, scene.floor) == ("Kinect v2", 365, "estimate")
    assert Sightings(kinect, 2.0).scene.assumed_camera is None
    camera = PinholeCamera((424, 512), 300, 300, 255, 211, background=650)
    assert Sightings(kinect, camera=camera).scene.floor == 650
    with pytest.raises(InputError, match="Heights have no perspective"):
        Sightings(kinect, floor="none")
    with pytest.raises(InputError, match="pixel size or a camera"):
        Sightings(kinect[:, :100])
