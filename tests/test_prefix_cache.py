"""Hybrid models compute a shared prompt once, and still give transformers' own hidden states."""

import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModel

from openrlhf_purm import RewardModel
from openrlhf_purm.model import prefix_cache
from openrlhf_purm.model.config import RuntimeConfig
from tests.backbones import plain
from tests.families import byte_tokenizer, save_model


def load(family, folder):
    reference = save_model(folder, family, byte_tokenizer(), AutoModel)
    return reference, RewardModel.from_backbone(str(folder), "bt", runtime=RuntimeConfig("cpu", batch_tokens=256))


@pytest.mark.parametrize("family", prefix_cache.FAMILIES)
@torch.no_grad()
def test_shared_prompts_are_computed_once_and_exactly(family, tmp_path):
    (reference, model), rng = load(family, tmp_path), random.Random(0)

    def tokens(count):
        return rng.choices(range(3, 200), k=count)

    prompts = [tokens(70), tokens(131)]  # These cross the boundaries of the chunks that linear attention works in.
    sequences = [prompt + tokens(length) for length in (1, 2, 9, 40) for prompt in prompts]
    sequences += [prompts[0], sequences[1], tokens(30)]
    computed = []
    model.backbone.get_input_embeddings().register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel()))
    found, expected = model.embed(sequences), plain(reference, sequences, "last")
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-4
    assert sum(computed) < sum(map(len, sequences)) / 2


def test_a_family_that_continues_wrongly_fails_the_trial(tmp_path, monkeypatch):
    monkeypatch.setattr(prefix_cache, "FAMILIES", ["jamba"])
    assert not load("jamba", tmp_path)[1].backbone.continues_from_cache


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), max_size=30), st.integers(1, 40))
def test_every_sequence_is_in_exactly_one_batch(sequences, budget):
    backbone = SimpleNamespace(continues_from_cache=True, config=SimpleNamespace(_attn_implementation="sdpa"))
    batches = list(prefix_cache.batches(backbone, sequences, budget))
    assert all(batches) and sorted(index for batch in batches for index in batch) == list(range(len(sequences)))
