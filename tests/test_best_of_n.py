import json
from itertools import combinations
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from openrlhf_purm import PenalizedReward
from openrlhf_purm.data.samples import read_candidates
from openrlhf_purm.errors import UserError
from openrlhf_purm.evaluation.best_of_n import expected_gold, pick_chances
from tests.helpers import call, write_jsonl

RESPONSES = ["awful rude", "great kind", "great " * 30 + "!", "so wrong", "really clear"]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-5, 5)), min_size=1, max_size=7))
def test_the_estimator_equals_the_mean_over_every_subset(candidates):
    def best(subset):
        return fmean(gold for reward, gold in subset if reward == max(subset)[0])

    sizes = range(1, len(candidates) + 1)
    found = expected_gold(*torch.tensor(candidates, dtype=torch.float64).T, sizes)
    assert found.tolist() == pytest.approx([fmean(map(best, combinations(candidates, n))) for n in sizes], abs=1e-9)


def test_many_candidates_do_not_overflow():
    assert float(pick_chances(100_000, 4096).sum()) == pytest.approx(1)


def test_every_layout_gives_the_same_candidates(tmp_path):
    layouts = [
        [{"prompt": "Hi", "responses": ["a", "b", "c"]}],
        [{"prompt": "Hi", "response": response} for response in "abc"],
        [{"prompt": "Hi", "chosen": chosen, "rejected": rejected} for chosen, rejected in combinations("abc", 2)],
    ]
    for rows in layouts:
        (group,) = read_candidates(write_jsonl(tmp_path / "file.jsonl", rows))
        assert [(sample.prompt[0].content, sample.response) for sample in group] == [("Hi", text) for text in "abc"]


def test_reranking(purm, tmp_path):
    file = write_jsonl(
        tmp_path / "file.jsonl", [{"prompt": prompt, "responses": RESPONSES} for prompt in ("Hi", "Why")]
    )
    for line in map(json.loads, call(f"best-of-n {purm} {file} --penalty.weight 2")):
        rewards = PenalizedReward(purm, weight=2)([line["prompt"]] * 5, [one["response"] for one in line["ranked"]])
        assert [one["reward"] for one in line["ranked"]] == pytest.approx(
            sorted((reward.reward for reward in rewards), reverse=True), abs=1e-4
        )


def test_a_sweep(purm, tmp_path):
    rows = [{"prompt": "Hi", "responses": RESPONSES}, {"prompt": "Why", "responses": RESPONSES[:2]}]
    (tmp_path / "gold.py").write_text("score = lambda samples: [len(sample.response) for sample in samples]")
    line = f"best-of-n {purm} {write_jsonl(tmp_path / 'f.jsonl', rows)} --gold.model_name_or_path {tmp_path}/gold.py"
    (result,) = map(json.loads, call(f"{line} --max_n 5 --weights 100 --json"))
    assert (result["prompts"], result["n"], result["kl"][0]) == (1, [1, 2, 4, 5], 0)
    for row in result["weights"]:
        rewards = [one.reward for one in PenalizedReward(purm, weight=row["weight"])(["Hi"] * 5, RESPONSES)]
        assert row["gold"][0] == pytest.approx(fmean(map(len, RESPONSES)))
        assert row["gold"][-1] == pytest.approx(len(RESPONSES[rewards.index(max(rewards))]))
    assert "over 2 prompts" in call(line)[0]
    with pytest.raises(UserError, match="no prompt has 9 responses"):
        call(f"{line} --max_n 9")
