# The PURM paper's reward model: Llama-3.1-8B-Instruct on four public data sets.
#   deepspeed --module openrlhf_purm.cli.train_rm --config examples/recipes/purm-llama-8b.yaml
# For its gold, add: --data.half gold --rm.method bt --ckpt.output_dir runs/gold-llama-8b
# The paper states no optimizer settings, so these are OpenRLHF's usual ones.
preset: purm-paper
model:
  model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
  gradient_checkpointing_enable: true
data:
  # AlpacaFarm's repository holds a loading script, so download alpaca_human_preference.json from tatsu-lab/alpaca_farm.
  dataset: lmsys/chatbot_arena_conversations,alpaca_human_preference.json,nvidia/HelpSteer2,PKU-Alignment/PKU-SafeRLHF
  half: proxy
  max_len: 2048
train: {batch_size: 256, max_epochs: 1}
adam: {lr: 9.0e-6}
ds: {zero_stage: 3}
ckpt: {output_dir: runs/purm-llama-8b, save_steps: 100, load_enable: true}
