"""A real `purm serve` on loopback."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from openrlhf_purm import PenalizedReward
from openrlhf_purm.integrations import verl
from openrlhf_purm.ppo.cpu import private_copy
from openrlhf_purm.serving.protocol import MAX_VALUES, count_values
from openrlhf_purm.serving.reward_func import RewardServiceError, reward_func
from openrlhf_purm.serving.server import raise_file_limit
from tests.helpers import SMOL, server, shell
from tests.test_other_tools import classifier, logits

PROMPT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def client(purm, bt):
    with server(f"--reward.model_name_or_path {purm} --gold.model_name_or_path {bt}") as client:
        yield client


def ask(client, responses):
    queries = [f"{PROMPT}{response}<|im_end|>" for response in responses]
    return client.post("/get_reward", json={"query": queries, "prompts": [PROMPT] * len(queries), "labels": None})


def test_the_port_is_open_while_the_model_loads_and_requests_wait(purm, tmp_path):
    gate = tmp_path / "gate"
    (tmp_path / "gold.py").write_text(
        f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.05)\nscore = lambda samples: 1 / 0"
    )
    with server(f"--reward.model_name_or_path {purm} --gold.model_name_or_path {tmp_path / 'gold.py'}") as client:
        assert client.get("/health").status_code == 503

        async def ask_then_open():
            request = asyncio.create_task(asyncio.to_thread(ask, client, ["kind"]))
            await asyncio.sleep(0.5)
            assert not request.done()
            gate.touch()
            return await request

        reply = asyncio.run(ask_then_open()).json()
        assert client.get("/health").status_code == 200
    assert reply["rewards"] == pytest.approx([PenalizedReward(purm)(["Hi"], ["kind"])[0].reward], abs=1e-4)
    assert str(reply["extra_logs"]["gold_reward"]) == "[nan]"  # A broken gold leaves a gap, and the key.


def test_the_reply_equals_the_python_interface(client, purm, bt):
    responses = ["great kind", "", "word " * 300]
    reply = ask(client, responses).json()
    expected = PenalizedReward(purm, bt)(["Hi"] * 3, responses)
    assert reply["rewards"] == reply["scores"] == pytest.approx([reward.reward for reward in expected], abs=1e-4)
    for name in ("proxy_reward", "uncertainty", "penalty", "gold_reward", "response_cut"):
        assert reply["extra_logs"][name] == pytest.approx([getattr(reward, name) for reward in expected], abs=1e-4)
    assert "purm_samples_cut_total 1.0" in client.get("/metrics").text


@pytest.mark.long
def test_2048_connections_at_once_ten_times_over_through_openrlhfs_own_client(client, purm, monkeypatch):
    monkeypatch.syspath_prepend(private_copy.prepare())
    from openrlhf.utils.agent import SingleTurnAgentExecutor

    executor = SingleTurnAgentExecutor(f"{client.base_url}/get_reward")
    prompts, responses = [f"Question {n // 8}" for n in range(2048)], [f"answer {n}" for n in range(2048)]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)

    async def burst():
        calls = (executor._fetch_rewards_via_http([t + r], [t], [""]) for t, r in zip(texts, responses, strict=True))
        return await asyncio.gather(*calls)

    raise_file_limit()
    expected, memory = [reward.reward for reward in PenalizedReward(purm)(prompts, responses)], []
    for _ in range(10):
        assert [reply["rewards"][0] for (reply,) in asyncio.run(burst())] == pytest.approx(expected, abs=1e-4)
        memory.append(psutil.Process(client.process.pid).memory_info().rss // 2**20)
    print(f"the server's memory after each burst, in MiB: {memory}")
    assert memory[-1] < 1.1 * max(memory[:5])
    assert "purm_queued_samples 0.0" in client.get("/metrics").text


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "Invalid JSON"),
        (b"[" * 100_000, 400, "recursion limit"),
        (b'{"queries": []}', 400, "query: Field required"),
        (b'{"query": [1]}', 400, "query.0"),
        (b'{"query": ["a"], "prompts": []}', 400, "differ in length"),
        (b'{"query": ["Something else"], "prompts": ["A question"]}', 400, "does not continue"),
        (b'{"query": ["' + b"a" * 3_000_000 + b'"]}', 400, "the limit is"),
        (b'{"query": [' + b'"",' * 9000 + b'""]}', 413, "at most 8,192 samples"),
        (b'{"query": ["a"], "labels": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", 400, "recursion limit"),
        (b'{"query": [' + b"1," * 900_000 + b"1]}", 400, "query.0"),
        (b'{"query": ["a"], "labels": [[' + b"[]," * 10_000_000 + b"1]]}", 400, "over 1,000,000 JSON values"),
        (b'{"query": ["\xff"]}', 400, "Invalid JSON"),
        (b" " * (65 * 2**20), 413, "over 64 MiB"),
    ],
    ids=range(13),
)
def test_a_bad_request_is_refused_and_the_server_goes_on(client, body, status, cause):
    reply = client.post("/get_reward", content=body)
    assert reply.status_code == status and cause in reply.json()["error"]
    assert ask(client, ["fine"]).status_code == 200


def test_classify_answers_as_vllm_does_for_verls_request(client, purm):
    """verl 0.10 writes the conversation with the reward model's template, and reads `data[-1].probs[-1]`."""
    messages = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    text = AutoTokenizer.from_pretrained(purm).apply_chat_template(messages, tokenize=False)
    expected = PenalizedReward(purm)([messages])[0].reward
    for body, count in (({"input": text}, 1), ({"input": [text, text]}, 2), ({"messages": messages}, 1)):
        reply = client.post("/classify", json={"model": "rm", "use_activation": False} | body).json()
        assert reply.keys() == {"id", "object", "created", "model", "data", "usage"}
        one = {"label": "reward", "probs": [pytest.approx(expected, abs=1e-4)], "num_classes": 1}
        assert reply["data"] == [one | {"index": index} for index in range(count)]
        assert reply["usage"]["prompt_tokens"] == count * len(AutoTokenizer.from_pretrained(purm)(text).input_ids)
    assert client.post("/classify", json={"model": "rm"}).status_code == 400


