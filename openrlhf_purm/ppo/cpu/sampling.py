"""Batched sampling from a transformers model."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper

from openrlhf_purm.data.rendering import Tokens
from openrlhf_purm.onednn import fast_linears


@dataclass
class SamplingParams:
    """The fields of vLLM's class that OpenRLHF sets."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    max_tokens: int | None = 16
    min_tokens: int = 0
    skip_special_tokens: bool = True
    logprobs: int | None = None


@dataclass(frozen=True)
class Logprob:
    logprob: float


@dataclass(frozen=True)
class Completion:
    token_ids: Tokens
    """The generated tokens, including the end-of-sequence token, as in vLLM."""
    text: str
    finish_reason: str
    logprobs: list[dict[int, Logprob]]


class Sampler:
    """Samples completions from a causal language model. The random draws do not depend on how requests are batched.

    Unlike transformers' `generate`, it computes a repeated prompt once and drops finished rows from the batch. It also
    ignores the model's default top-k and repetition penalty, which would make the rollouts off-policy.
    """

    def __init__(self, name: str, seed: int, trust_remote_code: bool = False) -> None:
        trust = {"trust_remote_code": trust_remote_code}
        self.tokenizer = AutoTokenizer.from_pretrained(name, **trust)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **trust).eval()
        own = self.model.generation_config.eos_token_id
        self.stops = list({*(own if isinstance(own, list) else [own]), self.tokenizer.eos_token_id} - {None})
        self.seed = seed
        self.times_seen: Counter[int] = Counter()

    @torch.inference_mode()
    def __call__(self, prompts: Sequence[Tokens], limits: Sequence[int], params: SamplingParams) -> list[Completion]:
        """Returns one completion for each prompt, with at most the matching number of tokens in `limits`."""
        uniforms = torch.stack([self._uniforms(prompt, max(limits)) for prompt in prompts])
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        width = max(map(len, prompts))
        input_ids = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in distinct])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in distinct])

        tokens: list[Tokens] = [[] for _ in prompts]
        logprobs: list[list[dict[int, Logprob]]] = [[] for _ in prompts]
        active = torch.arange(len(prompts))
        rows: Tensor | None = torch.tensor([distinct[tuple(prompt)] for prompt in prompts])
        cache = None
        for step in range(max(limits)):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
            inputs = {"attention_mask": mask, "position_ids": positions, "past_key_values": cache}
            with fast_linears(self.model):
                output = self.model(input_ids, **inputs, use_cache=True, logits_to_keep=1)
            logits, cache = output.logits[:, -1], output.past_key_values
            if rows is not None:  # At the first step, `rows` copies repeated prompts. Later it drops finished rows.
                cache.reorder_cache(rows)
                logits, mask, rows = logits[rows], mask[rows], None
            if step < params.min_tokens:
                logits[:, self.stops] = -torch.inf
            chosen, chosen_logprobs = _draw(logits, uniforms[active, step], params)

            going = []
            for row, (index, token) in enumerate(zip(active.tolist(), chosen.tolist(), strict=True)):
                tokens[index].append(token)
                logprobs[index].append({token: Logprob(float(chosen_logprobs[row]))})
                if token not in self.stops and step + 1 < limits[index]:
                    going.append(row)
            if not going:
                break
            if len(going) < len(active):
                rows, active = torch.tensor(going), active[going]
            input_ids, mask = chosen[:, None], torch.nn.functional.pad(mask, (0, 1), value=1)
        return [self._completion(*both, params) for both in zip(tokens, logprobs, strict=True)]

    def _uniforms(self, prompt: Tokens, count: int) -> Tensor:
        key = zlib.crc32(np.array(prompt).tobytes())
        self.times_seen[key] += 1
        return torch.from_numpy(np.random.default_rng([self.seed, key, self.times_seen[key]]).random(count))

    def _completion(self, tokens: Tokens, logprobs: list[dict[int, Logprob]], params: SamplingParams) -> Completion:
        stopped = tokens[-1] in self.stops
        text = self.tokenizer.decode(tokens[: len(tokens) - stopped], skip_special_tokens=params.skip_special_tokens)
        return Completion(tokens, text, "stop" if stopped else "length", logprobs)


def _draw(logits: Tensor, uniforms: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Samples a token and its log-probability for each row. Inverting the CDF needs only one random number per row."""
    if params.temperature == 0:
        logits = logits.masked_fill(torch.arange(logits.shape[1]) != logits.argmax(-1, keepdim=True), -torch.inf)
    elif params.temperature != 1:
        logits = logits / params.temperature
    if params.top_k > 0:
        logits = TopKLogitsWarper(params.top_k)(None, logits)
    if params.top_p < 1:
        logits = TopPLogitsWarper(params.top_p)(None, logits)
    probabilities = logits.softmax(-1)
    cdf = probabilities.cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cdf, uniforms[:, None] * cdf[:, -1:], right=True)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()
