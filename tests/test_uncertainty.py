"""Each uncertainty against its formula, and the reward core around them."""

import asyncio
from statistics import fmean, stdev

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from openrlhf_purm import PenalizedReward, RewardModel, Sample
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.errors import UserError
from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.reward.batcher import Batcher
from openrlhf_purm.reward.gold import Gold
from openrlhf_purm.uncertainty.calibration import Calibration
from openrlhf_purm.uncertainty.drift import Drift, distance
from openrlhf_purm.uncertainty.overlap import Overlap, bhattacharyya
from openrlhf_purm.uncertainty.posterior import Posterior

PROMPTS, RESPONSES = ["Hi"] * 3, ["great kind", "awful", "∫ 積分 dx"]


def predictions(count, seed, shift=0.0):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(count, 3, generator=generator) @ torch.tensor([[1.0, 0.5, 0], [0, 1, 0], [0, 0, 0.5]]) + 2
    return Prediction(features[:, 0] + shift, features + shift, torch.rand(count, generator=generator) + 0.2)


POPULATION = predictions(20_000, 0)
CALIBRATION = Calibration.fit(
    POPULATION, torch.arange(20_000).view(-1, 2), torch.sigmoid(POPULATION.mean[0::2] - POPULATION.mean[1::2])
)
CENTRE = POPULATION.features.mean(0)


def test_posterior_is_the_laplace_approximation_of_the_last_layer():
    differences = POPULATION.features[0::2] - POPULATION.features[1::2]
    hessian = torch.autograd.functional.hessian(
        lambda weights: -torch.nn.functional.logsigmoid(differences @ weights).sum(), torch.tensor([1.0, 0, 0])
    )
    new = predictions(5, 1)
    z = new.features - CENTRE
    expected = (z * torch.linalg.solve(hessian, z.T).T).sum(1).sqrt()
    torch.testing.assert_close(Posterior(CALIBRATION)(new), expected, rtol=2e-3, atol=0)


def test_drift_is_the_whitened_product_with_a_running_mean():
    drift, first, second = Drift(CALIBRATION, drift_origin=0), predictions(8, 1, shift=1), predictions(8, 2, shift=2)
    assert drift(first).tolist() == [0] * 8
    drift.observe(first)
    drift.observe(second)
    m = 0.8 * 0.2 * (first.features.mean(0) - CENTRE) + 0.2 * (second.features.mean(0) - CENTRE)
    expected = (second.features - CENTRE) @ torch.linalg.solve(POPULATION.features.T.cov(), m)
    torch.testing.assert_close(drift(second), expected, rtol=2e-3, atol=1e-3)


def mean_overlap(new, population):
    return torch.stack(
        [bhattacharyya(m, s, population.mean, population.std).mean() for m, s in zip(new.mean, new.std, strict=True)]
    )


def test_overlap_against_the_stored_population():
    new = predictions(40, 1)
    torch.testing.assert_close(Overlap(CALIBRATION, window=0)(new), mean_overlap(new, POPULATION), atol=1e-3, rtol=0)


def test_overlap_against_a_window_spares_the_first_99_and_forgets_the_oldest():
    overlap, seen, new = Overlap(CALIBRATION, window=150), predictions(200, 1), predictions(5, 2)
    overlap.observe(seen[:99])
    assert overlap(new).tolist() == [0] * 5
    overlap.observe(seen[99:100])
    torch.testing.assert_close(overlap(new), mean_overlap(new, seen[:100]), atol=1e-3, rtol=0)
    overlap.observe(seen[100:])
    torch.testing.assert_close(overlap(new), mean_overlap(new, seen[50:]), atol=1e-3, rtol=0)


