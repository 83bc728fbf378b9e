"""Whatever template wrote a query, it is parsed back into the same messages."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from openrlhf_purm.data.queries import QueryParser
from openrlhf_purm.data.sides import make_sample
from openrlhf_purm.errors import UserError
from tests.helpers import SMOL

CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Où ça?"},
]
PROMPTS = {
    "chatml": (
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello.<|im_end|>\n"
        "<|im_start|>user\nOù ça?<|im_end|>\n<|im_start|>assistant\n",
        "<|im_end|>",
    ),
    "llama 3": (
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\nHello.<|eot_id|><|start_header_id|>user<|end_header_id|>\n\n"
        "Où ça?<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        "<|eot_id|>",
    ),
    "gemma": (
        "<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\nHello.<end_of_turn>\n"
        "<start_of_turn>user\nOù ça?<end_of_turn>\n<start_of_turn>model\n",
        "<end_of_turn><eos>",
    ),
    "zephyr": ("<|user|>\nHi</s>\n<|assistant|>\nHello.</s>\n<|user|>\nOù ça?</s>\n<|assistant|>\n", "</s>"),
    "mistral": ("<s>[INST] Hi [/INST] Hello.</s>[INST] Où ça? [/INST]", "</s>"),
    "hh": ("\n\nHuman: Hi\n\nAssistant: Hello.\n\nHuman: Où ça?\n\nAssistant:", "<|endoftext|>"),
    "user and assistant": ("User: Hi\nAssistant: Hello.\nUser: Où ça?\nAssistant: ", ""),
}
PARSER = QueryParser()
CHATML = PROMPTS["chatml"][0]
responses = st.lists(st.sampled_from(["a", " ", "\n\nHuman:", "<|im_end|>", "<|im_start|>user\n", "é", "{}"])).map(
    lambda parts: "".join(parts) + "."
)


@pytest.mark.parametrize(("prompt", "eos"), PROMPTS.values(), ids=PROMPTS)
@given(response=responses)
def test_well_known_templates(prompt, eos, response):
    assert PARSER.from_query(prompt + response + eos, prompt) == make_sample(CHAT, response)


@given(responses, st.integers(0, len(CHATML) - 10))
@example("   .", 1)
def test_a_prompt_that_was_cut_from_the_left(response, cut):
    assert PARSER.from_query(CHATML[cut:] + response, CHATML) == make_sample(CHAT, response)


@pytest.mark.parametrize(
    "decoded",
    [CHATML.replace("<|im_start|>", "<|im_start|> "), CHATML.replace("ù", "u\u0300"), "\ufffd" + CHATML.split("ù")[1]],
    ids=["added spaces", "another Unicode form", "half a character"],
)
def test_a_prompt_that_decoding_changed(decoded):
    assert PARSER.from_query(decoded + "Ici.", CHATML) == make_sample(CHAT, "Ici.")


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_an_unknown_template_is_learned_from_the_tokenizer(system):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<stop>"]})
    tokenizer.chat_template = (
        "{% for m in messages %}## {{ m.role | upper }} ##\n{{ m.content }}<stop>\n{% endfor %}"
        "{% if add_generation_prompt %}## ASSISTANT ##\n{% endif %}"
    )
    prompt = tokenizer.apply_chat_template(system + CHAT, tokenize=False, add_generation_prompt=True)
    assert QueryParser([tokenizer]).from_query(prompt + "Ici.<stop>", prompt) == make_sample(system + CHAT, "Ici.")


@pytest.mark.parametrize("system", ["", "Be brief."])
def test_the_date_that_llama_writes_is_not_part_of_the_system_message(system):
    dates = "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024"
    opening = f"<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n{dates}\n\n{system}<|eot_id|>"
    prompt = PROMPTS["llama 3"][0].replace("<|begin_of_text|>", opening)
    messages = [{"role": "system", "content": system}] * bool(system) + CHAT
    assert PARSER.from_parts(prompt, "Ici.") == make_sample(messages, "Ici.")


def test_reasoning_that_the_prompt_opens_belongs_to_the_response():
    assert PARSER.from_parts(CHATML + "<think>\n", "Hm.</think>Ici.").response == "<think>\nHm.</think>Ici."


def test_an_input_template_is_taken_off():
    parser = QueryParser(input_template="### Task\n{}\n### Reply\n")
    assert parser.from_parts("### Task\nHi\n### Reply\n", "Hello") == make_sample("Hi", "Hello")


def test_a_query_without_its_prompt():
    assert PARSER.from_query("\n\nHuman: Hi\n\nAssistant: Hello", None) == make_sample("Hi", "Hello")
    with pytest.raises(UserError, match="`prompts` must say"):
        PARSER.from_query(CHATML + "Ici.", None)


def test_a_query_for_another_prompt_is_refused():
    with pytest.raises(UserError, match="does not continue its prompt"):
        PARSER.from_query("Something else entirely", CHATML)
