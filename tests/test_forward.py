"""The fast forward pass against a plain one, a sequence at a time."""

import copy
import random

import pytest
import torch
from accelerate import dispatch_model
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModel

from openrlhf_purm import RewardModel
from openrlhf_purm.errors import ScoreError
from openrlhf_purm.model import forward
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.packing import Packing, packed_batches
from openrlhf_purm.onednn import fast_linears
from tests.helpers import means, tiny_config

token_lists = st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=40), min_size=1, max_size=12)


def plain(backbone, sequences, pooling):
    states = [backbone(input_ids=torch.tensor([ids])).last_hidden_state[0] for ids in sequences]
    return torch.stack([state[-1] if pooling == "last" else state.mean(0) for state in states])


def both(model_type, **overrides):
    torch.manual_seed(0)
    reference = AutoModel.from_config(tiny_config(model_type, **overrides), attn_implementation="eager").eval()
    fast = copy.deepcopy(reference)
    pooling = forward.default_pooling(model_type)
    forward.choose_attention(fast, pooling, max_len=256)
    return reference, fast, pooling


def rollouts():
    """Prompts after one system prompt, each with several responses; also a repeat, a prefix and a lone token."""
    rng = random.Random(0)

    def tokens(low, high):
        return [rng.randrange(3, 100) for _ in range(rng.randint(low, high))]

    system = tokens(5, 5)
    sequences = [prompt + tokens(1, 30) for prompt in (system + tokens(1, 60) for _ in range(4)) for _ in range(3)]
    return [*sequences, sequences[0], sequences[4][:-2], [7]]


@pytest.mark.parametrize(
    ("model_type", "overrides", "packed"),
    [
        *((model_type, {}, True) for model_type in forward.PACKABLE),
        ("mistral", {"sliding_window": 8}, False),
        ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 0.5}, False),
        ("mamba", {}, False),
        ("bert", {}, False),
        ("roberta", {}, False),
    ],
)
def test_states_and_gradients_equal_the_plain_pass(model_type, overrides, packed):
    reference, fast, pooling = both(model_type, **overrides)
    assert forward.is_packed(fast) == packed
    sequences = rollouts()
    expected, found = plain(reference, sequences, pooling), forward.run(fast, sequences, pooling).pooled
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)
    assert_same_gradients(fast, found, reference, expected)


def assert_same_gradients(fast, found, reference, expected):
    direction = torch.randn_like(expected)
    (expected * direction).sum().backward()
    (found * direction).sum().backward()
    for ours, theirs in zip(fast.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bert"])
def test_onednn_equals_the_plain_pass(model_type):
    reference, fast, pooling = both(model_type)
    expected = plain(reference, rollouts(), pooling)
    for mode in (torch.no_grad, torch.enable_grad):
        with fast_linears(fast), mode():
            found = forward.run(fast, rollouts(), pooling).pooled
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)
    assert_same_gradients(fast, found, reference, expected)


LLAMA = both("llama")


@given(token_lists)
@torch.no_grad()
def test_any_tree_of_prefixes_equals_the_plain_pass(sequences):
    reference, fast, pooling = LLAMA
    found = forward.run(fast, sequences, pooling).pooled
    torch.testing.assert_close(found, plain(reference, sequences, pooling), atol=2e-5, rtol=1e-4)


@given(token_lists)
def test_each_distinct_prefix_is_one_token_of_the_row(sequences):
    prefixes = {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)}
    assert Packing.of(sequences, torch.device("cpu")).input_ids.numel() == len(prefixes)


@given(token_lists, st.integers(1, 100))
def test_batches_hold_every_sequence_once_within_the_budget(sequences, budget):
    batches = list(packed_batches(sequences, budget))
    assert sorted(index for batch in batches for index in batch) == list(range(len(sequences)))
    for batch in batches:
        tokens = Packing.of([sequences[index] for index in batch], torch.device("cpu")).input_ids.numel()
        assert len(batch) == 1 or tokens <= 2 * budget


def test_long_inputs_build_no_mask_over_the_whole_row():
    prompt = list(range(8000))
    packing = Packing.of([prompt + [1] * 50, prompt + [2] * 50, prompt[::-1]], torch.device("cpu"))
    assert sum(bucket.mask.numel() for bucket in packing.buckets if bucket.mask is not None) == 50 * 8050


def test_a_model_under_accelerates_hooks_gives_the_same_states(tmp_path):
    """Layers on the disk stand in for those on another GPU: the same hooks move the packing to each."""
    reference, fast, pooling = both("llama")
    places = {"embed_tokens": "cpu", "rotary_emb": "cpu", "layers.0": "cpu", "layers.1": "disk", "norm": "cpu"}
    dispatch_model(fast, places, offload_dir=tmp_path)
    with torch.no_grad():
        found = forward.run(fast, rollouts(), pooling).pooled
        torch.testing.assert_close(found, plain(reference, rollouts(), pooling), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_sharded_model_gives_the_same_scores(purm):
    whole, sharded = (RewardModel.from_pretrained(purm, runtime=RuntimeConfig(d, "fp32")) for d in ("cpu", "sharded"))
    samples = ["Hi", "Hi"], ["great kind", "awful"]
    assert len({parameter.device for parameter in sharded.backbone.parameters()}) > 1
    assert means(sharded, *samples) == pytest.approx(means(whole, *samples), abs=1e-3)


def test_a_batch_that_runs_out_of_memory_is_split(purm):
    model = RewardModel.from_pretrained(purm)
    samples = [f"Question {n}" for n in range(20)], ["great kind"] * 20
    expected = means(model, *samples)

    def small_memory(_, inputs):
        if inputs[0].numel() > 80:
            raise torch.OutOfMemoryError

    model.backbone.embed_tokens.register_forward_pre_hook(small_memory)
    assert means(model, *samples) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ScoreError, match="out of memory on one sample"):
        model.score(["Hi"], ["word " * 80])
