# The BNRM paper's large setting: a BNRM head on a Skywork reward model's backbone, fully fine-tuned for one epoch.
#   deepspeed --module openrlhf_purm.cli.train_rm --config examples/recipes/bnrm-skywork-8b.yaml
# The learning rate and the batch size are our choice.
model:
  model_name_or_path: Skywork/Skywork-Reward-Llama-3.1-8B
  gradient_checkpointing_enable: true
rm: {method: bnrm}
data:
  dataset: Skywork/Skywork-Reward-Preference-80K-v0.2
  max_len: 4096
train: {batch_size: 128, max_epochs: 1}
adam: {lr: 2.0e-6}
ds: {zero_stage: 3}
ckpt: {output_dir: runs/bnrm-skywork-8b, save_steps: 100, load_enable: true}
