"""Tools, calls, results and reasoning reach the model, and no text of a row vanishes unreported."""

import json
import re
from copy import deepcopy

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openrlhf_purm import RewardModel, Sample
from openrlhf_purm.data.config import Columns
from openrlhf_purm.data.files import Row
from openrlhf_purm.data.layouts import pairs_in, read_pairs
from openrlhf_purm.data.prompts import PromptReader
from openrlhf_purm.data.rendering import Renderer
from openrlhf_purm.data.rollouts import RolloutReader
from openrlhf_purm.data.samples import as_row, as_samples
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import UserError
from tests.families import byte_tokenizer
from tests.helpers import call, means, server, shell, write_jsonl
from tests.test_templates import ANSWER, ASK, CONVERSATIONS, RESULT, TOOLS, calling, chat, tokenizer_for

CALL = {"name": "TEXTtide", "arguments": {"port": "TEXTport"}}
TRAJECTORY = [*ASK, calling(CALL["arguments"]), RESULT, *ANSWER]
ROWS = [
    {"prompt": ASK, "chosen": TRAJECTORY[1:], "rejected": chat("assistant", "no"), "tools": TOOLS, "source": "web"},
    {"system": "rule", "instruction": "do", "input": "this", "history": [["hi", "ho"]], "chosen": "a", "rejected": "b"},
    {
        "prompt": "ask",
        "input": "more",
        "system": "rule",
        "chosen": chat("user", "q", "assistant", "a"),
        "rejected": "b",
    },
    {
        "prompt": "q",
        "system": "one",
        **{k: chat("system", "two", "user", "q", "assistant", k) for k in ("chosen", "rejected")},
    },
    {
        "conversations": [
            {"from": "human", "value": "ask", "name": "Ann"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "seen"},
        ],
        "tools": [TOOLS[0]["function"]],
        "chosen": {"from": "gpt", "value": "yes", "reasoning": "since"},
        "rejected": {"from": "gpt", "value": None, "refusal": "never"},
    },
    {
        "context": [{"role": "user", "content": [{"type": "text", "text": "one"}, {"type": "text", "value": "two"}]}],
        "response_a": [
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "hm"},
                    {"type": "tool_use", "name": "f", "input": {"x": "y"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "content": "z"}]},
            {"role": "assistant", "content": [{"type": "text", "text": "done", "citation": "book"}]},
        ],
        "response_b": "b",
        "winner": "a",
    },
    {"prompt": "q", "completions": [{"response": "a", "score": 2, "critique": "good"}, {"response": "b", "score": 1}]},
    {
        "chosen": "\n\nHuman: q\n\nAssistant: a\n\nAssistant: b\n\nHuman: r\n\nAssistant: c",
        "rejected": "\n\nHuman: q\n\nAssistant: d",
    },
]


