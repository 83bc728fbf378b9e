#!/usr/bin/env bash
# Trains a reward model on this node's GPUs, and resumes if it was stopped. Arguments go to `purm train`.
set -euo pipefail

MODEL=${MODEL:-meta-llama/Llama-3.1-8B-Instruct}
DATA=${DATA:?set DATA to a preference file or a hub data set}
METHOD=${METHOD:-purm}
OUT=${OUT:-runs/rm}
LAUNCH_FLAGS=${LAUNCH_FLAGS:-} # For deepspeed itself, such as: --num_gpus 4, or --hostfile hosts

read -ra launch_flags <<<"$LAUNCH_FLAGS"
deepspeed "${launch_flags[@]}" --module openrlhf_purm.cli.train_rm \
  --model.model_name_or_path "$MODEL" \
  --model.gradient_checkpointing_enable \
  --data.dataset "$DATA" \
  --rm.method "$METHOD" \
  --train.batch_size 256 \
  --ds.zero_stage 3 \
  --ckpt.output_dir "$OUT" \
  --ckpt.save_steps 100 \
  --ckpt.load_enable \
  --logger.tensorboard_dir "$OUT/tensorboard" \
  "$@"
