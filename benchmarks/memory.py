"""The memory plan against the allocator's own peak, for real shapes with random weights.

python -m benchmarks.memory
"""

import gc
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig

from benchmarks.markdown import print_table
from benchmarks.shapes import SHAPES, random_model
from openrlhf_purm.memory.gpus import GIB, PROCESS
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.self_check import SAMPLES
from openrlhf_purm.training import config as flags
from openrlhf_purm.training.finetune import add_adapters, finetune
from openrlhf_purm.training.memory import peaks

CUDA = torch.cuda.is_available()
TOKENS, DTYPE = (16384, "bf16") if CUDA else (1024, "fp32")
LONGEST = 256 if CUDA else 64
"""The most tokens in a prompt, and in a response."""
CASES = (
    [("llama-1b", 0, False), ("qwen2.5-3b", 0, True), ("llama-8b", 32, True), ("gemma3-1b", 16, False)]
    if CUDA
    else [("smollm2-135m", 0, False), ("pythia-160m", 0, True), ("qwen2.5-0.5b", 16, False)]
)
"""Each one's shape, its LoRA rank, and whether it has gradient checkpointing."""
rng = random.Random(0)


def tokens(shortest: int = LONGEST // 8) -> list[int]:
    return rng.choices(range(1000), k=rng.randint(shortest, LONGEST))


def train(shape: str, config: flags.TrainConfig) -> None:
    """Two steps of two full passes each, so that a pass runs while the gradients and Adam's moments exist."""
    rows, left = [], 2 * TOKENS
    while left > 3 * LONGEST:
        prompt, chosen, rejected = tokens(), tokens(), tokens()
        rows.append({"chosen": prompt + chosen, "rejected": prompt + rejected, "target": 1.0, "margin": 0, "index": 0})
        left -= len(prompt + chosen + rejected)
    runtime = RuntimeConfig(dtype=DTYPE if config.ds.lora.rank else "fp32", batch_tokens=TOKENS)
    model = random_model(shape, runtime, SAMPLES)
    add_adapters(model, config.ds.lora)
    finetune(model, rows, None, replace(config, train=replace(config.train, batch_size=len(rows), max_epochs=2)))


def score(shape: str, config: flags.TrainConfig) -> None:
    """Many responses to one prompt, which make the largest pass that scoring allows."""
    model, prompt = random_model(shape, RuntimeConfig(dtype=DTYPE, batch_tokens=TOKENS), SAMPLES), tokens(LONGEST)
    model.embed([prompt + tokens() for _ in range(5 * TOKENS // LONGEST)])


def on_cpu(work: Callable[[], None]) -> list[float]:
    """The peak bytes of tensors."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return [max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))]


def on_gpu(work: Callable[[], None]) -> list[float]:
    """The peak bytes of tensors, and of the whole process with the allocator's cache and CUDA's own."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    free, total = torch.cuda.mem_get_info()
    outside_torch = total - free - torch.cuda.memory_reserved()
    return [torch.cuda.max_memory_allocated() - before, torch.cuda.max_memory_reserved() + outside_torch - before]


def compare(folder: Path, shape: str, rank: int, recompute: bool) -> Iterator[list[object]]:
    AutoConfig.for_model(**SHAPES[shape]).save_pretrained(folder / shape)
    training = flags.TrainConfig(
        model=flags.BackboneConfig(str(folder / shape), gradient_checkpointing_enable=recompute),
        data=flags.DataConfig(dataset="unused", max_len=2 * LONGEST),
        ckpt=flags.CheckpointConfig(folder / "trained"),
        train=flags.LoopConfig(batch_tokens=TOKENS),
        ds=flags.EngineConfig(DTYPE, lora=flags.LoraConfig(rank)),
    )
    title = "Training" + f", LoRA of rank {rank}" * bool(rank) + ", gradient checkpointing" * recompute
    frozen = replace(training, rm=replace(training.rm, freeze_backbone=True))
    for work, phase, config, name in ((train, "training", training, title), (score, "scoring", frozen, "Scoring")):
        planned = peaks(config, ranks=0)[phase]
        gc.collect()
        measured = (on_gpu if CUDA else on_cpu)(lambda: work(shape, config))  # noqa: B023 (it is called at once)
        cells = [f"{size / GIB:.2f}" for size in (planned, measured[0])] + [f"{planned / measured[0] - 1:+.0%}"]
        yield [shape, name, *cells, *(f"{size / GIB:.1f}" for size in (planned + PROCESS, *measured[1:]) if CUDA)]


header = ["Shape", "Work", "Planned GiB", "Measured", "Error", *["Process, planned", "Process, measured"] * CUDA]
with TemporaryDirectory() as scratch:
    rows = (row for case in CASES for row in compare(Path(scratch), *case))
    print_table(f"Peak memory in {DTYPE}, with {TOKENS:,} tokens in a pass", header, rows)
