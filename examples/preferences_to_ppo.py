"""Trains a proxy reward model on half of a preference file and a gold model on the rest, then runs PPO.

    python examples/preferences_to_ppo.py pairs.jsonl runs/first [--preset purm-paper]

Both reward models are heads on one frozen backbone, so that it runs on a laptop.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

from openrlhf_purm.data.config import DataConfig
from openrlhf_purm.data.selection import training_pairs

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_PER_STEP, SAMPLES_PER_PROMPT = 4, 3
MAX_PROMPT_CHARACTERS = 300

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("pairs", help="a preference file")
parser.add_argument("out", type=Path, help="a new folder for the two reward models and the run")
parser.add_argument("--preset", choices=["purm-paper", "bnrm-paper"], help="use this paper's reward model and penalty")
parser.add_argument("--steps", type=int, default=10, help="PPO steps")
parser.add_argument("--policy", default=SMOL, help="a chat model")
parser.add_argument("--backbone", default=SMOL, help="the pretrained model that the reward models are built on")
parser.add_argument("--cache", type=Path, help="a folder that caches the backbone's features for later runs")
args = parser.parse_args()
preset = {"preset": args.preset} if args.preset else {}


def purm(command: str, flags: dict[str, object]) -> None:
    words = [str(word) for flag, value in flags.items() for word in (f"--{flag}", value) if word is not True]
    print("\n$ purm", command, shlex.join(words), file=sys.stderr)
    if status := subprocess.call([Path(sys.executable).with_name("purm"), command, *words]):
        sys.exit(status)


# 1. Two reward models that share no prompt. PPO sees only the proxy: a PURM, unless a preset says otherwise.
training = {
    "model.model_name_or_path": args.backbone,
    "data.dataset": args.pairs,
    "rm.freeze_backbone": True,
    "rm.feature_cache": args.cache or args.out / "features",
}
purm("train", training | {"data.half": "proxy", "ckpt.output_dir": args.out / "proxy"} | preset)
purm("train", training | {"data.half": "gold", "ckpt.output_dir": args.out / "gold", "rm.method": "bt"})

# 2. The proxy's shorter prompts, as many as the steps need.
prompts = dict.fromkeys(pair.chosen.prompt for pair in training_pairs(DataConfig(dataset=args.pairs, half="proxy"), 0))
short = [prompt for prompt in prompts if sum(len(turn.content) for turn in prompt) < MAX_PROMPT_CHARACTERS] or [
    *prompts
]
with (args.out / "prompts.jsonl").open("w") as file:
    for index in range(args.steps * PROMPTS_PER_STEP):
        print(json.dumps({"input": [turn.as_dict() for turn in short[index % len(short)]]}), file=file)

# 3. PPO, with a critic and a KL term. It prints the last step's metrics.
samples = PROMPTS_PER_STEP * SAMPLES_PER_PROMPT
purm(
    "ppo",
    {
        "actor.model_name_or_path": args.policy,
        "reward.model_name_or_path": args.out / "proxy",
        "gold.model_name_or_path": args.out / "gold",
        "ckpt.output_dir": args.out / "ppo",
        "data.prompt_dataset": args.out / "prompts.jsonl",
        "data.apply_chat_template": True,
        "data.max_len": 256,
        "rollout.max_new_tokens": 32,
        "rollout.batch_size": PROMPTS_PER_STEP,
        "rollout.n_samples_per_prompt": SAMPLES_PER_PROMPT,
        "rollout.micro_batch_size": SAMPLES_PER_PROMPT,
        "train.batch_size": samples,
        "train.micro_batch_size": SAMPLES_PER_PROMPT,
        "train.colocate_all": True,
        "actor.num_gpus_per_node": 1,
        "critic.num_gpus_per_node": 1,
        "ref.num_gpus_per_node": 1,
        "vllm.gpu_memory_utilization": 0.3,
    }
    | preset,
)
