"""The loss that fine-tuning minimises."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from openrlhf_purm.errors import require
from openrlhf_purm.methods import Labels, uses_language_loss
from openrlhf_purm.methods.grm import LanguageLoss
from openrlhf_purm.model.backbone import load_pretrained
from openrlhf_purm.model.formats import identify
from openrlhf_purm.model.forward import Pass
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.onednn import fast_linears
from openrlhf_purm.training import launch
from openrlhf_purm.training.whole_step import couples_pairs, with_the_others

Rows = list[dict[str, Any]]

_SIDES = ("chosen", "rejected")


class Others(NamedTuple):
    """The pairs of a step that are not in this pass, on any rank."""

    rows: Rows
    hidden: Tensor


class Objective(nn.Module):
    """Computes the weighted loss of some pairs. It is a plain module, so the Trainer saves only its weights."""

    def __init__(self, model: RewardModel, name: str) -> None:
        super().__init__()
        self.model = model
        self.needs_whole_step = couples_pairs(model.head, len(model.feature_shift))
        self.language = _language_loss(model, name) if uses_language_loss(model.config.method) else None

    def forward(self, rows: Rows, weight: float | None, others: Others | None = None) -> dict[str, Tensor]:
        """Without a `weight` it returns only the hidden states. With `others`, the loss covers the whole step."""
        model = self.model
        with fast_linears(model.backbone):
            result: Pass = model([row[side] for row in rows for side in _SIDES], every_state=bool(self.language))
        device = result.pooled.device
        with torch.autocast(device.type, enabled=False):
            hidden, judged = model.standardize(result.pooled).unflatten(0, (-1, 2)), rows
            if weight is None:
                return {"hidden": hidden}
            if others:
                judged = rows + others.rows
                hidden = with_the_others(hidden, others.hidden, share=weight / launch.ranks())
            loss = model.head.objective(hidden, _labels(judged, device))
        if self.language:
            responses = [row["chosen"][max(1, row["start"]) :] for row in rows]
            # Each token is predicted from the state of the one before it.
            places = [
                int(p)
                for path, ids in zip(result.places[0::2], responses, strict=True)
                for p in path[-len(ids) - 1 : -1]
            ]
            tokens = torch.tensor([token for ids in responses for token in ids], device=device)
            loss = self.language(loss, result.states[places], tokens, list(map(len, responses)))
        return {"loss": weight * loss}


def _labels(rows: Rows, device: torch.device) -> Labels:
    target, margin, index = (
        torch.tensor([row[key] for row in rows], device=device) for key in ("target", "margin", "index")
    )
    lengths = torch.tensor([[len(row[side]) for side in _SIDES] for row in rows], device=device)
    return Labels(target, margin, lengths, index)


def _language_loss(model: RewardModel, name: str) -> LanguageLoss:
    config = model.backbone.config
    require(model.config.pooling == "last" and not model.peers, f"{model.config.method} needs one decoder")
    if config.tie_word_embeddings:
        layer = model.backbone.get_input_embeddings()
    else:
        require(not identify(name), f"{model.config.method} needs a language model's output layer, and {name} has none")
        layer = load_pretrained(name, model.backbone.dtype, False, AutoModelForCausalLM).get_output_embeddings()
    return LanguageLoss(layer.weight, getattr(config, "final_logit_softcapping", None))
