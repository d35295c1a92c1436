"""The Slurm scripts and the dask-jobqueue recipe, under a real Slurm with emulated GPUs."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from tests.deploy.programs import DEPLOY, write_program
from tests.deploy.slurm_cluster import running_slurm
from tests.gpuflow.helpers import assert_histogram, random_frames, wait_for

FRAMES = random_frames((32, 5, 9))
BINS = {"n_bins": 8, "xmin": 2, "xmax": 18}
OUT = "out $(touch ran) é.zarr"
SINGLE, MULTI = DEPLOY / "slurm/single-node.sbatch", DEPLOY / "slurm/multi-node.sbatch"
SMALL = ("--cpus-per-task=2", "--mem=6000M", "--output=log")
NOTEBOOK = """
import json, os
from distributed import Client
from gpu_cluster import gpu_cluster
import gpuflow

with gpu_cluster(partition="gpu", cpus=1, memory="3GiB") as cluster, Client(cluster) as client:
    cluster.scale(jobs=2)
    client.wait_for_workers(2, timeout=180)
    gpuflow.pixel_histogram("in.npy", "out.zarr", n_bins=8, xmin=2, xmax=18, device="gpu")
    print(json.dumps(client.run(lambda: __import__("os").environ["CUDA_VISIBLE_DEVICES"])))
    assert os.listdir(".cache/gpuflow")
assert not os.listdir(".cache/gpuflow"), "the key outlives the cluster"
"""


@pytest.fixture(scope="module")
def cluster():
    with running_slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUFLOW_SCRATCH", str(tmp_path / "scratch"))
    Path("scratch").mkdir()
    np.save("in.npy", FRAMES)
    yield cluster
    cluster.run("scancel", "--me")
    wait_for(cluster.is_idle)


def histogram(source="in.npy"):
    return "histogram", source, OUT, "--bins", 8, "--range", 2, 18


def assert_ended(slurm, job, status=0):
    assert slurm.finished(job)["ExitCode"] == f"{status}:0", Path("log").read_text()
    assert not [*Path("scratch").iterdir(), *Path().glob(".gpuflow-*"), *Path().glob("ran")]


def assert_counted_on_two_gpus(out):
    result = gpuflow.open_result(out)
    assert result.devices == ["Emulated GPU"] * 2
    assert_histogram(result, FRAMES, **BINS)
    return result


@pytest.mark.emulator
def test_one_node(slurm):
    job = slurm.submit(*SMALL, "--gres=gpu:2", SINGLE, *histogram(), "--workers", 2)
    assert_ended(slurm, job)
    assert_counted_on_two_gpus(OUT)


@pytest.mark.emulator
def test_two_nodes_resume_after_pre_emption(slurm, tmp_path):
    Path("in.npy.slow").touch()
    job = slurm.submit(
        *(*SMALL, "--nodes=2", "--gres=gpu:1", MULTI, *histogram(f"slow://{tmp_path}/in.npy")),
        *("--overwrite", "--checkpoint-every", 3600),
        PYTHONPATH=f"{Path(__file__).with_name('slow_storage')}:{os.environ['PYTHONPATH']}",
    )
    slurm.wait_until(job, "RUNNING")
    wait_for(lambda: Path("in.npy.reached").exists() or slurm.is_idle(), 240)
    assert Path("in.npy.reached").exists(), Path("log").read_text()
    (shared,) = Path().glob(".gpuflow-*")
    assert json.loads((shared / "scheduler.json").read_text())["address"].startswith("tls://127.")
    assert shared.stat().st_mode & 0o077 == 0

    slurm.finished(slurm.submit(*SMALL[:2], "--partition=urgent", "--nodes=2", "--wrap=true"))
    Path("in.npy.slow").unlink()
    slurm.release(job)

    assert_ended(slurm, job)
    assert slurm.job(job)["Restarts"] == "1"
    result = assert_counted_on_two_gpus(OUT)
    assert 0 < result.units_reused < result.units
    assert "Traceback" not in Path("log").read_text().partition("Wrote ")[2]


@pytest.mark.emulator
def test_the_jobqueue_recipe(slurm, tmp_path):
    path = f"{DEPLOY / 'jobqueue'}:{os.environ['PYTHONPATH']}"
    gpus = json.loads(slurm.run(sys.executable, "-c", NOTEBOOK, PYTHONPATH=path, HOME=tmp_path))
    assert [address[:10] for address in gpus] == ["tls://127."] * 2
    assert set(gpus.values()) <= {"0", "1"}
    assert_counted_on_two_gpus("out.zarr")
    wait_for(slurm.is_idle)
    assert not [*Path("scratch").iterdir()]


@pytest.mark.parametrize("memory", ["--mem=500M", "--mem-per-gpu=250M"])
def test_dask_can_see_a_jobs_memory(slurm, memory):
    """Dask takes this limit for the machine's memory, so the scripts need not pass one."""
    slurm.finished(slurm.submit(memory, "--gres=gpu:2", "-o", "log", "--wrap=srun prlimit --rss"))
    assert str(500 << 20) in Path("log").read_text()


