"""Choosing pairs and learning from their labels, against Newton's method and a search of every pair."""

import json
from concurrent.futures import Future
from itertools import combinations

import numpy as np
import pytest
from scipy.special import expit

from openrlhf_purm import PenalizedReward, RewardModel, RewardPipeline
from openrlhf_purm.data.sides import make_sample
from openrlhf_purm.errors import UserError
from openrlhf_purm.evaluation.curves import repetition
from openrlhf_purm.model.text_figures import BUCKETS, text_figures
from openrlhf_purm.reward.config import JudgeConfig, PenaltyConfig
from openrlhf_purm.reward.labelling import BACKLOG, Labelling
from openrlhf_purm.reward.pipeline import Label
from openrlhf_purm.reward.repair import DEFAULT_PRIOR
from openrlhf_purm.reward.run_log import Journal
from tests.helpers import call, means, preference_rows, read_jsonl, train_rm, write_jsonl


def against_repetition(count, seed):
    """The rejected response is the chosen one with its last word three more times."""
    rows = preference_rows(count, seed)
    return [row | {"rejected": row["chosen"] + f" {row['chosen'].split()[-1]}" * 3} for row in rows]


def sides(rows):
    return [make_sample(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]


def groups(count, seed):
    """Four responses to each prompt."""
    responses = [sample.response for sample in sides(preference_rows(2 * count, seed))]
    return [make_sample(f"Question {seed}.{place // 4}?", response) for place, response in enumerate(responses)]


def design(model, samples):
    scores = model.score(samples)
    raw = np.array([score.raw_mean for score in scores])
    return np.column_stack([[score.features for score in scores], raw, text_figures(samples)]), raw


def posterior(model, labelled, targets):
    """The weights on [z, r, t] that the labels give, and their precision."""
    root, prior = model.calibration.posterior_root.double().numpy(), DEFAULT_PRIOR
    start = np.diag(np.array([*[np.inf] * len(root), prior.reward, *prior.text, *[prior.words] * BUCKETS]) ** -2.0)
    start[: len(root), : len(root)] = np.linalg.inv(root.T @ root) / prior.features**2
    rows, raw = design(model, labelled)
    d, gaps, weights = rows[0::2] - rows[1::2], raw[0::2] - raw[1::2], np.zeros(len(start))
    for _ in range(100):
        p = expit(gaps + d @ weights)
        precision = start + (d.T * p * (1 - p)) @ d
        weights -= 0.3 * np.linalg.solve(precision, d.T @ (p - targets) + start @ weights)
    return weights, precision


def learning(path):
    reward = PenalizedReward(path)
    calibrations = {"reward": reward.models["reward"].calibration}
    return reward, RewardPipeline(calibrations, PenaltyConfig("none"), learns=True)


def test_purm_repair_gives_the_rewards_of_newtons_method(bt, tmp_path):
    rows, targets = against_repetition(24, seed=5), np.array([1, 1, 0.5] * 8)
    marked = [
        {"prompt": row["prompt"], "response_a": row["chosen"], "response_b": row["rejected"], "winner": winner}
        for row, winner in zip(rows, ["a", "a", "tie"] * 8, strict=True)
    ]
    call(f"repair {bt} {write_jsonl(tmp_path / 'labels.jsonl', marked)} --out {tmp_path / 'out'}")
    model, fresh = RewardModel.from_pretrained(bt), sides(against_repetition(20, seed=6))
    features, raw = design(model, fresh)
    expected = raw + features @ posterior(model, sides(rows), targets)[0]
    found = np.array([score.raw_mean for score in RewardModel.from_pretrained(tmp_path / "out").score(fresh)])
    assert found - found.mean() == pytest.approx(expected - expected.mean(), abs=0.02)
    assert "24 more pairs" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize("method", ["purm", "bnrm --rm.options factors 32 mlp_width 16", "ensemble"])
def test_every_method_learns_a_trick_from_a_few_labels_and_keeps_what_it_knew(
    method, plain_backbone, pairs_file, tmp_path
):
    first = train_rm(
        plain_backbone,
        pairs_file,
        tmp_path / "0",
        f"--rm.freeze_backbone --train.max_epochs 30 --adam.lr 0.02 --rm.method {method}",
    )
    for number in (1, 2):  # A repaired model can be repaired again.
        labels = write_jsonl(tmp_path / "labels.jsonl", against_repetition(20, seed=number))
        call(f"repair {tmp_path / str(number - 1)} {labels} --out {tmp_path / str(number)}")

    def accuracy(folder, rows):
        rewards = np.array(means(RewardModel.from_pretrained(folder), sides(rows)))
        return (rewards[0::2] > rewards[1::2]).mean()

    tricks = against_repetition(40, seed=9)
    # The new labels rightly count against a better response that happens to repeat a word.
    usual = [row for row in preference_rows(120, seed=9) if not repetition(row["chosen"])]
    assert accuracy(first, tricks) < 0.75 and accuracy(tmp_path / "2", tricks) > 0.9
    assert accuracy(tmp_path / "2", usual) >= accuracy(first, usual) - 0.05
    with pytest.raises(UserError, match=r"figures of the text|not one linear layer"):
        call(f"export {tmp_path / '2'}")


def test_the_chosen_pairs_are_the_most_informative_before_and_after_labels(bt):
    (reward, pipeline), samples = learning(bt), groups(6, seed=3)
    model, labelled = reward.models["reward"], sides(against_repetition(10, seed=4))
    rows, raw = design(model, samples)
    for known in ([labelled[0]] * 2, labelled):  # A sample against itself teaches nothing.
        weights, precision = posterior(model, known, 1)

        def worth(pair, weights=weights, covariance=np.linalg.inv(precision)):  # noqa: B008
            d = rows[pair[0]] - rows[pair[1]]
            p = expit(raw[pair[0]] - raw[pair[1]] + d @ weights)
            return p * (1 - p) * d @ covariance @ d

        best = sorted((max(combinations(range(n, n + 4), 2), key=worth) for n in range(0, 24, 4)), key=worth)[::-1]
        scored = reward.score(known)
        pipeline.learn([Label(*two, 1.0) for two in zip(scored[0::2], scored[1::2], strict=True)])
        chosen = pipeline.choose(reward.score(samples), 3)
        assert [(a.sample, b.sample) for a, b in chosen] == [(samples[a], samples[b]) for a, b in best[:3]]


def test_purm_select_writes_what_purm_repair_reads(bt, tmp_path, caplog):
    rows = [{"prompt": sample.prompt[0].content, "response": sample.response} for sample in groups(5, seed=1)]
    file = write_jsonl(tmp_path / "responses.jsonl", rows)
    asked = list(map(json.loads, call(f"select {bt} {file} --count 7")))
    assert len(asked) == 7 and len({row["prompt"] for row in asked[:5]}) == 5
    assert len(call(f"select {bt} {file} --count 99")) <= 5 * 6
    with pytest.raises(UserError):
        call(f"repair {bt} {write_jsonl(tmp_path / 'blank.jsonl', asked)} --out {tmp_path / 'out'}")
    filled = [row | {"winner": winner} for row, winner in zip(asked, ["A", "b", "tie", "a", "a", "", ""], strict=True)]
    call(f"repair {bt} {write_jsonl(tmp_path / 'filled.jsonl', filled)} --out {tmp_path / 'out'}")
    assert RewardModel.from_pretrained(tmp_path / "out").facts["repair_pairs"] == 5


def answered(value):
    future = Future()
    (future.set_exception if isinstance(value, Exception) else future.set_result)(value)
    return future


def test_labels_keep_to_the_budget_survive_a_failure_and_are_learned_again_on_a_resume(bt, tmp_path):
    (reward, pipeline), journal = learning(bt), Journal(tmp_path / "labels.jsonl")
    answers = iter([[1.0, None], OSError("down"), [0.0, 0.5], [1.0]])
    config, states = JudgeConfig(pairs=2, budget=5), []
    labelling = Labelling(pipeline, config, journal, lambda pairs: answered(next(answers)))
    for step in range(1, 7):
        labelling.ask_about(step, reward.score(groups(3, seed=step)))
        labelling.collect()
        states.append(pipeline.state_dict())
    assert labelling.figures == {"judge_labels": 4, "judge_abstentions": 1, "judge_failures": 2}
    assert [(row["step"], row["winner"]) for row in journal] == [(1, "a"), (1, ""), (3, "b"), (3, "tie"), (4, "a")]

    _, resumed = learning(bt)
    resumed.load_state_dict(states[0])
    again = Labelling(resumed, config, journal, lambda pairs: pytest.fail("the budget is spent"))
    again.resume(reward.score)
    again.ask_about(2, probe := reward.score(groups(3, seed=9)))
    assert [one.reward for one in resumed(probe)] == pytest.approx([one.reward for one in pipeline(probe)], abs=0.01)
    assert all(one.repair for one in pipeline(probe)) and len(read_jsonl(journal.path)) == 5


def test_a_judge_that_never_answers_holds_up_no_step(bt, tmp_path):
    reward, pipeline = learning(bt)
    labelling = Labelling(pipeline, JudgeConfig(pairs=1), Journal(tmp_path / "labels.jsonl"), lambda pairs: Future())
    for step in range(1, 2 * BACKLOG):
        labelling.ask_about(step, reward.score(groups(2, seed=step)))
        labelling.collect()
    assert len(labelling.waiting) == BACKLOG
