#!/usr/bin/env bash
# Checks a new cluster with a small model, before you start a real run on it. See ../smoke.py.
#   sbatch launch/slurm/smoke.sbatch
#SBATCH --job-name=purm-smoke
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=00:15:00
#SBATCH --output=%x-%j.log
set -euo pipefail

export LAUNCH=${LAUNCH:-$SLURM_SUBMIT_DIR/launch} # Slurm runs a copy of this file, so it must be told where the rest is.
export OUT=${OUT:-runs/smoke-$SLURM_JOB_ID}
# shellcheck source=launch/slurm/common.sh
source "$LAUNCH/slurm/common.sh"

start_ray
"${on_head[@]}" python "$LAUNCH/smoke.py" --ray.wait 120 "$@"
