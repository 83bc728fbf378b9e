"""A real `purm serve` on loopback."""

import asyncio
import re
import subprocess
from contextlib import contextmanager

import httpx
import pytest
from transformers import AutoTokenizer

from openrlhf_purm import PenalizedReward
from openrlhf_purm.ppo import private_copy
from openrlhf_purm.serving.server import raise_file_limit
from tests.helpers import PURM, SMOL

PROMPT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@contextmanager
def server(flags):
    """Yields a client as soon as the port is open, which is before the model has loaded."""
    with subprocess.Popen([PURM, "serve", "--port", "0", *flags.split()], stderr=subprocess.PIPE, text=True) as process:
        try:
            (address,) = re.findall(r"http://127\.0\.0\.1:\d+", process.stderr.readline())
            with httpx.Client(base_url=address, timeout=120, trust_env=False) as client:
                yield client
        finally:
            process.terminate()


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


def test_2048_connections_at_once_through_openrlhfs_own_client(client, purm, monkeypatch):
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
    found = [reply["rewards"][0] for (reply,) in asyncio.run(burst())]
    assert found == pytest.approx([reward.reward for reward in PenalizedReward(purm)(prompts, responses)], abs=1e-4)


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
    ],
    ids=range(8),
)
def test_a_bad_request_is_refused_and_the_server_goes_on(client, body, status, cause):
    reply = client.post("/get_reward", content=body)
    assert reply.status_code == status and cause in reply.json()["error"]
    assert ask(client, ["fine"]).status_code == 200


def test_drift_advances_in_blocks_however_requests_are_split(purm):
    responses = [f"great {number}" for number in range(10)]
    with server(f"--reward.model_name_or_path {purm} --penalty.uncertainty drift --block_size 4") as client:
        found = [value for part in (responses[:3], responses[3:]) for value in ask(client, part).json()["rewards"]]
    core, expected = PenalizedReward(purm, uncertainty="drift"), []
    for block in (responses[:4], responses[4:8], responses[8:]):
        expected += [reward.reward for reward in core(["Hi"] * len(block), block)]
        core(["Hi"] * len(block), block, step=True)
    assert found == pytest.approx(expected, abs=1e-4)
