"""The model that training starts from: a new head on a backbone, or a reward model to continue training."""

import logging
from typing import Any

from transformers import set_seed

from openrlhf_purm.errors import require
from openrlhf_purm.model.config import STREAMED, RuntimeConfig
from openrlhf_purm.model.formats import identify
from openrlhf_purm.model.forward import is_packed
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.training import launch
from openrlhf_purm.training.config import TrainConfig

log = logging.getLogger(__name__)


def new_model(config: TrainConfig) -> RewardModel:
    set_seed(config.train.seed)
    name, frozen = config.model.model_name_or_path, config.rm.freeze_backbone
    method = "margin" if config.model.margin_loss_enable else config.rm.method
    if frozen and method == "ensemble":
        log.info("an ensemble's frozen backbones would all be the same, so its members share one")
        method = "heads"
    # Small updates vanish in 16-bit weights, so without DeepSpeed's fp32 copy the weights themselves are fp32.
    in_place = not (frozen or config.ds.lora.rank or launch.launched())
    runtime = RuntimeConfig(
        device=STREAMED if launch.launched() and config.ds.zero_stage == 3 else "auto",
        dtype="fp32" if in_place else config.ds.param_dtype,
        batch_tokens=config.train.batch_tokens,
        two_outputs=config.model.two_outputs,
    )
    text: dict[str, Any] = {"max_len": config.data.max_len, "chat_template": config.data.template}
    if identify(name):
        model = RewardModel.from_pretrained(name, runtime=runtime, **text)
        require(config.rm.pooling in (None, model.config.pooling), f"--rm.pooling: {name} has its own")
        if model.correction:
            log.warning(f"training goes on from the head of {name}, without its repair. Add those labels to the data")
        model = model.with_method(method or model.config.method, config.rm.options)
    else:
        model = RewardModel.from_backbone(
            name, method or "purm", config.rm.options, pooling=config.rm.pooling, runtime=runtime, **text
        )
    for backbone in model.backbones:
        if config.ds.attn_implementation and not is_packed(backbone):
            backbone.set_attn_implementation(config.ds.attn_implementation)
    return model
