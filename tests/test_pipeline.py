"""The reward pipeline alone, on made-up scores: no model, Ray or server."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

from openrlhf_purm import RewardPipeline
from openrlhf_purm.data.sides import make_sample
from openrlhf_purm.errors import UserError
from openrlhf_purm.model.score import Score
from openrlhf_purm.reward.config import PenaltyConfig
from openrlhf_purm.reward.pipeline import Scored
from openrlhf_purm.uncertainty import Calibration
from tests.test_uncertainty import CALIBRATION, predictions

OTHER = Calibration.fit(predictions(99, 5), torch.arange(98).view(-1, 2), torch.full((49,), 0.6))
PENALTIES = [
    {"uncertainty": "posterior"},
    {"uncertainty": "std", "shaping": "par"},
    {"uncertainty": "drift", "drift_origin": 50},
    {"uncertainty": "overlap", "window": 120, "raw_units": True},
    {"uncertainty": "excess", "trusted": 0},
]


def pipeline(calibration=CALIBRATION, **penalty):
    return RewardPipeline({"reward": calibration}, PenaltyConfig.of(**penalty))


def scored(rewards, prompts=None):
    def score(r):
        raw = float(CALIBRATION.reward_mean + r * CALIBRATION.reward_std)
        return Score(r, raw, 0.5 + r % 1, np.array([raw, r**2, 1], dtype=np.float32), 0, 0)

    return [
        Scored(make_sample(p, "A"), [score(r)]) for r, p in zip(rewards, prompts or "Q" * len(rewards), strict=True)
    ]


def column(rewards, name="reward"):
    return [getattr(one, name) for one in rewards]


@pytest.mark.parametrize("penalty", PENALTIES, ids=lambda penalty: penalty["uncertainty"])
@given(seed=st.integers(0, 99), size=st.integers(1, 60), restart=st.integers(0, 239))
def test_rewards_do_not_depend_on_how_a_step_arrives_or_on_a_restart(penalty, seed, size, restart):
    rng = np.random.default_rng(seed)
    steps = [scored(rng.normal(step, size=60).tolist(), rng.choice(list("abcde"), 60).tolist()) for step in range(4)]
    whole, pieces, found = pipeline(**penalty), pipeline(**penalty), []
    expected = [reward for step in steps for reward in whole.step(step)]
    for step in steps:
        for first in range(0, 60, size):
            if len(found) <= restart < len(found) + size:
                state, pieces = save(pieces.state_dict()), pipeline(**penalty)
                pieces.load_state_dict(load(state))
            pieces(steps[0])  # An evaluation changes nothing.
            found += pieces(step[first : first + size], training=True)
        pieces.end_step()
    assert column(found) == pytest.approx(column(expected), rel=1e-4, abs=1e-4) and any(column(expected, "penalty"))
    assert column(found) == pytest.approx([one.proxy_reward - one.penalty for one in found])


def test_excess_spares_a_runs_first_step_and_then_peaks_where_it_says():
    excess = pipeline(uncertainty="excess")
    assert column(excess(scored([-9, 2, 3, 5])), "penalty") == pytest.approx([0, 0, 0.2, 1.8], abs=1e-4)  # No run yet.
    assert column(excess.step(scored([3, 4, 6, 7]))) == pytest.approx([3, 4, 6, 7])
    excess.step(scored([100]))
    assert column(excess(scored([5, 7, 9])), "penalty") == pytest.approx([0, 0, 0.8], abs=1e-4)
    best = max(excess(scored([n / 4 for n in range(60)])), key=lambda one: one.reward)
    assert best.proxy_reward == pytest.approx(5 + 2 + 1 / (2 * 0.2))


def test_par_is_the_sigmoid_of_the_lead_over_each_prompts_reference():
    par = pipeline(shaping="par", scale=2)
    par.start_from(scored([0, 2, 7], "aab"))
    par.step(scored([50], "a"))
    expected = torch.sigmoid(2 * torch.tensor([3 - 1, 3 - 7, 3 - 4]))
    assert column(par(scored([3, 3, 3], "abc"))) == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize("penalty", [{"uncertainty": "none"}, {"uncertainty": "excess"}, {"shaping": "par"}])
def test_a_true_uncertainty_is_logged_whatever_the_penalty(penalty):
    samples = scored([0, 1, 9])
    assert column(pipeline(**penalty).step(samples), "uncertainty") == column(pipeline()(samples), "uncertainty")


def test_each_of_several_models_has_its_weight_its_uncertainty_and_its_figures():
    both = RewardPipeline({"helpful": CALIBRATION, "safe": OTHER}, PenaltyConfig("posterior", 0.5), [1, 3], 10)
    (first, second) = scored([1, 2])
    (helpful,), (safe,) = pipeline(weight=0.5)([first]), pipeline(OTHER, weight=0.5)([second])
    (found,) = both([Scored(first.sample, [*first.scores, *second.scores], rule_reward=1)])
    assert found.reward == pytest.approx(helpful.reward + 3 * safe.reward + 10)
    assert found.reward == pytest.approx(found.proxy_reward - found.penalty + 10)
    figures = found.figures()
    assert (figures["helpful/uncertainty"], figures["safe/penalty"]) == (helpful.uncertainty, safe.penalty)


def test_a_state_goes_only_with_its_models_and_its_penalty():
    state = pipeline(uncertainty="excess").state_dict()
    for other in (pipeline(OTHER, uncertainty="excess"), pipeline(uncertainty="excess", trusted=1), pipeline()):
        with pytest.raises(UserError, match="another reward model, or to another penalty"):
            other.load_state_dict(state)


@pytest.mark.parametrize(
    ("penalty", "cause"),
    [
        ({"drift_rate": 0.5}, r"To use it, add --penalty\.uncertainty drift"),
        ({"uncertainty": "drift", "drift_rate": 2}, "drift_rate must be above 0 and at most 1"),
        ({"uncertainty": "overlap", "window": "many"}, "`window` must be of type int"),
        ({"uncertainty": "postrior"}, "postrior is unknown"),
        ({"uncertainty": "excess", "shaping": "par"}, "both shapings"),
        ({"calibration": None}, "purm calibrate"),
    ],
)
def test_settings_that_cannot_work(penalty, cause):
    with pytest.raises(UserError, match=cause):
        pipeline(**penalty)
