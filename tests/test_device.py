"""The fast path in bf16 on this machine's best device. `make gpu` runs it where little but torch is installed."""

import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

from openrlhf_purm import RewardModel
from openrlhf_purm.model import forward
from openrlhf_purm.model.attention import Bucketed, Ragged, best_kernel
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.fused_norms import fuse_norms
from openrlhf_purm.training.finetune import recompute_layers
from tests.backbones import both, plain, rollouts
from tests.families import CHATML, MOST_USED, byte_tokenizer, inputs, save_model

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


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "olmo3"])
@torch.no_grad()
def test_fused_norms(model_type, dtype, limit):
    reference, fast, pooling = both(model_type, **MODELS[model_type])
    norms = [name for name, _ in fast.named_modules() if name.endswith("norm")]
    for name in norms:  # A new model's weights are all 0 or all 1, which would hide a wrong formula.
        weight = reference.get_submodule(name).weight
        fast.get_submodule(name).weight.copy_(weight.add_(0.2 * torch.randn_like(weight)))
    fuse_norms(fast.to(DEVICE, dtype))
    assert norms and all("forward" in vars(fast.get_submodule(name)) for name in norms)
    assert (
        error(forward.run(fast, rollouts(), pooling).pooled, plain(reference.to(DEVICE), rollouts(), pooling)) < limit
    )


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


@pytest.mark.skipif(DEVICE.type != "cuda", reason="It needs a GPU.")
def test_a_streamed_model_gives_the_same_scores_and_leaves_its_layers_on_the_cpu(tmp_path):
    save_model(tmp_path, "llama", byte_tokenizer())
    whole, streamed = (
        RewardModel.from_pretrained(tmp_path, runtime=RuntimeConfig(one)) for one in ("auto", "streamed")
    )
    assert torch.equal(streamed.embed(rollouts()), whole.embed(rollouts()))
    assert {weight.device.type for weight in forward.layers(streamed.backbone).parameters()} == {"cpu"}


@pytest.mark.skipif(DEVICE.type != "cuda", reason="It needs a GPU. test_families.py compares the families on a CPU.")
@pytest.mark.parametrize("family", MOST_USED)
@torch.no_grad()
def test_a_family_gives_transformers_scores_in_fp32_and_rounds_no_worse_in_bf16(family, tmp_path):
    rng, tokenizer = random.Random(0), byte_tokenizer(CHATML if forward.is_decoder(family) else None)
    texts = ["".join(rng.choices("abcdefgh", k=rng.randint(5, 60))) for _ in range(72)]
    prompts, responses = texts[:8] * 8, texts[8:]
    reference = save_model(tmp_path, family, tokenizer).to(DEVICE)

    def theirs(model):
        given = (inputs(tokenizer, *both).to(DEVICE) for both in zip(prompts, responses, strict=True))
        return torch.cat([model(**one).logits[:, 0] for one in given]).float().cpu()

    def ours(dtype):
        model = RewardModel.from_pretrained(tmp_path, runtime=RuntimeConfig(dtype=dtype))
        assert model.device == DEVICE
        return torch.tensor([score.raw_mean for score in model.score(prompts, responses)])

    exact = theirs(reference)
    rounded = theirs(reference.from_pretrained(tmp_path, attn_implementation="eager", dtype=torch.bfloat16).to(DEVICE))
    assert (ours("fp32") - exact).abs().max() <= 1e-3 * exact.std()
    # Medians, because rounding sometimes sends a token to another expert, in either implementation.
    assert (ours("auto") - exact).abs().median() <= 2 * (rounded - exact).abs().median()
