"""The contenders at scoring. A round's message has each sample twice: as messages, and as the text they render to."""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from threading import Thread
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.speed import classifier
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


def our_classify(rounds: Rounds, job: Job, port: int) -> None:
    import httpx

    from openrlhf_purm.cli import serve_rm

    client = httpx.Client(transport=httpx.HTTPTransport(retries=9), timeout=None, trust_env=False)

    def score(message: dict[str, Any]) -> list[float]:
        reply = client.post(f"http://127.0.0.1:{port}/classify", json={"input": message["texts"]})
        return [one["probs"][0] for one in reply.raise_for_status().json()["data"]]

    Thread(target=rounds.forever, args=[score], daemon=True).start()
    serve_rm.main(
        f"--port {port} --reward.model_name_or_path {job.ours} --reward.dtype {job.dtype} --penalty.weight 0".split()
    )


def our_trl(rounds: Rounds, job: Job) -> None:
    from openrlhf_purm.integrations.trl import reward_function

    reward = reward_function(RewardModel.from_pretrained(job.ours, runtime=RuntimeConfig(dtype=job.dtype)), weight=0)
    rounds.forever(lambda message: reward(*zip(*((one[:-1], one[-1:]) for one in message["messages"]), strict=True)))


def trl_reward_model(rounds: Rounds, job: Job) -> None:
    """What `GRPOTrainer` does with a model in `reward_funcs`: one padded pass over the whole batch."""
    tokenizer, model = _load(job)

    @torch.inference_mode()
    def score(message: dict[str, Any]) -> list[float]:
        settings = {"padding": True, "padding_side": "right", "add_special_tokens": False, "return_tensors": "pt"}
        return (model(**tokenizer(message["texts"], **settings).to(model.device)).logits[:, 0] - job.offset).tolist()

    rounds.forever(score)


def our_command(rounds: Rounds, job: Job) -> None:
    command = [Path(sys.executable).with_name("purm"), "score", job.ours, "--reward.dtype", job.dtype]
    _from_the_shell(rounds, job, command, offset=0)


def script(rounds: Rounds, job: Job, budget: int) -> None:
    command = [
        sys.executable,
        classifier.__file__,
        job.classifier,
        str(job.torch_dtype).removeprefix("torch."),
        str(budget),
    ]
    _from_the_shell(rounds, job, command, job.offset)


def _from_the_shell(rounds: Rounds, job: Job, command: list[Any], offset: float) -> None:
    def score(message: dict[str, Any]) -> list[float]:
        file = Path(job.folder, "samples.jsonl")
        file.write_text("".join(json.dumps({"messages": one}) + "\n" for one in message["messages"]))
        return [json.loads(line)["mean"] - offset for line in subprocess.check_output([*command, file]).splitlines()]

    rounds.forever(score)


def stock_server(rounds: Rounds, job: Job, port: int) -> None:
    _report_memory(rounds)
    model = f"--reward.model_name_or_path {job.classifier} --ds.param_dtype {job.dtype}"
    run_stock("serve_rm", f"--host 127.0.0.1 --port {port} {model}")


def _report_memory(rounds: Rounds) -> None:
    Thread(target=rounds.forever, args=[lambda _: []], daemon=True).start()


def _load(job: Job) -> tuple[Any, Any]:
    model = AutoModelForSequenceClassification.from_pretrained(job.classifier, dtype=job.torch_dtype)
    return AutoTokenizer.from_pretrained(job.classifier), model.to("cuda" if CUDA else "cpu")


def transformers(rounds: Rounds, job: Job, budget: int, compile: bool = False, onednn: bool = False) -> None:
    """At a `budget` of 1 it is stock `serve_rm` without its HTTP."""
    (tokenizer, model), offset = _load(job), job.offset
    if compile:
        compile_layers(model.base_model)
    with fast_linears(model) if onednn else nullcontext():
        rounds.forever(lambda message: (classifier.score(tokenizer, model, message["texts"], budget) - offset).tolist())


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
