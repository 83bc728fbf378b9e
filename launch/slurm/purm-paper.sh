#!/usr/bin/env bash
# Queues the PURM paper's experiment: a proxy and a gold on separate halves of the pairs, and then PPO.
set -euo pipefail

export MODEL=${MODEL:-meta-llama/Llama-3.1-8B-Instruct} POLICY=${POLICY:-Qwen/Qwen2.5-3B}
# Download alpaca_human_preference.json from tatsu-lab/alpaca_farm.
export DATA=${DATA:-lmsys/chatbot_arena_conversations,alpaca_human_preference.json,nvidia/HelpSteer2,PKU-Alignment/PKU-SafeRLHF}
export PROMPTS=${PROMPTS:?set PROMPTS to a file of prompts. The paper takes those of HH-RLHF}
RUNS=${RUNS:-runs/purm-paper}
read -ra cluster <<<"${SBATCH_FLAGS:-}" # Such as: --partition gpu --account lab
read -ra train <<<"--preset purm-paper ${TRAIN_FLAGS:-}"
read -ra ppo <<<"--preset purm-paper --algo.kl.init_coef 0.01 ${PPO_FLAGS:-}"

export LAUNCH=${LAUNCH:-$(realpath "$(dirname "$0")/..")}
queue=(sbatch --parsable --kill-on-invalid-dep=yes "${cluster[@]}")
proxy=$(OUT=$RUNS/proxy METHOD=purm "${queue[@]}" "$LAUNCH/slurm/train_rm.sbatch" --data.half proxy "${train[@]}")
gold=$(OUT=$RUNS/gold METHOD=bt "${queue[@]}" "$LAUNCH/slurm/train_rm.sbatch" --data.half gold "${train[@]}")
OUT=$RUNS/ppo REWARD=$RUNS/proxy GOLD=$RUNS/gold \
  "${queue[@]}" --dependency="afterok:${proxy%;*}:${gold%;*}" "$LAUNCH/slurm/ppo.sbatch" "${ppo[@]}"
