#!/bin/bash
# Runs one gpuflow command on the GPUs of several nodes: a Dask scheduler on the first, and a
# worker for each GPU, over TLS. With gpuflow on your PATH, from a folder that all nodes share:
#
#   sbatch --account=ACCOUNT --partition=PARTITION --nodes=8 --gres=gpu:4 multi-node.sbatch \
#       histogram frames.zarr out.zarr --bins 1000 --range -0.5 999.5
#
# Options given to sbatch override those below. docs/deployment.md lists the other settings.
#
#SBATCH --job-name=gpuflow
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

command=${1:?give a gpuflow command after the name of the script}
shift
gpus=${SLURM_GPUS_ON_NODE:?ask sbatch for GPUs, as in --gres=gpu:4}
restarts=${SLURM_RESTART_COUNT:-0}
startup_seconds=${GPUFLOW_STARTUP_SECONDS:-300}

arguments=(--device gpu)
for argument; do
    # A requeued job resumes.
    if [[ $argument != --overwrite || $restarts == 0 ]]; then arguments+=("$argument"); fi
done

# Runs on each node, where `dask cuda worker` starts one worker for each GPU.
# shellcheck disable=SC2317
node() {
    scratch=$(mktemp -d "${GPUFLOW_SCRATCH:-${SLURM_TMPDIR:-${TMPDIR:-/tmp}}}/gpuflow.XXXXXX") || exit
    trap 'rm -rf "$scratch"' EXIT
    # Dask handles the first SIGTERM. A second would end the workers while they save their work.
    trap '' TERM
    export CUPY_CACHE_DIR=${CUPY_CACHE_DIR:-$scratch/cupy}
    export NUMBA_CACHE_DIR=${NUMBA_CACHE_DIR:-$scratch/numba}
    dask cuda worker --local-directory "$scratch" "$@"
}

running() { kill -0 "$1" 2>/dev/null; }

# Waits for a process while the cluster is up and no signal has come.
follow() {
    while running "$1" && [[ -z $stop ]]; do
        if ! running "$scheduler" || ! running "$workers"; then stop=requeue; fi
        sleep 0.5 || true
    done
}

# shellcheck disable=SC2317
clean_up() {
    # A requeue sends SIGTERM to every process, and rm must survive it.
    trap '' TERM
    # Any workers still there leave when the scheduler does.
    kill -TERM "$scheduler" 2>/dev/null || true
    for _ in {1..40}; do
        running "$workers" || break
        sleep 0.5 || true
    done
    kill -TERM "$workers" "$waiter" 2>/dev/null || true
    rm -rf "$shared"
}

scheduler='' workers='' waiter='' stop=''
shared=$(mktemp -d "${GPUFLOW_SHARED:-$PWD}/.gpuflow-$SLURM_JOB_ID.XXXXXX")
trap clean_up EXIT
trap 'stop=cancelled' TERM
trap 'stop=requeue' USR1

scheduler_options=(--scheduler-file "$shared/scheduler.json" --dashboard-address 127.0.0.1:0)
worker_options=("${scheduler_options[@]}" --no-dashboard --death-timeout "$startup_seconds")
worker_options+=(--worker-class gpuflow.runtime.GpuWorker)
if [[ -n ${GPUFLOW_INTERFACE:-} ]]; then
    scheduler_options+=(--interface "$GPUFLOW_INTERFACE")
    worker_options+=(--interface "$GPUFLOW_INTERFACE")
else
    scheduler_options+=(--host "$(hostname)")
fi
if [[ ${GPUFLOW_TLS:-on} != off ]]; then
    gpuflow credentials "$shared/tls" >/dev/null
    export DASK_CONFIG=$shared/tls
    scheduler_options+=(--protocol tls)
fi

export DASK_LOGGING__DISTRIBUTED=${DASK_LOGGING__DISTRIBUTED:-warning}
# Other users of a node could read the workers' own pages.
export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'
# Otherwise every decoded chunk is paged in afresh.
export DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON__MALLOC_MMAP_THRESHOLD_=33554432
export DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON__MALLOC_TRIM_THRESHOLD_=134217728
# Dask and dask-cuda would ask NVML what it refuses under MIG. GpuWorker does their part.
export DASK_DISTRIBUTED__DIAGNOSTICS__NVML=False DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC=1

dask scheduler --port 0 --preload gpuflow.runtime.cluster.gate "${scheduler_options[@]}" &
scheduler=$!
# The job carries on if the workers of one node fail.
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    --export=ALL --kill-on-bad-exit=0 --wait=0 \
    bash -c "$(declare -f node)"'; node "$@"' node "${worker_options[@]}" &
workers=$!

# The plan is cut to the workers that are there, so give them all time to arrive.
python - "$shared/scheduler.json" $((SLURM_JOB_NUM_NODES * gpus)) "$startup_seconds" <<'PYTHON' &
import sys
from distributed import Client

file, expected, seconds = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
with Client(scheduler_file=file, timeout=seconds) as client:
    try:
        client.wait_for_workers(expected, timeout=seconds)
    except TimeoutError:
        print(f"Starting with {len(client.nthreads())} of {expected} workers.", file=sys.stderr)
PYTHON
waiter=$!
follow "$waiter"
if ! running "$scheduler" || ! running "$workers"; then
    echo "The Dask cluster did not start; the reason is above." >&2
    exit 1
fi

status=143
if [[ -z $stop ]]; then
    gpuflow "$command" --scheduler-file "$shared/scheduler.json" "${arguments[@]}" &
    client=$!
    follow "$client"
    # On SIGTERM gpuflow saves its work and exits.
    kill -TERM "$client" 2>/dev/null || true
    while running "$client"; do sleep 0.5 || true; done
    status=0
    wait "$client" || status=$?
fi

if [[ -z $stop ]]; then
    # Workers that lose their scheduler log a traceback, so ask them to leave first.
    timeout 30 python - "$shared/scheduler.json" <<'PYTHON' || true
import sys, time
from distributed import Client

with Client(scheduler_file=sys.argv[1]) as client:
    client.run(lambda dask_worker: dask_worker.loop.add_callback(dask_worker.close), nanny=True)
    while client.nthreads():
        time.sleep(0.1)
PYTHON
fi

# Time is nearly up, or pre-emption has ended the workers. A cancelled job must stay cancelled.
if ((status > 128 && restarts < ${GPUFLOW_MAX_RESTARTS:-10})) && [[ $stop == requeue ]] &&
    [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
    echo "Requeueing job $SLURM_JOB_ID, which will resume from its checkpoints." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
