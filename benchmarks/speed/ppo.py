"""A whole PPO step: ours with the default penalty and gold, against stock OpenRLHF with its own reward actor.

The policy is tiny, so nearly all of a step is the reward's. That is the hardest case for us, since we score twice.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.speed.contest import spread
from benchmarks.speed.workers import run_stock

NEW_TOKENS = 64
"""About the median of HH's responses."""


def steps(job: dict[str, Any], prompts: list[str], size: int, responses: int) -> Iterator[list[object]]:
    """The runs take turns, on the same prompts. The first step of each is a warm-up."""
    folder = Path(job["folder"])
    tokenizer = AutoTokenizer.from_pretrained(folder / "classifier")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder / "policy")
    tokenizer.save_pretrained(folder / "policy")
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"input": prompt}) + "\n" for prompt in prompts))
    common = f"""--actor.model_name_or_path {folder}/policy --data.prompt_dataset {folder}/prompts.jsonl
        --rollout.batch_size {size} --rollout.n_samples_per_prompt {responses} --rollout.max_new_tokens {NEW_TOKENS}
        --train.batch_size {size * responses} --algo.advantage.estimator rloo --algo.kl.init_coef 0.1
        --rollout.micro_batch_size {responses}"""  # One prompt's responses, so that stock has nothing to pad.
    ours = _timings(
        "openrlhf_purm.cli.train_ppo_ray",
        f"{common} --reward.model_name_or_path {folder}/ours --gold.model_name_or_path {folder}/ours",
        folder / "our-run",
    )
    theirs = _timings(__name__, f"{common} --reward.model_name_or_path {folder}/classifier", folder / "stock-run")
    # Stock's reward actor runs while it makes experience, which for a tiny policy takes little other time.
    rewarding = ours["reward_wait_seconds"] + ours["timing/make_experience"], theirs["timing/make_experience"]
    whole = ours["timing/step_total"], theirs["timing/step_total"]
    for work, (fast, slow) in {"A whole PPO step": whole, "Its rewards and experience": rewarding}.items():
        yield [work, "purm ppo, with gold", spread(list(fast), ".3g"), spread(list(slow / fast), ".2f"), "", ""]
        yield [work, "train_ppo_ray", spread(list(slow), ".3g"), "", "", ""]


def _timings(module: str, flags: str, out: Path) -> dict[str, np.ndarray]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags += f" --ckpt.output_dir {out} --logger.tensorboard_dir {out}/tensorboard"
    done = subprocess.run([sys.executable, "-m", module, *flags.split()], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-3000:])
    events = EventAccumulator(str(next(out.rglob("events.*")).parent)).Reload()
    return {
        tag.removeprefix("train/"): np.array([event.value for event in events.Scalars(tag)[1:]])
        for tag in events.Tags()["scalars"]
    }


if __name__ == "__main__":  # Stock OpenRLHF, on the same private Ray and CPU engine as ours.
    from openrlhf_purm.ppo.cluster import Cluster

    one_each = " ".join(f"--{model}.num_gpus_per_node 1" for model in ("actor", "ref", "reward"))
    on_a_cpu = "--vllm.num_engines 1 --vllm.sync_backend gloo --ds.param_dtype fp32 --ds.zero_stage 0"
    with Cluster.prepare(None).connected(SimpleNamespace(workers={}), gpus=4):
        run_stock("train_ppo_ray", f"{' '.join(sys.argv[1:])} {one_each} {on_a_cpu}")
