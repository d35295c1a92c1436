"""Bad input that shows only after a run has begun."""

import numpy as np
import pytest

import gpuflow
from gpuflow.runtime import run, runner
from tests.gpuflow.helpers import random_frames
from tests.gpuflow.sum_job import SumJob, assert_total

FRAMES = random_frames((8, 3, 4))


class Picky(SumJob):
    def __init__(self, option, error=None):
        super().__init__(FRAMES)
        self.option, self.error = option, error

    def parameters(self):
        return {"option": self.option}

    def conduct(self, stages):
        stages.compute(self)
        if self.error:
            raise self.error


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


def fail(job, out):
    with pytest.raises(type(job.error)):
        run(job, out)


def test_a_corrected_function_needs_no_overwrite(out):
    with pytest.raises(gpuflow.InputError, match="entry for each frame"):
        gpuflow.map_frames(FRAMES, out, lambda block: block.sum(), device="cpu")
    result = gpuflow.map_frames(FRAMES, out, lambda block: block.sum(axis=1), device="cpu")
    np.testing.assert_array_equal(result.result, FRAMES.sum(axis=1))


@pytest.mark.parametrize(("option", "reused"), [("same", 8), ("other", 0)])
def test_work_is_reused_by_the_same_command_alone(out, option, reused):
    fail(Picky("same", gpuflow.InputError()), out)
    result = run(Picky(option), out)
    assert_total(result, FRAMES)
    assert (result.parameters, result.units_reused) == ({"option": option}, reused)


@pytest.mark.parametrize(
    ("errors", "seconds"),
    [([OSError()], 60), ([gpuflow.InputError()], 0), ([gpuflow.InputError()] * 2, 60)],
    ids=["another fault", "a long run", "a run that was resumed"],
)
def test_other_unfinished_work_is_still_protected(out, monkeypatch, errors, seconds):
    monkeypatch.setattr(runner, "_SECONDS_NOT_WORTH_KEEPING", seconds)
    for error in errors:
        fail(Picky("same", error), out)
    with pytest.raises(gpuflow.ResultConflictError, match="option same, not other"):
        run(Picky("other"), out)


@pytest.mark.parametrize("error", [AttributeError, OSError, KeyboardInterrupt])
@pytest.mark.parametrize("good_calls", [0, 1])
def test_a_run_that_saved_nothing_needs_no_overwrite(out, error, good_calls):
    def faulty(block):
        calls = out.with_name("calls")
        with calls.open("a") as log:
            if log.tell() >= good_calls:
                raise error
            log.write(".")
        return block

    with pytest.raises(error):
        gpuflow.map_frames(FRAMES, out, faulty, device="cpu")
    assert_total(run(SumJob(FRAMES), out), FRAMES)
