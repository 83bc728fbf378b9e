"""What each release saved must open, whole, in every later one. The fixtures are never made again."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest

from openrlhf_purm import PenalizedReward
from openrlhf_purm.demo.task import REVIEWS
from openrlhf_purm.evaluation.curves import Run
from openrlhf_purm.model import checkpoint
from openrlhf_purm.reward import run_log
from tests.helpers import ROOT, call, read_jsonl
from tests.ppo_helpers import Watched

FORMATS = ROOT / "tests/formats"


def test_the_present_versions_have_fixtures():
    assert (FORMATS / f"checkpoint-{checkpoint.FORMAT_VERSION}").is_dir()
    assert (FORMATS / f"run-{run_log.FORMAT_VERSION}").is_dir()


@pytest.mark.parametrize("folder", sorted(FORMATS.glob("checkpoint-*/")), ids=lambda folder: folder.name)
def test_a_checkpoint_gives_the_scores_that_its_release_gave(folder):
    for uncertainty, rows in json.loads(folder.with_suffix(".json").read_bytes()).items():
        core = PenalizedReward(folder, uncertainty=uncertainty)
        found = core([row["prompt"] for row in rows], [row["response"] for row in rows])
        for name in ("proxy_reward", "uncertainty"):
            assert [getattr(one, name) for one in found] == pytest.approx([row[name] for row in rows], abs=1e-3)


@pytest.mark.parametrize("folder", sorted(FORMATS.glob("run-*")), ids=lambda folder: folder.name)
def test_a_run_is_read_whole_and_reported(folder, tmp_path):
    steps, run = read_jsonl(folder / "steps.jsonl"), Run.load(folder)
    for name in {*run_log.LOGGED, "response_kl"} - {"gold_reward"}:
        assert run.curves[name].values.tolist() == pytest.approx([step[name] for step in steps])
    trained_on = [run_log.means(lines)["gold_reward"] for _, lines in run_log.RunLog(folder).samples.steps()]
    assert trained_on == pytest.approx([step["gold_reward"] for step in steps])
    # The report shows held-out gold where there is any. These runs have one evaluation.
    held_out = fmean(line["gold_reward"] for line in read_jsonl(folder / "evaluations.jsonl"))
    assert run.gold.values.tolist() == pytest.approx([held_out])
    assert list(run_log.RunLog(folder).evaluations) == read_jsonl(folder / "evaluations.jsonl")
    call(f"report {folder} --out {tmp_path / 'report.html'}")
    assert run.verdict() in (tmp_path / "report.html").read_text("utf-8").lower()


def test_a_ppo_run_of_format_1_resumes_with_its_penalty_and_its_prompts(tmp_path, monkeypatch):
    """The release that wrote it saved a checkpoint at step 2, and then did step 3."""
    monkeypatch.chdir(shutil.copytree(FORMATS / "paused-run-1", tmp_path / "copy"))
    shutil.copytree(FORMATS / "checkpoint-1", "checkpoint-1")
    log = run_log.RunLog("run")
    settings, before = json.loads(log.run.read_text()), list(log.samples)
    log.run.write_text(
        json.dumps(settings | {name: str(Path(settings[name]).resolve()) for name in ("policy", "reward_model")})
    )
    # That release took every response as finished. Cut-off ones score below its r₀, and would pay no penalty.
    flags = f"{Path('flags.txt').read_text()} --train.agent_func_path {REVIEWS.executor} --train.num_episodes 3"
    Watched(f"ppo {flags} --ckpt.output_dir run --ckpt.load_enable", tmp_path / "log").succeeded()
    after = list(log.samples)
    assert after[:8] == before[:8] and [line["step"] for line in after] == sorted(4 * [*range(1, 10)])
    assert {line["prompt"] for line in after[8:12]} == {line["prompt"] for line in before[8:]}
    start = fmean(line["proxy_reward"] for line in before[:4])
    penalties = [0.2 * max(0, line["proxy_reward"] - start) ** 2 for line in after[8:]]
    assert any(penalties) and [line["penalty"] for line in after[8:]] == pytest.approx(penalties, abs=1e-5)
