"""What each release saved must open, whole, in every later one. The fixtures are never made again."""

import json

import pytest

from openrlhf_purm import PenalizedReward
from openrlhf_purm.evaluation.curves import Run
from openrlhf_purm.model import checkpoint
from openrlhf_purm.reward import run_log
from tests.helpers import ROOT, call, read_jsonl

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
    for name in (*run_log.LOGGED, "response_kl"):
        assert run.curves[name].values.tolist() == pytest.approx([step[name] for step in steps])
    assert list(run_log.RunLog(folder).evaluations) == read_jsonl(folder / "evaluations.jsonl")
    call(f"report {folder} --out {tmp_path / 'report.html'}")
    assert run.verdict() in (tmp_path / "report.html").read_text("utf-8").lower()
