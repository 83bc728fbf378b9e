"""Kills, full disks and damaged files. Each gives a short error, and what was saved earlier stays whole."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow
import pytest
import torch
from safetensors.torch import save_file

from openrlhf_purm import PenalizedReward, RewardModel
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.tokenized import tokenized
from openrlhf_purm.disk import staged
from openrlhf_purm.errors import UserError
from openrlhf_purm.ppo.cpu import private_copy
from openrlhf_purm.reward.gold import Gold
from openrlhf_purm.serving.state_file import StateFile
from tests.helpers import ROOT, call, shell, train_rm, weights

RUN = ROOT / "tests/formats/run-1"
CHECKPOINT = [path.name for path in sorted((ROOT / "tests/formats/checkpoint-1").glob("*"))]
TRAIN = "train --model.model_name_or_path {backbone} --data.dataset {pairs} --ckpt.output_dir {rm} --ckpt.overwrite"


def contents(folder):
    files = (path for path in folder.rglob("*") if "__pycache__" not in path.parts and path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    "line",
    [
        "calibrate {rm} {pairs} --out {rm} --overwrite",
        TRAIN + " --ckpt.save_steps 1 --ckpt.path {tmp}/states",
        "report {run} --out {rm}/report.html",
    ],
)
def test_a_full_disk(line, purm, chat_backbone, pairs_file, tmp_path):
    """The limit on a file's size fails a write as a full disk does, and needs no root."""
    rm = shutil.copytree(purm, tmp_path / "rm")
    (rm / "report.html").write_text("An earlier report")
    before = contents(rm)
    done = shell(
        line.format(rm=rm, backbone=chat_backbone, pairs=pairs_file, run=RUN, tmp=tmp_path),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # Python would keep a truncated .pyc.
    )
    assert done.returncode == 1 and "Make room" in done.stderr and "Traceback" not in done.stderr, done.stderr
    assert contents(rm) == before


@pytest.mark.parametrize("kept", [None, 0, 0.5])
@pytest.mark.parametrize("file", CHECKPOINT)
def test_a_checkpoint_with_a_missing_empty_or_truncated_file(purm, tmp_path, file, kept):
    rm = shutil.copytree(purm, tmp_path / "rm")
    if kept is None:
        (rm / file).unlink()
    else:
        os.truncate(rm / file, int(kept * (rm / file).stat().st_size))
    with pytest.raises(UserError, match=str(rm)):
        RewardModel.from_pretrained(rm)


def test_a_kill_while_saving_keeps_the_earlier_model_and_the_next_save_tidies_up(tmp_path):
    before = {"config.json": "old", "model-00001-of-00002.safetensors": "old", "model.safetensors.bak": "mine"}
    for name, text in before.items():
        (tmp_path / name).write_text(text)
    code = (
        "import os, pathlib; from openrlhf_purm.disk import staged\n"
        "with staged(pathlib.Path()) as new: (new / 'config.json').write_text('half'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    assert {name: (tmp_path / name).read_text() for name in before} == before
    with staged(tmp_path) as new:
        (new / "config.json").write_text("new")
        with pytest.raises(UserError, match="still going on"), staged(tmp_path):
            pass
    assert contents(tmp_path) == {Path("config.json"): b"new", Path("model.safetensors.bak"): b"mine"}


def test_tokenized_pairs_are_not_in_memory_and_have_no_file_for_a_kill_to_leave(
    purm, pairs_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    render, pairs = RewardModel.from_pretrained(purm).render, 100 * list(read_pairs(pairs_file))
    before = pyarrow.total_allocated_bytes()
    data = tokenized(pairs, render)
    assert pyarrow.total_allocated_bytes() - before < data.data.nbytes / 100
    assert not list(tmp_path.iterdir()) and data[-1]["chosen"] == render([pairs[-1].chosen])[0].windows[0]


def test_a_truncated_run(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    for file in run.glob("*.jsonl"):
        os.truncate(file, file.stat().st_size - 20)
    assert call(f"report {run} --out {tmp_path / 'report.html'}") == [str(tmp_path / "report.html")]
    os.truncate(run / "run.json", 20)
    with pytest.raises(UserError, match=r"run\.json is damaged"):
        call(f"report {run}")


def test_a_report_does_not_replace_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="is not a file"):
        call(f"report {RUN} --out {tmp_path / 'pipe'}")


def test_damaged_cached_features_are_computed_again(chat_backbone, pairs_file, tmp_path):
    flags = f"--rm.freeze_backbone --train.max_epochs 2 --rm.feature_cache {tmp_path / 'cache'}"
    first = weights(train_rm(chat_backbone, pairs_file, tmp_path / "first", flags))
    (shard,) = (tmp_path / "cache").rglob("*.safetensors")
    os.truncate(shard, 100)
    torch.testing.assert_close(weights(train_rm(chat_backbone, pairs_file, tmp_path / "second", flags)), first)


def test_a_servers_state_file_is_not_replaced_if_it_cannot_be_used(purm, bt, tmp_path):
    excess, drift = (PenalizedReward(purm, uncertainty=name).pipeline for name in ("excess", "drift"))
    StateFile(drift, file := tmp_path / "state", 0, fresh=False)
    saved = file.read_bytes()
    for other in (excess, PenalizedReward(bt, uncertainty="drift").pipeline):
        with pytest.raises(UserError, match=r"another reward model, or to another penalty.*--fresh_state"):
            StateFile(other, file, 0, fresh=False)
    assert file.read_bytes() == saved
    save_file({"mean": torch.ones(32), "centre": torch.ones(32), "seen": torch.tensor(200)}, file)  # Format 1.
    assert StateFile(drift, file, 0, fresh=False).pipeline.state_dict()["0.uncertainty.mean"].all()
    os.truncate(file, 20)
    with pytest.raises(UserError, match="is damaged"):
        StateFile(drift, file, 0, fresh=False)
    StateFile(excess, file, 0, fresh=True)


def test_gold_lets_a_failed_gpu_end_its_process():
    def score(samples):
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    with pytest.raises(torch.AcceleratorError):
        Gold(score)([None])


def test_the_openrlhf_copy_is_whole_after_a_kill_and_with_several_processes_at_once_offline(tmp_path):
    cache = tmp_path / "cache"
    settings = {
        "PURM_CACHE": str(cache),
        "PURM_OPENRLHF_WHEEL": str(private_copy._wheel(tmp_path)),
        "PIP_NO_INDEX": "1",
    }
    prepare = "from openrlhf_purm.ppo.cpu.private_copy import prepare; prepare()"
    killed = "import os, patch_ng; patch_ng.PatchSet.apply = lambda *_, **__: os.kill(os.getpid(), 9)\n"

    def start(first=""):
        return subprocess.Popen([sys.executable, "-c", first + prepare], env=os.environ | settings)

    assert start(killed).wait() == -signal.SIGKILL
    assert list(cache.rglob("*.py")) and not list(cache.glob("openrlhf-*"))
    assert [process.wait() for process in [start() for _ in range(6)]] == [0] * 6
    (copy,) = cache.glob("openrlhf-*")
    assert contents(copy) == contents(private_copy.prepare())
