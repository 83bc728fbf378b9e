"""Tiny random backbones, and the plain forward pass that the fast one must equal."""

import copy
import random

import torch
from transformers import AutoConfig, AutoModel

from openrlhf_purm.model import forward
from openrlhf_purm.model.packable import pack_if_exact


def tiny_config(model_type, vocab_size=100, **overrides):
    sizes = {
        "vocab_size": vocab_size,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if model_type in ("gpt_neox", "gpt2"):
        del sizes["num_key_value_heads"], sizes["head_dim"]
    return AutoConfig.for_model(model_type, **sizes | overrides)


def plain(backbone, sequences, pooling):
    states = [backbone(input_ids=torch.tensor([ids], device=backbone.device)).last_hidden_state[0] for ids in sequences]
    return torch.stack([state[-1] if pooling == "last" else state.mean(0) for state in states])


def both(model_type, **overrides):
    torch.manual_seed(0)
    reference = AutoModel.from_config(tiny_config(model_type, **overrides), attn_implementation="eager").eval()
    fast = copy.deepcopy(reference)
    pooling = forward.default_pooling(reference.config)
    forward.keep_soft_capping(fast)
    pack_if_exact(fast, pooling)
    return reference, fast, pooling


def rollouts():
    """Prompts after one system prompt, each with several responses; also a repeat, a prefix and a lone token."""
    rng = random.Random(0)

    def tokens(low, high):
        return [rng.randrange(3, 100) for _ in range(rng.randint(low, high))]

    system = tokens(5, 5)
    sequences = [prompt + tokens(1, 30) for prompt in (system + tokens(1, 60) for _ in range(4)) for _ in range(3)]
    return [*sequences, sequences[0], sequences[4][:-2], [7]]
