"""Checks a running Ray cluster with a small model: PPO on every GPU through ray/ppo.sh, stopped once and resumed.

It reads that script's NODES, GPUS, OUT and POLICY, and passes its own arguments on.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from openrlhf_purm import PenalizedReward
from openrlhf_purm.reward.run_log import RunLog

OUT = Path(os.environ.get("OUT", "runs/smoke")).resolve()
MODEL = os.environ.get("POLICY", "HuggingFaceTB/SmolLM2-135M-Instruct")
GPUS = int(os.environ.get("NODES", 1)) * int(os.environ.get("GPUS", 8))
STEPS, PROMPTS_PER_STEP, SAMPLES = 2, 4 * GPUS, 4


def check(name: str, passed: bool, evidence: str) -> bool:
    print(f"{'ok    ' if passed else 'FAILED'} {name}: {evidence}", flush=True)
    return passed


def write(name: str, rows: list[dict[str, str]]) -> str:
    (OUT / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(OUT / name)


def train_reward_model() -> None:
    sums = [(a, b) for a in range(12) for b in range(12)]
    rows = [{"prompt": f"What is {a} + {b}?", "chosen": f"It is {a + b}.", "rejected": f"No. {a}"} for a, b in sums]
    data = ["--data.dataset", write("pairs.jsonl", rows), "--ckpt.output_dir", OUT / "rm", "--rm.freeze_backbone"]
    command = [sys.executable, "-m", "openrlhf_purm.cli.train_rm", "--model.model_name_or_path", MODEL, *data]
    subprocess.run(command, check=True)


def run_ppo(episodes: int) -> list[dict]:
    prompts = write("prompts.jsonl", [{"prompt": f"What is {n} + 1?"} for n in range(STEPS * PROMPTS_PER_STEP)])
    paths = {"POLICY": MODEL, "REWARD": OUT / "rm", "GOLD": OUT / "rm", "PROMPTS": prompts, "OUT": OUT / "ppo"}
    # The learning rate is high enough to change the policy measurably. The importance sampling correction makes the
    # engines report their log-probabilities, which the weight sync check needs.
    flags = f"""--train.num_episodes {episodes} --ckpt.save_steps {STEPS} --penalty.uncertainty posterior
        --rollout.batch_size {PROMPTS_PER_STEP} --rollout.n_samples_per_prompt {SAMPLES} --rollout.max_new_tokens 16
        --train.batch_size {PROMPTS_PER_STEP * SAMPLES} --data.max_len 128 --logger.wandb.run_name smoke
        --actor.adam.lr 2e-4 --actor.lr_scheduler constant --algo.advantage.is_correction_level token"""
    command = [Path(__file__).parent / "ray/ppo.sh", *flags.split(), *sys.argv[1:]]
    if subprocess.run(command, env=os.environ | {name: str(path) for name, path in paths.items()}).returncode:
        sys.exit("FAILED PPO did not run: its error is above. For NCCL's debug log, set NCCL_DEBUG=INFO")
    return list(RunLog(OUT / "ppo").samples)


OUT.mkdir(parents=True)
train_reward_model()
first, lines = run_ppo(episodes=1), run_ppo(episodes=2)

events = EventAccumulator(str(OUT / "ppo/tensorboard/smoke")).Reload()
stale, moved = (abs(events.Scalars(f"train/{name}")[-1].value) for name in ("vllm_kl", "kl"))
again = PenalizedReward(OUT / "rm")(lines)
logged, rescored = torch.tensor([[line["reward"], new.reward] for line, new in zip(lines, again, strict=True)]).T
error = float((logged - rescored).abs().mean() / logged.std())
expected = [step + 1 for step in range(2 * STEPS) for _ in range(PROMPTS_PER_STEP * SAMPLES)]
used = "NCCL and flash-attn" if torch.cuda.is_available() else "gloo and SDPA, since there is no CUDA"

results = [
    check("collectives and attention", len(first) > 0, f"{GPUS} ranks trained with {used}"),
    check("weight sync", stale < moved / 4, f"KL to the engines is {stale:.5f}, and to the first policy {moved:.5f}"),
    check("rewards", error < 0.2, f"scored again here, they differ by {error:.5f} of their spread"),
    check("gold", any(line["gold_reward"] is not None for line in lines), "it scored samples"),
    check("resume", lines[: len(first)] == first and [line["step"] for line in lines] == expected, "each step once"),
]
sys.exit(not all(results))
