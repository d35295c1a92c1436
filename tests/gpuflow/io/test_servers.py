"""Web servers and object stores that misbehave. Each is the test's own, on loopback."""

import os
import re
import threading
import tracemalloc
from contextlib import ExitStack, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import zarr

import gpuflow
from gpuflow.io.paths import filesystem, version_of
from tests.gpuflow.helpers import random_frames

FRAMES = random_frames((8, 60, 100)) + 1
HERE = {"workers": 0, "device": "cpu", "quiet": True}


class Plain(SimpleHTTPRequestHandler):
    """Python's own: Last-Modified and listings, but no ETag and no ranges."""

    def log_message(self, *arguments):
        pass

    def copyfile(self, source, target):
        with suppress(ConnectionError):
            super().copyfile(source, target)


class Ranged(Plain):
    most, shift = 1 << 30, 0

    def do_GET(self):
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        file = Path(self.translate_path(self.path))
        if not (asked and file.is_file()):
            return super().do_GET()
        content, first = file.read_bytes(), int(asked[1]) + self.shift
        part = content[first : int(asked[2]) + 1][: self.most]
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(content)}")
        self.send_header("Content-Length", len(part))
        self.end_headers()
        return self.wfile.write(part)


class Sparing(Ranged):
    most = 5000


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("gpuflow.io.http._RETRIES.get_timeout", lambda **_: 0)
    np.save("run.npy", FRAMES)
    zarr.create_array("run.zarr", data=FRAMES, chunks=(2, 60, 100), zarr_format=2)
    zarr.create_array("shards.zarr", data=FRAMES, chunks=(1, 60, 100), shards=(4, 60, 100))

    def start(handler):
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    with ExitStack() as stack:
        yield start


def assert_reads(source):
    frames = gpuflow.open_frames(source)
    np.testing.assert_array_equal(frames.fetch(()), FRAMES)
    np.testing.assert_array_equal(frames.frame(5), FRAMES[5])


@pytest.mark.parametrize("handler", [Plain, Ranged, Sparing])
def test_frames_are_the_same_whatever_the_server_does_with_ranges(serve, handler):
    url = serve(handler)
    for name in ("run.npy", "run.zarr", "shards.zarr"):
        assert_reads(f"{url}/{name}")


def test_another_range_than_was_asked_for_is_refused(serve):
    url = serve(type("Shifted", (Ranged,), {"shift": 2}))
    with pytest.raises(gpuflow.StorageError, match="another range"):
        assert_reads(f"{url}/run.npy")


def test_without_ranges_memory_is_bounded_and_a_large_file_is_refused(serve):
    system, url = filesystem(f"{serve(Plain)}/large")
    with Path("large").open("wb") as file:
        file.seek(60 << 20)
        file.write(b"tail")
    tracemalloc.start()
    try:
        assert system.cat_file(url, start=60 << 20, end=61 << 20) == b"tail"
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    os.truncate("large", 100 << 20)
    with pytest.raises(gpuflow.StorageError, match="ignores range requests"):
        system.cat_file(url, start=8, end=16)


@pytest.mark.parametrize("status", [429, 500, 503, None])
def test_each_request_may_fail_once(serve, status):
    failed = set()

    class Busy(Ranged):
        def parse_request(self):
            super().parse_request()
            request = (self.command, self.path, self.headers["Range"])
            if request in failed:
                return True
            failed.add(request)
            if status:
                self.send_error(status)
            return False

    url = serve(Busy)
    for name in ("run.npy", "run.zarr"):
        assert_reads(f"{url}/{name}")


def test_a_chunk_that_stays_unavailable_is_not_taken_for_missing(serve):
    class Down(Plain):
        def send_head(self):
            return self.send_error(503) if self.path.endswith("1.0.0") else super().send_head()

    source = f"{serve(Down)}/run.zarr"
    for attempt in (assert_reads, lambda source: version_of(*filesystem(f"{source}/1.0.0"))):
        with pytest.raises(gpuflow.StorageError, match=rf"Cannot read {source}.* \(HTTP 503"):
            attempt(source)


def test_a_later_time_is_a_change(serve):
    source = f"{serve(Ranged)}/run.npy"
    gpuflow.ingest(source, "out.zarr", **HERE)
    gpuflow.ingest(source, "out.zarr", **HERE)
    os.utime("run.npy", (1.6e9, 1.6e9))
    with pytest.raises(gpuflow.ResultConflictError, match="has changed"):
        gpuflow.ingest(source, "out.zarr", **HERE)


def test_with_no_time_either_the_job_says_so_and_compares_bytes(serve):
    class Timeless(Ranged):
        def send_header(self, name, value):
            if name != "Last-Modified":
                super().send_header(name, value)

    source = f"{serve(Timeless)}/run.npy"
    with pytest.warns(gpuflow.GpuflowWarning, match="neither an ETag nor a time"):
        gpuflow.ingest(source, "out.zarr", **HERE)
    np.save("run.npy", FRAMES + 1)
    with pytest.warns(gpuflow.GpuflowWarning), pytest.raises(gpuflow.ResultConflictError):
        gpuflow.ingest(source, "out.zarr", **HERE)


@pytest.mark.parametrize("status", [None, 403, 404])
def test_folders_are_read_if_the_server_lists_them(serve, status):
    class Listing(Ranged):
        def list_directory(self, path):
            return self.send_error(status) if status else super().list_directory(path)

    Path("scan").mkdir()
    for number, frame in enumerate(FRAMES, 7):
        np.save(f"scan/f{number}.npy", frame)
    zarr.open_group("group.zarr", mode="w", zarr_format=2).create_array("data", data=FRAMES)
    zarr.consolidate_metadata("group.zarr")
    url = serve(Listing)
    assert_reads(f"{url}/group.zarr")
    assert_reads([f"{url}/scan/f{number}.npy" for number in range(7, 7 + len(FRAMES))])
    for source in (f"{url}/scan", f"{url}/scan/*.npy"):
        if status is None:
            assert_reads(source)
        else:
            with pytest.raises(gpuflow.GpuflowError, match=r"list.* files' own URLs"):
                gpuflow.open_frames(source)
