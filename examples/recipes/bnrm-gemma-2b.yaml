# The BNRM paper's small setting: Gemma-2-2B with LoRA, on 40,000 pairs of Unified-Feedback.
#   deepspeed --module openrlhf_purm.cli.train_rm --config examples/recipes/bnrm-gemma-2b.yaml
# For a baseline, add: --rm.method bt (or margin, label-smoothing, ensemble, inform, grm, grm-bnrm).
preset: bnrm-paper
model:
  model_name_or_path: google/gemma-2-2b-it
  gradient_checkpointing_enable: true
data:
  dataset: llm-blender/Unified-Feedback:all
  sample: 40000
  max_len: 1024
train: {batch_size: 32}
ds: {zero_stage: 2}
ckpt: {output_dir: runs/bnrm-gemma-2b, save_steps: 200, load_enable: true}
