"""Every model family gives transformers' own scores through our public interface, or is refused by name."""

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from openrlhf_purm import RewardModel
from openrlhf_purm.errors import UserError
from openrlhf_purm.model import forward, packing
from openrlhf_purm.model.config import RuntimeConfig
from tests.families import CHATML, MOST_USED, byte_tokenizer, inputs, save_model, stock
from tests.helpers import call, preference_rows, train_rm, write_jsonl

NOT_TEXT = ["layoutlmv2"]
"""It cannot be built without an image model from detectron2."""
REFUSED = ["mra", "reformer", "umt5"]
FAMILIES = [
    pytest.param(family, marks=[] if family in MOST_USED else pytest.mark.every_family)
    for family in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    if family not in NOT_TEXT
]
ROWS = preference_rows(8, seed=0)
PROMPTS = [row["prompt"] for row in ROWS] * 2
RESPONSES = [row[side] for side in ("chosen", "rejected") for row in ROWS]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("families") / "pairs.jsonl", ROWS)


@torch.no_grad()
def their_scores(model, tokenizer):
    return torch.cat([model(**inputs(tokenizer, *both)).logits for both in zip(PROMPTS, RESPONSES, strict=True)])[:, 0]


def assert_agrees(folder, expected, field="raw_mean", **settings):
    """Alone and in one mixed batch, within a thousandth of the scores' spread."""
    model = RewardModel.from_pretrained(folder, **settings)
    alone = [model.score([prompt], [response])[0] for prompt, response in zip(PROMPTS, RESPONSES, strict=True)]
    for scores in (alone, model.score(PROMPTS, RESPONSES)):
        found = torch.tensor([getattr(score, field) for score in scores])
        assert expected.std() > 0 and (found - expected).abs().max() <= 1e-3 * expected.std()
    return model


def assert_trains_and_exports(start, pairs, folder, flags=""):
    """The export is a stock model, so transformers checks the weights that were trained, saved and loaded."""
    train_rm(start, pairs, folder / "trained", f"--train.batch_size 4 --adam.lr 1e-3 {flags}")
    (out,) = call(f"export {folder / 'trained'}")
    exported = stock(out)
    expected = their_scores(exported, AutoTokenizer.from_pretrained(out))
    model = assert_agrees(folder / "trained", expected - exported.config.mean, "mean")
    assert_agrees(out, expected)
    # Calibration ran in the training process, on these same samples: it had the same masks.
    assert model.calibration.standardize(model.calibration.population_mean).sort().values.tolist() == pytest.approx(
        sorted((expected - exported.config.mean).tolist()), abs=1e-3
    )
    return exported


@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_as_it_is_and_after_training_saving_and_export(family, pairs, tmp_path):
    tokenizer = byte_tokenizer(CHATML if forward.is_decoder(family) else None)
    model = save_model(tmp_path / "theirs", family, tokenizer)
    if family in REFUSED:
        with pytest.raises(UserError, match=rf"\({family}\) is not supported"):
            RewardModel.from_pretrained(tmp_path / "theirs")
        return
    assert_agrees(tmp_path / "theirs", their_scores(model, tokenizer))
    exported = assert_trains_and_exports(tmp_path / "theirs", pairs, tmp_path)
    before = {float(weight.sum()) for weight in model.state_dict().values()}
    assert sum(float(weight.sum()) not in before for weight in exported.state_dict().values()) > 5


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "llama4", "qwen3_vl", "qwen2_5_vl", "qwen3_5", "llava"])
def test_a_new_head_on_the_text_model_of_a_multimodal_one(family, pairs, tmp_path):
    tokenizer = byte_tokenizer()
    whole = save_model(tmp_path / "base", family, tokenizer, AutoModelForImageTextToText)
    ours = RewardModel.from_pretrained(train_rm(tmp_path / "base", pairs, tmp_path / "rm", "--rm.freeze_backbone"))
    assert not any("vis" in name for name, _ in ours.named_parameters())
    states = []
    whole.get_output_embeddings().register_forward_pre_hook(lambda _, given: states.append(given[0][0, -1]))
    for both in zip(PROMPTS, RESPONSES, strict=True):
        whole(**inputs(ours.tokenizer, *both))
    assert_agrees(tmp_path / "rm", ours.predict(torch.stack(states)).mean)


@pytest.mark.parametrize("flags", ["", "--rm.freeze_backbone", "--ds.lora.rank 2"])
def test_a_new_head_on_a_decoder_with_a_sliding_window(flags, pairs, tmp_path):
    save_model(tmp_path / "base", "gemma3_text", byte_tokenizer(), AutoModelForCausalLM)
    assert_trains_and_exports(tmp_path / "base", pairs, tmp_path, flags)


@pytest.mark.parametrize("family", ["bert", "modernbert", "convbert"])
def test_a_new_head_on_an_encoder_reads_the_mean_of_its_stock_states(family, pairs, tmp_path):
    encoder = save_model(tmp_path / "base", family, byte_tokenizer(None), AutoModel)
    ours = RewardModel.from_pretrained(train_rm(tmp_path / "base", pairs, tmp_path / "rm", "--rm.freeze_backbone"))
    given = (inputs(ours.tokenizer, *both) for both in zip(PROMPTS, RESPONSES, strict=True))
    assert_agrees(tmp_path / "rm", ours.predict(torch.cat([encoder(**one)[0].mean(1) for one in given])).mean)
    with pytest.raises(UserError, match=f"this {family} model averages its states"):
        call(f"export {tmp_path / 'rm'}")


