"""How long a PPO step waits for its rewards: from our workers, and from stock `serve_rm`.

The policy is tiny. Both runs go through `purm ppo`, and in the second its own reward model is tiny too.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.speed.client import free_port, url_of
from benchmarks.speed.contest import Entry, spread, started
from benchmarks.speed.models import write_models
from openrlhf_purm import Sample
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.reward.run_log import RunLog

NEW_TOKENS = 64
"""About the median of HH's responses."""


def waits(
    job: dict[str, Any], samples: list[Sample], prompts: list[str], size: int, responses: int
) -> list[list[object]]:
    folder = Path(job["folder"])
    tokenizer = AutoTokenizer.from_pretrained(folder / "classifier")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder / "policy")
    tokenizer.save_pretrained(folder / "policy")
    write_models("tiny", RuntimeConfig(), samples, folder / "tiny")
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"input": prompt}) + "\n" for prompt in prompts))

    def run(name: str, flags: str, **environment: str) -> RunLog:
        flags += f""" --actor.model_name_or_path {folder}/policy --data.prompt_dataset {folder}/prompts.jsonl
            --rollout.batch_size {size} --rollout.n_samples_per_prompt {responses} --rollout.max_new_tokens {NEW_TOKENS}
            --train.batch_size {size * responses} --algo.advantage.estimator rloo --algo.kl.init_coef 0
            --reward.dtype {job["dtype"]} --ckpt.output_dir {folder}/{name}"""
        command = [sys.executable, "-m", "openrlhf_purm.cli.train_ppo_ray", *flags.split()]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
        if done.returncode:
            raise SystemExit(done.stderr[-3000:])
        return RunLog(folder / name)

    ours = [
        step["reward_wait_seconds"] for step in run("workers", f"--reward.model_name_or_path {folder}/ours").figures
    ]
    with started([Entry("serve_rm", "scoring.stock_server", {"port": free_port()})], job) as (server,):
        executor = Path(__file__).with_name("timed_executor.py")
        flags = f"--reward.model_name_or_path {folder}/tiny/ours --train.agent_func_path {executor}"
        log = run("served", flags, REWARD_URL=url_of(server))
    theirs = [max(line["extra_logs"]["wait"] for line in lines) for _, lines in log.samples.steps()]
    ratios = [slow / fast for slow, fast in zip(theirs, ours, strict=True)]
    work = "A PPO step's wait for rewards"
    return [
        [work, "purm ppo", spread(ours, ".3g"), spread(ratios, ".2f"), "", ""],
        [work, "serve_rm", spread(theirs, ".3g"), "", "", ""],
    ]
