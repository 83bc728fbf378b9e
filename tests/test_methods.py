"""Every method against its definition, and through the same training, saving, scoring and rewarding."""

import json
import math
import os
from random import Random

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from openrlhf_purm import PenalizedReward, RewardModel
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.tokenized import tokenized
from openrlhf_purm.errors import UserError
from openrlhf_purm.methods import METHODS, Labels, Prediction, build_method
from openrlhf_purm.training.objective import Objective
from openrlhf_purm.training.whole_step import couples_pairs
from tests.helpers import MINILM, ROOT, call, preference_rows, shell, train_rm, write_jsonl

FINETUNE = "--adam.lr 3e-3 --train.batch_size 16 --train.max_epochs 3"
OPTIONS = {
    "bnrm": "factors 64 mlp_width 64",
    "grm-bnrm": "factors 64 mlp_width 64",
    "rrm": "share 0.1",
    "ensemble": "members 2",
}


@pytest.fixture(scope="module")
def rated(shared):
    return write_jsonl(shared / "rated.jsonl", [row | {"margin": 0.5} for row in preference_rows(120, seed=0)])


@pytest.mark.parametrize("method", [*METHODS, "grm", "grm-bnrm"])
@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "full"])
def test_every_method_learns_saves_and_rewards(method, frozen, chat_backbone, rated, test_file, shared, tmp_path):
    flags = f"--rm.freeze_backbone --train.max_epochs 30 --rm.feature_cache {shared / 'cache'}" if frozen else FINETUNE
    options = f"--rm.options {OPTIONS[method]}" if method in OPTIONS else ""
    train_rm(MINILM if frozen else chat_backbone, rated, tmp_path, f"--rm.method {method} {options} {flags}")
    assert json.loads(call(f"eval {tmp_path} {test_file} --json")[0])[test_file]["accuracy"] > 0.9
    for uncertainty in ("posterior", "drift"):
        core = PenalizedReward(tmp_path, uncertainty=uncertainty, weight=1e-3, drift_origin=0)
        for _ in range(2):
            kind, unkind = core(["Question 1?"] * 2, ["so great kind clear", "so awful rude wrong"], step=True)
        assert kind.reward > unkind.reward and kind.uncertainty != unkind.uncertainty


def loss(name, gap, options=None, target=1.0, margin=0.0):
    chosen, rejected = (Prediction(torch.tensor([value]), torch.zeros(1, 1)) for value in (gap, 0.0))
    labels = Labels(torch.tensor([target]), torch.tensor([margin]), torch.ones(1, 2), torch.zeros(1, dtype=torch.long))
    return float(build_method(name, 1, options or {}).loss(chosen, rejected, labels).mean())


def nll(gap):
    return math.log1p(math.exp(-gap))


@pytest.mark.parametrize("name", ["bt", "margin", "label-smoothing", "inform"])
@pytest.mark.parametrize("target", [0.5, 0.8, 0.0])
def test_a_tie_or_a_soft_label_is_not_trained_as_a_win(name, target):
    smoothed = 0.1 + 0.8 * target if name == "label-smoothing" else target
    expected = torch.nn.functional.binary_cross_entropy_with_logits(torch.tensor(0.7), torch.tensor(smoothed))
    assert loss(name, 0.7, target=target) == pytest.approx(float(expected))


@pytest.mark.parametrize("name", METHODS)
def test_no_method_of_ours_pays_for_the_whole_step_and_a_tie_has_no_favourite(name):
    head = build_method(name, 4, {}).eval()
    assert not couples_pairs(head, 4 * head.backbones)
    for parameter in head.parameters():
        parameter.data.normal_(std=0.1)
    hidden = torch.randn(6, 2, 4 * head.backbones)
    ties = Labels(torch.full((6,), 0.5), torch.zeros(6), torch.ones(6, 2), torch.arange(6))
    assert head.objective(hidden, ties).item() == pytest.approx(head.objective(hidden.flip(1), ties).item())


def test_the_losses_of_the_linear_baselines():
    assert loss("bt", 0.7) == pytest.approx(nll(0.7))
    assert loss("margin", 0.7, margin=2.0) == pytest.approx(nll(0.7 - 2))
    assert loss("label-smoothing", 0.7) == pytest.approx(0.9 * nll(0.7) + 0.1 * nll(-0.7))
    assert loss("rrm", 0.7, target=0.5) == pytest.approx((nll(0.7) + nll(-0.7)) / 2)


def test_margin_is_refused_on_data_without_one(chat_backbone, pairs_file, tmp_path):
    with pytest.raises(UserError, match="needs ratings or a `margin` column"):
        train_rm(chat_backbone, pairs_file, tmp_path, "--model.margin_loss_enable")


@pytest.mark.parametrize("combine", ["mean", "worst", "variance"])
def test_an_ensemble_combines_standardised_members(combine):
    torch.manual_seed(0)
    head, hidden = build_method("heads", 4, {"combine": combine}), torch.randn(50, 4) + 1
    with torch.no_grad():
        for member in head.members:
            member.weight.normal_()
        head.finish(hidden)
        rewards = torch.cat([member(hidden) for member in head.members], dim=1)
        found = head(hidden).mean / rewards.std(0).mean()
    z = (rewards - rewards.mean(0)) / rewards.std(0)
    expected = {"mean": z.mean(1), "worst": z.amin(1), "variance": z.mean(1) - 0.5 * z.var(1)}
    torch.testing.assert_close(found, expected[combine])


