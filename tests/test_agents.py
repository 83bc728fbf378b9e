"""The whole job with tools: train on pairs with calls, then run a multi-turn agent whose policy has a processor."""

import json
import re

import pytest
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, Gemma3Processor
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

from openrlhf_purm.reward.run_log import RunLog
from tests.families import byte_tokenizer, save_model, stock
from tests.helpers import ROOT, call, train_rm, write_jsonl
from tests.ppo_helpers import PROMPTS, SAMPLES, SMALL, Watched
from tests.test_templates import TEMPLATES, chat

TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks it up"}}]
GOLD = "cross-encoder/ms-marco-MiniLM-L6-v2"
CUT_OFF = " [cut off]"


def calls(name):
    return [{"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name, "arguments": {}}}]}]


def save_policy(folder):
    """A multimodal Gemma 3 that stops at about one token in eight."""
    tokenizer = byte_tokenizer(TEMPLATES["qwen2_5"], specials=["<boi>", "<eoi>", "<image>"])
    tokenizer._set_model_specific_special_tokens({"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"})
    images = {"image_token_index": 10_000, "tie_word_embeddings": False}
    policy = save_model(folder, "gemma3", tokenizer, AutoModelForImageTextToText, **images)
    policy.generation_config.eos_token_id = [tokenizer.eos_token_id, *range(100, 130)]
    policy.save_pretrained(folder)
    Gemma3Processor(Gemma3ImageProcessorPil(), tokenizer, chat_template=tokenizer.chat_template).save_pretrained(folder)
    return folder


def test_every_logged_score_equals_a_fresh_one(tmp_path):
    save_model(
        tmp_path / "base",
        "gemma3_text",
        byte_tokenizer(TEMPLATES["qwen2_5"]),
        AutoModelForCausalLM,
        max_position_embeddings=2048,
        layer_types=["sliding_attention", "full_attention"],
    )
    rows = [
        {"prompt": f"Item {n}?", "tools": TOOLS, "chosen": calls("look"), "rejected": calls("wipe")} for n in range(16)
    ]
    pairs = write_jsonl(tmp_path / "pairs.jsonl", rows)
    proxy = train_rm(
        tmp_path / "base", pairs, tmp_path / "proxy", "--train.batch_size 4 --adam.lr 1e-3 --train.max_epochs 3"
    )
    assert json.loads(*call(f"eval {proxy} {pairs} --json"))[pairs]["accuracy"] == 1

    rows = [
        {"system": "Be exact.", "input": f"Item {n}?", "tools": TOOLS, "answer": f"00{n}"} for n in range(2 * PROMPTS)
    ]
    line = (
        f"ppo --actor.model_name_or_path {save_policy(tmp_path / 'policy')} --reward.model_name_or_path {proxy} "
        f"--gold.model_name_or_path {GOLD} --data.prompt_dataset {write_jsonl(tmp_path / 'prompts.jsonl', rows)} "
        f"--data.apply_chat_template --data.label_key answer --train.agent_func_path {ROOT / 'examples/agent.py'} "
        f"{SMALL} --data.max_len 1024 --algo.advantage.estimator rloo --algo.kl.init_coef 0 "
        f"--ckpt.output_dir {tmp_path / 'run'}"
    )
    Watched(line, tmp_path / "log").succeeded()
    log = RunLog(tmp_path / "run")
    lines = list(log.samples)
    assert len(lines) == 2 * PROMPTS * SAMPLES and {line["finished"] for line in lines} == {True, False}
    for line in lines:
        (number,) = re.findall(r"\d", line["prompt"][1]["content"])
        assert line["prompt"] == chat("system", "Be exact.", "user", f"Item {number}?") and line["tools"] == TOOLS
        assert [turn["role"] for turn in line["response"]] == ["assistant", "tool", "assistant"]
        assert line["response"][1]["content"] == f"00{number}"

    for model, name in ((proxy, "proxy_reward"), (GOLD, "gold_reward")):
        fresh = [json.loads(found)["mean"] for found in call(f"score {model} {log.samples.path}")]
        assert [line[name] for line in lines] == pytest.approx(fresh, abs=1e-3)

    (exported,) = call(f"export {proxy}")
    classifier, tokenizer = stock(exported), AutoTokenizer.from_pretrained(exported)
    judge, judges_tokenizer = stock(GOLD), AutoTokenizer.from_pretrained(GOLD)
    plain = [line for line in lines if not re.search(r"<(pad|\|im_)", json.dumps(line["response"]))]
    assert len(plain) > len(lines) / 2  # The others spell a special token, which only we read as text.
    for line in plain:
        messages = line["prompt"] + line["response"]
        messages[-1]["content"] += "" if line["finished"] else CUT_OFF
        logits = classifier(**tokenizer.apply_chat_template(messages, tools=TOOLS, return_tensors="pt")).logits
        assert line["proxy_reward"] == pytest.approx(logits.item() - classifier.config.mean, abs=1e-3)
        system, *between, last = (message["content"] for message in messages)
        first = "\n\n".join([system, f"<tools>\n{json.dumps(TOOLS[0])}\n</tools>", *between])
        logits = judge(**judges_tokenizer([first], [last], return_tensors="pt")).logits
        assert line["gold_reward"] == pytest.approx(logits.item(), abs=1e-3)
    call(f"report {log.folder} --out {tmp_path / 'report.html'}")
    assert "tool: 00" in (tmp_path / "report.html").read_text("utf-8")
