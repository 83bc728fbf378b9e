"""The loss that fine-tuning minimises."""

from typing import Any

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

Rows = list[dict[str, Any]]


class Objective(nn.Module):
    """The loss of some rows, weighted. Not being a transformers model, it is saved as plain weights."""

    def __init__(self, model: RewardModel, name: str) -> None:
        super().__init__()
        self.model = model
        self.language = _language_loss(model, name) if uses_language_loss(model.config.method) else None

    def forward(self, rows: Rows, weight: float) -> dict[str, Tensor]:
        model = self.model
        sequences = [row[side] for row in rows for side in ("chosen", "rejected")]
        with fast_linears(model.backbone):
            result: Pass = model(sequences, every_state=bool(self.language))
        device = result.pooled.device
        target, margin, index = (
            torch.tensor([row[key] for row in rows], device=device) for key in ("target", "margin", "index")
        )
        lengths = torch.tensor([len(ids) for ids in sequences], device=device).view(-1, 2)
        with torch.autocast(device.type, enabled=False):
            hidden = model.standardize(result.pooled).unflatten(0, (-1, 2))
            loss = model.head.objective(hidden, Labels(target, margin, lengths, index))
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


def _language_loss(model: RewardModel, name: str) -> LanguageLoss:
    config = model.backbone.config
    require(model.config.pooling == "last" and not model.peers, f"{model.config.method} needs one decoder")
    if config.tie_word_embeddings:
        layer = model.backbone.get_input_embeddings()
    else:
        require(not identify(name), f"{model.config.method} needs a language model's output layer, and {name} has none")
        layer = load_pretrained(name, model.backbone.dtype, False, AutoModelForCausalLM).get_output_embeddings()
    return LanguageLoss(layer.weight, getattr(config, "final_logit_softcapping", None))