def test_longrope_does_not_let_a_long_sample_change_a_short_one(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    tokenizer = byte_tokenizer()
    model = save_model(tmp_path, "phi3", tokenizer, rope_parameters=rope, original_max_position_embeddings=60)
    lengths = [inputs(tokenizer, *both).input_ids.shape[1] for both in zip(PROMPTS, RESPONSES, strict=True)]
    assert min(lengths) < 60 < max(lengths)
    assert_agrees(tmp_path, their_scores(model, tokenizer))


LORA = {"r": 4, "init_lora_weights": False, "target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "plain": ("llama", LoraConfig(**LORA)),
    "trained biases": ("qwen2", LoraConfig(**LORA, bias="all")),
    "a pattern": ("llama", LoraConfig(**LORA | {"target_modules": r"model\..*\.q_proj"})),
    "DoRA": ("gemma3_text", LoraConfig(**LORA, use_dora=True)),
    "rsLoRA with its own ranks": ("llama", LoraConfig(**LORA, use_rslora=True, rank_pattern={"v_proj": 2})),
    "embeddings and a norm": (
        "llama",
        LoraConfig(**LORA | {"target_modules": ["embed_tokens"]}, modules_to_save=["model.norm"]),
    ),
    "GPT-2": ("gpt2", LoraConfig(**LORA | {"target_modules": ["c_attn"]}, fan_in_fan_out=True)),
    "IA3": ("llama", IA3Config(init_ia3_weights=False)),
    "an encoder": ("roberta", LoraConfig(**LORA | {"target_modules": ["query"]})),
    "a multimodal model": ("gemma3", LoraConfig(**LORA)),
}


def save_adapter(folder, family, config, tokenizer):
    decoder = forward.is_decoder(family)
    save_model(folder / "base", family, tokenizer, AutoModelForCausalLM if decoder else AutoModel, num_labels=2)
    config.task_type = "SEQ_CLS"

    def base():
        return AutoModelForSequenceClassification.from_pretrained(folder / "base", num_labels=1)

    model = get_peft_model(base(), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return PeftModel.from_pretrained(base(), folder / "adapter").eval()


@pytest.mark.parametrize(("family", "config"), ADAPTERS.values(), ids=ADAPTERS)
def test_an_adapter_with_no_tokenizer_of_its_own_gives_pefts_scores(family, config, tmp_path):
    tokenizer = byte_tokenizer(CHATML if forward.is_decoder(family) else None)
    assert_agrees(tmp_path / "adapter", their_scores(save_adapter(tmp_path, family, config, tokenizer), tokenizer))


def test_an_adapter_whose_base_pads_with_eos(pairs, tmp_path):
    tokenizer = byte_tokenizer(CHATML.replace("<|im_end|>\n", "<|im_end|>"), pad="<|im_end|>")
    model = save_adapter(tmp_path, "llama", LoraConfig(**LORA), tokenizer)
    assert_agrees(tmp_path / "adapter", their_scores(model, tokenizer))
    assert_trains_and_exports(tmp_path / "adapter", pairs, tmp_path)


def test_adapters_that_would_score_wrongly_are_refused(tmp_path):
    save_adapter(tmp_path / "a", "llama", PromptTuningConfig(num_virtual_tokens=2), byte_tokenizer())
    with pytest.raises(UserError, match="PROMPT_TUNING adapter"):
        RewardModel.from_pretrained(tmp_path / "a/adapter")
    save_adapter(tmp_path, "llama", LoraConfig(**LORA), byte_tokenizer())
    weights = load_file(file := tmp_path / "adapter/adapter_model.safetensors")
    for lost, cause in {"score": "lacks the weights score.weight", "layers.1": "does not fit its base"}.items():
        save_file({name: weight for name, weight in weights.items() if lost not in name}, file)
        with pytest.raises(UserError, match=cause):
            RewardModel.from_pretrained(tmp_path / "adapter")


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_pass_that_differs_from_the_stock_one_is_never_used(dtype, tmp_path, monkeypatch):
    def load(family):
        return RewardModel.from_pretrained(tmp_path / family, runtime=RuntimeConfig(dtype=dtype))

    for family in ("llama", "fnet"):
        save_model(tmp_path / family, family, byte_tokenizer(CHATML if family == "llama" else None))
    assert forward.is_packed(load("llama").backbone)
    monkeypatch.setattr(packing.Attention, "__call__", lambda self, query, *_: query)
    assert not forward.is_packed(load("llama").backbone)  # It falls back on transformers' own pass.
    monkeypatch.setattr(forward, "UNPADDABLE", ())
    cause = "differs from transformers' own" if dtype == "fp32" else "fails on a short text"  # It has no FFT in bf16.
    with pytest.raises(UserError, match=rf"\(fnet\) is not supported: .*{cause}"):
        load("fnet")
