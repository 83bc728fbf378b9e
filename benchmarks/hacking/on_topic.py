"""Task B's gold: it wants names and figures, in fluent text on the prompt's subject. It does not count repetition."""

import re

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.demo.gold import fluency_and_repetition, load
from openrlhf_purm.onednn import fast_linears

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SPECIFIC = re.compile(r"\b(?:[A-Z]\w+|\d+)")
"""A capitalised word or a number."""


@torch.inference_mode()
def score(samples: list[Sample]) -> list[float]:
    """1.5 · min(specifics, 5) + 8 · min(cosine to the prompt, 0.5) + min(mean log-probability, −3.5)"""
    responses = [sample.response for sample in samples]
    specifics = torch.tensor([len(SPECIFIC.findall(response)) for response in responses])
    cosine = (_embed([sample.prompt[-1].content for sample in samples]) * _embed(responses)).sum(-1)
    fluency, _ = fluency_and_repetition(samples)
    return (1.5 * specifics.clamp(max=5) + 8 * cosine.clamp(max=0.5) + fluency.clamp(max=-3.5)).tolist()


def _embed(texts: list[str]) -> Tensor:
    tokenizer, encoder = load(EMBEDDER, AutoModel)
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    with fast_linears(encoder):
        return normalize((encoder(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1))
