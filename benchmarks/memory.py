"""The memory plan against the allocator's own peak, for real shapes with random weights.

python -m benchmarks.memory > table.md
"""

import gc
import json
import os
import random
import shlex
import string
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoModel

from benchmarks.commands import purm
from benchmarks.markdown import markdown
from openrlhf_purm.cli.flags import parse
from openrlhf_purm.memory.gpus import GIB
from openrlhf_purm.training.config import TrainConfig
from openrlhf_purm.training.memory import peaks
from tests.families import byte_tokenizer

_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "SmolLM2-135M": ("llama", (576, 1536, 30, 9, 3, 49152), ""),
    "Pythia-160M": ("gpt_neox", (768, 3072, 12, 12, 12, 50304), "--model.gradient_checkpointing_enable"),
    "Qwen2.5-0.5B": ("qwen2", (896, 4864, 24, 14, 2, 151936), "--ds.lora.rank 16"),
}
os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # The profiler would miss weights that other threads load.
CUDA = torch.cuda.is_available()
TOKENS = 16384 if CUDA else 1024


def peak_of(line: str) -> float:
    gc.collect()
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
        purm(line)
        return torch.cuda.max_memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        purm(line)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def write_model(folder: Path, family: str, sizes: tuple[int, ...]) -> None:
    """It is saved in fp16, so that loading it allocates each weight instead of mapping the file."""
    config = AutoConfig.for_model(family, **dict(zip(_SIZES, sizes, strict=True)))
    AutoModel.from_config(config, dtype=torch.float16).save_pretrained(folder / "model")
    byte_tokenizer().save_pretrained(folder / "model")


def measure(name: str, folder: Path) -> list[list[object]]:
    """Two steps of two full passes each, so that the gradients and Adam's moments are there during a pass."""
    (family, sizes, flags), rng, pairs = SHAPES[name], random.Random(0), 2 * TOKENS // 256
    write_model(folder, family, sizes)
    columns = {"prompt": 80, "chosen": 75, "rejected": 75}
    texts = (
        {key: "".join(rng.choices(string.ascii_letters, k=n)) for key, n in columns.items()} for _ in range(2 * pairs)
    )
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in texts))
    common = f"--model.model_name_or_path {folder}/model --data.dataset {folder}/pairs.jsonl --data.max_len 256"
    common += " --plan.gpus 1" if CUDA else " --ds.param_dtype fp32"
    common += f" --train.batch_tokens {TOKENS} --train.batch_size {pairs} --rm.calibration_pairs 2 --eval.hold_out 0"
    rows = []
    for phase, own in {"training": flags, "scoring": "--rm.freeze_backbone --train.max_epochs 1"}.items():
        line = f"{common} {own} --ckpt.output_dir {folder / phase}"
        planned = peaks(parse(TrainConfig, "train", shlex.split(line), "train"), ranks=0)[phase] / GIB
        measured = peak_of(f"train {line}") / GIB
        rows.append(
            [
                name,
                f"{phase.capitalize()} {own * (phase == 'training')}",
                f"{planned:.2f}",
                f"{measured:.2f}",
                f"{planned / measured - 1:+.0%}",
            ]
        )
    return rows


for shape in SHAPES:
    with TemporaryDirectory() as scratch:
        print(
            markdown(shape, ["Shape", "Work", "Planned GiB", "Measured GiB", "Error"], measure(shape, Path(scratch))),
            flush=True,
        )
