import pytest

from gpukernels.sift.simulation import drifting_frames


@pytest.fixture(scope="session")
def drift():
    frames, truth = drifting_frames(8, (96, 112))
    frames.flags.writeable = False
    return frames, truth
