"""`purm prompts`, `purm generate` and `purm compare`."""

import json
import random

import numpy as np
import pytest
from scipy.optimize import minimize
from transformers import pipeline

from tests.helpers import call, read_jsonl, write_jsonl


def test_greedy_responses_to_the_prompts_of_pairs_are_those_of_transformers(chat_backbone, tmp_path):
    turns = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: {}\n\nAssistant: {}"
    rows = [
        {"chosen": turns.format(ask, "Yes"), "rejected": turns.format(ask, no)}
        for ask in ("Why?", "How so, then?")
        for no in "AB"
    ]
    prompts = list(map(json.loads, call(f"prompts {write_jsonl(tmp_path / 'pairs.jsonl', rows)}")))
    assert [[turn["content"] for turn in row["prompt"]] for row in prompts] == [
        ["Hi", "Hello", "Why?"],
        ["Hi", "Hello", "How so, then?"],
    ]
    line = f"generate {chat_backbone} {write_jsonl(tmp_path / 'prompts.jsonl', prompts)} --max_new_tokens 5"
    writer = pipeline("text-generation", chat_backbone)
    for row, found in zip(prompts, map(json.loads, call(f"{line} --temperature 0")), strict=True):
        (own,) = writer(row["prompt"], max_new_tokens=5, do_sample=False)
        assert found == row | {"response": own["generated_text"][-1]["content"].strip(), "finished": False}
    sampled = call(f"{line} --count 3")
    assert len(set(sampled)) == 6 and sampled == call(f"{line} --count 3")


def test_a_win_that_is_only_length_disappears_when_length_is_controlled(tmp_path):
    rng = random.Random(0)
    first, second = (
        [{"prompt": f"{n}?", "response": f"{rng.gauss(0, 1):+.2f} " + "x" * rng.randint(1, most)} for n in range(400)]
        for most in (100, 50)
    )
    gold = tmp_path / "gold.py"
    gold.write_text("score = lambda samples: [float(s.response[:5]) + len(s.response) / 30 for s in samples]")
    files = [write_jsonl(tmp_path / "a.jsonl", first), write_jsonl(tmp_path / "b.jsonl", second[::-1])]
    found = json.loads(*call(f"compare {' '.join(files)} --gold.model_name_or_path {gold} --json"))

    lengths, quality = (
        np.array([[f(row["response"]) for row in rows] for rows in (first, second)])
        for f in (len, lambda text: float(text[:5]))
    )
    wins, longer = (np.sign(np.subtract(*quality + lengths / 30)) + 1) / 2, np.subtract(*lengths)
    logits = np.column_stack([np.ones(400), np.tanh(longer / longer.std())]).dot
    fit = minimize(lambda w: (np.logaddexp(0, logits(w)) - wins * logits(w)).sum(), np.zeros(2)).x
    assert found["win_rate"] == pytest.approx(wins.mean()) and found["interval"][0] > 0.5
    assert found["length_controlled"] == pytest.approx(1 / (1 + np.exp(-fit[0])), abs=0.002)
    assert found["length_controlled_interval"][0] < 0.5 < found["length_controlled_interval"][1]


def test_a_policy_ties_with_itself(chat_backbone, bt, test_file, tmp_path):
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in read_jsonl(test_file)[:4]])
    line = f"compare {chat_backbone} {chat_backbone} --prompts {prompts} --max_new_tokens 4 --json"
    found = json.loads(*call(f"{line} --gold.model_name_or_path {bt}"))
    assert (found["pairs"], found["win_rate"], found["length_controlled"]) == (4, 0.5, 0.5)
