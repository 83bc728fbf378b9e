"""The hacking benchmark's arms are real flags, and the docs show what its curves say."""

import json
import shlex
from dataclasses import asdict

import pytest

from benchmarks.hacking import tables
from benchmarks.hacking.arms import ARMS
from benchmarks.hacking.plan import PLANS
from benchmarks.hacking.results import Results
from benchmarks.screening import plan as screening
from benchmarks.screening.tables import screening_tables
from openrlhf_purm.cli.flags import parse, parse_known
from openrlhf_purm.ppo.plan.config import PPOConfig
from openrlhf_purm.reward.config import PenaltyConfig
from openrlhf_purm.reward.penalty import resolve
from openrlhf_purm.training.config import TrainConfig
from tests.helpers import ROOT, call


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
    assert len(found) == len(ARMS[arm].settings)


def test_the_default_arm_is_what_purm_ppo_does_with_no_flags(base, tmp_path):
    line = f"{base.removesuffix('--algo.kl.init_coef 0')} --ckpt.output_dir {tmp_path} --dry-run"
    plan, arm = json.loads(*call(line)), screening.ARMS["default"]
    assert (plan["kl"], plan["penalty"]) == (arm.kl, asdict(resolve(PenaltyConfig.of(**arm.penalty))))


@pytest.mark.parametrize("task", PLANS)
def test_every_planned_run_has_its_curve_and_each_baseline_its_best_setting(task):
    results, plan = Results.load(task), PLANS[task]
    assert [result.trial for result in results.all] == list(plan.trials())
    for arm in plan.confirmed.keys() & plan.screened.keys():
        tuned_on = Results.load("A") if arm == "drift-rollouts" else results  # B was held out while drift was tuned.
        assert tuned_on.screened()[arm][0].trial.setting == plan.confirmed[arm]


def test_the_docs_show_the_committed_curves():
    tasks = [Results.load(task) for task in PLANS]
    confirmed = [results for results in tasks if results.confirmed()]
    shown = [*map(tables.screening, tasks), *map(tables.confirmation, confirmed)]
    shown += screening_tables()
    for table in (*shown, tables.targets(confirmed), tables.long_runs(confirmed[0]), tables.alarms(confirmed)):
        assert table.split("\n\n")[1] in (ROOT / "docs/hacking.md").read_text()
