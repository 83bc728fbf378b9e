"""The chat templates that TRL ships, as the reward model's and as the policy's."""

import re
from copy import deepcopy
from datetime import date
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from openrlhf_purm import RewardModel, Sample
from openrlhf_purm.data.messages import read_messages
from openrlhf_purm.data.prompts import PromptReader
from openrlhf_purm.data.queries import QueryParser
from openrlhf_purm.data.rendering import Renderer
from openrlhf_purm.data.rollouts import RolloutReader
from openrlhf_purm.data.tally import Tally
from tests.families import byte_tokenizer, save_model
from tests.helpers import write_jsonl

TEMPLATES = {
    path.stem: path.read_text("utf-8")
    for path in sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
}
each_template = pytest.mark.parametrize("name", TEMPLATES)


def chat(*words):
    return [{"role": role, "content": content} for role, content in zip(words[::2], words[1::2], strict=True)]


def calling(arguments, **fields):
    call = {"id": "call12345", "type": "function", "function": {"name": "TEXTtide", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]} | fields


SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "TEXTtide", "description": "TEXTpurpose", "parameters": SCHEMA}}]
ASK, ANSWER = chat("user", "TEXTask"), chat("assistant", "TEXTanswer")
RESULT = {"role": "tool", "tool_call_id": "call12345", "name": "TEXTtide", "content": "TEXTresult"}
# Every word that starts with TEXT must reach the model.
CONVERSATIONS = {
    "one exchange": (ASK + ANSWER, None),
    "a system message": (chat("system", "TEXTrule") + ASK + ANSWER, None),
    "several turns": (chat("system", "TEXTrule", "user", "TEXTone", "assistant", "TEXTtwo") + ASK + ANSWER, None),
    "a repeated role": (chat("user", "TEXTone", "assistant", "TEXTtwo", "assistant", "TEXTthree") + ASK + ANSWER, None),
    "other roles": (chat("developer", "TEXTrule", "narrator", "TEXTone", "system", "TEXTtwo") + ASK + ANSWER, None),
    "reasoning": ([*ASK, ANSWER[0] | {"reasoning_content": "TEXTthought"}], None),
    "reasoning in the text": (ASK + chat("assistant", "<think>\nTEXTthought\n</think>\n\nTEXTanswer"), None),
    "earlier reasoning": (chat("user", "TEXTone", "assistant", "<think>TEXTtwo</think>TEXTthree") + ASK + ANSWER, None),
    "a call": ([*ASK, calling({"port": "TEXTport"})], TOOLS),
    "a trajectory": ([*ASK, calling({"port": "TEXTport"}), RESULT, *ANSWER], TOOLS),
    "OpenAI's trajectory": (
        [*ASK, calling('{"port": "TEXTport"}', content="TEXTaside", reasoning_content="TEXTthought"), RESULT, *ANSWER],
        TOOLS,
    ),
}


@cache
def tokenizer_for(name):
    """The tags in a template are special tokens, as in the real tokenizers."""
    tags = re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]", TEMPLATES[name])
    return byte_tokenizer(TEMPLATES[name], specials=sorted(set(tags)))


def texts(value):
    return set(re.findall(r"TEXT[a-z]+", str(value)))


def stock_text(tokenizer, messages, tools=None, **settings):
    """What transformers writes, given the messages as text or else in parts. Empty if that loses any of them."""
    in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    for form in (messages, in_parts):
        try:
            text = tokenizer.apply_chat_template(form, tools=tools, tokenize=False, **settings)
        except Exception:
            continue
        if texts(text) >= texts([messages, tools]) and "'type': 'text'" not in text:
            return text
    return ""


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    save_model(folder, "llama", byte_tokenizer(), max_position_embeddings=8192)
    return RewardModel.from_pretrained(folder)


@each_template
def test_as_an_imported_reward_models(name, imported):
    from openrlhf_purm.model.formats import Format
    from openrlhf_purm.model.importing import Imported, _decoder_template

    theirs = tokenizer_for(name)
    ours = deepcopy(theirs)
    ours.chat_template = _decoder_template(Imported(imported.backbone, ours), Format.CLASSIFIER, ours.pad_token_id)
    render = Renderer(ours, 8192)
    for shape, (messages, tools) in CONVERSATIONS.items():
        ((ids,),) = (item.windows for item in render([Sample.from_messages(messages, tools)]))
        assert texts(ours.decode(ids)) >= texts([messages, tools]), shape
        if text := stock_text(theirs, messages, tools, strftime_now=date(2024, 7, 26).strftime):
            assert ours.decode(ids) == text and ids == theirs(text, add_special_tokens=False).input_ids, shape


@each_template
def test_no_template_hides_what_a_policy_wrote(name):
    render = Renderer(tokenizer_for(name), 8192)
    for response in ("TEXTa" + "\n" * 50, " " * 50 + "TEXTa", "TEXTa</think>TEXTb</think>TEXTc"):
        assert response in render.text(Sample(ASK, response))
        assert response in render.text(Sample(ASK, chat("assistant", response, "user", "Go on.", "assistant", "No.")))
    assert render.text(Sample(ASK, "TEXTa", finished=False)) != render.text(Sample(ASK, "TEXTa"))


@each_template
def test_as_the_policys_in_ppo(name, tmp_path):
    tokenizer = tokenizer_for(name)
    rows = [{"input": messages[:-1], "tools": tools} for messages, tools in CONVERSATIONS.values()]
    prompts = PromptReader(tokenizer, apply_chat_template=True)(write_jsonl(tmp_path / "a.jsonl", rows), "", Tally())
    for shape, row, prompt in zip(CONVERSATIONS, rows, prompts, strict=True):
        # The policy's template may drop earlier reasoning, as it will in use.
        assert texts(prompt.text) >= texts(row) - {"TEXTthought", "TEXTtwo" * (shape == "earlier reasoning")}, shape
        assert stock_text(tokenizer, row["input"], row["tools"], add_generation_prompt=True) in ("", prompt.text), shape
        seen, said = (tokenizer(text, add_special_tokens=False).input_ids for text in (prompt.text, "TEXTanswer"))
        tokens = [*seen, *said, tokenizer.eos_token_id]
        sample = RolloutReader(tokenizer)(prompt, tokens, [(len(seen), len(tokens))], finished=True)
        assert sample == Sample(row["input"], prompt.opening + "TEXTanswer", row["tools"]), shape


@each_template
def test_as_the_policys_over_http(name):
    tokenizer = tokenizer_for(name)
    parser = QueryParser([tokenizer])
    for shape, (messages, tools) in CONVERSATIONS.items():
        if not (prompt := stock_text(tokenizer, messages[:-1], tools, add_generation_prompt=True)):
            continue
        sample = parser.from_query(prompt + "TEXTanswer" + tokenizer.eos_token, prompt)
        assert texts(sample.messages) >= texts([messages[:-1], tools, ANSWER]), shape
        if messages[-2]["role"] == "user":  # After a tool's result, Gemma 4 goes on in the same turn.
            assert re.fullmatch(r"(<[^<>]*think[^<>]*>\s*)?TEXTanswer", sample.response), shape
        if shape in ("one exchange", "several turns"):
            turns = [message for message in read_messages(messages[:-1]) if message.role != "system"]
            found = [message for message in sample.prompt if message.role != "system"]
            assert [message.role for message in found] == [message.role for message in turns], shape
            assert all(one.content.endswith(other.content) for one, other in zip(found, turns, strict=True)), shape
