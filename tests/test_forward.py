"""The fast forward pass against a plain one, a sequence at a time."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from accelerate import dispatch_model
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from openrlhf_purm import RewardModel, onednn
from openrlhf_purm.errors import ScoreError
from openrlhf_purm.model import attention, forward, reward_model
from openrlhf_purm.model.attention import Bucketed, Ragged, best_kernel
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.packable import pack_if_exact
from openrlhf_purm.model.packing import Packing, packed_batches
from openrlhf_purm.onednn import fast_linears
from openrlhf_purm.training.finetune import recompute_layers
from tests.backbones import both, plain, rollouts
from tests.helpers import means

CPU = torch.device("cpu")
PLAIN = ("gemma", "gpt2", "gpt_neox", "granite", "llama", "mistral", "olmo2", "phi", "qwen2", "qwen3", "smollm3")
ALTERNATING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
token_lists = st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=40), min_size=1, max_size=12)


@pytest.fixture(autouse=True, scope="module")
def with_onednn():
    """Also on a processor where it is not the faster."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onednn, "FASTER", onednn.AVAILABLE)
        yield


@pytest.mark.parametrize(
    ("model_type", "overrides", "packed"),
    [
        *((model_type, {}, True) for model_type in PLAIN),
        *((model_type, {"sliding_window": 8}, True) for model_type in ("mistral", "phi3")),
        *((model_type, ALTERNATING, True) for model_type in ("gemma3_text", "olmo3", "cohere2")),
        ("gemma2", ALTERNATING | {"attn_logit_softcapping": 0.5}, True),
        *((model_type, EXPERTS, True) for model_type in ("mixtral", "qwen3_moe", "olmoe")),
        ("gpt_oss", ALTERNATING | EXPERTS, True),
        ("llama4_text", EXPERTS | {"intermediate_size_mlp": 16}, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
        ("bloom", {}, False),
        ("mamba", {}, False),
        ("bert", {}, False),
        ("roberta", {}, False),
    ],
)
def test_states_and_gradients_equal_the_plain_pass(model_type, overrides, packed):
    reference, fast, pooling = both(model_type, **overrides)
    assert forward.is_packed(fast) == packed
    sequences = rollouts()
    expected, found = plain(reference, sequences, pooling), forward.run(fast, sequences, pooling).pooled
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)
    assert_same_gradients(fast, found, reference, expected)


def assert_same_gradients(fast, found, reference, expected):
    direction = torch.randn_like(expected)
    (expected * direction).sum().backward()
    (found * direction).sum().backward()
    for ours, theirs in zip(fast.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bert"])
def test_onednn_equals_the_plain_pass(model_type):
    reference, fast, pooling = both(model_type)
    expected = plain(reference, rollouts(), pooling)
    for mode in (torch.no_grad, torch.enable_grad):
        with fast_linears(fast), mode():
            found = forward.run(fast, rollouts(), pooling).pooled
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)
    assert_same_gradients(fast, found, reference, expected)


KINDS = [both("llama"), both("mistral", sliding_window=6), both("gemma2", **ALTERNATING, attn_logit_softcapping=0.5)]


@pytest.mark.parametrize("kind", KINDS, ids=["plain", "window", "cap"])
@given(token_lists)
@torch.no_grad()
def test_any_tree_of_prefixes_equals_the_plain_pass(kind, sequences):
    reference, fast, pooling = kind
    with patch.object(attention, "MASKED_QUERIES", 7):
        found = forward.run(fast, sequences, pooling).pooled
    torch.testing.assert_close(found, plain(reference, sequences, pooling), atol=2e-5, rtol=1e-4)


@given(token_lists)
def test_each_distinct_prefix_is_one_token_of_the_row(sequences):
    prefixes = {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)}
    assert Packing.of(sequences, CPU).input_ids.numel() == len(prefixes)


@given(token_lists, st.integers(1, 100))
def test_batches_hold_every_sequence_once_within_the_budget(sequences, budget):
    batches = list(packed_batches(sequences, budget))
    assert sorted(index for batch in batches for index in batch) == list(range(len(sequences)))
    for batch in batches:
        tokens = Packing.of([sequences[index] for index in batch], CPU).input_ids.numel()
        assert len(batch) == 1 or tokens <= 2 * budget


def test_long_inputs_build_no_mask_over_the_whole_row():
    prompt = list(range(8000))
    packing = Packing.of([prompt + [1] * 50, prompt + [2] * 50, prompt[::-1]], CPU)
    masks = Bucketed(packing.everywhere.spans, CPU).masks
    assert sum(mask.numel() for mask in masks if mask is not None) == 50 * 8050


def test_a_sliding_windows_masks_grow_only_with_the_length():
    spans = Packing.of([list(range(8192))], CPU).everywhere.spans
    assert sum(mask.numel() for mask in Bucketed(spans, CPU, 512).masks if mask is not None) < 8192 * 1024


def test_a_layer_that_mixes_tokens_unannounced_is_found_out_and_takes_padded_batches():
    backbone = both("llama")[0]
    backbone.layers[0].mlp.register_forward_hook(lambda _, given, output: output + F.pad(given[0], (0, 0, 1, -1)))
    pack_if_exact(backbone, "last")
    assert not forward.is_packed(backbone)
    torch.testing.assert_close(
        forward.run(backbone, rollouts(), "last").pooled, plain(backbone, rollouts(), "last"), atol=2e-5, rtol=1e-4
    )


def test_the_last_layer_works_only_at_the_ends_unless_every_state_is_wanted():
    reference, fast, pooling = both("llama")
    sequences, rows = rollouts(), []
    fast.layers[-1].mlp.up_proj.register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[1]))
    forward.run(fast, sequences, pooling)
    result = forward.run(fast, sequences, pooling, every_state=True)
    assert rows == [len(set(map(tuple, sequences))), len(result.states)]
    expected = reference(input_ids=torch.tensor(sequences[:1])).last_hidden_state[0]
    torch.testing.assert_close(result.states[result.places[0]], expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "gemma2", "mistral", "gpt_neox"])