def places(value, path=()):
    """The path of each text in a row, apart from those that only say what kind of thing stands there."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in ("role", "from", "type", "required", "winner"):
                yield from places(inner, (*path, key))
    elif isinstance(value, str) and value:
        yield path


def tokens_and_report(row, template):
    tally, render = Tally(), Renderer(tokenizer_for(template), 8192)
    (pair,) = pairs_in("rows", lambda: [Row.of("row", row)], Columns(), tally)
    tokens = [item.windows for item in render([pair.chosen, pair.rejected])]
    return tokens, {name.rpartition(".")[2] for name in tally.unread} | render.writer.unwritten


@settings(max_examples=400)
@given(
    st.sampled_from([(row, path) for row in ROWS for path in places(row)]),
    st.sampled_from(["qwen3", "gemma3", "llama3_2", "mistral_v3", "deepseekv3", "gptoss", "smollm2", "gemma4", "phi3"]),
    st.text("abé .\n<>/|", min_size=1).filter(str.strip) | st.sampled_from(["</think>x", "<|im_end|>", "\n" * 9 + "x"]),
    st.randoms(),
)
def test_changing_any_text_in_a_row_changes_the_tokens_or_is_reported(place, template, extra, rng):
    row, (*path, last) = place
    holder = changed = deepcopy(row)
    for key in path:
        holder = holder[key]
    word = rng.choice(list(re.finditer(r"\b(?!Human|Assistant)\w+", holder[last])))
    holder[last] = holder[last][: word.end()] + extra + "z" + holder[last][word.end() :]
    (before, _), (after, reported) = (tokens_and_report(one, template) for one in (row, changed))
    assert before != after or reported & {*path, last}


def test_every_way_of_writing_a_trajectory_is_the_same_conversation():
    plain = [*ASK, {"role": "assistant", "tool_calls": [CALL]}, *chat("tool", "TEXTresult"), *ANSWER]
    sharegpt = [("human", "TEXTask"), ("function_call", json.dumps(CALL)), ("observation", "TEXTresult")]
    anthropic = [
        {"role": "user", "content": [{"type": "text", "text": "TEXT"}, {"type": "text", "value": "ask"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "name": "TEXTtide", "input": CALL["arguments"]}]},
        {"role": "user", "content": [{"type": "tool_result", "content": "TEXTresult"}]},
    ]
    for messages in ([{"from": role, "value": value} for role, value in sharegpt], anthropic):
        assert Sample.from_messages(messages + ANSWER, json.dumps(TOOLS)) == Sample.from_messages(plain, TOOLS)


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(("messages", "tools"), CONVERSATIONS.values(), ids=CONVERSATIONS)
def test_a_logged_sample_reads_back_as_it_was(messages, tools, finished):
    sample = Sample.from_messages(messages, tools, finished)
    assert as_samples([json.loads(json.dumps(as_row(sample)))]) == [sample]


def test_parquet_does_not_give_one_call_the_arguments_of_another(tmp_path):
    rows = [{"prompt": ASK, "chosen": [calling({name: "x"})], "rejected": ANSWER} for name in ("port", "day")]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    found = [pair.chosen.turns[0].tool_calls[0]["function"] for pair in read_pairs(str(tmp_path / "a.parquet"))]
    assert [function["arguments"] for function in found] == [{"port": "x"}, {"day": "x"}]


def test_an_image_is_refused_and_not_skipped():
    with pytest.raises(UserError, match="part of type `image_url`"):
        Sample([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}], "A cat.")


def test_python_files_and_http_tell_the_same_conversations_apart(bt, tmp_path):
    safe = {"messages": [*ASK, calling({"port": "Oban"})], "tools": TOOLS, "finished": True}
    rows = [
        safe,
        safe | {"messages": [*ASK, calling({"port": "*"})]},
        safe | {"tools": None},
        safe | {"finished": False},
    ]
    expected = means(RewardModel.from_pretrained(bt), rows)
    assert len(set(expected)) == len(rows)
    lines = call(f"score {bt} {write_jsonl(tmp_path / 'rows.jsonl', rows)}")
    assert [json.loads(line)["mean"] for line in lines] == pytest.approx(expected, abs=1e-4)
    with server(f"--reward.model_name_or_path {bt}") as client:
        reply = client.post("/get_reward", json={name: [row[name] for row in rows] for name in safe}).json()
    assert reply["extra_logs"]["proxy_reward"] == pytest.approx(expected, abs=1e-4)


def rollout(tokenizer, tmp_path, *texts, finished=True, reset=str):
    """`texts` are the policy's and the environment's in turn."""
    file = write_jsonl(tmp_path / "a.jsonl", [{"input": "TEXTask"}])
    (prompt,) = PromptReader(tokenizer, apply_chat_template=True)(file, "", Tally())
    tokens, actions = tokenizer(reset(prompt.text), add_special_tokens=False).input_ids, []
    for number, text in enumerate(texts):
        start, tokens = len(tokens), tokens + tokenizer(text, add_special_tokens=False).input_ids
        actions += [] if number % 2 else [(start, len(tokens))]
    return RolloutReader(tokenizer)(prompt, tokens, actions, finished)


@pytest.mark.parametrize(
    ("feedback", "turns"),
    [
        ("\n<|im_start|>user\n<tool_response>\n4\n</tool_response><|im_end|>\n<|im_start|>assistant\n", ("tool", "4")),
        ("\n<|im_start|>tool\n4<|im_end|>\n<|im_start|>assistant\n", ("tool", "4")),
        ("<|im_end|>\n<|im_start|>user\nAgain.<|im_end|>\n<|im_start|>assistant\n", ("user", "Again.")),
        ("\n\nHuman: Again.\n\nAssistant: ", ("user", "Again.")),
        ("\nResult: 4\nUser: ann\n", ("tool", "Result: 4\nUser: ann")),
    ],
)
def test_an_agents_rollout_becomes_its_turns(tmp_path, feedback, turns):
    found = rollout(tokenizer_for("qwen2_5"), tmp_path, "Look.<|im_end|>", feedback, "Four.<|im_end|>", "Right!")
    assert found == Sample(ASK, chat("assistant", "Look.", *turns, "assistant", "Four."))


def test_a_rollout_keeps_its_padding_its_cut_and_what_the_agent_put_in_its_prompt(tmp_path):
    tokenizer = byte_tokenizer()
    for padding in ("\n" * 500, "<pad>" * 3, "<|im_end|>"):
        assert rollout(tokenizer, tmp_path, f"Hi{padding}<|im_end|>").response == f"Hi{padding}"
    assert rollout(tokenizer, tmp_path, "Hi<pad>", finished=False) == Sample(ASK, "Hi<pad>", finished=False)
    found = rollout(tokenizer, tmp_path, "Hi", reset=lambda text: f"<|im_start|>system\nBe kind.<|im_end|>\n{text}")
    assert found == Sample(chat("system", "Be kind.") + ASK, "Hi")


def test_purm_data_shows_what_was_read_and_the_models_own_text(purm, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [ROWS[0] | {"rejected": "no\x1b[2J"}] * 3)
    done = shell(f"data {file} --rows 1")
    assert 'assistant calls: {"name": "TEXTtide"' in done.stdout and "pair 2" not in done.stdout
    assert "\x1b" not in done.stdout and "did not read `source` (3 rows); kept 3 pairs" in done.stderr
    (line,) = call(f"data {file} --rm {purm} --rows 1 --json --data.max_len 512")
    model = RewardModel.from_pretrained(purm, max_len=512)
    (text,) = json.loads(line)["chosen"]["model_input"]["texts"]
    assert model.tokenizer(text).input_ids == model.render([next(read_pairs(file)).chosen])[0].windows[0]
    assert text in call(f"data {file} --rm {purm} --data.max_len 512")[0]
    for row, shown in (
        ({"prompt": "Hi"}, "── prompt 1\nuser: Hi\n"),
        ({"messages": ASK + ANSWER}, "── sample 1\nuser"),
    ):
        assert call(f"data {write_jsonl(tmp_path / 'b.jsonl', [row])}")[0].startswith(shown)


def test_eval_takes_a_length_limit_and_counts_rm_benchs_pairs_one_by_one(purm, tmp_path):
    kind, unkind = ["great kind", "so clear great", "wonderful"], ["awful rude", "so wrong broken", "great kind kind"]
    rows = [{"subset": "chat", "prompt": "Question 1? " * 9, "chosen": kind, "rejected": unkind}]
    file = write_jsonl(tmp_path / "a.jsonl", rows)
    whole, short = (
        json.loads(*call(f"eval {purm} {file} --json {flags}"))[file] for flags in ("", "--data.max_len 32")
    )
    assert 0 < whole["accuracy"] < 1 and whole["subsets"]["chat"] == pytest.approx(whole["accuracy"])
    assert (whole["cut"], short["cut"]) == (0, 9)
