"""The contenders at scoring. A round's message has each sample twice: as messages, and as the text they render to."""

from contextlib import nullcontext
from threading import Thread
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.speed.workers import CUDA, Job, Rounds, run_stock
from openrlhf_purm import PenalizedReward, RewardModel
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.forward import compile_layers
from openrlhf_purm.onednn import fast_linears


def our_python(rounds: Rounds, job: Job, compile: bool = False, gold: bool = False) -> None:
    runtime = RuntimeConfig(dtype=job.dtype, compile=compile)
    core = PenalizedReward(*(RewardModel.from_pretrained(job.ours, runtime=runtime) for _ in range(1 + gold)))
    rounds.forever(lambda message: [reward.proxy_reward for reward in core(message["messages"])])


def our_server(rounds: Rounds, job: Job, port: int, gold: bool = False) -> None:
    from openrlhf_purm.cli import serve_rm

    _report_memory(rounds)
    flags = f"--port {port} --reward.model_name_or_path {job.ours} --reward.dtype {job.dtype}"
    serve_rm.main((flags + f" --gold.model_name_or_path {job.ours} --gold.dtype {job.dtype}" * gold).split())


def stock_server(rounds: Rounds, job: Job, port: int) -> None:
    _report_memory(rounds)
    model = f"--reward.model_name_or_path {job.classifier} --ds.param_dtype {job.dtype}"
    run_stock("serve_rm", f"--host 127.0.0.1 --port {port} {model}")


def _report_memory(rounds: Rounds) -> None:
    Thread(target=rounds.forever, args=[lambda _: []], daemon=True).start()


def transformers(rounds: Rounds, job: Job, budget: int, compile: bool = False, onednn: bool = False) -> None:
    """Sorted by length, in batches of up to `budget` tokens. At 1 it is stock `serve_rm` without its HTTP."""
    tokenizer, offset = AutoTokenizer.from_pretrained(job.classifier), job.offset
    model = AutoModelForSequenceClassification.from_pretrained(job.classifier, dtype=job.torch_dtype)
    model.to("cuda" if CUDA else "cpu")
    if compile:
        compile_layers(model.base_model)

    @torch.inference_mode()
    def score(message: dict[str, Any]) -> list[float]:
        ids = tokenizer(message["texts"], add_special_tokens=False).input_ids
        order = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
        logits, done = [], 0
        while done < len(ids):
            batch = order[done : done + max(1, budget // len(ids[order[done]]))]
            # Padding on the right needs no mask, so attention takes its fastest kernel.
            padded = tokenizer.pad({"input_ids": [ids[i] for i in batch]}, padding_side="right", return_tensors="pt")
            with fast_linears(model) if onednn else nullcontext():
                logits.append(model(padded.input_ids.to(model.device), use_cache=False).logits[:, 0])
            done += len(batch)
        return (torch.cat(logits).float() - offset)[torch.tensor(order).argsort()].tolist()

    rounds.forever(score)


def vllm(rounds: Rounds, job: Job) -> None:
    from vllm import LLM, PoolingParams

    model = LLM(
        job.classifier,
        runner="pooling",
        dtype=job.torch_dtype,
        max_model_len=2048,
        enable_prefix_caching=True,
        gpu_memory_utilization=0.35 if CUDA else 0.15,
        enforce_eager=not CUDA,
    )
    raw, tokenizer, offset = PoolingParams(use_activation=False), model.get_tokenizer(), job.offset

    def score(message: dict[str, Any]) -> list[float]:
        prompts = [{"prompt_token_ids": ids} for ids in tokenizer(message["texts"], add_special_tokens=False).input_ids]
        return [one.outputs.probs[0] - offset for one in model.classify(prompts, pooling_params=raw, use_tqdm=False)]

    rounds.forever(score)
