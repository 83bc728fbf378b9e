#!/usr/bin/env bash
# Starts a Ray cluster and runs PPO on it. It takes the variables and the arguments of ../ray/ppo.sh:
#   PROMPTS=prompts.jsonl sbatch launch/slurm/ppo.sbatch
#SBATCH --job-name=purm-ppo
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.log
set -euo pipefail

export LAUNCH=${LAUNCH:-$SLURM_SUBMIT_DIR/launch} # Slurm runs a copy of this file, so it must be told where the rest is.
export OUT=${OUT:-runs/ppo}
# shellcheck source=launch/slurm/common.sh
source "$LAUNCH/slurm/common.sh"

start_ray
until_time_limit "${on_head[@]}" "$LAUNCH/ray/ppo.sh" --ray.wait 300 "$@"
