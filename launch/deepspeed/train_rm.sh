#!/usr/bin/env bash
# Trains a reward model, and resumes if it was stopped. Arguments go to `purm train`.
set -euo pipefail

MODEL=${MODEL:-meta-llama/Llama-3.1-8B-Instruct}
DATA=${DATA:?set DATA to a preference file or a hub data set}
METHOD=${METHOD:-purm}
OUT=${OUT:-runs/rm}
HOSTFILE=${HOSTFILE:-}         # For several nodes: a line "NAME slots=GPUS" for each. DeepSpeed reaches them by ssh,
NODE_RANK=${NODE_RANK:-}       # unless you run this script on every node, with NODE_RANK set to its line number from 0.
LAUNCH_FLAGS=${LAUNCH_FLAGS:-} # For deepspeed itself, such as: --num_gpus 4 --master_port 29501

read -ra launch_flags <<<"$LAUNCH_FLAGS"
exec deepspeed ${HOSTFILE:+--hostfile "$HOSTFILE"} ${NODE_RANK:+--no_ssh --node_rank "$NODE_RANK"} \
  "${launch_flags[@]}" --module openrlhf_purm.cli.train_rm \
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
