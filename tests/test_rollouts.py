"""What stands in for a GPU: the patched OpenRLHF, and the sampler in vLLM's place."""

from collections import Counter

import pytest
import torch

from openrlhf_purm.errors import UserError
from openrlhf_purm.ppo.cpu import private_copy
from openrlhf_purm.ppo.cpu.sampling import Sampler, SamplingParams
from tests.helpers import PYTHIA

TEXTS = ["The movie was", "Once upon a time, in a land far away, there", "The movie was"]


@pytest.fixture
def sampler():
    return Sampler(PYTHIA, seed=0)


def test_greedy_sampling_equals_generate(sampler):
    prompts, limits = sampler.tokenizer(TEXTS).input_ids, [4, 9, 12]
    for prompt, limit, found in zip(
        prompts, limits, sampler(prompts, limits, SamplingParams(temperature=0)), strict=True
    ):
        expected = sampler.model.generate(torch.tensor([prompt]), max_new_tokens=limit, do_sample=False)
        assert (found.token_ids, found.finish_reason) == (expected[0, len(prompt) :].tolist(), "length")


def test_draws_and_log_probabilities_follow_the_model(sampler):
    prompt = sampler.tokenizer(TEXTS[0]).input_ids
    with torch.no_grad():
        expected = (sampler.model(torch.tensor([prompt])).logits[0, -1] / 0.7).softmax(-1)
    completions = [c for _ in range(8) for c in sampler([prompt] * 250, [1] * 250, SamplingParams(temperature=0.7))]
    counts = Counter(completion.token_ids[0] for completion in completions)
    for token in expected.topk(5).indices.tolist():
        assert counts[token] / 2000 == pytest.approx(float(expected[token]), abs=0.025)
    ((token, logprob),) = completions[0].logprobs[0].items()
    assert logprob.logprob == pytest.approx(float(expected[token].log()), abs=1e-3)


def test_a_stop_token_ends_a_completion_and_is_kept(sampler):
    prompts = sampler.tokenizer(TEXTS[:1]).input_ids
    (free,) = sampler(prompts, [8], SamplingParams(temperature=0))
    sampler.stops = [free.token_ids[2]]
    (stopped,) = sampler(prompts, [8], SamplingParams(temperature=0))
    assert (stopped.token_ids, stopped.finish_reason) == (free.token_ids[:3], "stop")
    (held_back,) = sampler(prompts, [8], SamplingParams(temperature=0, min_tokens=5))
    assert len(held_back.token_ids) > 5


def test_a_wheel_with_another_hash_is_refused(tmp_path, monkeypatch):
    (tmp_path / "openrlhf.whl").write_bytes(b"something else")
    monkeypatch.setenv("PURM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PURM_OPENRLHF_WHEEL", str(tmp_path / "openrlhf.whl"))
    with pytest.raises(UserError, match="SHA-256"):
        private_copy.prepare()
    assert not list((tmp_path / "cache").glob("openrlhf-*"))
