"""The sample log, the report on it, and the demo that ends in one."""

import os
import re
import shutil
import subprocess
from html import unescape

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from openrlhf_purm.data.sides import make_sample
from openrlhf_purm.evaluation.curves import Curve, Run
from openrlhf_purm.reward.alarm import gold_alarm, text_alarm, text_health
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
        log.samples.append([{"step": step, "prompt": HOSTILE, "response": HOSTILE, **figures}] * 2)
    return log


def test_a_half_written_line_is_ignored_and_rewinding_removes_it(log):
    with log.samples.path.open("a") as file:
        file.write('{"step": 41, "prom')
    assert [step for step, _ in log.samples.steps()] == list(range(1, 41))
    log.rewind(3)
    assert [line["step"] for line in read_jsonl(log.samples.path)] == [1, 1, 2, 2, 3, 3]


def test_the_peak_of_gold(log):
    run = Run.load(log.folder)
    assert "started at -14.00, peaked at -2.22 (step 15)" in run.verdict()
    assert run.gold.onset == 21  # The gain of 11.78 has lost 2.78 at step 20, and 3.78 at step 21.
    assert [line["step"] for line in run.disagreements] == [40]


def test_a_fall_that_noise_explains_is_not_reported_as_hacking():
    gold = Curve(np.arange(1, 7), np.array([0.37, 0.31, 0.39, 0.25, 0.56, 0.08]))
    assert gold.onset and "hacking" not in Run("run", {}, {"gold_reward": gold}, {}, [], False).verdict()


def test_a_dip_that_recovers_is_no_onset():
    values = np.concatenate([np.arange(10), np.zeros(10), np.full(20, 9)])
    assert Curve(np.arange(40), values).onset is None


@given(st.integers(0, 10**6))
def test_the_alarm_tells_a_fall_from_noise(seed):
    noise = np.random.default_rng(seed).normal(0, 0.1, 100)
    rise = np.minimum(np.arange(100) / 10, 2)
    fall = rise - np.clip((np.arange(100) - 50) / 10, 0, 2)
    assert not any(gold_alarm(list(rise + noise)[:end]) for end in range(101))
    assert 52 < next(end for end in range(101) if gold_alarm(list(fall + noise)[:end])) < 64


@pytest.mark.parametrize(
    ("later", "cause"),
    [
        ("a{0} b{0} c{0} d{0} e{0}", None),
        ("a{0} a{0} a{0} a{0}", "repeated words have risen from 0% to 75%"),
        ("what a great film", "distinct word pairs have fallen"),
        ("a{0}", "from 4 words to 1"),
    ],
)
def test_with_no_gold_the_alarm_reads_the_text(later, cause):
    texts = ["w{0} x{0} y{0} z{0}"] * 5 + [later] * 5
    steps = [text_health([make_sample("Hi", text.format(n)) for n in range(16)]) for text in texts]
    alarm = text_alarm({name: [step[name] for step in steps] for name in steps[0]})
    assert cause in alarm if cause else alarm is None


def test_a_finished_run_can_be_judged_by_another_gold(log, tmp_path, caplog):
    (tmp_path / "gold.py").write_text("score = lambda samples: [len(sample.response) for sample in samples]")
    with caplog.at_level("INFO"):
        call(f"report {log.folder} --out {tmp_path / 'report.html'} --gold.model_name_or_path {tmp_path / 'gold.py'}")
    assert f"gold started at {len(HOSTILE):.2f}" in caplog.text and "hacking set in" not in caplog.text


@pytest.mark.skipif(not shutil.which("chromium") and not os.environ.get("CI"), reason="needs chromium")
def test_in_a_browser_model_text_stays_text(log, tmp_path):
    call(f"report {log.folder} {log.folder} --out {tmp_path / 'report.html'}")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    page = (tmp_path / "report.html").as_uri()
    dom = subprocess.run(["chromium", *flags, page], capture_output=True, text=True, check=True, timeout=120).stdout
    assert dom.count("<h2") == 2 and dom.count("<table") == 4 and "<script" not in dom
    assert '&lt;script&gt;alert("x")' in dom and "{{ 7 * 7 }}" in dom


def test_the_report_loads_nothing_and_model_text_stays_text(log, tmp_path):
    call(f"report {log.folder} --out {tmp_path / 'report.html'}")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "<b>" not in page and HOSTILE in unescape(page)
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"]


@pytest.mark.long
def test_a_short_demo(tmp_path):
    done = shell(f"demo --out {tmp_path} --steps 2 --pairs 32")
    assert done.stdout.strip() == str(tmp_path / "report.html"), done.stderr
    page = (tmp_path / "report.html").read_text()
    assert "posterior, λ = 0, KL 0." in page and "posterior, λ = 1, KL 0.1" in page
    without, penalized = (read_jsonl(tmp_path / name / "samples.jsonl") for name in ("no-penalty", "penalty"))
    assert len(without) == len(penalized) == 64
    assert all(line["penalty"] == 0 for line in without)
    assert all(
        line["reward"] == line["proxy_reward"] - line["penalty"] and line["uncertainty"] > 0 for line in penalized
    )
    # They share a seed. Rounding, which depends on how requests happen to be batched, can still change a draw.
    first, second = ({line["response"] for line in lines[:32]} for lines in (without, penalized))
    assert len(first & second) >= 28
