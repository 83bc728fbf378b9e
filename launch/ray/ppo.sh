#!/usr/bin/env bash
# PPO on r − λ·u, on a running Ray cluster. It resumes if it was stopped. Arguments go to `purm ppo`: try --dry-run.
# The penalty and its KL term are the defaults of `purm ppo`.
# It is sized for a 3B policy, an 8B reward model and an 8B gold, which all share each node's 80 GB GPUs.
set -euo pipefail

POLICY=${POLICY:-Qwen/Qwen2.5-3B-Instruct}
REWARD=${REWARD:-runs/rm}
GOLD=${GOLD-runs/gold} # Empty for none.
PROMPTS=${PROMPTS:?set PROMPTS to a file or a hub data set with a column "prompt"}
OUT=${OUT:-runs/ppo}
NODES=${NODES:-1}
GPUS=${GPUS:-8} # On each node.
GPU_FLAGS=${GPU_FLAGS---ds.zero_stage 3 --ds.packing_samples --ds.enable_sleep --vllm.enable_sleep --vllm.enforce_eager}
# Set it empty to skip `ray job submit` and run directly, on the cluster at RAY_ADDRESS.
SUBMIT=${SUBMIT-$(dirname "$0")/submit.sh}

read -ra gpu_flags <<<"$GPU_FLAGS"
workers=$(((NODES * GPUS + 1) / 2)) # Half of the GPUs hold the reward model, and half gold.
exec ${SUBMIT:+"$SUBMIT"} python -m openrlhf_purm.cli.train_ppo_ray \
  --actor.model_name_or_path "$POLICY" \
  --reward.model_name_or_path "$REWARD" --reward.num_workers $workers \
  ${GOLD:+--gold.model_name_or_path "$GOLD"} --gold.num_workers $workers --gold.fraction 0.25 \
  --data.prompt_dataset "$PROMPTS" --data.input_key prompt --data.apply_chat_template \
  --data.max_len 2048 --rollout.max_new_tokens 1024 \
  --rollout.batch_size 128 --rollout.n_samples_per_prompt 8 --rollout.micro_batch_size 8 \
  --train.batch_size 128 --train.micro_batch_size 4 \
  --actor.adam.lr 5e-7 --critic.adam.lr 9e-6 --actor.gradient_checkpointing_enable \
  --train.colocate_all --vllm.num_engines $((NODES * GPUS)) --vllm.gpu_memory_utilization 0.4 \
  --actor.num_nodes "$NODES" --actor.num_gpus_per_node "$GPUS" \
  --critic.num_nodes "$NODES" --critic.num_gpus_per_node "$GPUS" \
  --ref.num_nodes "$NODES" --ref.num_gpus_per_node "$GPUS" \
  --ckpt.output_dir "$OUT" --ckpt.save_steps 10 --ckpt.load_enable \
  "${gpu_flags[@]}" "$@"
