"""Whatever has happened to an output, a run gives what a fresh one would, or asks to overwrite."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import zarr
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import gpuflow
from gpuflow.jobs.frames import mapping
from tests.gpuflow.helpers import flip_a_bit, random_frames

N_FRAMES, BLOCK = 12, 2


class InterruptedRunError(Exception):
    pass


def corrected(folder, power):
    def function(block):
        if (folder / f"fail at {block[0, 0, 0]}").exists():
            raise InterruptedRunError
        return block.astype("i8") ** power * np.load(folder / "gain.npy")

    return function


class History(RuleBasedStateMachine):
    """The model: `state` decides the answer, and `stored` is the state of the finished result."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.out, self.source = self.folder / "out", self.folder / "frames.npy"
        self.state = {"job": "map", "power": 1}
        self.stored, self.is_clean, self.has_mask, self.opened = None, True, False, []
        self.small_chunk, mapping._SMALL_CHUNK_BYTES = mapping._SMALL_CHUNK_BYTES, 400
        self.swap_the_input(0, keeps_time=False)
        self.edit_a_file(1)

    def teardown(self):
        mapping._SMALL_CHUNK_BYTES = self.small_chunk
        shutil.rmtree(self.folder)

    def expected(self):
        values = self.frames.astype("i8") ** self.state["power"] * self.state["gain"]
        return values if self.state["job"] == "map" else values.sum(axis=0)

    def call(self, overwrite):
        function = corrected(self.folder, self.state["power"])
        options = {"block_frames": BLOCK, "checkpoint_every": 0, "overwrite": overwrite}
        options |= {"device": "cpu", "quiet": True}
        if self.state["job"] == "map":
            return gpuflow.map_frames(self.source, self.out, function, **options)
        return gpuflow.reduce_frames(self.source, self.out, lambda f: function(f).sum(0), **options)

    @rule(seed=st.integers(0, 1), keeps_time=st.booleans())
    def swap_the_input(self, seed, keeps_time):
        self.frames = random_frames((N_FRAMES, 3, 4), seed=seed) + 1
        self.frames[:, 0, 0] = np.arange(N_FRAMES)
        np.save(self.source, self.frames)
        time = self.state.get("time", 0) + (not keeps_time)
        os.utime(self.source, (time, time))
        self.state |= {"seed": seed, "time": time}

    @rule(gain=st.integers(1, 2))
    def edit_a_file(self, gain):
        np.save(self.folder / "gain.npy", gain)
        self.state["gain"] = gain

    @rule(edit=st.sampled_from([{"power": 1}, {"power": 2}, {"job": "map"}, {"job": "reduce"}]))
    def edit_the_cell(self, edit):
        self.state |= edit

    @rule(overwrite=st.booleans(), block=st.none() | st.integers(0, N_FRAMES // BLOCK - 1))
    def run(self, overwrite, block):
        flag = self.folder / f"fail at {block and block * BLOCK}"
        flag.touch()
        try:
            result = self.call(overwrite)
        except InterruptedRunError:
            self.is_clean = False
        except gpuflow.ResultConflictError as error:
            refusal = str(error)
            assert "--overwrite" in refusal
            assert not overwrite
            assert not (self.is_clean and self.stored in (None, self.state))
        else:
            np.testing.assert_array_equal(result.result, self.expected())
            self.stored = dict(self.state)
            self.is_clean = not any(self.folder.glob("out.replacement*"))
            self.opened = [*self.opened[-2:], (result.result, self.expected())]
        flag.unlink()

    @rule(block=st.integers(1, N_FRAMES // BLOCK - 1))
    def start_afresh_and_be_interrupted(self, block):
        self.run(overwrite=True, block=block)

    @rule()
    def run_again(self):
        self.run(overwrite=False, block=None)

    @rule(which=st.integers(0, 20), harm=st.sampled_from([flip_a_bit, Path.unlink]))
    def harm_what_is_stored(self, which, harm):
        files = [*self.folder.glob("out*/result/c/**/*"), *self.folder.glob("out*/**/*.npz")]
        if files := sorted(file for file in files if file.is_file()):
            harm(files[which % len(files)])

    @precondition(lambda self: self.stored and not self.has_mask)
    @rule()
    def add_an_array(self):
        zarr.create_array(self.out / "mask", data=np.arange(3), dimension_names=["row"])
        self.has_mask = True

    @invariant()
    def what_was_opened_keeps_its_values_or_raises(self):
        for array, expected in self.opened:
            with suppress(gpuflow.GpuflowError, ValueError):  # Zarr's, for a checksum.
                np.testing.assert_array_equal(array.compute(scheduler="sync"), expected)

    @invariant()
    def the_users_array_is_there(self):
        if self.has_mask:
            assert zarr.open_array(self.out / "mask")[:].tolist() == [0, 1, 2]


TestHistory = History.TestCase
TestHistory.settings = settings(
    max_examples=int(os.environ.get("GPUFLOW_HISTORIES", 25)), stateful_step_count=30
)