@given(st.integers(0, 99), st.floats(0, 2.5), st.floats(-5, 3))
def test_overlap_is_exact_however_wide_narrow_or_far_the_rollouts_are(seed, log_spread, log_std):
    normal = torch.randn(2, 400, generator=torch.Generator().manual_seed(seed))
    seen = Prediction(normal[0] * 10**log_spread, normal.T, (log_std + normal[1]).exp())
    overlap, resumed = Overlap(CALIBRATION, window=120), Overlap(CALIBRATION, window=120)
    for part in (slice(50), slice(50, 300), slice(300, 400)):
        overlap.observe(seen[part])
    resumed.restore(overlap.state)
    for found in (overlap(seen[-20:]), resumed(seen[-20:])):
        torch.testing.assert_close(found, mean_overlap(seen[-20:], seen[-120:]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("uncertainty", ["posterior", "std"])
def test_on_its_training_data_r_is_standard_and_u_averages_one(purm, pairs_file, uncertainty):
    samples = [side for pair in read_pairs(pairs_file) for side in (pair.chosen, pair.rejected)]
    rewards = PenalizedReward(purm, uncertainty=uncertainty)(samples)
    proxy = [reward.proxy_reward for reward in rewards]
    assert (fmean(proxy), stdev(proxy)) == pytest.approx((0, 1), abs=1e-3)
    assert fmean(reward.uncertainty for reward in rewards) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("uncertainty", ["posterior", "std", "overlap", "drift"])
def test_the_reward_is_r_minus_lambda_u_and_u_varies_within_a_prompt(purm, uncertainty):
    core = PenalizedReward(purm, uncertainty=uncertainty, weight=0.7, drift_origin=0)
    rewards = [core(PROMPTS, RESPONSES, step=True) for _ in range(2)][1]
    assert len({reward.uncertainty for reward in rewards}) == 3
    for reward in rewards:
        assert reward.penalty == 0.7 * reward.uncertainty
        assert reward.reward == reward.proxy_reward - reward.penalty


def test_only_a_step_moves_a_penalty_that_follows_the_run(purm):
    core = PenalizedReward(purm, uncertainty="drift", drift_origin=0)
    before = core(PROMPTS, RESPONSES)
    assert core(PROMPTS, RESPONSES) == core(PROMPTS, RESPONSES, step=True) == before
    assert core(PROMPTS, RESPONSES) != before


def test_raw_units(purm):
    scores = RewardModel.from_pretrained(purm).score(PROMPTS, RESPONSES)
    rewards = PenalizedReward(purm, uncertainty="std", raw_units=True)(PROMPTS, RESPONSES)
    assert [(r.proxy_reward, r.uncertainty) for r in rewards] == [(s.raw_mean, s.raw_std) for s in scores]


def test_an_uncertainty_that_the_method_lacks_is_refused(bt):
    with pytest.raises(UserError, match="overlap needs a method with a standard deviation"):
        PenalizedReward(bt, uncertainty="overlap")


@pytest.mark.parametrize("uncertainty", ["posterior", "drift"])
def test_gold_has_its_own_tokenizer_and_never_changes_the_reward(purm, bt, uncertainty):
    def rewards(gold):
        return PenalizedReward(purm, gold, uncertainty=uncertainty, drift_origin=0)(PROMPTS, RESPONSES, step=True)

    without, watched = rewards(None), rewards(bt)
    assert [reward.gold_reward for reward in watched] == [
        s.mean for s in RewardModel.from_pretrained(bt).score(PROMPTS, RESPONSES)
    ]
    for broken in (
        lambda samples: 1 / 0,
        lambda samples: [float("nan")] * 3,
        lambda samples: [1.0] * (len(samples) + 1),
    ):
        assert rewards(broken) == without
    assert [reward.reward for reward in watched] == [reward.reward for reward in without]


def test_the_batcher_joins_requests_and_keeps_an_error_to_its_own():
    batches = []

    def invert(items):
        batches.append(items)
        return [1 / item for item in items]

    async def burst(requests):
        batcher = Batcher(invert)
        return await asyncio.gather(*map(batcher, requests), return_exceptions=True)

    assert asyncio.run(burst([[1], [2, 4], []])) == [[1], [0.5, 0.25], []]
    assert batches == [[1, 2, 4]]
    good, bad, also_good = asyncio.run(burst([[1], [0, 4], [2]]))
    assert (good, type(bad), also_good) == ([1], ZeroDivisionError, [0.5])


def test_the_batcher_keeps_a_key_together_and_lets_none_starve_another():
    batches = []

    async def burst(words):
        batcher = Batcher(lambda items: batches.append("".join(items)) or items, max_size=4, key=str.lower)
        return await asyncio.gather(*(batcher([word]) for word in words))

    assert asyncio.run(burst("abcdABCD")) == [[word] for word in "abcdABCD"]
    asyncio.run(burst("aaaaaab"))
    assert batches == ["aAbB", "cCdD", "aaaa", "baa"]


def test_drift_from_the_first_rollouts_ignores_where_they_lie(purm):
    calibration = RewardModel.from_pretrained(purm).calibration
    first, later = torch.randn(2, 8, len(calibration.centre), generator=torch.Generator().manual_seed(0))

    def charged(offset):
        drift, found = Drift(calibration, drift_rate=0.5, drift_origin=8), []
        for features in (first[:3], first[3:], later):
            drift.observe(prediction := Prediction(features[:, 0], features + offset))
            found.append(drift(prediction))
        return found

    near, far = charged(0), charged(5)
    assert not near[0].any() and not near[1].any()
    torch.testing.assert_close(near[2], far[2], rtol=1e-3, atol=1e-2)
    z = (later - first.mean(0)) @ calibration.covariance_root.T
    torch.testing.assert_close(near[2], z @ z.mean(0) / 2, rtol=1e-3, atol=1e-2)


def test_the_distance_of_a_noisy_mean(purm):
    calibration = RewardModel.from_pretrained(purm).calibration
    white = torch.randn(400, len(calibration.centre), generator=torch.Generator().manual_seed(0))
    white[:, 0] += 3
    features = calibration.centre + white @ calibration.covariance_root.inverse().T
    assert distance(calibration, Prediction(white[:, 0], features)) == pytest.approx(3, abs=0.15)


def test_one_bad_sample_leaves_one_gap_in_gold():
    samples = [Sample((), str(number)) for number in range(512)]
    found = Gold(lambda samples: [1 / (int(sample.response) - 300) for sample in samples])(samples)
    assert [index for index, value in enumerate(found) if value is None] == [300] and found[301] == 1


def test_gold_may_decline_a_sample_without_being_asked_again():
    asked = []
    found = Gold(lambda samples: asked.append(len(samples)) or [None, *range(15)])([Sample((), "a")] * 16)
    assert (asked, found) == ([16], [None, *range(15)])
