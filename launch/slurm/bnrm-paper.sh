#!/usr/bin/env bash
# Queues the BNRM paper's experiment: BNRM on top of Skywork's reward model, and then PPO of a LoRA policy.
set -euo pipefail

export MODEL=${MODEL:-Skywork/Skywork-Reward-Llama-3.1-8B} POLICY=${POLICY:-meta-llama/Llama-3.1-8B-Instruct}
export DATA=${DATA:-Skywork/Skywork-Reward-Preference-80K-v0.2}
export PROMPTS=${PROMPTS:?set PROMPTS to a file of prompts}
export GOLD=${GOLD:-} # The paper has none. Any reward model will do.
RUNS=${RUNS:-runs/bnrm-paper}
read -ra cluster <<<"${SBATCH_FLAGS:-}" # Such as: --partition gpu --account lab
read -ra train <<<"--data.max_len 4096 --train.batch_size 128 --adam.lr 2e-6 ${TRAIN_FLAGS:-}"
read -ra ppo <<<"--preset bnrm-paper --algo.kl.init_coef 0.01 --ds.lora.rank 32 --ds.lora.alpha 64 \
  --actor.adam.lr 1e-5 ${PPO_FLAGS:-}"

export LAUNCH=${LAUNCH:-$(realpath "$(dirname "$0")/..")}
queue=(sbatch --parsable --kill-on-invalid-dep=yes "${cluster[@]}")
proxy=$(OUT=$RUNS/proxy METHOD=bnrm "${queue[@]}" "$LAUNCH/slurm/train_rm.sbatch" "${train[@]}")
OUT=$RUNS/ppo REWARD=$RUNS/proxy \
  "${queue[@]}" --dependency="afterok:${proxy%;*}" "$LAUNCH/slurm/ppo.sbatch" "${ppo[@]}"
