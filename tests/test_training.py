"""`purm train`, and the checkpoints that it writes."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel

from openrlhf_purm import RewardModel
from openrlhf_purm.cli.flags import parse
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.sides import make_sample
from openrlhf_purm.errors import UserError
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.training.config import TrainConfig
from openrlhf_purm.training.run import train
from tests.helpers import ODIN, means, train_rm, weights

PROMPTS, RESPONSES = ["Hi", "Why?"], ["great kind", "so awful"]
FINETUNE = "--adam.lr 3e-3 --train.batch_size 16 --train.max_epochs 3"
SMALL_BNRM = "--rm.method bnrm --rm.options factors 64 mlp_width 64"


@pytest.mark.parametrize("frozen", [True, False])
def test_the_backbone_changes_unless_it_is_frozen(frozen, chat_backbone, pairs_file, tmp_path):
    train_rm(chat_backbone, pairs_file, tmp_path, f"{FINETUNE} {'--rm.freeze_backbone' * frozen}")
    before, after = AutoModel.from_pretrained(chat_backbone), RewardModel.from_pretrained(tmp_path).backbone
    assert torch.equal(before.get_input_embeddings().weight, after.get_input_embeddings().weight) == frozen


@pytest.mark.parametrize("method", ["", ODIN], ids=["a loss for each pair", "ODIN's correlation"])
def test_how_a_step_is_split_into_passes_does_not_change_it(method, chat_backbone, pairs_file, tmp_path):
    flags = f"--adam.lr 1e-3 --adam.eps 1e-4 --train.batch_size 32 {method}"
    whole = train_rm(chat_backbone, pairs_file, tmp_path / "a", f"{flags} --train.batch_tokens 100000")
    for name, split in {
        "b": "--train.batch_tokens 200",
        "c": "--train.micro_batch_size 1 --model.gradient_checkpointing_enable",
    }.items():
        found = weights(train_rm(chat_backbone, pairs_file, tmp_path / name, f"{flags} {split}"))
        torch.testing.assert_close(found, weights(whole), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "flags",
    [
        "--rm.freeze_backbone",
        f"{FINETUNE} {SMALL_BNRM}",
        f"{FINETUNE} --ds.lora.rank 4",
        "--rm.freeze_backbone --ds.param_dtype bf16",
    ],
)
def test_scores_and_statistics_survive_saving(flags, chat_backbone, pairs_file, tmp_path):
    line = (
        f"--model.model_name_or_path {chat_backbone} --data.dataset {pairs_file} --ckpt.output_dir {tmp_path} {flags}"
    )
    config = parse(TrainConfig, "train", line.split())
    before, after = (
        train(config),
        RewardModel.from_pretrained(tmp_path, runtime=RuntimeConfig(dtype=config.ds.param_dtype)),
    )
    assert means(after, PROMPTS, RESPONSES) == pytest.approx(means(before, PROMPTS, RESPONSES), abs=1e-6)
    torch.testing.assert_close(vars(after.calibration), vars(before.calibration), atol=0, rtol=0)
    assert {parameter.dtype for parameter in after.head.parameters()} == {torch.float32}
    assert {path.suffix for path in tmp_path.iterdir()} == {".safetensors", ".json", ".jinja", ".md"}
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == 2


def test_importing_the_package_registers_it_with_transformers(purm):
    code = f"import openrlhf_purm, transformers; model = transformers.AutoModel.from_pretrained({purm!r})"
    code += "; print(model.score(['Hi'], ['so'])[0].mean)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert float(output) == pytest.approx(means(RewardModel.from_pretrained(purm), ["Hi"], ["so"])[0])


def test_the_core_needs_only_torch_and_transformers(purm):
    blocked = "accelerate datasets deepspeed fastapi matplotlib openrlhf pandas peft pyarrow ray tyro vllm"
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked.split()}))\nfrom openrlhf_purm import PenalizedReward\n"
    )
    subprocess.run([sys.executable, "-c", code + f"assert PenalizedReward({purm!r})(['Hi'], ['so'])"], check=True)


def test_a_plain_language_model_is_refused(chat_backbone):
    with pytest.raises(UserError, match=r"LlamaForCausalLM.* has no reward head"):
        RewardModel.from_pretrained(chat_backbone)


def test_going_on_from_a_reward_model_keeps_its_head(purm, pairs_file, tmp_path):
    train_rm(purm, pairs_file, tmp_path, "--adam.lr 1e-9")
    assert means(RewardModel.from_pretrained(tmp_path), PROMPTS, RESPONSES) == pytest.approx(
        means(RewardModel.from_pretrained(purm), PROMPTS, RESPONSES), abs=1e-3
    )


def test_a_folder_with_a_model_is_refused_unless_overwritten_and_other_files_stay(
    purm, chat_backbone, pairs_file, tmp_path
):
    out = shutil.copytree(purm, tmp_path / "rm")
    (out / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"--ckpt\.overwrite"):
        train_rm(chat_backbone, pairs_file, out, "--rm.freeze_backbone")
    with pytest.raises(UserError, match="already holds a model"):
        train_rm(chat_backbone, pairs_file, out, "--ckpt.load_enable")
    with pytest.raises(UserError, match="not a reward model of ours"):
        train_rm(chat_backbone, pairs_file, chat_backbone, "--rm.freeze_backbone --ckpt.overwrite")
    train_rm(chat_backbone, pairs_file, out, "--rm.freeze_backbone --rm.method bt --ckpt.overwrite")
    assert RewardModel.from_pretrained(out).config.method == "bt"
    assert (out / "notes.txt").read_text() == "mine"


def test_a_missing_head_and_a_newer_format_are_refused(purm, tmp_path):
    out = shutil.copytree(purm, tmp_path / "rm")
    save_file({k: v for k, v in weights(purm).items() if k != "head.score.weight"}, out / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks head\.score\.weight"):
        RewardModel.from_pretrained(out)
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        RewardModel.from_pretrained(out)


def test_cached_features_give_the_same_model_without_the_backbone(chat_backbone, pairs_file, tmp_path, monkeypatch):
    flags = f"--rm.freeze_backbone --rm.feature_cache {tmp_path / 'cache'}"
    first = train_rm(chat_backbone, pairs_file, tmp_path / "a", flags)
    embed = RewardModel.embed
    monkeypatch.setattr(
        RewardModel, "embed", lambda self, new, *_: pytest.fail("not cached") if new else embed(self, [])
    )
    torch.testing.assert_close(weights(train_rm(chat_backbone, pairs_file, tmp_path / "b", flags)), weights(first))


def test_an_input_template_writes_openrlhfs_text(chat_backbone, pairs_file, tmp_path):
    model = RewardModel.from_pretrained(
        train_rm(chat_backbone, pairs_file, tmp_path, "--data.input_template 'Q: {}\nA: ' --train.batch_size 16")
    )
    (rendered,) = model.render([make_sample("Hi {0}", "Hello")])
    assert model.tokenizer.decode(rendered.windows[0]) == "Q: Hi {0}\nA: Hello <|im_end|>"


def test_the_papers_presets(chat_backbone, pairs_file, tmp_path):
    purm = RewardModel.from_pretrained(
        train_rm(chat_backbone, pairs_file, tmp_path / "a", "--preset purm-paper --train.batch_size 16")
    )
    sample = next(read_pairs(pairs_file)).chosen
    text = purm.tokenizer.decode(purm.render([sample])[0].windows[0], skip_special_tokens=True)
    assert text == f"Question: {sample.prompt[0].content}\nAnswer: {sample.response}"
    assert purm.config.options == {"sigma_prior": 0, "bounded": True}

    bnrm = RewardModel.from_pretrained(train_rm(chat_backbone, pairs_file, tmp_path / "b", "--preset bnrm-paper"))
    assert (bnrm.config.method, bnrm.config.options["factors"], bnrm.config.options["eta"]) == ("bnrm", 1024, 1e-5)
    base = AutoModel.from_pretrained(chat_backbone)
    assert torch.equal(bnrm.backbone.embed_tokens.weight, base.embed_tokens.weight)  # LoRA leaves these alone.
    assert not torch.equal(bnrm.backbone.layers[0].mlp.up_proj.weight, base.layers[0].mlp.up_proj.weight)