def test_verls_compute_score(client, purm, monkeypatch):
    monkeypatch.setenv("PURM_URL", f"{client.base_url}/get_reward")
    row = {"data_source": "chat", "solution_str": "kind", "ground_truth": None}
    found = verl.compute_score(**row, extra_info={"prompt": "Hi", "num_turns": None})
    (expected,) = PenalizedReward(purm)(["Hi"], ["kind"])
    assert (found["score"], found["uncertainty"]) == pytest.approx((expected.reward, expected.uncertainty), abs=1e-4)
    with pytest.raises(KeyError, match="needs the prompt"):
        verl.compute_score(**row, extra_info={})


def upload(client, body, announced=None):
    connection = socket.create_connection((client.base_url.host, client.base_url.port))
    head = f"POST /get_reward HTTP/1.1\r\nHost: test\r\nContent-Length: {announced or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def metric(client, name):
    return float(re.search(rf"^{name} (\S+)", client.get("/metrics").text, re.M)[1])


def test_abandoned_and_stalled_requests_give_up_their_place(purm, tmp_path):
    (tmp_path / "gold.py").write_text(
        "import time\ndef score(samples):\n    time.sleep(0.2)\n"
        f"    open({str(tmp_path / 'seen')!r}, 'a').write('.' * len(samples))\n"
        "    return [0] * len(samples)"
    )
    flags = f"--reward.model_name_or_path {purm} --gold.model_name_or_path {tmp_path / 'gold.py'}"
    with server(f"{flags} --limit.upload_seconds 2 --limit.body_mib 2 --limit.queued_mib 2") as client:
        assert ask(client, ["ready"]).status_code == 200
        with upload(client, json.dumps({"query": [f"answer {n}" for n in range(8192)]}).encode()):
            while not metric(client, "purm_queued_samples"):
                time.sleep(0.01)
        while metric(client, "purm_queued_samples"):
            time.sleep(0.01)
        assert ask(client, ["next"]).status_code == 200
        assert len((tmp_path / "seen").read_text()) < 2000 and metric(client, "purm_samples_total") == 2

        with upload(client, b" " * (2**21 - 10), announced=2**21) as stalled:
            assert stalled.recv(100).startswith(b"HTTP/1.1 408")
            assert ask(client, ["after"]).status_code == 200
        with upload(client, b"{", announced=99):
            client.process.terminate()
            assert client.process.wait(60) == 0


