"""Claims on an output where there are no locks."""

import errno
import fcntl
import os
import threading

import pytest
from fsspec.implementations.memory import MemoryFileSystem

import gpuflow
from gpuflow.runtime.resume import claim


@pytest.fixture(autouse=True)
def quick_renewals(monkeypatch):
    monkeypatch.setattr(claim, "_SECONDS_BETWEEN_RENEWALS", 0.05)


def break_flock(patch, code):
    def flock(descriptor, operation):
        raise OSError(code, os.strerror(code))

    patch.setattr(fcntl, "flock", flock)


def assert_in_use(out):
    with pytest.raises(gpuflow.ResultConflictError, match="Another run"), claim.claimed(out, print):
        pass


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_without_flock_a_live_run_holds_its_output_and_a_dead_one_does_not(
    tmp_path, monkeypatch, code
):
    out = tmp_path / "new" / "out.zarr"
    break_flock(monkeypatch, code)
    with claim.claimed(out, print):
        assert_in_use(out)
        left = {file: file.read_bytes() for file in out.parent.iterdir()}
    assert not list(out.parent.iterdir())
    for file, content in left.items():
        file.write_bytes(content)
    with claim.claimed(out, print):
        monkeypatch.undo()
        monkeypatch.setattr(claim, "_SECONDS_BETWEEN_RENEWALS", 0.05)
        assert_in_use(out)  # also for a host that has locks
    assert not list(out.parent.iterdir())


def test_a_lease_is_renewed_after_an_outage(tmp_path, monkeypatch):
    out, losses, renewed = f"memory://{tmp_path.name}/out", [], threading.Event()
    failures, write = [RuntimeError("the connection was closed")] * 3, MemoryFileSystem.pipe_file

    def pipe_file(self, *arguments):
        if failures:
            raise failures.pop()
        write(self, *arguments)
        renewed.set()

    with claim.claimed(out, losses.append):
        monkeypatch.setattr(MemoryFileSystem, "pipe_file", pipe_file)
        assert renewed.wait(30)
        assert_in_use(out)
    assert not losses
