"""A tiny random model of any family in transformers' registry, and tokenizers that need no download."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import CONFIG_MAPPING, AutoModelForSequenceClassification, PreTrainedTokenizerFast

MOST_USED = [
    *("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "mistral", "mixtral", "gemma2", "gemma3", "gemma3_text"),
    *("phi3", "olmo3", "gpt2", "gpt_neox", "gpt_oss", "bert", "roberta", "xlm-roberta", "deberta-v2", "modernbert"),
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}"
)

# A family takes those of these settings that its config has.
SMALL = {
    **dict.fromkeys(("hidden_size", "embedding_size", "word_embed_proj_dim", "pooler_hidden_size", "d_model"), 32),
    **dict.fromkeys(("input_embedding_size", "output_embedding_size", "d_latents", "entity_emb_size"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "d_inner", "dff", "hidden_dim", "ffn_hidden_size"), 48),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "feed_forward_size", "intermediate_size_mlp"), 48),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers", "depth"), 2),
    **dict.fromkeys(("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads", "num_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok", "linear_num_key_heads"), 2),
    **dict.fromkeys(("head_dim", "d_kv", "d_head", "kv_channels", "v_head_dim", "qk_rope_head_dim"), 8),
    **dict.fromkeys(("qk_nope_head_dim", "kv_lora_rank", "q_lora_rank", "rotary_dim"), 8),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("sliding_window", "window_size", "local_attention", "attention_chunk_size"), 16),
    "linear_num_value_heads": 4,
    "max_position_embeddings": 256,
    "entity_vocab_size": 8,
    "initializer_range": 0.2,
    "use_mamba_kernels": False,
}
_LATENT = {"num_key_value_heads": 4}
_DENSE = {"attention_type": "original_full"}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
OWN = {
    **dict.fromkeys(("axk1", "axk2", "deepseek_v2", "deepseek_v3", "minicpm3"), _LATENT),
    **dict.fromkeys(("big_bird", "bigbird_pegasus"), _DENSE),
    "mistral4": _LATENT | {"head_dim": None},
    "qwen2_5_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "t5": {"decoder_start_token_id": 1},
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"), _HYBRID),
    "granitemoehybrid": _HYBRID | {"mamba_n_heads": 4, "mamba_chunk_size": 8, "mamba_d_state": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "funnel": {"block_sizes": [1, 1], "num_hidden_layers": None, "architectures": ["FunnelBaseModel"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "layoutlmv3": {"hidden_size": 48, "coordinate_size": 8, "shape_size": 8, "visual_embed": False},
    "lilt": {"hidden_size": 48},
    "longformer": {"attention_window": 8},
    "mobilebert": {"intra_bottleneck_size": 32},
    "perceiver": {"num_latents": 8, "num_self_attends_per_block": 1},
    "reformer": {"attn_layers": ["local"], "axial_pos_embds": False},
    "xlnet": {"max_position_embeddings": None},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "attn_layer_period": 1, "attn_layer_offset": 0},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "chunk_size": 8, "mamba_d_state": 8},
}


def byte_tokenizer(template=CHATML, pad="<pad>", specials=()):
    """A token for each byte. With no template it frames a pair of texts as BERT's does."""
    names = ["<pad>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokens = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": pad}
    if not template:
        core.post_processor = processors.BertProcessing(("<|im_end|>", 2), ("<|im_start|>", 1))
        tokens |= {"cls_token": "<|im_start|>", "sep_token": "<|im_end|>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **tokens)
    tokenizer.add_tokens(["<pad>", *specials], special_tokens=True)
    return tokenizer


def inputs(tokenizer, prompt, response):
    if not tokenizer.chat_template:
        return tokenizer(prompt, response, return_tensors="pt")
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    return tokenizer.apply_chat_template(messages, return_tensors="pt")


def small_config(family, tokenizer, **overrides):
    kind = CONFIG_MAPPING[family]
    default = kind()
    ids = {"pad_token_id": tokenizer.pad_token_id, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    wanted = SMALL | ids | {"vocab_size": len(tokenizer), "sep_token_id": 2, "cls_token_id": 1, "pad_index": 0}
    fields = default.to_dict()
    settings = {kind.attribute_map.get(name, name): value for name, value in wanted.items()}
    settings = {name: value for name, value in settings.items() if name in fields}
    for name in kind.sub_configs:
        if (part := getattr(default, name, None)) is not None and part.model_type in CONFIG_MAPPING:
            settings[name] = small_config(part.model_type, tokenizer).to_dict()
    settings |= OWN.get(default.model_type, {}) | overrides
    return kind(**{name: value for name, value in settings.items() if value is not None})


def save_model(folder, family, tokenizer, kind=AutoModelForSequenceClassification, **overrides):
    """Returns the model as transformers loads it back."""
    torch.manual_seed(0)
    model = kind.from_config(small_config(family, tokenizer, **{"num_labels": 1} | overrides))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias") and not parameter.any():  # A bias of 0 would hide that it was left out.
                parameter.normal_(std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return stock(folder, kind)


def stock(folder, kind=AutoModelForSequenceClassification):
    """Eager attention is the one that every family has, and the only one that caps Gemma 2's scores."""
    return kind.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()
