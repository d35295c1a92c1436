"""Sources and results on an S3 server that runs on loopback."""

import itertools
import os
import re
import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
import s3fs
import tifffile
import xarray as xr
from aiobotocore.client import AioBaseClient
from botocore.exceptions import EndpointConnectionError
from PIL import Image
from zarr.core.sync import sync

import gpuflow
from gpuflow.io.exporters.tables import write_table
from gpuflow.io.tables import read_table
from gpuflow.runtime import run
from tests.gpuflow.helpers import assert_histogram, python, random_frames, write_zarr
from tests.gpuflow.io.raw_sets import write_raw_set
from tests.gpuflow.io.test_read_arrays import assert_holds
from tests.gpuflow.sum_job import SumJob, added, assert_total

pytestmark = pytest.mark.deploy

FRAMES = random_frames((8, 6, 10)) + 1
BINS = {"n_bins": 5, "xmin": 0, "xmax": 20}
SERVER = """
import sys
from moto.server import ThreadedMotoServer

server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""
BUCKET_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def s3():
    """The server's file system. Clients see only its endpoint and made-up credentials."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as server:
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{int(server.stdout.readline())}")
            patch.setattr("fsspec.config.conf", {})
            s3fs.S3FileSystem.clear_instance_cache()
            yield s3fs.S3FileSystem(use_listings_cache=False)
            for system in s3fs.S3FileSystem._cache.values():
                if system.asynchronous and system._s3:  # Zarr's; they complain if dropped open.
                    sync(system._s3.close())
            s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def bucket(s3):
    name = f"s3://bucket-{next(BUCKET_NUMBERS)}"
    s3.mkdir(name)
    return name


@pytest.fixture
def store(s3, bucket, tmp_path):
    """Four steps."""
    s3.put(f"{write_zarr(tmp_path / 'in', FRAMES, (2, 6, 10))}/", f"{bucket}/in", recursive=True)
    return f"{bucket}/in"


def objects(s3, prefix):
    return {key: info["ETag"] for key, info in s3.find(prefix, detail=True).items()}


def test_every_format(s3, bucket, tmp_path):
    np.save(tmp_path / "é 1.npy", FRAMES)
    np.savez_compressed(tmp_path / "a.npz", FRAMES)
    tifffile.imwrite(tmp_path / "a.TIF", FRAMES, compression="zlib")
    write_raw_set(tmp_path, FRAMES, ports=(2, 1), per_file=5)
    (tmp_path / "scans").mkdir()
    (tmp_path / "scans/._f1.png").touch()
    for number, frame in enumerate(FRAMES, 5):
        Image.fromarray(frame).save(tmp_path / f"scans/f{number}.png")
    with h5py.File(tmp_path / "scans/data.h5", "w") as file:
        file.create_dataset("data", data=FRAMES, chunks=(1, 6, 10), **hdf5plugin.Bitshuffle())
    with h5py.File(tmp_path / "a.nxs", "w") as file:
        file["entry/data/data"] = h5py.ExternalLink("scans/data.h5", "data")
    s3.put(f"{tmp_path}/", f"{bucket}/", recursive=True)
    assert_holds(gpuflow.open_frames(f"{bucket}/run_master_0.json"), FRAMES)
    for name in ("é 1.npy", "a.npz", "a.TIF", "a.nxs", "scans", "scans/f*.png"):
        np.testing.assert_array_equal(gpuflow.open_frames(f"{bucket}/{name}").fetch(()), FRAMES)


def test_tables(bucket):
    frame = pd.DataFrame({"x": [0.1, 1 / 3]})
    write_table(f"{bucket}/a.csv", frame)
    pd.testing.assert_frame_equal(read_table(f"{bucket}/a.csv"), frame, check_exact=True)


def test_ingest_count_and_inspect(store, bucket, command, threaded_cluster):
    ingest = python("-m", "gpuflow", "ingest", store, f"{bucket}/frames.zarr", "--quiet")
    assert (ingest.returncode, ingest.stderr) == (0, "")
    out = f"{bucket}/résultats 1/out.zarr"
    with threaded_cluster(2) as client:
        gpuflow.pixel_histogram(f"{bucket}/frames.zarr", out, client=client, **BINS)
    assert_histogram(xr.open_zarr(out, consolidated=False), FRAMES, **BINS)
    status, report, _ = command("info", out)
    assert (status, "counts" in report) == (0, True)


