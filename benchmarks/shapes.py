"""The shapes of real models, with random weights, for a machine that cannot download them."""

from typing import Any

from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from openrlhf_purm import RewardModel, Sample
from openrlhf_purm.model.checkpoint import RewardModelConfig
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.runtime import device_of, dtype_of

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def _shape(family: str, *sizes: int, vocab_size: int, **others: Any) -> dict[str, Any]:
    return {"model_type": family, "vocab_size": vocab_size, **dict(zip(_SIZES, sizes, strict=True)), **others}


SHAPES = {
    "tiny": _shape("llama", 32, 64, 2, 4, 2, vocab_size=32_000),
    "smollm2-135m": _shape("llama", 576, 1536, 30, 9, 3, vocab_size=49_152),
    "pythia-160m": _shape("gpt_neox", 768, 3072, 12, 12, 12, vocab_size=50_304),
    "qwen2.5-0.5b": _shape("qwen2", 896, 4864, 24, 14, 2, vocab_size=151_936),
    "llama-1b": _shape("llama", 2048, 8192, 16, 32, 8, vocab_size=128_256),
    "qwen2.5-3b": _shape("qwen2", 2048, 11008, 36, 16, 2, vocab_size=151_936),
    "llama-8b": _shape("llama", 4096, 14336, 32, 32, 8, vocab_size=128_256),
    # With sliding windows.
    "gemma3-270m": _shape("gemma3_text", 640, 2048, 18, 4, 1, vocab_size=262_144, sliding_window=512),
    "gemma3-1b": _shape("gemma3_text", 1152, 6912, 26, 4, 1, vocab_size=262_144, sliding_window=512),
    # A hybrid with linear attention.
    "small-hybrid": _shape(
        "qwen3_5_text", 512, 1792, 12, 4, 1, vocab_size=32_000, linear_num_key_heads=4, linear_num_value_heads=4
    ),
    # Mixtures of experts. The first is the first 4 of Qwen3-30B-A3B's 48 layers, and the second is a CPU's size.
    "qwen3-moe-4-layers": _shape("qwen3_moe", 2048, 6144, 4, 32, 4, vocab_size=151_936, head_dim=128),
    "small-moe": _shape("qwen3_moe", 512, 1536, 12, 8, 2, vocab_size=32_000, num_experts=32, moe_intermediate_size=256),
}
_CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"


def random_model(shape: str, runtime: RuntimeConfig, samples: list[Sample]) -> RewardModel:
    """Its tokenizer is trained on `samples`."""
    bpe, special = ByteLevelBPETokenizer(), ["[PAD]", "<|im_start|>", "<|im_end|>"]
    texts = (f"{sample.prompt[-1].content} {sample.response}" for sample in samples)
    bpe.train_from_iterator(texts, vocab_size=32_000, special_tokens=special, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, pad_token=special[0], eos_token=special[2], chat_template=_CHATML
    )
    config = AutoConfig.for_model(**SHAPES[shape], max_position_embeddings=8192)
    with device_of(runtime):
        backbone = AutoModel.from_config(config, dtype=dtype_of(runtime))
    model = RewardModel(RewardModelConfig(config, "bt", {}, "last", config.hidden_size, 2048), backbone)
    return model._ready("the random model", tokenizer, runtime)
