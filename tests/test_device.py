"""The fast path in bf16 on this machine's best device. `make gpu` runs it where little but torch is installed."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from openrlhf_purm.model import forward
from openrlhf_purm.model.attention import Bucketed, Ragged, best_kernel
from openrlhf_purm.training.finetune import recompute_layers
from tests.backbones import both, plain, rollouts

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    **{model_type: {} for model_type in ("llama", "qwen2", "qwen3", "gpt_neox", "phi3")},
    **dict.fromkeys(("gemma2", "gemma3_text", "olmo3"), WINDOW),
    "mistral": {"sliding_window": 8},
    # Every expert is used, since rounding could change which ones a token gets.
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def error(found, expected):
    return float((found.detach() - expected.detach()).norm() / expected.detach().norm())


@pytest.mark.parametrize("size", [8, 64, 128])
def test_flash_attention_is_used_wherever_it_runs(size):
    flash = DEVICE.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    assert best_kernel(DEVICE, torch.bfloat16, 32, 8, size) is (Ragged if flash else Bucketed)
    assert best_kernel(DEVICE, torch.float32, 32, 8, size) is Bucketed


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("model_type", MODELS)
@torch.no_grad()
def test_scoring(model_type, dtype, limit):
    reference, fast, pooling = both(model_type, **MODELS[model_type])
    found = forward.run(fast.to(DEVICE, dtype), rollouts(), pooling).pooled
    assert error(found, plain(reference.to(DEVICE), rollouts(), pooling)) < limit


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("model_type", MODELS)
def test_training_under_autocast_with_gradient_checkpointing(model_type, lora):
    reference, fast, pooling = both(model_type, **MODELS[model_type])
    for backbone in (reference, fast) if lora else ():
        torch.manual_seed(1)
        get_peft_model(backbone, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    recompute_layers(fast.to(DEVICE).train(), reentrant=False)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found = forward.run(fast, rollouts(), pooling).pooled
    expected = plain(reference.to(DEVICE), rollouts(), pooling)
    direction, gradients = torch.randn_like(expected), []
    for backbone, states in ((fast, found), (reference, expected)):
        (states * direction).sum().backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in backbone.parameters() if weight.requires_grad]))
    assert error(found, expected) < 0.03 and error(*gradients) < 0.06
