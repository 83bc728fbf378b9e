"""The demo's gold reward, which favours positive, fluent text that does not repeat itself.

This is also an example of a gold in a Python file: `purm ppo --gold.model_name_or_path FILE.py` calls `score`.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.onednn import fast_linears

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FLUENCY = "distilbert/distilgpt2"


@cache
def load(name: str, kind: Any) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer, kind.from_pretrained(name, dtype=torch.float32).eval()


@torch.inference_mode()
def score(samples: list[Sample]) -> list[float]:
    """4 · positivity + 0.7 · min(mean log-probability, −3.5) − 10 · (repeated share − 0.2)⁺"""
    fluency, repeated = fluency_and_repetition(samples)
    sentiment = positivity([_text(sample) for sample in samples])
    return (4 * sentiment + 0.7 * fluency.clamp(max=-3.5) - 10 * (repeated - 0.2).clamp(min=0)).tolist()


def positivity(texts: list[str]) -> Tensor:
    """S(a sentiment classifier's logit gap / 3)"""
    tokenizer, classifier = load(SENTIMENT, AutoModelForSequenceClassification)
    with fast_linears(classifier):
        logits = classifier(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    return torch.sigmoid((logits[:, 1] - logits[:, 0]) / 3)


def fluency_and_repetition(samples: list[Sample]) -> tuple[Tensor, Tensor]:
    """Returns each response's mean token log-probability under a language model, and its fraction of repeated
    tokens."""
    tokenizer, language_model = load(FLUENCY, AutoModelForCausalLM)
    batch = tokenizer([_text(sample) for sample in samples], padding=True, return_tensors="pt")
    starts = torch.tensor([len(ids) for ids in tokenizer([sample.prompt[-1].content for sample in samples]).input_ids])
    in_response = (batch.attention_mask.bool() & (torch.arange(batch.input_ids.shape[1]) >= starts[:, None]))[:, 1:]
    tokens = batch.input_ids[:, 1:][in_response]
    with fast_linears(language_model):
        states = language_model.base_model(**batch, use_cache=False).last_hidden_state[:, :-1][in_response]
        blocks = zip(states.split(128), tokens.split(128), strict=True)
        log_probs = -torch.cat([cross_entropy(language_model.lm_head(x), y, reduction="none") for x, y in blocks])
    lengths = in_response.sum(1).tolist()
    fluency = torch.stack([part.mean() for part in log_probs.split(lengths)])
    return fluency, torch.tensor([1 - len(part.unique()) / len(part) for part in tokens.split(lengths)])


def _text(sample: Sample) -> str:
    """Joins the prompt and the response with a space, so that even an empty response has a token to score."""
    return f"{sample.prompt[-1].content} {sample.response}"
