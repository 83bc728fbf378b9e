"""The Python interface gives what the commands give, with no flags or files."""

import json

import datasets
import pytest
import torch
from huggingface_hub import ModelCard

import openrlhf_purm as purm_module
from openrlhf_purm import RewardModel
from tests.helpers import SMOL, call, means, preference_rows, train_rm, weights
from tests.test_other_tools import classifier

ROWS, TEST = preference_rows(120, seed=0), preference_rows(60, seed=1)
SAMPLES = ["Hi", "Why?"], ["great kind", "awful"]


@pytest.mark.parametrize(
    ("pairs", "settings", "flags"),
    [
        (ROWS, {"freeze_backbone": True}, "--rm.freeze_backbone"),
        (
            datasets.Dataset.from_list(ROWS),
            {"method": "brme", "batch_size": 32},
            "--rm.method brme --train.batch_size 32",
        ),
        (
            datasets.Dataset.from_list(ROWS).to_pandas(),
            {"lora_rank": 2, "epochs": 2},
            "--ds.lora.rank 2 --train.max_epochs 2",
        ),
    ],
    ids=["a list", "a Dataset", "a table"],
)
def test_train(pairs, settings, flags, chat_backbone, pairs_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = purm_module.train(chat_backbone, pairs, **settings)
    assert not list(tmp_path.iterdir())
    model.save_pretrained("python")
    torch.testing.assert_close(weights("python"), weights(train_rm(chat_backbone, pairs_file, "command", flags)))


def test_calibrate_evaluate_and_compare(purm, pairs_file, test_file, tmp_path):
    classifier(tmp_path / "theirs", "llama", SMOL)
    theirs = RewardModel.from_pretrained(tmp_path / "theirs")
    renamed = [{"prompt": row["prompt"], "better": row["chosen"], "worse": row["rejected"]} for row in ROWS]
    calibrated = purm_module.calibrate(theirs, renamed, chosen_key="better", rejected_key="worse")
    call(f"calibrate {tmp_path / 'theirs'} {pairs_file} --out {tmp_path / 'command'}")
    assert means(calibrated, *SAMPLES) == pytest.approx(
        means(RewardModel.from_pretrained(tmp_path / "command"), *SAMPLES)
    )
    assert theirs.calibration is None

    figures = purm_module.evaluate(purm, TEST)
    assert json.loads(json.dumps(figures)) == json.loads(*call(f"eval {purm} {test_file} --json"))[test_file]
    found = purm_module.compare({"random": theirs, "ours": purm, "same": calibrated}, TEST)
    assert found["ours"]["lead"] == pytest.approx(figures["accuracy"] - found["random"]["accuracy"])
    assert found["ours"]["lead_interval"][0] > 0 and found["same"]["lead_interval"] == (0, 0)


def test_the_card_says_what_the_model_is_and_its_example_runs(chat_backbone, pairs_file, test_file, tmp_path, capsys):
    line = f"train --model.model_name_or_path {chat_backbone} --data.dataset {pairs_file} --rm.freeze_backbone"
    (result,) = call(f"{line} --eval.dataset {test_file} --ckpt.output_dir {tmp_path / 'a'}")
    RewardModel.from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "b")
    card = ModelCard.load(tmp_path / "b/README.md")
    assert card.content == (tmp_path / "a/README.md").read_text() and "reward-model" in card.data.tags
    for fact in ("`purm`", "120 pairs from `pairs.jsonl`", f"{json.loads(result)[test_file]['accuracy']:.1%} (95%"):
        assert fact in card.text
    assert str(tmp_path.parent) not in card.content
    exec(card.text.split("```")[1].removeprefix("python").replace("PATH OR HUB NAME", str(tmp_path / "b")), {})
    assert len(capsys.readouterr().out.splitlines()[-1].split()) == 3

    (tmp_path / "b/README.md").write_text(mine := card.content + "My notes.")
    purm_module.train(RewardModel.from_pretrained(tmp_path / "a"), ROWS).save_pretrained(tmp_path / "b", overwrite=True)
    assert (tmp_path / "b/README.md").read_text() == mine
