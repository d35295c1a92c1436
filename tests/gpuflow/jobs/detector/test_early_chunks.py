"""Clusters that go straight into their final chunks equal those that are saved as pieces."""

import pytest

import gpuflow
from gpuflow.io.result import open_unchunked
from gpuflow.jobs.detector import clusters
from gpuflow.runtime.api import early_chunks, row_saver
from gpuflow.simulate import SmallPixelDetector
from tests.gpuflow.helpers import flip_a_bit, write_zarr

DETECTOR = SmallPixelDetector(14, 18)
FRAMES = DETECTOR.expose(24, rate=0.02).frames
FRAMES[[5, 6, 23]] = DETECTOR.pedestal.round()
OPTIONS = {"pedestal": DETECTOR.pedestal, "noise": DETECTOR.noise, "device": "cpu", "quiet": True}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """Too few for a whole chunk."""
    return gpuflow.find_clusters(FRAMES, tmp_path_factory.mktemp("plain"), **OPTIONS).compute()


@pytest.fixture
def find(tmp_path, monkeypatch, expected):
    """Runs with a frame to a step and so many clusters to a chunk, and checks the result."""
    source = write_zarr(tmp_path / "in.zarr", FRAMES, (1, 14, 18))

    def run(chunk=7, **options):
        monkeypatch.setitem(clusters._CLUSTERS_PER_CHUNK, 3, chunk)
        gpuflow.find_clusters(source, tmp_path / "out", **OPTIONS, **options)
        assert open_unchunked(tmp_path / "out").equals(expected)

    return run


def before_each_call(monkeypatch, owner, name, do):
    function, calls = getattr(owner, name), []

    def watched(*arguments):
        calls.append(arguments)
        do(len(calls))
        return function(*arguments)

    monkeypatch.setattr(owner, name, watched)
    return calls


@pytest.mark.parametrize("checkpoint_every", [0, 60])
@pytest.mark.parametrize("chunk", [3, 7, "all"])
def test_any_length_of_chunk(find, expected, monkeypatch, chunk, checkpoint_every):
    n_rows = expected.sizes["cluster"]
    chunk = n_rows if chunk == "all" else chunk
    moved = before_each_call(monkeypatch, early_chunks, "move", lambda call: None)
    find(chunk, checkpoint_every=checkpoint_every)
    assert len(moved) == n_rows // chunk or (moved and not checkpoint_every)


@pytest.mark.parametrize("checkpoint_every", [0, 60])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(early_chunks, "write"), (row_saver.RowSaver, "save"), (early_chunks, "move")],
)
def test_a_failure_is_resumed(find, monkeypatch, owner, name, checkpoint_every):
    def fail(call):
        if call == 4:
            raise OSError("No space left")

    before_each_call(monkeypatch, owner, name, fail)
    with pytest.raises(OSError, match="No space left"):
        find(checkpoint_every=checkpoint_every)
    find()


@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: path.unlink()])
def test_a_harmed_chunk_is_made_again_before_or_after_its_move(find, tmp_path, monkeypatch, harm):
    def stop(call):
        if call == 1:
            raise OSError("The power is cut")

    before_each_call(monkeypatch, early_chunks, "move", stop)
    with pytest.raises(OSError, match="power"):
        find()
    harm(next((tmp_path / "out").rglob("early-patch-2")))
    find()
    harm(tmp_path / "out/total/c/1")
    find()