def test_a_member_of_an_ensemble_has_a_backbone_to_itself(chat_backbone):
    model = RewardModel.from_backbone(chat_backbone, "ensemble", {"members": 3})
    model.head.members[1].weight.data.normal_()
    model.head(model([[5, 6, 7]]).pooled).parts[0, 1].backward()
    assert [bool(backbone.norm.weight.grad.any()) for backbone in model.backbones] == [False, True, False]


def test_brme_mixes_its_surest_head_with_its_worst_and_trains_one_head_a_pair():
    head = build_method("brme", 1, {"heads": 3})
    head.means.bias.data, head.spreads.bias.data = torch.tensor([1.0, 5, -2]), torch.tensor([0.0, -1, 1])
    assert float(head(torch.zeros(1, 1)).mean.detach()) == pytest.approx(0.4 * 5 + 0.6 * -2)
    head = build_method("brme", 1, {"heads": 3})
    labels = Labels(torch.tensor([0.8]), torch.zeros(1), torch.ones(1, 2), torch.tensor([4]))
    optimizer = torch.optim.Adam(head.means.parameters(), 0.05)
    for _ in range(600):
        head.zero_grad()
        head.objective(torch.tensor([[[1.0], [-1.0]]]), labels).backward()
        optimizer.step()
    assert head.means.weight[:, 0].tolist() == pytest.approx([0, 10 * (0.8 - 0.5), 0], abs=0.1)


def test_rrm_adds_eight_wins_and_six_ties(pairs_file):
    pairs = list(read_pairs(pairs_file))
    augmented = list(build_method("rrm", 1, {}).augment(iter(pairs), Random(0)))
    assert [pair for pair in augmented if not pair.augmented] == pairs and len(augmented) == 15 * len(pairs)
    wins, ties = augmented[1:9], augmented[9:15]
    assert {pair.chosen for pair in wins} == {pairs[0].chosen, pairs[0].rejected}
    assert [pair.target for pair in wins + ties] == [1] * 8 + [0.5] * 6
    assert {side.prompt for pair in wins + ties for side in (pair.chosen, pair.rejected)} == {pairs[0].chosen.prompt}


def test_inform_kl_matches_torch():
    head = build_method("inform", 1, {"latent": 3})
    head.means.bias.data, head.log_variances.bias.data = torch.tensor([1.0, 0, -2]), torch.tensor([0.5, -1, 0])
    posterior = torch.distributions.Normal(head.means.bias, (head.log_variances.bias / 2).exp())
    expected = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum()
    torch.testing.assert_close(head(torch.zeros(1, 1)).regularizer[0], 0.1 * expected)


@pytest.mark.parametrize("attention", ["purm_packed", "sdpa"])
@torch.no_grad()
def test_grm_equals_its_formula_through_the_stock_language_model(chat_backbone, pairs_file, attention):
    model, stock = RewardModel.from_backbone(chat_backbone, "grm"), AutoModelForCausalLM.from_pretrained(chat_backbone)
    model.backbone.set_attn_implementation(attention)
    data = tokenized(read_pairs(pairs_file), model.render, starts=True)
    rows = [data[index] for index in range(4)]
    assert model.tokenizer.decode(rows[0]["chosen"][: rows[0]["start"]]).endswith("assistant\n")
    totals = []
    for row in rows:
        ids, start = torch.tensor(row["chosen"]), row["start"]
        totals.append(-F.cross_entropy(stock(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="sum"))
    expected = 0.99 * math.log(2) - 0.01 * F.logsigmoid(0.1 * torch.stack(totals)).mean()
    torch.testing.assert_close(Objective(model, chat_backbone)(rows, 1.0)["loss"], expected)


def test_a_plugin_method_trains_and_is_needed_to_load(tmp_path):
    rng, plugin = Random(0), f"--plugin {ROOT / 'examples/odin.py'}"
    rows = [row | {"chosen": "the answer is " * rng.randint(0, 4) + row["chosen"]} for row in preference_rows(200, 0)]
    file, correlations = write_jsonl(tmp_path / "long.jsonl", rows), {}
    for method in ("bt", "odin"):
        train = f"train --model.model_name_or_path {MINILM} --data.dataset {file} --ckpt.output_dir {tmp_path / method}"
        call(f"{train} --rm.freeze_backbone --train.max_epochs 50 --rm.method {method} {plugin}")
        figures = json.loads(*call(f"eval {tmp_path / method} {file} --json {plugin}"))
        correlations[method] = figures[file]["length_correlation"]
    assert abs(correlations["odin"]) < 0.15 and correlations["bt"] > 0.4
    del os.environ["PURM_PLUGINS"]  # `--plugin` sets it, for the processes that a command starts.
    refused = shell(f"eval {tmp_path / 'odin'} {file}")  # In a new process: this one may have loaded the plugin.
    assert refused.returncode and "--plugin" in refused.stderr and "Traceback" not in refused.stderr
