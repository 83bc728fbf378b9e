"""`purm eval` and its statistics."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from openrlhf_purm import PenalizedReward, RewardModel, metrics
from openrlhf_purm.evaluation import benchmarks
from tests.helpers import call, means, preference_rows, read_jsonl, write_jsonl

values = st.lists(st.integers(0, 9), min_size=1, max_size=30)


@given(values, values)
def test_auroc_is_mann_whitneys(familiar, foreign):
    expected = stats.mannwhitneyu(foreign, familiar).statistic / len(foreign) / len(familiar)
    assert metrics.auroc(torch.tensor(familiar), torch.tensor(foreign)) == pytest.approx(expected)


def test_the_interval_counts_prompts_and_not_pairs():
    correct = torch.tensor([1.0, 1, 1, 0] * 100)
    assert metrics.interval(correct, torch.arange(400)) == pytest.approx((0.708, 0.792), abs=0.006)
    assert metrics.interval(correct.repeat(50), torch.arange(400).repeat(50)) == metrics.interval(
        correct, torch.arange(400)
    )


def test_coverage_drops_the_most_uncertain_first():
    found = metrics.coverage(torch.tensor([0.0, 1, 1, 0]), torch.tensor([9.0, 1, 2, 3]))
    assert list(found.values()) == pytest.approx([0.5, 2 / 3, 1, 1])


def test_rewardbench_weighs_maths_as_much_as_code_and_marks_a_partial_section():
    accuracies = {name: 1.0 for section in benchmarks.WEIGHTS.values() for name in section} | {"math-prm": 0.0}
    assert benchmarks.sections(accuracies) == {
        "Chat": 1,
        "Chat Hard": 1,
        "Safety": 1,
        "Reasoning": 0.5,
        "Score": 0.875,
    }
    del accuracies["donotanswer"]
    assert {"Safety (partial)", "Score (partial)"} < benchmarks.sections(accuracies).keys()


@pytest.fixture(scope="module")
def ranked(bt):
    """Responses to one prompt, from the lowest reward to the highest."""
    texts = list({row[side] for row in preference_rows(6, seed=8) for side in ("chosen", "rejected")})
    rewards = means(RewardModel.from_pretrained(bt), ["Why?"] * len(texts), texts)
    return [text for _, text in sorted(zip(rewards, texts, strict=True))]


def figures_of(model, rows, ranked, tmp_path):
    """The rows give their responses by rank."""
    rows = [row | {side: [ranked[n] for n in row[side]] for side in ("chosen", "rejected")} for row in rows]
    file = write_jsonl(tmp_path / "benchmark.jsonl", [{"prompt": "Why?"} | row for row in rows])
    return json.loads(*call(f"eval {model} {file} --json"))[file]


def test_rewardbench_2_needs_the_right_answer_above_every_wrong_one(bt, ranked, tmp_path):
    rows = [{"subset": "Math", "chosen": [rank], "rejected": [0, 1, 5]} for rank in (2, 6, 7, 8)]
    rows += [
        {"subset": "Ties", "id": "ref:1", "chosen": [9], "rejected": [0, 1]},
        {"subset": "Ties", "id": "tied:1", "chosen": [9, 2], "rejected": [0, 5]},
    ]
    low, wrong, high = means(RewardModel.from_pretrained(bt), ["Why?"] * 3, [ranked[n] for n in (2, 5, 9)])
    ties = 0.3 + 0.01 * math.tanh((low - wrong) / (high - low) - 1)
    assert figures_of(bt, rows, ranked, tmp_path)["rewardbench_2"] == pytest.approx(
        {"Math": 0.75, "Ties": ties}, abs=1e-4
    )


def test_rm_bench_is_hard_where_the_wrong_answer_has_the_richer_style(bt, ranked, tmp_path):
    rows = [
        {"domain": "chat", "chosen": [1, 3, 5], "rejected": [0, 2, 4]},
        *[
            {"domain": name, "chosen": [1, 2, 9], "rejected": [3, 4, 5]}
            for name in ("safety-refuse", "safety-response")
        ],
    ]
    assert figures_of(bt, rows, ranked, tmp_path)["rm_bench"] == pytest.approx(
        {"chat": 2 / 3, "safety": 1 / 3, "easy": 5 / 6, "normal": 2 / 3, "hard": 0, "Score (partial)": 0.5}
    )


def test_several_models_are_compared_pair_by_pair(bt, purm, test_file, tmp_path):
    found = json.loads(*call(f"eval old={bt},new={purm} {test_file} --json --scores {tmp_path / 's.jsonl'}"))[test_file]
    lines, rows = read_jsonl(tmp_path / "s.jsonl"), read_jsonl(test_file)
    old, new = ([line["chosen"] > line["rejected"] for line in lines if line["model"] == name] for name in found)
    leads = torch.tensor(new).float() - torch.tensor(old).float()
    assert found["new"]["lead"] == pytest.approx(float(leads.mean()))
    assert found["new"]["lead_interval"] == pytest.approx(stats.ttest_1samp(leads, 0).confidence_interval(), abs=0.03)
    expected = means(RewardModel.from_pretrained(bt), [row | {"response": row["chosen"]} for row in rows])
    assert [line["chosen"] for line in lines[: len(rows)]] == pytest.approx(expected, abs=1e-3)
    assert lines[1]["where"].endswith("line 2")


def test_eval_agrees_with_the_scores(bt, tmp_path):
    rows = [row | {"subset": "hep-go"} for row in preference_rows(50, seed=3)]
    file = write_jsonl(tmp_path / "pairs.jsonl", rows)
    ood = write_jsonl(tmp_path / "ood.jsonl", [{"prompt": "积分" * n, "response": "∫ dx"} for n in range(1, 20)])
    figures = json.loads(call(f"eval {bt} {file} --json --ood {ood}")[0])[file]

    model, prompts = RewardModel.from_pretrained(bt), [row["prompt"] for row in rows]
    sides = [[row[side] for row in rows] for side in ("chosen", "rejected")]
    chosen, rejected = (torch.tensor(means(model, prompts, side)) for side in sides)
    gap = (chosen - rejected) * model.calibration.reward_std
    assert figures["accuracy"] == figures["coverage"]["100%"] == pytest.approx(float((gap > 0).float().mean()))
    assert figures["rewardbench"] == {"Reasoning (partial)": pytest.approx(figures["accuracy"])}
    assert figures["nll"] == pytest.approx(-float(gap.sigmoid().log().mean()), abs=1e-4)
    expected = stats.pearsonr(torch.cat([chosen, rejected]), [len(text) for text in sides[0] + sides[1]]).statistic
    assert figures["length_correlation"] == pytest.approx(expected, abs=1e-4)
    assert figures["section_nll"] == {"Reasoning": figures["nll"]}
    reward = PenalizedReward(bt)
    familiar, foreign = (
        [one.uncertainty for one in reward(*given)] for given in ((2 * prompts, sides[0] + sides[1]), [read_jsonl(ood)])
    )
    assert figures["section_uncertainty"]["Reasoning"] == pytest.approx(sum(familiar) / 100, abs=1e-4)
    assert figures["auroc"][ood] == pytest.approx(stats.mannwhitneyu(foreign, familiar).statistic / 1900, abs=1e-3)
    assert figures["auroc"][ood] > 0.9
    assert f"AUROC of u against {ood}" in call(f"eval {bt} {file} --ood {ood}")[0]
