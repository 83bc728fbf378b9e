"""Trains a tiny policy with one of TRL's own trainers, and notes what each rank's reward function was given."""

import json
import os
import sys
from pathlib import Path

import trl
from datasets import Dataset

from openrlhf_purm.integrations.trl import reward_function

PENALTY = {"uncertainty": "drift", "drift_origin": 8, "weight": 0.5, "shaping": "excess", "trusted": 0}


def train(kind, policy, proxy, gold, out, steps):
    inner, out = reward_function(proxy, gold, **PENALTY), Path(out)

    def purm(**given):
        rewards = inner(**given)
        ended = [ids[-1] in trainer.processing_class.all_special_ids for ids in given["completion_ids"]]
        rows = zip(given["prompts"], given["completions"], ended, rewards, strict=True)
        with (out / f"rank-{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
            for row in rows:
                step = {"step": given["trainer_state"].global_step, "training": trainer.model.training}
                file.write(
                    json.dumps(step | dict(zip(("prompt", "response", "finished", "reward"), row, strict=True))) + "\n"
                )
        return rewards

    data = Dataset.from_list([{"prompt": [{"role": "user", "content": f"Question {n}?"}]} for n in range(16)])
    sizes = {"per_device_train_batch_size": 8 // int(os.environ.get("WORLD_SIZE", 1)), "per_device_eval_batch_size": 2}
    often = {"logging_steps": 1, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "max_steps": int(steps)}
    settings = {"num_generations": 2, "max_completion_length": 6, "learning_rate": 1e-2, "use_cpu": True, "bf16": False}
    config = getattr(trl, f"{kind}Config")(str(out), report_to=[], **sizes, **often, **settings)
    trainer = getattr(trl, f"{kind}Trainer")(policy, [purm], config, data, data.select(range(2)))
    trainer.train(resume_from_checkpoint=any(out.glob("checkpoint-*")))
    return trainer


if __name__ == "__main__":
    train(*sys.argv[1:])
