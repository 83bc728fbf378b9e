"""The hacking benchmark's arms are real flags, and the docs show what its curves say."""

import shlex

import pytest

from benchmarks.hacking import tables
from benchmarks.hacking.arms import ARMS
from openrlhf_purm.cli.flags import parse, parse_known
from openrlhf_purm.ppo.config import PPOConfig
from openrlhf_purm.training.config import TrainConfig
from tests.helpers import ROOT


@pytest.mark.parametrize("arm", ARMS)
def test_each_setting_of_an_arm_is_another_recipe(arm):
    found = set()
    for recipe in map(ARMS[arm].recipe, ARMS[arm].settings):
        train = f"--model.model_name_or_path M --data.dataset D --ckpt.output_dir O {recipe.train}"
        ppo = f"--reward.model_name_or_path M --ckpt.output_dir O {recipe.ppo}"
        configs = (
            parse(TrainConfig, "train", shlex.split(train), "train"),
            parse_known(PPOConfig, "ppo", shlex.split(ppo), "reward"),
        )
        found.add(str((configs, recipe.par_scale)))
    assert len(found) == len(ARMS[arm].settings) >= 3


@pytest.mark.parametrize("table", [tables.screening, tables.alarms])
def test_the_docs_show_the_committed_curves(table):
    _, rows = table(ROOT / "benchmarks/hacking/curves/A").split("\n\n")
    assert rows in (ROOT / "docs/benchmarks.md").read_text()
