"""`purm eval` and its statistics."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from openrlhf_purm import RewardModel
from openrlhf_purm.evaluation import metrics, rewardbench
from tests.helpers import call, means, preference_rows, write_jsonl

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
    accuracies = {name: 1.0 for section in rewardbench.WEIGHTS.values() for name in section} | {"math-prm": 0.0}
    assert rewardbench.sections(accuracies) == {
        "Chat": 1,
        "Chat Hard": 1,
        "Safety": 1,
        "Reasoning": 0.5,
        "Score": 0.875,
    }
    del accuracies["donotanswer"]
    assert {"Safety (partial)", "Score (partial)"} < rewardbench.sections(accuracies).keys()


def test_rewardbench_2_needs_every_pair_of_a_prompt():
    assert rewardbench.subset_accuracies(["Math"] * 4, [1, 1, 2, 2], [1, 0, 1, 1]) == {"Math": 0.5}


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
    assert figures["auroc"][ood] > 0.5
    assert f"AUROC of u against {ood}" in call(f"eval {bt} {file} --ood {ood}")[0]
