import json

import pytest
import torch

from openrlhf_purm import RewardModel
from openrlhf_purm.errors import UserError
from tests.helpers import call, means, train_rm

SAMPLES = ["Hi", "Hi", "Why?"], ["great kind", "awful", "so very clear"]


@pytest.fixture(scope="module")
def bnrm(shared, chat_backbone, pairs_file):
    flags = "--rm.freeze_backbone --rm.method bnrm --rm.options factors 32 mlp_width 16 --train.max_epochs 20"
    return train_rm(chat_backbone, pairs_file, shared / "factors", f"{flags} --adam.lr 1e-2")


def factors(line):
    return json.loads(call(f"factors {line} --json")[0])


def test_the_factors_account_for_the_reward(bnrm, pairs_file):
    found = factors(f"{bnrm} {pairs_file}")
    assert 0 < found["main"] <= found["used"] <= found["alive"] == factors(bnrm)["alive"] < found["factors"] == 32
    assert sum(one["share"] for one in found["each"]) == pytest.approx(1, abs=1e-4)
    first = found["each"][0]
    assert f"\n  {first['factor']} " in call(f"factors {bnrm} {pairs_file}")[0]
    assert not {"awful", "rude", "broken", "wrong"} & set(first["examples"][0].split())

    split = factors(f"{bnrm} --prompt Hi --response 'great kind'")
    assert split["mean"] == pytest.approx(means(RewardModel.from_pretrained(bnrm), *SAMPLES)[0], abs=1e-4)
    assert sum(one["part"] for one in split["parts"]) == pytest.approx(split["mean"], abs=1e-3)


def test_pruning_changes_no_reward(bnrm, pairs_file, tmp_path):
    found = factors(f"{bnrm} {pairs_file} --prune --out {tmp_path}")
    whole, pruned = map(RewardModel.from_pretrained, (bnrm, tmp_path))
    assert found["factors"] == found["alive"] == len(pruned.calibration.centre) < 32
    assert means(pruned, *SAMPLES) == pytest.approx(means(whole, *SAMPLES), abs=1e-3)


def test_edits_change_only_their_factors_and_the_model_is_recalibrated(bnrm, pairs_file, tmp_path):
    first, second = (one["factor"] for one in factors(f"{bnrm} {pairs_file}")["each"][:2])
    factors(f"{bnrm} {pairs_file} --off {first} --scale {second} 3 --out {tmp_path}")
    before, after = map(RewardModel.from_pretrained, (bnrm, tmp_path))
    expected = before.head.phi_mean.detach().clone()
    expected[first], expected[second] = 0, 3 * expected[second]
    torch.testing.assert_close(after.head.phi_mean.detach(), expected)
    assert after.calibration.reward_std != before.calibration.reward_std


def test_switching_off_the_length_factors(bnrm, pairs_file, tmp_path):
    sizes = sorted(abs(one["length"]) for one in factors(f"{bnrm} {pairs_file}")["each"])
    limit = (sizes[-2] + sizes[-1]) / 2
    assert len(factors(f"{bnrm} {pairs_file} --off_length {limit} --out {tmp_path}")["each"]) == len(sizes) - 1


def test_mistakes(bnrm, purm, pairs_file, tmp_path):
    for line, cause in {
        purm: "only BNRM has factors",
        f"{bnrm} {pairs_file} --off 1": "--out goes with",
        f"{bnrm} --off 1 --out {tmp_path}": "must be recalibrated",
        f"{bnrm} {pairs_file} --off 32 --out {tmp_path}": "there is no factor 32",
    }.items():
        with pytest.raises(UserError, match=cause):
            factors(line)
