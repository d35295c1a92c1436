"""Each demo checks its own result against what it knows of its data."""

import pytest
from matplotlib.image import imread


@pytest.mark.parametrize(
    "family", ["scurves", "photons", "pose", "drainage", "streamlines", "align", "sift", "paint"]
)
def test_a_demo_passes_its_checks_and_leaves_a_picture(command, tmp_path, family):
    status, output, errors = command("demo", family, "-o", tmp_path, "--workers", 0)
    assert status == 0, errors
    assert imread(output.partition("Picture: ")[2].splitlines()[0]).std() > 0
