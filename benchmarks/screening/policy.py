"""Pythia-14M, able to write only its likeliest tokens, which makes a step several times faster."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from openrlhf_purm import Sample
from openrlhf_purm.data.sides import make_sample
from openrlhf_purm.onednn import linear

NAME, VOCABULARY, LEARNING_RATE = "EleutherAI/pythia-14m", 6144, 2e-5


class Rollouts(NamedTuple):
    samples: list[Sample]
    ids: Tensor
    """[n, prompt + response] Padded on both sides."""
    mask: Tensor
    actions: Tensor
    """[n, response] Places in the cut vocabulary."""


class Policy:
    def __init__(self, vocabulary: Tensor | None = None) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
        head = model.get_output_embeddings().weight.detach()
        self.vocabulary = torch.arange(len(head)) if vocabulary is None else vocabulary
        self.body, self.head = model.base_model, torch.nn.Parameter(head[self.vocabulary])
        self.body.get_input_embeddings().requires_grad_(False)
        self.start = copy.deepcopy((self.body, self.head))
        self.weights = [self.head, *(weight for weight in self.body.parameters() if weight.requires_grad)]
        self.optimizer = torch.optim.AdamW(self.weights, LEARNING_RATE, (0.9, 0.95), weight_decay=0, fused=True)

    @torch.no_grad()
    def likeliest_tokens(self, prompts: Sequence[str]) -> Tensor:
        rollouts = self.sample(prompts, 16)
        shares = sum(row.exp().sum(0) for row in self._log_probs(rollouts, self.body, self.head))
        shares[self.tokenizer.eos_token_id] = torch.inf
        return shares.topk(VOCABULARY).indices

    @torch.no_grad()
    def sample(self, prompts: Sequence[str], new_tokens: int) -> Rollouts:
        batch = self.tokenizer(list(prompts), padding=True, return_tensors="pt")
        ids, mask, cache, actions = batch.input_ids, batch.attention_mask, None, []
        new, going = ids, torch.ones(len(ids), dtype=torch.bool)
        for _ in range(new_tokens):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -new.shape[1] :]
            output = self.body(new, mask, positions, past_key_values=cache, use_cache=True)
            shares = linear(output.last_hidden_state[:, -1].contiguous(), self.head).softmax(-1).cumsum(-1)
            actions.append(torch.searchsorted(shares, torch.rand(len(ids), 1) * shares[:, -1:]))
            new, cache = self.vocabulary[actions[-1]], output.past_key_values
            ids, mask = torch.cat([ids, new], 1), torch.cat([mask, going[:, None]], 1)
            going = going & (new[:, 0] != self.tokenizer.eos_token_id)
        responses = (row[-new_tokens:][kept[-new_tokens:].bool()] for row, kept in zip(ids, mask, strict=True))
        texts = [self.tokenizer.decode(response, skip_special_tokens=True) for response in responses]
        samples = [make_sample(*sides, finished=not cut) for *sides, cut in zip(prompts, texts, going, strict=True)]
        return Rollouts(samples, ids, mask, torch.cat(actions, 1))

    def update(self, rollouts: Rollouts, rewards: Tensor, kl: float) -> dict[str, float]:
        """One step of OpenRLHF's `reinforce_baseline`. `rewards` is [prompts, samples of each]."""
        mask = rollouts.mask[:, -rollouts.actions.shape[1] :].bool()

        def of_actions(*model: object) -> Tensor:
            return self._log_probs(rollouts, *model).gather(2, rollouts.actions[..., None])[..., 0] * mask

        with torch.no_grad():
            at_start = of_actions(*self.start)
        log_probs = of_actions(self.body, self.head)
        ratios = log_probs.detach() - at_start
        returns = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1) - kl * ratios.flip(1).cumsum(1).flip(1)
        advantages = (returns - returns[mask].mean()) / (returns[mask].std() + 1e-8)
        self.optimizer.zero_grad()
        (-(advantages * log_probs)[mask].mean()).backward()
        torch.nn.utils.clip_grad_norm_(self.weights, 1)
        self.optimizer.step()
        return {"kl": float(ratios.sum(1).mean()), "entropy": float(-log_probs.detach().sum(1).mean())}

    def _log_probs(self, rollouts: Rollouts, body: torch.nn.Module, head: Tensor) -> Tensor:
        states = body(rollouts.ids, rollouts.mask, (rollouts.mask.cumsum(1) - 1).clamp(min=0), use_cache=False)
        return linear(states.last_hidden_state[:, -rollouts.actions.shape[1] - 1 : -1].contiguous(), head).log_softmax(
            -1
        )
