"""The model that everyone runs: as our checkpoint, and as the sequence classifier that `purm export` makes of it."""

from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from torch.utils.benchmark import Timer
from transformers import AutoModel, LlamaConfig, PreTrainedTokenizerFast

from openrlhf_purm import RewardModel, Sample
from openrlhf_purm.model.checkpoint import RewardModelConfig
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.export import export
from openrlhf_purm.model.forward import layers
from openrlhf_purm.model.runtime import device_of, dtype_of
from openrlhf_purm.onednn import linear
from openrlhf_purm.uncertainty.calibration import Calibration

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {"tiny": (32, 64, 2, 4, 2), "1b": (2048, 8192, 16, 32, 8), "8b": (4096, 14336, 32, 32, 8)}
"""Those of Llama 3.2 1B and Llama 3.1 8B, which get random weights and need no network."""
_CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"


def write_models(name: str, runtime: RuntimeConfig, samples: list[Sample], folder: Path) -> RewardModel:
    """A random head, calibrated on the first few `samples`."""
    torch.manual_seed(0)
    model = (
        _random(name, runtime, samples) if name in SHAPES else RewardModel.from_backbone(name, "bt", runtime=runtime)
    )
    for weight in model.head.parameters():
        torch.nn.init.normal_(weight, std=0.01)
    prediction = model.predict(model.embed([item.windows[0] for item in model.render(samples[:8])]))
    model.calibration = Calibration.fit(prediction, torch.arange(8).view(4, 2), torch.full((4,), 0.5))
    model.save_pretrained(folder / "ours")
    export(model, folder / "classifier")
    return model


def matmul_limit(model: RewardModel) -> float:
    """Tokens a second, if scoring were nothing but one batch through each linear layer."""
    weights = [part.weight for part in layers(model.backbone)[0].modules() if isinstance(part, torch.nn.Linear)]
    inputs = [weight.new_ones(model.token_budget, weight.shape[1]).normal_() for weight in weights]
    scope = {"layer": lambda: list(map(linear, inputs, weights))}
    timer = Timer("layer()", globals=scope, num_threads=torch.get_num_threads())
    with torch.no_grad():
        return model.token_budget / (timer.blocked_autorange(min_run_time=1).median * len(layers(model.backbone)))


def _random(shape: str, runtime: RuntimeConfig, samples: list[Sample]) -> RewardModel:
    bpe, special = ByteLevelBPETokenizer(), ["[PAD]", "<|im_start|>", "<|im_end|>"]
    texts = (f"{sample.prompt[-1].content} {sample.response}" for sample in samples)
    bpe.train_from_iterator(texts, vocab_size=32_000, special_tokens=special, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, pad_token=special[0], eos_token=special[2], chat_template=_CHATML
    )
    sizes = dict(zip(_SIZES, SHAPES[shape], strict=True))
    config = LlamaConfig(**sizes, vocab_size=32_000 if shape == "tiny" else 128_256, max_position_embeddings=8192)
    with device_of(runtime):
        backbone = AutoModel.from_config(config, dtype=dtype_of(runtime))
    model = RewardModel(RewardModelConfig(config, "bt", {}, "last", config.hidden_size, 2048), backbone)
    return model._ready("the random model", tokenizer, runtime)
