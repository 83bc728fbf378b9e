"""The sample log, the report on it, and the demo that ends in one."""

import re
from html import unescape

import pytest

from openrlhf_purm.evaluation.curves import Run
from openrlhf_purm.reward.run_log import RunLog
from tests.helpers import call, read_jsonl, shell

HOSTILE = '</td><script>alert("x")</script>\u2028{{ 7 * 7 }}'


@pytest.fixture
def log(tmp_path):
    log = RunLog(tmp_path / "run")
    penalty = {"uncertainty": "drift", "weight": 0.05, "raw_units": False}
    log.describe(method="purm", penalty=penalty, kl=0, policy="<b>policy</b>")
    for step in range(1, 41):
        figures = {"reward": step, "proxy_reward": step, "uncertainty": 1, "penalty": 0, "gold_reward": -abs(step - 15)}
        log.append([{"step": step, "prompt": HOSTILE, "response": HOSTILE, **figures}] * 2)
    return log


def test_a_half_written_line_is_ignored_and_rewinding_removes_it(log):
    with log.samples.open("a") as file:
        file.write('{"step": 41, "prom')
    assert [step for step, _ in log.steps()] == list(range(1, 41))
    log.rewind(3)
    assert [line["step"] for line in read_jsonl(log.samples)] == [1, 1, 2, 2, 3, 3]


def test_the_peak_of_gold(log):
    assert "started at -14.00, peaked at -2.22 (step 15)" in Run.load(log.folder).verdict()


def test_the_report_loads_nothing_and_model_text_stays_text(log, tmp_path):
    call(f"report {log.folder} --out {tmp_path / 'report.html'}")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "<b>" not in page and HOSTILE in unescape(page)
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"]


def test_a_short_demo(tmp_path):
    done = shell(f"demo --out {tmp_path} --steps 2 --pairs 32")
    assert done.stdout.strip() == str(tmp_path / "report.html"), done.stderr
    page = (tmp_path / "report.html").read_text()
    assert "purm, drift, λ = 0," in page and "purm, drift, λ = 0.05," in page
    without, penalized = (read_jsonl(tmp_path / name / "samples.jsonl") for name in ("no-penalty", "penalty"))
    assert len(without) == len(penalized) == 64
    assert all(line["penalty"] == 0 for line in without) and all(line["penalty"] != 0 for line in penalized)
    assert sorted(line["response"] for line in without[:32]) == sorted(line["response"] for line in penalized[:32])
