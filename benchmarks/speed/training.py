"""The contenders at training. Their data is one batch, so each round is an optimizer step on the same pairs."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForSequenceClassification

from benchmarks.speed.client import free_port
from benchmarks.speed.workers import CUDA, Job, Rounds, run_stock

EPOCHS = 1000


def _begin(rounds: Rounds, job: Job) -> list[dict[str, Any]]:
    """Each trainer runs its own loop, and waits for its next turn after each step."""
    register_optimizer_step_post_hook(lambda *_: (rounds.end([]), rounds.begin()))
    rounds.begin()
    return [json.loads(line) for line in Path(job.folder, "batch.jsonl").read_bytes().splitlines()]


def our_trainer(rounds: Rounds, job: Job) -> None:
    """`purm train` from its tokenized pairs on, which needs no package that a bare GPU image lacks."""
    from openrlhf_purm.training import config as flags
    from openrlhf_purm.training.finetune import add_adapters, finetune
    from openrlhf_purm.training.new_model import new_model

    batch = _begin(rounds, job)
    config = flags.TrainConfig(
        model=flags.BackboneConfig(job.ours),
        data=flags.DataConfig(dataset="unused"),
        ckpt=flags.CheckpointConfig(Path(job.folder, "trained")),
        train=flags.LoopConfig(EPOCHS, len(batch)),
        ds=flags.EngineConfig(job.dtype, lora=flags.LoraConfig(job.lora)),
    )
    model, labels = new_model(config), {"target": 1.0, "margin": 0.0, "index": 0}
    add_adapters(model, config.ds.lora)
    rows = [{"chosen": row["chosen_ids"], "rejected": row["rejected_ids"], **labels} for row in batch]
    finetune(model, rows, None, config)


def stock_trainer(rounds: Rounds, job: Job, pairs: int) -> None:
    batch = _begin(rounds, job)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ["OPENRLHF_RENDEZVOUS_DIR"] = job.folder
    run_stock(
        "train_rm",
        f"""--model.model_name_or_path {job.classifier} --data.dataset {job.folder}/batch.jsonl --data.max_len 2048
        --train.batch_size {len(batch)} --train.micro_batch_size {pairs} --train.max_epochs {EPOCHS}
        --ds.param_dtype {job.dtype} --ds.zero_stage 0 --ds.lora.rank {job.lora} --ckpt.output_dir {job.folder}/stock
        --eval.dataset {job.folder}/batch.jsonl --eval.steps {EPOCHS} {"--ds.packing_samples" * CUDA}""",
    )


def _peer_model(job: Job) -> Any:
    """Like ours: fp32 weights where they are trained, and autocast for bf16."""
    from peft import LoraConfig, get_peft_model

    dtype = job.torch_dtype if job.lora else torch.float32
    model = AutoModelForSequenceClassification.from_pretrained(job.classifier, dtype=dtype)
    lora = LoraConfig(task_type="SEQ_CLS", r=job.lora, lora_alpha=16, target_modules="all-linear")
    return (get_peft_model(model, lora) if job.lora else model).to("cuda" if CUDA else "cpu")


def trl_trainer(rounds: Rounds, job: Job, pairs: int) -> None:
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import RewardConfig, RewardTrainer

    batch = _begin(rounds, job)
    config = RewardConfig(
        f"{job.folder}/trl",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=pairs,
        gradient_accumulation_steps=len(batch) // pairs,
        train_sampling_strategy="sequential",  # The batch is sorted by length.
        pad_to_multiple_of=None,
        max_length=None,
        gradient_checkpointing=False,
        bf16=job.dtype == "bf16",
        use_cpu=not CUDA,
        save_strategy="no",
    )
    data = Dataset.from_list(batch).select_columns(["chosen_ids", "rejected_ids"])
    tokenizer = AutoTokenizer.from_pretrained(job.classifier)
    RewardTrainer(_peer_model(job), config, train_dataset=data, processing_class=tokenizer).train()


def plain_trainer(rounds: Rounds, job: Job, pairs: int) -> None:
    """What TRL does, less its logging, for a machine that lacks it."""
    batch, model = _begin(rounds, job), _peer_model(job).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-5, fused=True)
    for _ in range(EPOCHS):
        for first in range(0, len(batch), pairs):
            sides = [row[side] for row in batch[first : first + pairs] for side in ("chosen_ids", "rejected_ids")]
            ids = pad_sequence(list(map(torch.tensor, sides)), True, model.config.pad_token_id).to(model.device)
            with torch.autocast(model.device.type, torch.bfloat16, enabled=job.dtype == "bf16"):
                rewards = model(input_ids=ids, use_cache=False).logits[:, 0]
            (-logsigmoid(rewards[0::2] - rewards[1::2]).sum() / len(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
