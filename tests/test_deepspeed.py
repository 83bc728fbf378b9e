"""Two real DeepSpeed ranks on the CPU, and resuming after a kill."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from openrlhf_purm import RewardModel, calibrate
from openrlhf_purm.errors import UserError
from openrlhf_purm.training.launch import start_ranks
from tests.helpers import ODIN, PURM, launcher_environment, means, train_rm, weights

FLAGS = "--adam.lr 1e-3 --adam.eps 1e-4 --train.batch_size 24 --train.batch_tokens 200 --logger.logging_steps 1"
PROMPTS, RESPONSES = ["Hi", "Why?"], ["great kind", "so awful"]


def deepspeed(backbone, data, out, flags):
    environment = launcher_environment()
    launcher = [Path(sys.executable).with_name("deepspeed"), *environment["LAUNCH_FLAGS"].split()]
    line = f"--model.model_name_or_path {backbone} --data.dataset {data} --ckpt.output_dir {out} {flags}"
    command = [*launcher, "--module", "openrlhf_purm.cli.train_rm", *shlex.split(line)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stderr


def curve(folder, tag="train/loss"):
    return [event.value for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


@pytest.mark.parametrize(
    ("stage", "both", "engine"),
    [
        pytest.param(1, "--rm.method brme", "", marks=pytest.mark.long),
        pytest.param(2, ODIN, "", marks=pytest.mark.long),
        (3, "--rm.method purm", "--model.gradient_checkpointing_enable"),
        pytest.param(3, "--rm.method grm --ds.lora.rank 4", "--ds.adam_offload", marks=pytest.mark.long),
    ],
)
def test_two_ranks_give_the_curve_and_the_model_of_one_process(
    stage, both, engine, chat_backbone, pairs_file, test_file, tmp_path
):
    one, two = tmp_path / "one", tmp_path / "two"
    flags = f"{FLAGS} {both} --eval.dataset {test_file} --eval.steps 3 --logger.tensorboard_dir"
    train_rm(chat_backbone, pairs_file, one, f"{flags} {one / 'logs'}")
    log = deepspeed(chat_backbone, pairs_file, two, f"{flags} {two / 'logs'} --ds.zero_stage {stage} {engine}")
    assert f"DeepSpeed trained with ZeRO-{stage} on 2 ranks" in log
    assert len(set(curve(one / "logs"))) > 3
    assert curve(two / "logs") == pytest.approx(curve(one / "logs"), abs=1e-4)
    torch.testing.assert_close(weights(two), weights(one), atol=1e-4, rtol=0)
    scores = [means(RewardModel.from_pretrained(folder), PROMPTS, RESPONSES) for folder in (one, two)]
    assert scores[1] == pytest.approx(scores[0], abs=1e-2)
    calibrations = [vars(RewardModel.from_pretrained(folder).calibration) for folder in (one, two)]
    for name in ("centre", "reward_mean", "reward_std", "typical_posterior"):
        torch.testing.assert_close(calibrations[1][name], calibrations[0][name], atol=2e-3, rtol=2e-3)


def test_purm_train_starts_a_rank_for_each_gpu_and_they_calibrate_as_one(chat_backbone, pairs_file, tmp_path, capfd):
    line = f"--model.model_name_or_path {chat_backbone} --data.dataset {pairs_file} {FLAGS} --ckpt.output_dir"
    os.environ.update(DS_ACCELERATOR="cpu")
    assert start_ranks(2, shlex.split(f"{line} {tmp_path / 'two'}")) == 0
    assert "ZeRO-2 on 2 ranks" in capfd.readouterr().err
    together = RewardModel.from_pretrained(tmp_path / "two")
    alone = calibrate(together, pairs_file)
    torch.testing.assert_close(vars(together.calibration), vars(alone.calibration), atol=2e-3, rtol=1e-3)


@pytest.mark.long
def test_a_resume_under_zero_3_gives_the_unbroken_runs_weights(chat_backbone, pairs_file, tmp_path):
    flags = f"{FLAGS} --rm.method bnrm --rm.options factors 16 mlp_width 16 --ds.zero_stage 3 --ckpt.save_steps 3"
    deepspeed(chat_backbone, pairs_file, tmp_path, flags)
    unbroken = weights(tmp_path)
    (tmp_path / "checkpoints/checkpoint-5/saved").unlink()  # As if it was killed while it saved its last state.
    log = deepspeed(chat_backbone, pairs_file, tmp_path, f"{flags} --ckpt.load_enable")
    assert "step 4/5" in log and "step 3/5" not in log
    torch.testing.assert_close(weights(tmp_path), unbroken, atol=0, rtol=0)


def test_killed_and_resumed_gives_the_unbroken_runs_weights(chat_backbone, pairs_file, tmp_path):
    flags = f"{FLAGS} --train.max_epochs 8 --rm.method bnrm --rm.options factors 16 mlp_width 16 --ckpt.save_steps 7"
    unbroken, out = train_rm(chat_backbone, pairs_file, tmp_path / "a", flags), tmp_path / "b"
    line = (
        f"train --model.model_name_or_path {chat_backbone} --data.dataset {pairs_file} --ckpt.output_dir {out} {flags}"
    )
    with subprocess.Popen([PURM, *line.split()]) as process:
        while process.poll() is None and not (out / "checkpoints/checkpoint-7/saved").exists():
            time.sleep(0.01)
        process.kill()
    assert not (out / "config.json").exists()
    with pytest.raises(UserError, match=r"holds another run.*--ckpt\.load_enable"):
        train_rm(chat_backbone, pairs_file, out, flags)
    with pytest.raises(UserError, match=r"holds another run with another --adam\.lr"):
        train_rm(chat_backbone, pairs_file, out, f"{flags} --ckpt.load_enable --adam.lr 1")
    train_rm(chat_backbone, pairs_file, out, f"{flags} --ckpt.load_enable")
    torch.testing.assert_close(weights(out), weights(unbroken), atol=0, rtol=0)


@pytest.mark.long
def test_weights_and_biases_gets_the_loss(chat_backbone, pairs_file, tmp_path):
    line = f"train --model.model_name_or_path {chat_backbone} --data.dataset {pairs_file}"
    line += f" --ckpt.output_dir {tmp_path / 'rm'}"
    offline = {"WANDB_MODE": "offline", "WANDB_DIR": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    subprocess.run([PURM, *f"{line} {FLAGS} --logger.wandb.key True".split()], env=os.environ | offline, check=True)
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"train/loss" in record.read_bytes()
