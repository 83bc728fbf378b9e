"""Reward models in and out: each format against the tool that owns it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from openrlhf_purm import PenalizedReward, RewardModel
from openrlhf_purm.data.sides import make_sample
from openrlhf_purm.errors import UserError
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.ppo.cpu import private_copy
from tests.backbones import tiny_config
from tests.families import byte_tokenizer, save_model
from tests.helpers import MINILM, PYTHIA, SMOL, call, means, save_backbone, train_rm

PROMPTS, RESPONSES = ["Hi", "Why is that?", "Hi"], ["great kind", "so awful", "The answer seems to be quite clear."]


def chat_texts(tokenizer):
    chats = [
        [{"role": "user", "content": p}, {"role": "assistant", "content": r}]
        for p, r in zip(PROMPTS, RESPONSES, strict=True)
    ]
    return tokenizer.apply_chat_template(chats, tokenize=False)


def classifier(folder, model_type, tokenizer_name, labels=1):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    config = tiny_config(model_type, len(tokenizer), num_labels=labels, pad_token_id=tokenizer.pad_token_id)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@torch.no_grad()
def logits(model, tokenizer, texts):
    return torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts])


@pytest.fixture
def stock_loader(monkeypatch):
    monkeypatch.syspath_prepend(private_copy.prepare())
    from openrlhf.models import get_llm_for_sequence_regression

    return lambda name, **flags: get_llm_for_sequence_regression(
        str(name), "reward", param_dtype="fp32", attn_implementation="sdpa", **flags
    ).eval()


@torch.no_grad()
def stock_rewards(model, tokenizer, texts):
    batches = (tokenizer(text, return_tensors="pt", add_special_tokens=False) for text in texts)
    return torch.cat([model(batch.input_ids, batch.attention_mask) for batch in batches])


def assert_imports(folder, expected, pairs_file, tmp_path, purm, two_outputs=None):
    """It scores as its own tool does: as it is, as gold, and once calibrated."""
    theirs = RewardModel.from_pretrained(folder, runtime=RuntimeConfig(two_outputs=two_outputs))
    gold = [reward.gold_reward for reward in PenalizedReward(purm, theirs)(PROMPTS, RESPONSES)]
    assert gold == pytest.approx(expected.flatten().tolist(), abs=1e-4)
    with pytest.raises(UserError, match="purm calibrate"):
        PenalizedReward(theirs)
    reading = f"--reward.two_outputs {two_outputs}" if two_outputs else ""
    call(f"calibrate {folder} {pairs_file} --out {tmp_path / 'calibrated'} {reading}")
    for uncertainty in ("posterior", "drift"):
        core = PenalizedReward(tmp_path / "calibrated", uncertainty=uncertainty, raw_units=True, drift_origin=0)
        rewards = [core(PROMPTS, RESPONSES, step=True) for _ in range(2)][1]
        assert [reward.proxy_reward for reward in rewards] == pytest.approx(gold, abs=1e-5)
        assert len({reward.uncertainty for reward in rewards}) == 3
    return RewardModel.from_pretrained(tmp_path / "calibrated")


@pytest.fixture
def check(pairs_file, tmp_path, purm):
    return lambda expected, **how: assert_imports(tmp_path / "theirs", expected, pairs_file, tmp_path, purm, **how)


def test_a_chat_classifier(check, tmp_path):
    model, tokenizer = classifier(tmp_path / "theirs", "llama", SMOL)
    check(logits(model, tokenizer, chat_texts(tokenizer)))


@pytest.mark.parametrize("tokenizer_name", [PYTHIA, "distilbert/distilgpt2"], ids=["own pad", "pad is EOS"])
def test_a_classifier_with_no_chat_template(check, tmp_path, tokenizer_name):
    model, tokenizer = classifier(tmp_path / "theirs", "gpt_neox", tokenizer_name)
    check(logits(model, tokenizer, [f"{p} {r}{tokenizer.eos_token}" for p, r in zip(PROMPTS, RESPONSES, strict=True)]))


@pytest.mark.parametrize(
    ("model_type", "tokenizer_name"),
    [
        ("bert", MINILM),
        ("deberta-v2", MINILM),
        ("roberta", "FacebookAI/roberta-base"),
        ("xlm-roberta", "FacebookAI/xlm-roberta-base"),
    ],
)
def test_an_encoder_that_reads_a_pair_of_texts(check, tmp_path, model_type, tokenizer_name):
    model, tokenizer = classifier(tmp_path / "theirs", model_type, tokenizer_name)
    with torch.no_grad():
        check(model(**tokenizer(PROMPTS, RESPONSES, padding=True, return_tensors="pt")).logits)


def test_a_real_cross_encoder_does_not_attend_to_its_padding():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    responses = [f"It is {'very ' * count}far from here to the sea, and the road is long." for count in range(3)]
    batch = AutoTokenizer.from_pretrained(name)(["How far?"] * 3, responses, padding=True, return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(name)(**batch).logits[:, 0].detach()
    found = torch.tensor(means(RewardModel.from_pretrained(name), ["How far?"] * 3, responses))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["gemma3_text", "mixtral"])
def test_a_decoder_off_the_packed_path_keeps_its_mask_and_its_experts(check, tmp_path, model_type):
    model, tokenizer = classifier(tmp_path / "theirs", model_type, SMOL)
    check(logits(model, tokenizer, chat_texts(tokenizer)))
    settings = RewardModel.from_pretrained(tmp_path / "theirs").backbone.config
    assert settings._experts_implementation == model.config._experts_implementation


def test_a_classifier_saved_as_a_lora(check, tmp_path):
    _, tokenizer = classifier(tmp_path / "base", "llama", SMOL)
    base = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    model.score.modules_to_save["default"].weight.data.normal_()
    model.save_pretrained(tmp_path / "theirs")
    tokenizer.save_pretrained(tmp_path / "theirs")
    check(logits(model, tokenizer, chat_texts(tokenizer)))


@pytest.mark.parametrize("chat", [True, False])
def test_an_openrlhf_checkpoint(check, stock_loader, chat_backbone, plain_backbone, tmp_path, chat):
    backbone = chat_backbone if chat else plain_backbone
    model, tokenizer = stock_loader(backbone, value_head_prefix="value_head"), AutoTokenizer.from_pretrained(backbone)
    model.value_head.weight.data.normal_()
    model.config.value_head_prefix = "value_head"
    model.save_pretrained(tmp_path / "theirs")
    tokenizer.save_pretrained(tmp_path / "theirs")
    plain = [f"{p} {r} {tokenizer.eos_token}" for p, r in zip(PROMPTS, RESPONSES, strict=True)]
    check(stock_rewards(model, tokenizer, [text.rstrip("\n") for text in chat_texts(tokenizer)] if chat else plain))


def test_the_purm_authors_format(check, tmp_path):
    model, tokenizer = classifier(tmp_path / "theirs", "llama", SMOL, labels=2)
    outputs = logits(model, tokenizer, [f"Question: {p}\nAnswer: {r}" for p, r in zip(PROMPTS, RESPONSES, strict=True)])
    stds = [score.raw_std for score in check(outputs[:, 0], two_outputs="purm").score(PROMPTS, RESPONSES)]
    assert stds == pytest.approx((outputs[:, 1] / 10).exp().tolist(), abs=1e-5)


@pytest.mark.parametrize("reading", ["first", "log-odds"])
def test_two_outputs_are_read_only_as_the_user_says(check, tmp_path, reading):
    model, tokenizer = classifier(tmp_path / "theirs", "llama", SMOL, labels=2)
    with pytest.raises(UserError, match=r"--reward\.two_outputs"):
        RewardModel.from_pretrained(tmp_path / "theirs")
    first, second = logits(model, tokenizer, chat_texts(tokenizer)).T
    check(first if reading == "first" else second - first, two_outputs=reading)


@pytest.mark.parametrize(
    ("file", "name", "settings"),
    [
        ("value_head.safetensors", "v_head.summary", {}),
        ("model.safetensors", "v_head.summary", {}),
        ("model.safetensors", "value_head", {"architectures": ["LLMForSequenceRegression"], "normalize_reward": True}),
    ],
    ids=["LLaMA-Factory", "TRL", "early OpenRLHF"],
)
def test_a_value_head(check, chat_backbone, tmp_path, file, name, settings):
    theirs = shutil.copytree(chat_backbone, tmp_path / "theirs")
    model, tokenizer = AutoModel.from_pretrained(theirs), AutoTokenizer.from_pretrained(theirs)
    head = torch.nn.Linear(32, 1, bias=not settings)
    weights = load_file(theirs / file) if (theirs / file).exists() else {}
    save_file(weights | head.state_dict(prefix=f"{name}."), theirs / file, {"format": "pt"})
    (theirs / "config.json").write_text(json.dumps(json.loads((theirs / "config.json").read_text()) | settings))
    texts = [text.rstrip("\n") if settings else text for text in chat_texts(tokenizer)]
    with torch.no_grad():
        check(torch.cat([head(model(**tokenizer(text, return_tensors="pt"))[0][0, -1]) for text in texts]))


def test_a_tokenizer_class_that_would_drop_every_space(check, tmp_path):
    model = save_model(tmp_path / "theirs", "llama", tokenizer := byte_tokenizer())
    file = tmp_path / "theirs/tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}))
    check(logits(model, tokenizer, chat_texts(tokenizer)))


def test_a_template_for_one_exchange_only(check, tmp_path):
    template = "{{ raise_exception('no') if messages[2] }}Q: {{ messages[0].content }} A: {{ messages[1].content }}"
    model = save_model(tmp_path / "theirs", "llama", tokenizer := byte_tokenizer(template))
    ours = check(logits(model, tokenizer, chat_texts(tokenizer)))
    assert "User: a\n\nAssistant: b\n\nUser: c A: d" in ours.render.text(
        make_sample("Human: a\n\nAssistant: b\n\nHuman: c", "d")
    )


def test_a_head_that_is_not_the_stock_one_is_refused(tmp_path):
    classifier(tmp_path, "llama", SMOL)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"gate.weight": torch.ones(2, 32)}, file, {"format": "pt"})
    with pytest.raises(UserError, match=r"no place for: gate\.weight"):
        RewardModel.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama", "architectures": ["LlamaForRewardModelWithGating"]}')
    with pytest.raises(UserError, match="computes its reward in code of its own"):
        RewardModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("lora", [False, True])
def test_the_bnrm_authors_format(check, chat_backbone, tmp_path, lora):
    torch.manual_seed(0)
    theirs, tokenizer = tmp_path / "theirs", AutoTokenizer.from_pretrained(chat_backbone)
    model = AutoModelForCausalLM.from_pretrained(chat_backbone)
    shapes = {"linear_w.weight": (1, 16), "value_bias.bias": (1,)}
    for name, (inputs, outputs) in {"l": (32, 16), "k": (32, 16), "kw": (1, 1)}.items():
        layers = {"0.weight": (16, inputs), "0.bias": (16,), "2.weight": (outputs, 16), "2.bias": (outputs,)}
        shapes |= {f"linear_{name}.{key}": shape for key, shape in layers.items()}
    head = {key: torch.randn(shape) / 3 for key, shape in shapes.items()}
    model.config.vhead_layer_type = "mlp"
    model.save_pretrained(theirs)
    tokenizer.save_pretrained(theirs)
    weights = load_file(theirs / "model.safetensors")
    if lora:
        config = LoraConfig(init_lora_weights=False, base_model_name_or_path=chat_backbone)
        get_peft_model(model, config).peft_config["default"].save_pretrained(theirs)
        weights = {f"pretrained_model.{key}": value for key, value in model.state_dict().items() if "lora_" in key}
    save_file(weights | {f"v_head.{key}": value for key, value in head.items()}, theirs / "model.safetensors")

    with torch.no_grad():
        batches = (tokenizer(text, return_tensors="pt") for text in chat_texts(tokenizer))
        hidden = torch.stack([model.model(**batch).last_hidden_state[0, -1] for batch in batches])
    inner = F.linear(hidden, head["linear_l.0.weight"], head["linear_l.0.bias"]).relu()
    theta = F.linear(inner, head["linear_l.2.weight"], head["linear_l.2.bias"]).relu()
    assert check(theta @ head["linear_w.weight"][0].relu()).config.method == "bnrm"


def test_what_is_not_a_reward_model_is_refused(tmp_path):
    with pytest.raises(UserError, match="classifies text as NEGATIVE, POSITIVE"):
        RewardModel.from_pretrained("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    model, _ = classifier(tmp_path, "llama", SMOL)
    file = tmp_path / "model.safetensors"
    save_file({key: value for key, value in load_file(file).items() if key != "score.weight"}, file)
    with pytest.raises(UserError, match=r"lacks the weights score\.weight"):
        RewardModel.from_pretrained(tmp_path)
    file.unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="a pickle is never loaded"):
        RewardModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("method", ["", "--rm.method purm"])
def test_training_on_from_another_tools_model_keeps_its_head(method, pairs_file, tmp_path):
    model, tokenizer = classifier(tmp_path / "theirs", "llama", SMOL)
    ours = RewardModel.from_pretrained(
        train_rm(tmp_path / "theirs", pairs_file, tmp_path / "ours", f"--adam.lr 1e-9 {method}")
    )
    expected = logits(model, tokenizer, chat_texts(tokenizer))[:, 0].tolist()
    assert [score.raw_mean for score in ours.score(PROMPTS, RESPONSES)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("tokenizer_name", "method"), [(SMOL, "purm"), (PYTHIA, "heads"), ("distilbert/distilgpt2", "inform")]
)
def test_an_export_scores_the_same_in_transformers_and_openrlhf(
    tokenizer_name, method, stock_loader, pairs_file, tmp_path
):
    backbone = save_backbone(tmp_path / "base", "llama", tokenizer_name)
    ours = train_rm(
        backbone, pairs_file, tmp_path / "ours", f"--rm.method {method} --rm.freeze_backbone --train.max_epochs 9"
    )
    (out,) = call(f"export {ours}")
    tokenizer, offset = AutoTokenizer.from_pretrained(out), json.loads(Path(out, "config.json").read_text())["mean"]
    batch = tokenizer(chat_texts(tokenizer), padding=True, add_special_tokens=False, return_tensors="pt")
    expected = pytest.approx(
        [mean + offset for mean in means(RewardModel.from_pretrained(ours), PROMPTS, RESPONSES)], abs=1e-3
    )
    assert AutoModelForSequenceClassification.from_pretrained(out)(**batch).logits[:, 0].tolist() == expected
    assert stock_rewards(stock_loader(out), tokenizer, chat_texts(tokenizer)).tolist() == expected
    assert means(RewardModel.from_pretrained(out), PROMPTS, RESPONSES) == expected


def test_a_head_with_no_classifier_says_why(chat_backbone, pairs_file, tmp_path):
    train_rm(chat_backbone, pairs_file, tmp_path / "rm", "--rm.method bnrm --rm.freeze_backbone --train.max_epochs 1")
    with pytest.raises(UserError, match="bnrm head is not one linear layer"):
        call(f"export {tmp_path / 'rm'}")