def test_a_long_request_does_not_end_the_server_and_a_model_with_no_calibration_is_served(tmp_path):
    model, tokenizer = classifier(tmp_path, "llama", SMOL)
    (tmp_path / "slow.py").write_text(
        "import time\nfrom openrlhf_purm import RewardModel\nforward = RewardModel.forward\n"
        "RewardModel.forward = lambda *arguments: time.sleep(0.25) or forward(*arguments)"
    )
    flags = f"--plugin {tmp_path / 'slow.py'} --reward.batch_tokens 16 --limit.batch_seconds 4"
    with server(f"--reward.model_name_or_path {tmp_path} {flags}") as client:
        conversations = [
            [{"role": "user", "content": f"{n}," * 40}, {"role": "assistant", "content": "a"}] for n in range(24)
        ]
        start, reply = time.monotonic(), client.post("/get_reward", json={"messages": conversations}).json()
    assert time.monotonic() - start > 4 and "uncertainty" not in reply["extra_logs"]
    expected = logits(model, tokenizer, tokenizer.apply_chat_template(conversations, tokenize=False))
    assert reply["rewards"] == pytest.approx(expected.flatten().tolist(), abs=1e-4)


@given(st.recursive(st.text('",[{\\a') | st.none(), st.lists, max_leaves=8))
def test_values_are_counted_outside_strings_only(value):
    def count(value):
        return max(1, len(value)) + sum(map(count, value)) if isinstance(value, list) else 0

    assert count_values(bytearray(json.dumps(value).encode().ljust(MAX_VALUES + 1))) == count(value)


def test_an_open_address_needs_a_token(purm):
    done = shell(f"serve --reward.model_name_or_path {purm} --host 0.0.0.0", env=os.environ | {"PURM_TOKEN": ""})
    assert done.returncode == 1 and "needs a token" in done.stderr


def test_a_token_a_full_queue_a_drain_and_a_server_that_is_gone(purm, tmp_path, monkeypatch):
    gate, token = tmp_path / "gate", "s3cret-token"
    (tmp_path / "rule.py").write_text(
        "import os, time\ndef reward_func(queries, prompts, labels):\n"
        f"    while labels[0] == 'wait' and not os.path.exists({str(gate)!r}): time.sleep(0.05)\n"
        "    return {'rewards': float('nan') if labels[0] == 'bad' else 3}"
    )
    flags = f"--reward.model_name_or_path {purm} --rule {tmp_path / 'rule.py'} --reward.model_weight 2"
    with server(f"{flags} --limit.samples 2 --limit.queued_samples 2", PURM_TOKEN=token) as client:
        monkeypatch.setenv("PURM_URL", f"{client.base_url}/get_reward")
        monkeypatch.setenv("PURM_RETRY_SECONDS", "1")

        def call(*labels):
            return reward_func([f"{PROMPT}kind"] * len(labels), [PROMPT] * len(labels), labels)

        assert client.get("/metrics").status_code == 401
        monkeypatch.setenv("PURM_TOKEN", "wrong")
        with pytest.raises(RewardServiceError, match="401"):
            call("fine")
        monkeypatch.setenv("PURM_TOKEN", token)
        with pytest.raises(RewardServiceError, match=r"500.*--rule gave"):
            call("bad")

        client.headers["Authorization"] = f"Bearer {token}"
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(call, "wait", "wait")
            while "purm_queued_samples 2.0" not in client.get("/metrics").text:
                time.sleep(0.05)
            assert ask(client, ["one too many"]).status_code == 429
            client.process.terminate()
            time.sleep(1)
            assert client.process.poll() is None
            gate.touch()
            expected = 2 * PenalizedReward(purm)(["Hi"], ["kind"])[0].reward + 3
            assert waiting.result()["rewards"] == pytest.approx([expected] * 2, abs=1e-4)
        assert client.process.wait(30) == 0 and token not in client.process.stderr.read()
        with pytest.raises(RewardServiceError, match="Connection refused"):
            call("fine")


def test_a_model_that_hangs_ends_its_process():
    program = "import time; from openrlhf_purm.reward.watchdog import watchdog; watchdog(0.1)(time.sleep)(60)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1 and "Timeout" in done.stderr
