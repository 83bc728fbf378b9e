import os
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from typing import ClassVar

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from openrlhf_purm import PenalizedReward
from openrlhf_purm.reward.run_log import RunLog
from tests.helpers import PURM

PROMPTS, SAMPLES = 4, 2
ORIGIN = PROMPTS * SAMPLES
"""Drift is measured from the first step, so that a run of three steps pays a penalty."""
SMALL = (
    f"--rollout.batch_size {PROMPTS} --rollout.n_samples_per_prompt {SAMPLES} --rollout.micro_batch_size 4 "
    "--data.max_len 64 --rollout.max_new_tokens 6 --train.batch_size 8 --train.micro_batch_size 4 "
    "--actor.adam.lr 1e-3 --actor.lr_scheduler constant"
)
DRIFT = f"--penalty.uncertainty drift --penalty.drift_origin {ORIGIN}"


class Watched:
    """A running command, and every process that it has been seen to start."""

    started: ClassVar = []

    def __init__(self, line, log, program=(PURM,), **environment):
        self.log = log
        with log.open("w") as file:
            environment = os.environ | environment
            self.process = subprocess.Popen(
                [*program, *shlex.split(line)],
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
                env=environment,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores Ctrl-C.
            )
        self.seen = set()
        self.started.append(self.process)

    def until(self, condition=lambda: False):
        deadline = time.monotonic() + 600
        while self.process.poll() is None and not condition():
            with suppress(psutil.NoSuchProcess):
                self.seen |= set(psutil.Process(self.process.pid).children(recursive=True))
            if time.monotonic() > deadline:
                self.process.terminate()
                pytest.fail(self.log.read_text()[-3000:])
            time.sleep(0.2)
        return self

    def succeeded(self):
        assert self.until().process.returncode == 0, self.log.read_text()[-5000:]
        return self

    def titled(self, title):
        own = set(psutil.Process(self.process.pid).children(recursive=True))
        return [p for p in psutil.process_iter(["cmdline"]) if p in own and title in " ".join(p.info["cmdline"] or ())]

    def survivors(self):
        assert len(self.seen) > 5
        _, left = psutil.wait_procs(self.seen, timeout=5)
        return [process for process in left if process.status() != psutil.STATUS_ZOMBIE]


def scalars(out):
    """Of the last start: a resumed run writes a folder of its own."""
    events = max((out / "tensorboard").iterdir(), key=lambda folder: folder.stat().st_mtime)
    accumulator = EventAccumulator(str(events)).Reload()
    return {tag: [event.value for event in accumulator.Scalars(tag)] for tag in accumulator.Tags()["scalars"]}


def checksum(folder):
    return sum(
        float(p.detach().double().abs().sum()) for p in AutoModelForCausalLM.from_pretrained(folder).parameters()
    )


def assert_replays(model, out, **penalty):
    """The Python interface, fed the logged steps, gives the logged figures."""
    core = PenalizedReward(model, **penalty or {"uncertainty": "drift", "drift_origin": ORIGIN})
    assert any(line["penalty"] for line in RunLog(out).samples)
    for _, lines in RunLog(out).samples.steps():
        for line, reward in zip(lines, core(lines, step=True), strict=True):
            expected = {name: value for name, value in reward.figures().items() if name != "reward"}
            assert {name: line[name] for name in expected} == pytest.approx(expected, abs=2e-3, rel=1e-3)
