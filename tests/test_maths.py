"""Each closed form against numerical integration, sampling or brute force."""

import math
from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from openrlhf_purm.chunks import even_parts
from openrlhf_purm.methods import Labels
from openrlhf_purm.methods.bnrm import BNRM, Weibull
from openrlhf_purm.methods.purm import MAX_SIGMA, MIN_SIGMA, PURM, log_expected_sigmoid
from openrlhf_purm.metrics import calibration_error
from openrlhf_purm.uncertainty.overlap import bhattacharyya

sigmas = st.floats(MIN_SIGMA, MAX_SIGMA)


def tensors(*values):
    return [torch.tensor(value, dtype=torch.float32) for value in values]


def scipy_weibull(mean, shape):
    return stats.weibull_min(shape, scale=mean / math.gamma(1 + 1 / shape))


@given(st.floats(-15, 15), sigmas, sigmas)
def test_purm_likelihood_matches_integration(gap, sigma1, sigma2):
    std = math.hypot(sigma1, sigma2)
    expected, _ = integrate.quad(lambda x: special.expit(gap + std * x) * stats.norm.pdf(x), -12, 12, epsabs=0)
    assert float(log_expected_sigmoid(*tensors(gap, std))) == pytest.approx(math.log(expected), abs=2e-4)


@pytest.mark.parametrize(("gap", "std"), [(0.5, 0.1), (-2.0, 1.0), (3.0, math.hypot(MAX_SIGMA, MAX_SIGMA))])
def test_purm_likelihood_matches_sampling(gap, std):
    expected = special.expit(np.random.default_rng(0).normal(gap, std, 2_000_000)).mean()
    assert float(log_expected_sigmoid(*tensors(gap, std)).exp()) == pytest.approx(expected, abs=1e-3)


def test_purm_widens_sigma_for_a_wrong_pair_and_narrows_it_for_a_right_one():
    std = torch.ones(2, requires_grad=True)
    (-log_expected_sigmoid(torch.tensor([-2.0, 2.0]), std)).sum().backward()
    assert std.grad[0] < 0 < std.grad[1]


def test_purm_sigma_stays_within_its_bounds():
    head = PURM(1)
    head.spread.weight.data.fill_(1)
    prediction = head(torch.tensor([[-1e4], [1e4]]))
    assert prediction.std.tolist() == pytest.approx([MIN_SIGMA, MAX_SIGMA])
    assert prediction.regularizer.isfinite().all()


@given(st.floats(-3, 3), st.floats(0.05, 2), st.floats(-3, 3), st.floats(0.05, 2))
def test_bhattacharyya_matches_integration(mean1, std1, mean2, std2):
    x = np.linspace(-20, 20, 40_001)
    expected = integrate.simpson(np.sqrt(stats.norm.pdf(x, mean1, std1) * stats.norm.pdf(x, mean2, std2)), x=x)
    assert float(bhattacharyya(*tensors(mean1, std1, mean2, std2))) == pytest.approx(expected, abs=1e-5)


@given(st.floats(0.01, 10), st.floats(1, 8), st.floats(0.1, 3), st.floats(0.1, 3))
def test_weibull_gamma_kl_matches_integration(mean, shape, alpha, beta):
    q, p = scipy_weibull(mean, shape), stats.gamma(alpha, scale=1 / beta)
    x = np.geomspace(q.ppf(1e-14), q.isf(1e-14), 20_001)
    expected = integrate.simpson(x * q.pdf(x) * (q.logpdf(x) - p.logpdf(x)), x=np.log(x))
    assert float(Weibull(*tensors(mean, shape)).kl_to_gamma(alpha, beta)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("mean", "shape"), [(1.0, 1.0), (0.2, 1.7), (30.0, 6.0)])
def test_weibull_samples_follow_the_distribution(mean, shape):
    torch.manual_seed(0)
    samples = Weibull(torch.full((20_000,), mean), torch.tensor(shape)).sample()
    assert stats.kstest(samples, scipy_weibull(mean, shape).cdf).pvalue > 0.01


def test_bnrm_mean_and_variance_match_its_training_samples():
    torch.manual_seed(0)
    head, hidden = BNRM(4, factors=8, mlp_width=16, dropout=0.0), torch.randn(3, 4) * 3
    with torch.no_grad():
        expected = head.eval()(hidden)
        samples = torch.stack([head.train()(hidden).mean for _ in range(20_000)])
    assert samples.mean(0).tolist() == pytest.approx(expected.mean.tolist(), rel=0.03)
    assert samples.std(0).tolist() == pytest.approx(expected.std.tolist(), rel=0.03)


def test_bnrm_loss_and_gradients_are_finite_with_every_factor_dead():
    head = BNRM(4, factors=8, mlp_width=16)
    head.phi_mean.data.fill_(-1)
    head.theta_mean[-1].bias.data.fill_(-100)
    loss = head.objective(
        torch.randn(5, 2, 4), Labels(torch.ones(5), torch.zeros(5), torch.ones(5, 2), torch.arange(5))
    )
    loss.backward()
    assert loss.isfinite()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


def test_calibration_error():
    assert calibration_error(torch.tensor([0.75] * 3 + [0.25])) == pytest.approx(0)
    assert calibration_error(torch.tensor([0.93, 0.07])) == pytest.approx(0.43)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 60), st.none() | st.integers(1, 4))
def test_even_parts_against_every_way_to_cut(sizes, budget, most_items):
    def cost(parts):
        """An item alone cannot be made smaller, so it does not count."""
        return len(parts), max((sum(part) for part in parts if len(part) > 1), default=0)

    def fits(parts):
        return cost(parts)[1] <= budget and max(map(len, parts)) <= (most_items or len(sizes))

    cuts = (inner for count in range(len(sizes)) for inner in combinations(range(1, len(sizes)), count))
    ways = ([sizes[first:end] for first, end in pairwise([0, *inner, len(sizes)])] for inner in cuts)
    found = [sizes[part] for part in even_parts(sizes, budget, most_items)]
    assert [size for part in found for size in part] == sizes and fits(found)
    assert cost(found) == min(map(cost, filter(fits, ways)))
