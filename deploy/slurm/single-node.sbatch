#!/bin/bash
# Runs one gpuflow command on the GPUs of one node. With gpuflow on your PATH:
#
#   sbatch --account=ACCOUNT --partition=PARTITION --gres=gpu:4 single-node.sbatch \
#       histogram frames.zarr out.zarr --bins 1000 --range -0.5 999.5
#
# Options given to sbatch override those below. docs/deployment.md lists the other settings.
#
#SBATCH --job-name=gpuflow
#SBATCH --nodes=1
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
restarts=${SLURM_RESTART_COUNT:-0}

# The command line's own options come last, so they win.
arguments=()
if [[ -n ${SLURM_JOB_GPUS:-} ]]; then arguments+=(--device gpu); fi
for argument; do
    # A requeued job resumes.
    if [[ $argument != --overwrite || $restarts == 0 ]]; then arguments+=("$argument"); fi
done

scratch=$(mktemp -d "${GPUFLOW_SCRATCH:-${SLURM_TMPDIR:-${TMPDIR:-/tmp}}}/gpuflow.XXXXXX")
# A requeue sends SIGTERM to every process, and rm must survive it.
trap 'trap "" TERM; rm -rf "$scratch"' EXIT
export DASK_TEMPORARY_DIRECTORY=$scratch
export CUPY_CACHE_DIR=${CUPY_CACHE_DIR:-$scratch/cupy}
export NUMBA_CACHE_DIR=${NUMBA_CACHE_DIR:-$scratch/numba}

stop=''
trap 'stop=cancelled' TERM
trap 'stop=requeue' USR1

gpuflow "$command" ${arguments[@]+"${arguments[@]}"} &
client=$!
while [[ -z $stop ]] && kill -0 "$client" 2>/dev/null; do sleep 0.5 || true; done
# On SIGTERM gpuflow saves its work and exits.
kill -TERM "$client" 2>/dev/null || true
while kill -0 "$client" 2>/dev/null; do sleep 0.5 || true; done
status=0
wait "$client" || status=$?

# A job that was cancelled meanwhile must stay cancelled.
if ((status > 128 && restarts < ${GPUFLOW_MAX_RESTARTS:-10})) && [[ $stop == requeue ]] &&
    [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
    echo "Requeueing job $SLURM_JOB_ID, which will resume from its checkpoints." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