def test_resume_reuse_and_a_changed_input(s3, store, bucket, tmp_path):
    out = f"{bucket}/out"
    with pytest.raises(OSError, match="hiccupped"):
        run(SumJob(store, fail_at=(0, 3)), out, workers=0)
    result = run(SumJob(store, log=tmp_path / "log"), out, workers=0)
    assert ([step for step, _ in added(tmp_path / "log")], result.units_reused) == ([3], 3)
    assert_total(result, FRAMES)

    before = objects(s3, bucket)
    run(SumJob(store), out, workers=0)
    assert objects(s3, bucket) == before
    s3.copy(f"{store}/c/0/0/0", f"{store}/c/1/0/0")
    with pytest.raises(gpuflow.ResultConflictError, match="--overwrite"):
        run(SumJob(store), out, workers=0)


def test_overwrite_replaces_only_our_result(s3, store, bucket):
    out = f"{bucket}/out"
    s3.pipe(f"{out}-notes/a.txt", b"kept")
    others = objects(s3, bucket)
    run(SumJob(store), out, workers=0)
    result = gpuflow.ingest(store, out, chunks=4, overwrite=True, workers=0)
    np.testing.assert_array_equal(result.frames, FRAMES)
    assert not s3.exists(f"{out}/total")
    for target in (store, bucket, f"{out}-notes"):
        with pytest.raises(gpuflow.GpuflowError, match="choose another output"):
            run(SumJob(store), target, overwrite=True, workers=0)
    after = objects(s3, bucket)
    assert {key: tag for key, tag in after.items() if "/out/" not in key} == others


def test_mistakes_get_one_sentence(s3, store, bucket, command):
    for source, out, message in [
        (f"{store}n", f"{bucket}/out", f"did you mean {store}?"),
        ("s3://no-such-bucket/in", f"{bucket}/out", "no-such-bucket"),
        (store, "s3://no-such-bucket/out", "no-such-bucket"),
    ]:
        status, _, errors = command("ingest", source, out, "--workers", 0, "--quiet")
        assert (status, errors.count("\n")) == (2, 1), errors
        assert message in errors
    assert not s3.exists("no-such-bucket")


@pytest.fixture
def fail(monkeypatch):
    """From then on, the requests whose method and key match a pattern get no connection."""
    call = AioBaseClient._make_api_call
    patterns = []

    async def call_or_fail(self, method, options):
        if any(re.match(each, f"{method} {options.get('Key')}") for each in patterns):
            raise EndpointConnectionError(endpoint_url="the store")
        return await call(self, method, options)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", call_or_fail)
    return patterns.append


@pytest.mark.parametrize(
    "request_", ["", "List", "GetObject in/c/1", "PutObject out/frames/c/", "PutObject out/zarr"]
)
def test_a_failed_request_of_a_job_is_one_sentence(store, bucket, command, fail, request_):
    fail(request_)
    status, _, errors = command("ingest", store, f"{bucket}/out", "--workers", 0, "--quiet")
    assert status == 2
    assert re.fullmatch(
        rf"gpuflow: error: Cannot \w+ {bucket}/[^;\n]*connect[^;\n]*;[^;\n]*\n", errors
    )


def test_a_failed_request_from_a_worker_or_for_a_result(store, bucket, fail, threaded_cluster):
    result = gpuflow.ingest(store, f"{bucket}/out", workers=0)
    fail("GetObject out/frames/c/")
    fail("PutObject other/frames/c/")
    with pytest.raises(gpuflow.StorageError, match=f"Cannot read {bucket}/out"):
        gpuflow.plot(f"{bucket}/out")
    with threaded_cluster(1) as client:
        with pytest.raises(gpuflow.StorageError, match=f"Cannot read {bucket}/out"):
            result.frames.compute()
        with pytest.raises(gpuflow.StorageError, match=f"Cannot write {bucket}/other"):
            gpuflow.ingest(store, f"{bucket}/other", client=client)
    fail(r"\w+ a.csv")
    with pytest.raises(gpuflow.GpuflowError, match=f"Cannot write {bucket}/a.csv"):
        write_table(f"{bucket}/a.csv", pd.DataFrame({"x": [1]}))


def test_a_name_that_looks_like_a_pattern_deletes_no_other_result(s3, bucket):
    gpuflow.pixel_histogram(FRAMES, f"{bucket}/run1", **BINS, quiet=True)
    before = objects(s3, f"{bucket}/run1")
    for frames in (FRAMES[:3], FRAMES[3:]):
        result = gpuflow.pixel_histogram(frames, f"{bucket}/run[1]", **BINS, overwrite=True)
    assert objects(s3, f"{bucket}/run1") == before
    assert result.counts.sum() + result.overflow.sum() == FRAMES[3:].size
    assert not s3.find(f"{bucket}/run[1]/_progress")
