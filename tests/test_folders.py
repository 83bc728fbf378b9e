"""No command destroys its input, another command's output, or a file of the user's."""

import shutil

import pytest

from openrlhf_purm import folders
from openrlhf_purm.errors import UserError
from tests.helpers import ROOT, call, preference_rows, shell, train_rm, write_jsonl
from tests.test_faults import contents

PPO = "{base} --ckpt.output_dir {out} --ckpt.overwrite"
TRAIN = "train --model.model_name_or_path {model} --data.dataset {pairs} --ckpt.output_dir {out} --ckpt.overwrite"


@pytest.mark.parametrize(
    ("earlier", "own", "line", "cause"),
    [
        (None, "evaluations.jsonl", PPO + " --eval.dataset {own}", "is an input of this command"),
        ("run", "samples.jsonl", PPO + " --data.prompt_dataset {own}", "is an input of this command"),
        ("run", "checkpoints/_actor/a.jsonl", PPO + " --data.prompt_dataset {own}", "is an input of this command"),
        (None, "best/notes.txt", PPO, "holds best, which would be replaced"),
        ("run", "best/notes.txt", PPO, "no run wrote it"),
        (None, "tensorboard/mine", PPO, "holds tensorboard"),
        (None, "steps.jsonl", PPO, "holds steps.jsonl"),
        ("model", None, PPO, "holds a reward model"),
        ("run", None, TRAIN, "holds a PPO run"),
        (None, "tokenizer.json", TRAIN, "holds tokenizer.json"),
        (None, "checkpoints/checkpoint-5/weights", TRAIN, "another tool's checkpoints"),
        ("run", None, "calibrate {rm} {pairs} --out {out} --overwrite", "holds a PPO run"),
        (None, "model.safetensors", "export {rm} --out {out}", "holds model.safetensors"),
        (None, "pairs.jsonl", "demo --out {out}", "holds pairs.jsonl"),
        ("run", None, "report {out} --out {out}/samples.jsonl", "is part of a PPO run"),
        ("run", "notes.txt", "report {out} --out {own}", "is not a web page"),
    ],
)
def test_refusals_change_nothing(earlier, own, line, cause, base, purm, chat_backbone, pairs_file, tmp_path):
    out = tmp_path / "out"
    if earlier:
        shutil.copytree({"run": ROOT / "tests/formats/run-1", "model": purm}[earlier], out)
    if own:
        (out / own).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(out / own, [{"input": "Hi"}])
    before = contents(out)
    with pytest.raises(UserError, match=cause):
        call(line.format(base=base, out=out, own=out / str(own), rm=purm, model=chat_backbone, pairs=pairs_file))
    assert contents(out) == before


def test_no_model_is_saved_into_a_folder_that_another_process_has_claimed(purm, pairs_file, tmp_path):
    with folders.claim(tmp_path, folders.REWARD_MODEL):
        done = shell(f"calibrate {purm} {pairs_file} --out {tmp_path}")
    assert done.returncode == 1 and "still going on" in done.stderr and not list(tmp_path.iterdir())


def test_training_does_not_resume_on_changed_data(chat_backbone, tmp_path):
    flags = "--train.batch_size 8 --ckpt.save_steps 2 --ckpt.load_enable"
    train_rm(chat_backbone, write_jsonl(tmp_path / "a.jsonl", preference_rows(24, 0)), tmp_path / "out", flags)
    before, changed = contents(tmp_path / "out"), write_jsonl(tmp_path / "a.jsonl", preference_rows(24, 1))
    with pytest.raises(UserError, match="the data has changed"):
        train_rm(chat_backbone, changed, tmp_path / "out", flags)
    assert contents(tmp_path / "out") == before
    train_rm(chat_backbone, changed, tmp_path / "out", f"{flags} --ckpt.overwrite")
    assert contents(tmp_path / "out") != before
