"""Programs and results from earlier releases keep working."""

import json
import zipfile
from pathlib import Path

import pytest

import gpuflow
from gpuflow.cli import main
from gpuflow.io.result import FORMAT_VERSION
from gpuflow.jobs import families
from tests import public_interface
from tests.stored.write import digests

HERE = Path(__file__).parent


def test_the_public_interface_is_the_recorded_one():
    """A line may gain optional parameters at its end. It may never lose anything."""
    assert public_interface.lines() == (HERE / "public_interface.txt").read_text().splitlines()


@pytest.fixture(scope="module", params=range(1, FORMAT_VERSION + 1), ids="format-{}".format)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with zipfile.ZipFile(HERE / f"stored/format-{request.param}.zip") as archive:
        archive.extractall(folder)
    return folder


@pytest.mark.parametrize("workflow", [name for family in families() for name in family.workflows])
def test_a_stored_result_opens_whole_and_can_be_used(stored, workflow, tmp_path):
    expected = json.loads((stored / "digests.json").read_text())
    if workflow not in expected:
        pytest.skip("the workflow is newer than this archive")
    result = gpuflow.open_result(stored / workflow, verify=True)
    assert digests(result).items() >= expected[workflow].items()
    assert main(["info", str(stored / workflow)]) == 0
    assert gpuflow.plot(result).axes
    assert all(file.stat().st_size for file in gpuflow.export(result, tmp_path / "files"))