def test_lora_with_gradient_checkpointing_equals_the_plain_pass(model_type, reentrant):
    reference, fast, pooling = both(model_type)
    for backbone in (reference, fast):
        torch.manual_seed(1)
        get_peft_model(backbone, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    recompute_layers(fast.train(), reentrant)
    sequences = rollouts()
    with fast_linears(fast):
        found = forward.run(fast, sequences, pooling).pooled
        forward.run(fast, [[5, 6, 7]], pooling)  # Another pass comes between the first and its recomputation.
    expected = plain(reference, sequences, pooling)
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=1e-4)
    assert_same_gradients(fast, found, reference, expected)


def flash_on_a_cpu(query, key, value, query_starts, key_starts, *rest, aligned=True, **settings):
    """What FlashAttention documents. torch's own check of the arguments runs on tensors that hold nothing."""
    empty = (tensor.detach().to("meta") for tensor in (query, key, value, query_starts, key_starts))
    torch.ops.aten._flash_attention_forward(*empty, *rest, **settings)
    queries, keys, values = (
        query.split(query_starts.diff().tolist()),
        *(states.split(key_starts.diff().tolist()) for states in (key, value)),
    )
    outputs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        assert len(q) <= rest[0] and len(k) <= rest[1] and query_starts.dtype == key_starts.dtype == torch.int32
        mask = torch.ones(len(q), len(k), dtype=torch.bool).tril((len(k) - len(q)) * aligned)
        mask = mask.triu(len(k) - len(q) - settings.get("window_size_left", len(k)))
        q, k, v, scale = *(states.transpose(0, 1) for states in (q, k, v)), settings["scale"]
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return (torch.cat(outputs),)


@pytest.mark.parametrize(("aligned", "kernel"), [(True, Ragged), (False, Bucketed)])
def test_the_variable_length_path_is_exact_or_is_not_taken(monkeypatch, request, aligned, kernel):
    monkeypatch.setattr(attention, "_flash", partial(flash_on_a_cpu, aligned=aligned))
    best_kernel.cache_clear()
    request.addfinalizer(best_kernel.cache_clear)
    assert best_kernel(CPU, torch.float32, 4, 2, 8) is kernel
    reference, fast, pooling = both("gemma3_text", **ALTERNATING)
    expected, found = plain(reference, rollouts(), pooling), forward.run(fast, rollouts(), pooling).pooled
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)
    assert_same_gradients(fast, found, reference, expected)


@torch.no_grad()
def test_compiled_layers_serve_every_length_without_compiling_again():
    reference, fast, pooling = both("llama", num_hidden_layers=3)
    forward.compile_layers(fast)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        forward.run(fast, rollouts(), pooling)
        with torch._dynamo.config.patch(error_on_recompile=True):
            found = forward.run(fast, rollouts()[:5], pooling).pooled
    torch.testing.assert_close(found, plain(reference, rollouts()[:5], pooling), atol=2e-5, rtol=1e-4)


@pytest.mark.long
def test_the_compile_flag_changes_no_score(purm):
    samples = [f"Question {n}" for n in range(9)], ["great kind"] * 9
    compiled = RewardModel.from_pretrained(purm, runtime=RuntimeConfig(compile=True))
    assert means(compiled, *samples) == pytest.approx(means(RewardModel.from_pretrained(purm), *samples), abs=1e-3)


def test_scores_keep_their_order_across_parts(purm, monkeypatch):
    model = RewardModel.from_pretrained(purm)
    samples = [f"Question {n % 4}" for n in range(11)], [f"great {n}" for n in range(11)]
    expected = [means(model, [prompt], [response])[0] for prompt, response in zip(*samples, strict=True)]
    monkeypatch.setattr(reward_model, "SCORED_AT_ONCE", 3)
    assert means(model, *samples) == pytest.approx(expected, abs=1e-4)


def test_a_model_under_accelerates_hooks_gives_the_same_states(tmp_path):
    """Layers on the disk stand in for those on another GPU: the same hooks move the packing to each."""
    reference, fast, pooling = both("llama")
    places = {"embed_tokens": "cpu", "rotary_emb": "cpu", "layers.0": "cpu", "layers.1": "disk", "norm": "cpu"}
    dispatch_model(fast, places, offload_dir=tmp_path)
    with torch.no_grad():
        found = forward.run(fast, rollouts(), pooling).pooled
        torch.testing.assert_close(found, plain(reference, rollouts(), pooling), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_sharded_model_gives_the_same_scores(purm):
    whole, sharded = (RewardModel.from_pretrained(purm, runtime=RuntimeConfig(d, "fp32")) for d in ("cpu", "sharded"))
    samples = ["Hi", "Hi"], ["great kind", "awful"]
    assert len({parameter.device for parameter in sharded.backbone.parameters()}) > 1
    assert means(sharded, *samples) == pytest.approx(means(whole, *samples), abs=1e-3)


def test_a_batch_that_runs_out_of_memory_is_split(purm):
    model = RewardModel.from_pretrained(purm)
    samples = [f"Question {n}" for n in range(20)], ["great kind"] * 20
    expected = means(model, *samples)

    def small_memory(_, inputs):
        if inputs[0].numel() > 80:
            raise torch.OutOfMemoryError

    model.backbone.embed_tokens.register_forward_pre_hook(small_memory)
    assert means(model, *samples) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ScoreError, match="out of memory on one sample"):
        model.score(["Hi"], ["word " * 80])
