"""A Slurm cluster of two nodes with two pretend GPUs each, in namespaces with only loopback."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.gpuflow.helpers import wait_for

_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
_POLL_SECONDS = 0.3
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
# When the first process of the PID namespace ends, the system ends all that Slurm has started.
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]

_CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=DEFAULT CPUs=2 RealMemory=8000 Gres=gpu:2
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6821
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6822
PartitionName=gpu Nodes=ALL Default=YES State=UP PriorityTier=1
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
"""
_START = """
set -e
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Name look-ups fail if there is no address but 127.0.0.1.
munged --foreground --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \
    --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed" &
until [ -S munge.socket ]; do kill -0 $!; sleep 0.1; done
slurmctld -D &
slurmd -D -N n1 &
slurmd -D -N n2 &
touch started
read -r _
"""


class Slurm:
    def __init__(self, holder, config):
        self._enter = ["nsenter", f"--target={holder}", "--net", "--uts"]
        self._environment = {"PATH": _PATH, "SLURM_CONF": str(config)}

    def run(self, *command, cwd=None, check=True, **variables):
        """The output of a program that is run where it can reach Slurm."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "SBATCH"))}
        finished = subprocess.run(
            [*self._enter, *map(str, command)],
            env=inherited | self._environment | {k: str(v) for k, v in variables.items()},
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert not (check and finished.returncode), finished.stdout + finished.stderr
        return finished.stdout.strip()

    def submit(self, *arguments, **options):
        return self.run("sbatch", "--parsable", *arguments, **options)

    def job(self, number):
        time.sleep(_POLL_SECONDS)
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", number)))

    def wait_until(self, number, *states):
        return wait_for(lambda: (job := self.job(number))["JobState"] in states and job, 240)

    def is_idle(self):
        time.sleep(_POLL_SECONDS)
        query = ("sinfo", "--noheader", "--partition=gpu", "--states=idle", "--format=%N")
        return self.run(*query, check=False) == "n[1-2]"

    def finished(self, number):
        return self.wait_until(number, "COMPLETED", "FAILED", "CANCELLED")

    def release(self, number):
        """Spare a requeued job its two minutes' wait."""
        self.wait_until(number, "PENDING")
        self.run("scontrol", "update", f"JobId={number}", "StartTime=now+2")


@contextmanager
def running_slurm():
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        pytest.skip(f"Slurm cannot start: {', '.join(missing)} not installed")
    if os.geteuid() or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("Slurm cannot start: it needs root and permission to create namespaces")
    # The path of a socket must be short.
    with TemporaryDirectory(prefix="slurm") as name:
        folder = Path(name)
        _configure(folder)
        with (
            (folder / "log").open("w") as log,
            subprocess.Popen(
                [*_UNSHARE, "bash", "-c", _START],
                cwd=folder,
                env={"PATH": _PATH, "SLURM_CONF": str(folder / "slurm.conf")},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            ) as holder,
        ):
            slurm = Slurm(holder.pid, folder / "slurm.conf")
            try:
                wait_for((folder / "started").exists, 30)
                wait_for(slurm.is_idle, 60)
            except AssertionError:
                pytest.skip(f"Slurm cannot start:\n{(folder / 'log').read_text()}")
            yield slurm


def _configure(folder):
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    for name in ("state", "n1", "n2"):
        (folder / name).mkdir()
    for index in range(2):
        (folder / f"gpu{index}").symlink_to(os.devnull)
