"""The memory plan, for models of real shapes. Only their configs are real, which is all that a plan reads."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModel

from openrlhf_purm import RewardModel
from openrlhf_purm.errors import UserError
from openrlhf_purm.memory.footprint import Footprint
from tests.backbones import tiny_config
from tests.helpers import ROOT, call, train_rm, weights, write_jsonl
from tests.test_docs import blocks, commands

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {  # Qwen2.5 3B and Llama 3.1 8B.
    "3b": AutoConfig.for_model(
        "qwen2",
        **dict(zip(_SIZES, (2048, 11008, 36, 16, 2), strict=True)),
        vocab_size=151_936,
        tie_word_embeddings=True,
    ),
    "8b": AutoConfig.for_model("llama", **dict(zip(_SIZES, (4096, 14336, 32, 32, 8), strict=True)), vocab_size=128_256),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory, chat_backbone, purm, pairs_file):
    folder = tmp_path_factory.mktemp("shapes")
    for name, config in SHAPES.items():
        config.save_pretrained(shutil.copytree(chat_backbone, folder / name))
    saved = shutil.copytree(purm, folder / "rm") / "config.json"
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"backbone": SHAPES["8b"].to_dict()}))
    write_jsonl(folder / "prompts.jsonl", [{"prompt": "Hi"}])
    names = {"MODEL": "8b", "prompts.jsonl": "prompts.jsonl", "pairs.jsonl": pairs_file}
    return folder, {
        name: str(folder / file)
        for name, file in (names | dict.fromkeys(("proxy", "gold", "CALIBRATED", "GOLD"), "rm")).items()
    }


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def planned(words, gpus, may_be_refused=False):
    """The plan leaves a tenth free, or the run is refused with flags that do."""
    line = f"{shlex.join(words)} --dry-run --plan.gpus {gpus} --plan.gpu_gib 80"
    try:
        plan = json.loads(*call(line))
    except UserError as refusal:
        assert may_be_refused, refusal
        (cure,) = re.findall("It would fit with: (.*)", str(refusal))
        plan = json.loads(*call(f"{line} {cure}"))
    peaks = plan["peak_gib"]
    kinds = peaks.values() if "policy" in plan else [peaks]
    assert 15 < max(max(kind.values()) for kind in kinds) <= 72 and not list(Path().iterdir())
    return plan


def with_models(words, models, policy="3b"):
    folder, names = models
    names = names | {"POLICY": str(folder / policy)}
    return [
        names.get(word, word) if "model_name" in before or "dataset" in before else word
        for before, word in zip(["", *words], words, strict=False)
    ]


def script(path, tmp_path, **variables):
    """The arguments that a launch script gives to our command."""
    (programs := tmp_path.with_name(f"{tmp_path.name}-bin")).mkdir(exist_ok=True)
    for name in ("python", "deepspeed"):
        (programs / name).write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
        (programs / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "SUBMIT": ""} | variables
    return subprocess.run([ROOT / path], env=environment, capture_output=True, text=True, check=True).stdout.split()[2:]


def test_the_sizes_are_the_published_ones(models):
    small, large = (Footprint(str(models[0] / name)) for name in SHAPES)
    assert (small.parameters + small.output_layer, large.parameters + large.output_layer) == (
        3_085_938_688,
        8_030_261_248,
    )
    assert large.cache_per_token == 128 * 1024


@pytest.mark.parametrize("gpus", [1, 8, 16])
def test_training_fits(gpus, models, tmp_path):
    readme = next(words[1:] for words in commands(ROOT / "README.md") if words[:2] == ["purm", "train"])
    launched = script("launch/deepspeed/train_rm.sh", tmp_path, MODEL="MODEL", DATA="pairs.jsonl")
    for words in (readme, ["train", *launched]):
        plan = planned(with_models(words, models), gpus)
        assert (plan["deepspeed_ranks"], plan["adam_offload"]) == (gpus, gpus == 1)


def test_a_reward_model_too_large_for_one_gpu_fits_under_zero_3(chat_backbone, pairs_file, tmp_path_factory):
    folder = shutil.copytree(chat_backbone, tmp_path_factory.mktemp("large") / "70b")
    sizes = dict(zip(_SIZES, (8192, 28672, 80, 64, 8), strict=True))
    AutoConfig.for_model("llama", **sizes, vocab_size=128_256).save_pretrained(folder)
    line = (
        f"train --model.model_name_or_path {folder} --data.dataset {pairs_file} --ckpt.output_dir out --ds.lora.rank 32"
    )
    assert planned(line.split(), gpus=8)["zero_stage"] == 3


@pytest.mark.parametrize("gpus", [1, 8, 16])
@pytest.mark.parametrize("policy", SHAPES)
def test_ppo_fits(policy, gpus, models, tmp_path):
    readme = next(words[1:] for words in commands(ROOT / "README.md") if words[:2] == ["purm", "ppo"])
    (diff,) = blocks(ROOT / "docs/ppo.md", "diff")
    changed = " ".join(line[1:].rstrip("\\") for line in diff.splitlines() if not line.startswith("-")).split()[3:]
    hybrid = ["--reward.num_gpus_per_node", "8"]
    names = {"POLICY": "POLICY", "REWARD": "proxy", "GOLD": "gold", "PROMPTS": "prompts.jsonl"}
    launched = script("launch/ray/ppo.sh", tmp_path, NODES=str(1 + gpus // 16), GPUS=str(min(gpus, 8)), **names)
    for words in (readme, ["ppo", *changed, *hybrid], ["ppo", *launched]):
        plan = planned(with_models(words, models, policy), gpus, may_be_refused=gpus == 1)
        assert plan["gpus"] == {"policy": gpus} and plan["sizes"]["engines_sleep"]
        assert gpus == 1 or not any("reward" in kind and "gold" in kind for kind in plan["peak_gib"])


def test_a_users_sizes_win_or_are_refused_with_flags_that_fit(models):
    readme = next(words[1:] for words in commands(ROOT / "README.md") if words[:2] == ["purm", "ppo"])
    words = with_models(readme, models)
    sizes = planned([*words, "--ds.zero_stage", "1", "--vllm.gpu_memory_utilization", "0.3"], 8)["sizes"]
    assert (sizes["zero_stage"], sizes["engine_share"]) == (1, 0.3)
    for flags in ("--vllm.gpu_memory_utilization 0.95", "--train.micro_batch_size 16 --ds.zero_stage 0"):
        with pytest.raises(UserError, match=r"needs about \d+ GiB during"):
            call(f"{shlex.join(words)} {flags} --dry-run --plan.gpus 8")
        planned([*words, *flags.split()], 8, may_be_refused=True)
    train = f"train --model.model_name_or_path {models[1]['MODEL']} "
    train += f"--data.dataset {models[1]['pairs.jsonl']} --ckpt.output_dir out"
    assert (
        planned(f"{train} --ds.zero_stage 0 --train.batch_tokens 500000".split(), 8, may_be_refused=True)["zero_stage"]
        == 3
    )
    with pytest.raises(UserError, match="needs --dry-run"):
        call(f"{train} --plan.gpus 8")


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma2", "bert"])
def test_other_families_have_a_plan(model_type, tmp_path):
    tiny_config(model_type, num_hidden_layers=8).save_pretrained(tmp_path)
    model = Footprint(str(tmp_path))
    assert model.parameters == AutoModel.from_config(model.config).num_parameters()
    assert 0 < model.per_token() < model.per_token(True, recompute=True) < model.per_token(True) / 2


def test_a_step_that_runs_out_of_memory_is_done_again_in_smaller_passes(chat_backbone, pairs_file, monkeypatch, caplog):
    flags, forward = "--train.batch_size 40 --adam.lr 1e-3 --adam.eps 1e-4", RewardModel.forward
    expected = weights(train_rm(chat_backbone, pairs_file, "roomy", flags))

    def fail(_):
        raise torch.OutOfMemoryError

    def small(model, sequences, **settings):
        result = forward(model, sequences, **settings)
        if len(sequences) > 30 and result.pooled.requires_grad:
            result.states.register_hook(fail)  # By then the head has its gradient.
        return result

    monkeypatch.setattr(RewardModel, "forward", small)
    torch.testing.assert_close(
        weights(train_rm(chat_backbone, pairs_file, "small", flags)), expected, atol=1e-4, rtol=0
    )
    assert "out of memory" in caplog.text
