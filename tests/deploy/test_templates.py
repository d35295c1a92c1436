"""What cannot be run here for real: PBS, Kubernetes and the containers."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import dask.config
import jsonschema
import pytest
import yaml
from distributed import Client, LocalCluster, Security

from gpuflow.cli import _parser
from gpuflow.runtime import turn_off_a_failing_monitor
from gpuflow.runtime.cluster.survey import survey
from tests.deploy.programs import DEPLOY, write_program
from tests.gpuflow.helpers import wait_for

CONFIG_MAP, DASK_JOB = yaml.safe_load_all((DEPLOY / "kubernetes/daskjob.yaml").read_text())
CLUSTER = DASK_JOB["spec"]["cluster"]["spec"]
PODS = {"job": DASK_JOB["spec"]["job"], **CLUSTER}


def test_shell_scripts_pass_shellcheck():
    if not shutil.which("shellcheck"):
        pytest.skip("shellcheck is not installed")
    files = [path for path in DEPLOY.rglob("*") if path.is_file()]
    scripts = [path for path in files if re.match(rb"#!.*sh\n", path.read_bytes())]
    assert len(scripts) >= 5
    checked = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def closed(schema):
    """Kubernetes drops the fields that it does not know, so here they are errors."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: closed(value) for key, value in schema.items()}
    if schema.get("type") == "object" and "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


