"""Every example and launch script, with a tiny model."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from openrlhf_purm import RewardModel
from openrlhf_purm.reward.run_log import RunLog, means
from tests.helpers import ROOT, SMOL, call, launcher_environment, preference_rows, save_backbone, write_jsonl
from tests.test_layouts import chat
from tests.test_other_tools import classifier

ROWS = preference_rows(24, seed=0)


def published(folder, *shapes):
    return ",".join(
        write_jsonl(folder / f"{n}.jsonl", [new for row in ROWS for new in shape(*row.values())])
        for n, shape in enumerate(shapes)
    )


def recipe(name, model, data, out):
    flags = f"--model.model_name_or_path {model} --data.dataset {data} --ckpt.output_dir {out} --train.batch_size 8"
    call(f"train --config {ROOT / 'examples/recipes' / name} {flags}")
    model = RewardModel.from_pretrained(out)
    assert len({score.mean for score in model.score(["Hi", "Hi"], ["kind", "rude"])}) == 2
    return model


def test_the_purm_recipe(chat_backbone, tmp_path):
    data = published(
        tmp_path,
        lambda p, c, r: [{"conversation_a": chat(p, r), "conversation_b": chat(p, c), "winner": "model_b"}],
        lambda p, c, r: [{"instruction": p, "input": "", "output_1": c, "output_2": r, "preference": 1}],
        lambda p, c, r: [{"prompt": p, "response": text, "helpfulness": score} for text, score in ((c, 4), (r, 0))],
        lambda p, c, r: [{"prompt": p, "response_0": c, "response_1": r, "better_response_id": 0}],
    )
    assert recipe("purm-llama-8b.yaml", chat_backbone, data, tmp_path / "out").config.method == "purm"


def test_the_bnrm_recipe_for_gemma(tmp_path):
    data = published(
        tmp_path, lambda p, c, r: [{"conv_A": chat(p, c), "conv_B": chat(p, r), "conv_A_rating": 2, "conv_B_rating": 1}]
    )
    model = recipe("bnrm-gemma-2b.yaml", save_backbone(tmp_path / "base", "gemma2", SMOL), data, tmp_path / "out")
    assert (model.config.method, model.config.max_len) == ("bnrm", 1024)


def test_the_bnrm_recipe_on_a_reward_model(tmp_path):
    classifier(tmp_path / "base", "llama", SMOL)
    data = published(tmp_path, lambda p, c, r: [{"chosen": chat(p, c), "rejected": chat(p, r)}])
    assert recipe("bnrm-skywork-8b.yaml", tmp_path / "base", data, tmp_path / "out").config.method == "bnrm"


@pytest.mark.long
def test_the_deepspeed_script_with_the_flags_of_an_openrlhf_script(chat_backbone, pairs_file, tmp_path):
    usual = (
        "--ckpt.save_steps -1 --logger.logging_steps 1 --eval.steps -1 --train.batch_size 32 "
        "--train.micro_batch_size 8 "
        "--ds.param_dtype bf16 --train.max_epochs 1 --data.max_len 8192 --adam.lr 9e-6 --data.apply_chat_template "
        "--data.chosen_key chosen --data.rejected_key rejected --ds.attn_implementation flash_attention_2 "
        "--ds.packing_samples --model.loss_type sigmoid --optim adam --ds.value_head_prefix score"
    )
    environment = launcher_environment() | {"MODEL": chat_backbone, "DATA": pairs_file, "OUT": str(tmp_path)}
    done = subprocess.run(
        [ROOT / "launch/deepspeed/train_rm.sh", *usual.split()], env=environment, capture_output=True, text=True
    )
    assert "DeepSpeed trained with ZeRO-3 on 2 ranks" in done.stderr and done.returncode == 0, done.stderr[-5000:]
    assert RewardModel.from_pretrained(tmp_path).head.score.weight.any()


@pytest.mark.long
def test_the_whole_job_with_the_purm_papers_penalty(chat_backbone, pairs_file, tmp_path):
    flags = f"{pairs_file} {tmp_path} --policy {chat_backbone} --backbone {chat_backbone}"
    flags += " --steps 10 --preset purm-paper"
    subprocess.run([sys.executable, ROOT / "examples/preferences_to_ppo.py", *flags.split()], check=True)
    steps = [means(lines) for _, lines in RunLog(tmp_path / "ppo").samples.steps()]
    assert [step["penalty"] > 0 for step in steps] == [False] * 9 + [True]  # Step 9 ends with the 100th sample seen.
    assert steps[-1]["reward"] == pytest.approx(steps[-1]["proxy_reward"] - 10 * steps[-1]["uncertainty"])
    assert "gold_reward" in steps[-1]


def test_the_wheel_holds_every_file_that_the_package_reads(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "__pycache__", "*.egg-info")
    )
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    files = {path.name for folder in ("openrlhf_purm", "patches") for path in (source / folder).rglob("*.*")}
    assert files <= {name.rpartition("/")[2] for name in zipfile.ZipFile(wheel).namelist()}
