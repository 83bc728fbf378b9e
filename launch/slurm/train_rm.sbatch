#!/usr/bin/env bash
# Trains a reward model. It takes the variables and the arguments of ../deepspeed/train_rm.sh:
#   DATA=pairs.jsonl sbatch launch/slurm/train_rm.sbatch
#SBATCH --job-name=purm-rm
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.log
set -euo pipefail

export LAUNCH=${LAUNCH:-$SLURM_SUBMIT_DIR/launch} # Slurm runs a copy of this file, so it must be told where the rest is.
export OUT=${OUT:-runs/rm}
# shellcheck source=launch/slurm/common.sh
source "$LAUNCH/slurm/common.sh"

mkdir -p "$OUT"
export HOSTFILE=$OUT/hostfile LAUNCH_FLAGS="--master_addr $head_ip --master_port $port"
printf "%s slots=$GPUS\n" "${nodes[@]}" >"$HOSTFILE"
# shellcheck disable=SC2016 # Each node expands its own number.
until_time_limit "${step[@]}" "${container[@]}" \
  bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' -- "$LAUNCH/deepspeed/train_rm.sh" "$@"