def test_the_manifest_fits_the_operators_schema():
    found = list(Path(sys.prefix, "share/dask-kubernetes").glob("**/crds/daskjob.yaml"))
    if not found:
        pytest.skip("the Dask operator's schemas are not installed; see docs/deployment.md")
    definition = yaml.load(found[0].read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    (version,) = definition["spec"]["versions"]
    assert DASK_JOB["apiVersion"] == f"{definition['spec']['group']}/{version['name']}"
    schema = closed(version["schema"]["openAPIV3Schema"]["properties"]["spec"])
    validator = jsonschema.Draft4Validator(schema)
    validator.validate(DASK_JOB["spec"])
    misspelled = yaml.safe_load(yaml.dump(DASK_JOB["spec"]).replace("volumeMounts", "volumeMount"))
    assert not validator.is_valid(misspelled)


def test_the_pods_find_each_other_over_tls():
    name = DASK_JOB["metadata"]["name"]
    assert CLUSTER["scheduler"]["service"]["selector"]["dask.org/cluster-name"] == name
    for pod in PODS.values():
        (container,) = pod["spec"]["containers"]
        variables = {entry["name"]: entry["value"] for entry in container["env"]}
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        assert variables["DASK_SCHEDULER_ADDRESS"] == f"tls://{name}-scheduler:8786"
        assert variables["DASK_CONFIG"] == mounts["config"]
        assert set(mounts) == {volume["name"] for volume in pod["spec"]["volumes"]}
    settings = yaml.safe_load(CONFIG_MAP["data"]["dask.yaml"])
    with dask.config.set(dask.config.merge(dask.config.config, settings)):
        security = Security()
    assert security.require_encryption
    assert security.tls_worker_key == security.tls_client_key == f"{mounts['config']}/key.pem"


def test_the_pods_commands_parse():
    from distributed.cli.dask_scheduler import main as scheduler

    arguments = {role: pod["spec"]["containers"][0]["args"] for role, pod in PODS.items()}
    assert _parser().parse_args(arguments["job"]).device == "gpu"
    assert not scheduler.make_context("", list(arguments["scheduler"])).params["preload_argv"]
    worker = pytest.importorskip("dask_cuda.cli").worker
    assert not worker.make_context("", list(arguments["worker"])).params["preload_argv"]


@pytest.mark.emulator
def test_the_worker_pods_command_starts_on_a_slice(tmp_path, monkeypatch):
    monkeypatch.setenv("GPU_EMULATOR_SLICES", "1,0")
    (container,) = CLUSTER["worker"]["spec"]["containers"]
    settings = yaml.safe_load(CONFIG_MAP["data"]["dask.yaml"])
    del settings["distributed"]["comm"]  # The credentials are in a secret.
    (tmp_path / "dask.yaml").write_text(yaml.dump(settings))
    variables = {entry["name"]: entry["value"] for entry in container["env"]}
    # A pod has one card, and no CUDA_VISIBLE_DEVICES.
    variables |= {"DASK_CONFIG": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}
    options = [*container["args"][1:], f"--local-directory={tmp_path}", "--host=127.0.0.1"]
    turn_off_a_failing_monitor()
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        command = [sys.executable, "-m", *container["command"], cluster.scheduler_address, *options]
        with subprocess.Popen(command, env=os.environ | variables) as pod:
            try:
                wait_for(lambda: client.nthreads() or pod.poll() is not None)
                stores = client.run(lambda dask_worker: type(dask_worker.data).__name__)
                assert list(stores.values()) == ["SpillBuffer"]
                assert survey(client, "gpu", None).devices == ["Emulated GPU"]
            finally:
                pod.terminate()


@pytest.mark.parametrize(
    "name", ["slurm/multi-node.sbatch", "pbs/gpuflow.pbs", "jobqueue/gpu_cluster.py"]
)
def test_the_scripts_start_workers_as_the_pods_do(name):
    (container,) = CLUSTER["worker"]["spec"]["containers"]
    script = (DEPLOY / name).read_text()
    (switch,) = [entry for entry in container["env"] if entry["name"].startswith("DASK_CUDA")]
    assert (
        "export DASK_DISTRIBUTED__DIAGNOSTICS__NVML=False {name}={value}".format(**switch) in script
    )
    (worker_class,) = re.findall(r"--worker-class[ =]([\w.]+)", script)
    assert f"--worker-class={worker_class}" in container["args"]


def test_the_containers_copy_what_a_build_needs():
    docker = (DEPLOY / "containers/Dockerfile").read_text()
    copied = {name for line in re.findall(r"^COPY (.*) ", docker, re.M) for name in line.split()}
    allowed = (DEPLOY / "containers/Dockerfile.dockerignore").read_text()
    apptainer = (DEPLOY / "containers/gpuflow.def").read_text()
    assert copied == set(re.findall(r"^!(.*)", allowed, re.M))
    assert copied == set(re.findall(r"^ +(\S+) /src/\1$", apptainer, re.M))
    assert all((DEPLOY.parent / name).exists() for name in copied)


def test_the_pbs_script_with_stand_ins_for_every_program(tmp_path):
    write_program(tmp_path / "bin/pbsdsh", 'shift; cd /; exec env -i "$@"')
    write_program(
        tmp_path / "bin/gpuflow",
        """[ "$1" = credentials ] && exit
        until [ -s worker ]; do sleep 0.05; done
        printf '%s\\n' "$@" >call.new && mv call.new call
        [ -e rerun ] && exit 2
        exec sleep 60""",
    )
    write_program(
        tmp_path / "bin/dask",
        """[ "$1" = scheduler ] && echo $$ >"$7" && exec sleep 60
        scheduler=$(cat "$6")
        echo "$DASK_CONFIG $CUPY_CACHE_DIR" >"$FOLDER/worker"
        while kill -0 "$scheduler" 2>/dev/null; do sleep 0.05; done""",
    )
    (tmp_path / "job.args").write_bytes(b"label\r\n$(touch ran), a.zarr\r\n\r\n--overwrite")
    environment = {
        "PATH": f"{tmp_path}/bin:{os.defpath}",
        "PBS_JOBID": "7.server",
        "GPUFLOW_ARGUMENTS": "job.args",
        **dict.fromkeys(["PBS_O_WORKDIR", "GPUFLOW_SCRATCH", "FOLDER"], str(tmp_path)),
    }
    script, call = ["bash", DEPLOY / "pbs/gpuflow.pbs"], tmp_path / "call"
    with subprocess.Popen(script, env=environment) as job:
        wait_for(call.exists, 30)
        job.terminate()
    assert job.returncode == 128 + signal.SIGTERM
    assert call.read_text().endswith("--device\ngpu\n$(touch ran), a.zarr\n--overwrite\n")
    assert re.fullmatch(r"/.*/tls /.*/gpuflow\.\w+/cupy\n", (tmp_path / "worker").read_text())

    (tmp_path / "worker").rename(tmp_path / "rerun")
    assert subprocess.run(script, env=environment, timeout=60).returncode == 2
    assert call.read_text().endswith("a.zarr\n")
    assert {p.name for p in tmp_path.iterdir()} == {"bin", "job.args", "call", "worker", "rerun"}
