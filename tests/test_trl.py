"""TRL's real trainers on our reward."""

import subprocess
import sys
from statistics import fmean

import pytest

from openrlhf_purm import PenalizedReward
from tests import trl_run
from tests.helpers import launcher_environment, read_jsonl
from tests.ppo_helpers import checksum


def replayed(purm, bt, out, steps):
    """One Python object, fed each step of all the ranks at once, gives the rewards that TRL got."""
    lines = [line for path in sorted(out.glob("rank-*.jsonl")) for line in read_jsonl(path)]
    core, found = PenalizedReward(purm, bt, **trl_run.PENALTY), []
    for step in range(steps):
        for training in (False, True):
            batch = [line for line in lines if (line["step"], line["training"]) == (step, training)]
            rewards = core(batch, step=training)
            assert [line["reward"] for line in batch] == pytest.approx(
                [one.reward for one in rewards], abs=2e-3, rel=1e-3
            )
        assert len(rewards) == 8
        found.append(rewards)
    assert any(not line["training"] for line in lines) and all(one.uncertainty for one in found[-1])
    return found


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_it_trains_logs_and_resumes(kind, chat_backbone, purm, bt, tmp_path):
    trl_run.train(kind, chat_backbone, purm, bt, tmp_path, 2)
    history = trl_run.train(kind, chat_backbone, purm, bt, tmp_path, 4).state.log_history
    rewards = replayed(purm, bt, tmp_path, 4)
    for name in ("proxy_reward", "uncertainty", "penalty", "gold_reward"):
        expected = [fmean(getattr(one, name) for one in step) for step in rewards]
        assert [step[name] for step in history if name in step] == pytest.approx(expected, abs=2e-3, rel=1e-3)
    assert checksum(tmp_path / "checkpoint-4") != checksum(chat_backbone)


def test_two_ranks_share_one_state(chat_backbone, purm, bt, tmp_path):
    environment = launcher_environment()
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": environment["LAUNCH_FLAGS"].split()[-1], "WORLD_SIZE": "2"}
    command = [sys.executable, trl_run.__file__, "GRPO", chat_backbone, purm, bt, tmp_path, "3"]
    ranks = [subprocess.Popen(command, env=environment | address | {"RANK": n, "LOCAL_RANK": n}) for n in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert len(list(tmp_path.glob("rank-*"))) == 2
    replayed(purm, bt, tmp_path, 3)