@pytest.fixture
def stand_ins(tmp_path):
    """Programs that start at once. The job runs until it is stopped, and fails the second time."""
    write_program(
        tmp_path / "bin/gpuflow",
        """[ "$1" = credentials ] && exit
        echo "$*" >>calls
        [ -z "$SLURM_RESTART_COUNT" ] || exit 2
        exec sleep 600""",
    )
    write_program(
        tmp_path / "bin/dask",
        """[ "$1" = scheduler ] && echo $$ >scheduler && exec sleep 600
        [ ! -e broken ] && [ ! -e "broken-$SLURMD_NODENAME" ] || exit 1
        until [ -s scheduler ]; do sleep 0.1; done
        exec env --default-signal=TERM tail --pid="$(cat scheduler)" -s 0.1 -f /dev/null""",
    )
    write_program(tmp_path / "bin/python", "sleep 1; [ ! -e broken ] || exec sleep 600")
    # The SIGTERM of a requeue reaches every process of the job, at worst during its clean-up.
    write_program(tmp_path / "bin/rm", 'kill -TERM $$; exec /bin/rm "$@"')
    return {"PATH": f"{tmp_path}/bin:/usr/bin:/bin:/usr/sbin"}


@pytest.mark.parametrize(
    ("script", "warning"),
    [
        (SINGLE, ("--batch", "--signal=USR1")),
        (MULTI, ("--batch", "--signal=USR1")),
        (MULTI, ("--signal=TERM",)),  # At the start of a grace time, only the steps get it.
    ],
    ids=["one node out of time", "two nodes out of time", "grace time"],
)
def test_a_warned_job_requeues_itself_and_passes_on_its_status(slurm, stand_ins, script, warning):
    job = slurm.submit(*SMALL, "--gres=gpu:2", script, "label", "a", "--overwrite", **stand_ins)
    wait_for(Path("calls").exists)
    slurm.run("scancel", *warning, job)
    slurm.release(job)
    assert_ended(slurm, job, status=2)
    first, second = Path("calls").read_text().splitlines()
    assert "--device gpu" in first
    assert (first.endswith(" a --overwrite"), second.endswith(" a")) == (True, True)


def test_a_job_outlives_one_nodes_workers_but_stays_cancelled(slurm, stand_ins):
    Path("broken-n2").touch()
    job = slurm.submit(*SMALL, "--gres=gpu:2", MULTI, "label", **stand_ins)
    wait_for(Path("calls").exists)
    assert "n2: task 1: Exited with exit code 1" in Path("log").read_text()
    slurm.run("scancel", job)
    assert slurm.finished(job)["Restarts"] == "0"
    assert not [*Path("scratch").iterdir(), *Path().glob(".gpuflow-*")]


def test_workers_that_cannot_start_end_the_job(slurm, stand_ins):
    Path("broken").touch()
    assert_ended(slurm, slurm.submit(*SMALL, "--gres=gpu:2", MULTI, "label", **stand_ins), status=1)
    assert "did not start" in Path("log").read_text()
    assert not Path("calls").exists()
