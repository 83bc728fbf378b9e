"""Tiny random models with real tokenizers, and small reward models trained once for all the tests."""

import os
import sys
from unittest.mock import patch

import pytest
from hypothesis import settings

from tests.helpers import PYTHIA, SMOL, preference_rows, save_backbone, train_rm, write_jsonl
from tests.ppo_helpers import PROMPTS, SMALL, Watched

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

os.environ.pop("RAY_ADDRESS", None)  # The tests start their own Ray, on loopback.


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def pairs_file(shared):
    return write_jsonl(shared / "pairs.jsonl", preference_rows(120, seed=0))


@pytest.fixture(scope="session")
def test_file(shared):
    return write_jsonl(shared / "test.jsonl", preference_rows(60, seed=1))


@pytest.fixture(scope="session")
def chat_backbone(shared):
    """A Llama with SmolLM2's tokenizer: ChatML, text after EOS, and EOS as its pad token."""
    return save_backbone(shared / "chat", "llama", SMOL)


@pytest.fixture(scope="session")
def plain_backbone(shared):
    """A GPT-NeoX with Pythia's tokenizer, which has no chat template."""
    return save_backbone(shared / "plain", "gpt_neox", PYTHIA)


@pytest.fixture(scope="session")
def purm(shared, chat_backbone, pairs_file):
    return train_rm(chat_backbone, pairs_file, shared / "purm", "--rm.freeze_backbone --data.max_len 128")


@pytest.fixture(scope="session")
def bt(shared, plain_backbone, pairs_file):
    return train_rm(plain_backbone, pairs_file, shared / "bt", "--rm.freeze_backbone --rm.method bt")


@pytest.fixture(scope="session")
def base(shared, chat_backbone, purm):
    """The flags of a PPO run of three steps."""
    rows = [{"input": f"Question {n}?", "label": n % 2} for n in range(3 * PROMPTS)]
    return (
        f"ppo --actor.model_name_or_path {chat_backbone} --reward.model_name_or_path {purm} {SMALL} "
        f"--data.prompt_dataset {write_jsonl(shared / 'prompts.jsonl', rows)} --data.apply_chat_template "
        "--algo.kl.init_coef 0"
    )


@pytest.fixture(autouse=True)
def untouched(tmp_path_factory):
    """Commands change the environment and the path, and which tests share a process varies from run to run."""
    state = {"XDG_STATE_HOME": str(tmp_path_factory.mktemp("state"))}  # Where a server keeps its penalty's state.
    with patch.dict(os.environ, state), patch.object(sys, "path", list(sys.path)):
        yield
    while Watched.started:  # A run that a failed test left behind would starve the others.
        Watched.started.pop().terminate()
