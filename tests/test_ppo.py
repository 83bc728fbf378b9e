"""Real PPO: OpenRLHF's own trainer on Ray and DeepSpeed, with tiny models."""

import json
import os
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from openrlhf_purm import PenalizedReward
from openrlhf_purm.reward.run_log import RunLog
from tests.helpers import PURM, ROOT, read_jsonl, shell, write_jsonl

STEPS, PROMPTS, SAMPLES = 3, 4, 2


@pytest.fixture(scope="module")
def base(shared, chat_backbone, purm):
    prompts = write_jsonl(
        shared / "prompts.jsonl", [{"input": f"Question {n}?", "label": n % 2} for n in range(STEPS * PROMPTS)]
    )
    return (
        f"ppo --actor.model_name_or_path {chat_backbone} --reward.model_name_or_path {purm} "
        f"--data.prompt_dataset {prompts} --data.apply_chat_template --data.max_len 64 --rollout.max_new_tokens 6 "
        f"--rollout.batch_size {PROMPTS} --rollout.n_samples_per_prompt {SAMPLES} --rollout.micro_batch_size 4 "
        "--train.batch_size 8 --train.micro_batch_size 4 --actor.adam.lr 1e-3 --actor.lr_scheduler constant "
        "--algo.kl.init_coef 0"
    )


class Watched:
    """A running command, and every process that it has been seen to start."""

    def __init__(self, line, log, **environment):
        self.log = log
        with log.open("w") as file:
            environment = os.environ | environment
            self.process = subprocess.Popen(
                [PURM, *shlex.split(line)],
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
                env=environment,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores Ctrl-C.
            )
        self.seen = set()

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

    def survivors(self):
        assert len(self.seen) > 5
        return [process for process in self.seen if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]


def scalars(out):
    (events,) = (out / "tensorboard").iterdir()
    accumulator = EventAccumulator(str(events)).Reload()
    return {tag: [event.value for event in accumulator.Scalars(tag)] for tag in accumulator.Tags()["scalars"]}


def checksum(folder):
    return sum(
        float(p.detach().double().abs().sum()) for p in AutoModelForCausalLM.from_pretrained(folder).parameters()
    )


def assert_replays(core, out):
    """The Python interface, fed the logged steps, gives the logged figures."""
    for _, lines in RunLog(out).samples.steps():
        rewards = core([line["prompt"] for line in lines], [line["response"] for line in lines], step=True)
        for name in ("proxy_reward", "uncertainty", "penalty"):
            assert [line[name] for line in lines] == pytest.approx(
                [getattr(r, name) for r in rewards], abs=2e-3, rel=1e-3
            )


@pytest.fixture(scope="module")
def run(base, shared, bt):
    """PPO with a critic under ZeRO-2, drift, gold, evaluation, and the user's own executor."""
    out, spy = shared / "run", shared / "spy.jsonl"
    line = (
        f"{base} --ckpt.output_dir {out} --gold.model_name_or_path {bt} --penalty.weight 2 --ds.zero_stage 2 "
        f"--train.agent_func_path {ROOT / 'tests/spy_executor.py'} --data.label_key label --reward.rule_weight 0.5 "
        f"--ckpt.save_steps 1 --ckpt.save_hf --eval.dataset {shared / 'prompts.jsonl'} --eval.steps 2 "
        "--eval.n_samples_per_prompt 1 --ckpt.best_metric_key none"
    )
    command = Watched(line, shared / "run.log", SPY_FILE=str(spy)).succeeded()
    return SimpleNamespace(
        out=out, line=line, command=command, spy=read_jsonl(spy), steps=list(RunLog(out).samples.steps())
    )


def test_the_policy_changed_and_the_engine_received_it(run, chat_backbone):
    policies = [chat_backbone, *(run.out / f"checkpoints/global_step{step}_hf" for step in (1, 2))]
    expected = [checksum(policy) for policy in policies]
    assert len({*expected, checksum(run.out)}) == 4
    assert list(dict.fromkeys(run.spy)) == pytest.approx(expected, rel=1e-12)
    assert all(loss > 0 for loss in scalars(run.out)["train/critic_loss"])


def test_openrlhf_trained_on_r_minus_lambda_u(run):
    assert [step for step, _ in run.steps] == [1, 2, 3]
    for _, lines in run.steps:
        assert len(lines) == PROMPTS * SAMPLES
        for line in lines:
            assert line["reward"] == pytest.approx(
                line["proxy_reward"] - 2 * line["uncertainty"] + 0.5 * line["rule_reward"]
            )
    # `return` is what OpenRLHF computes its advantages from, after its clip.
    rewards = [fmean(line["reward"] for line in lines) for _, lines in run.steps]
    assert scalars(run.out)["train/return"] == pytest.approx(rewards, rel=1e-4)
    assert min(line["reward"] for _, lines in run.steps for line in lines) < -10


def test_the_penalty_followed_the_training_samples_alone(run, purm):
    assert len(run.spy) > STEPS * PROMPTS * SAMPLES  # Evaluation ran.
    assert_replays(PenalizedReward(purm, uncertainty="drift", weight=2), run.out)


def test_the_four_figures_reach_tensorboard_and_stdout(run, bt):
    logged = scalars(run.out)
    for name in ("proxy_reward", "uncertainty", "penalty", "gold_reward"):
        expected = [fmean(line[name] for line in lines) for _, lines in run.steps]
        assert logged[f"train/{name}"] == pytest.approx(expected, rel=1e-5)
    assert logged["train/own_log"] == [7.0] * STEPS
    _, lines = run.steps[-1]
    gold = PenalizedReward(bt)([line["prompt"] for line in lines], [line["response"] for line in lines])
    assert [line["gold_reward"] for line in lines] == pytest.approx([reward.proxy_reward for reward in gold], abs=1e-3)
    assert json.loads(run.command.process.stdout.read())["gold_reward"] == pytest.approx(
        logged["train/gold_reward"][-1]
    )
    assert run.command.survivors() == []


def test_an_earlier_run_is_not_replaced(run):
    done = shell(run.line)
    assert done.returncode == 1 and "holds another run" in done.stderr
    done = shell(f"{run.line} --ckpt.load_enable --penalty.weight 3")
    assert done.returncode == 1 and "has another penalty" in done.stderr
    assert list(RunLog(run.out).samples.steps()) == run.steps


def test_ctrl_c_leaves_nothing_and_a_resume_neither_loses_nor_repeats_steps(base, purm, tmp_path):
    out = tmp_path / "out"
    line = (
        f"{base} --ckpt.output_dir {out} --algo.advantage.estimator rloo --train.num_episodes 8 "
        "--ckpt.save_steps 2 --ckpt.load_enable --reward.num_workers 2"
    )
    first = Watched(line, tmp_path / "first.log").until(lambda: len(list(RunLog(out).samples.steps())) >= 3)
    listening = [c.laddr.ip for p in first.seen if p.is_running() for c in p.net_connections() if c.status == "LISTEN"]
    os.killpg(first.process.pid, signal.SIGINT)
    assert first.until().process.returncode == 130
    assert first.survivors() == []
    assert set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

    kept = list(RunLog(out).samples.steps())[:2]
    Watched(line, tmp_path / "second.log").succeeded()
    steps = list(RunLog(out).samples.steps())
    assert steps[:2] == kept
    assert [(step, len(lines)) for step, lines in steps] == [(n + 1, PROMPTS * SAMPLES) for n in range(8 * STEPS)]
    assert_replays(PenalizedReward(purm, uncertainty="drift"), out)


def test_a_failing_reward_function_stops_the_run_with_its_cause(base, tmp_path):
    (tmp_path / "rule.py").write_text(
        "def reward_func(queries, prompts, labels):\n    raise KeyError('no such answer')"
    )
    line = f"{base} --ckpt.output_dir {tmp_path / 'out'} --algo.advantage.estimator rloo"
    line += f" --reward.remote_url {tmp_path / 'rule.py'}"
    command = Watched(line, tmp_path / "log").until()
    assert command.process.returncode == 1
    assert command.survivors() == []
    ending = command.log.read_text().splitlines()[-1]
    assert ending.startswith("purm: error: --reward.remote_url failed") and "no such answer" in ending


def test_async_and_colocated_with_a_share_of_gold(base, purm, bt, tmp_path):
    out = tmp_path / "out"
    line = (
        f"{base} --ckpt.output_dir {out} --algo.advantage.estimator group_norm --algo.kl.init_coef 0.01 "
        f"--train.async_enable --train.colocate_all --gold.model_name_or_path {bt} --gold.fraction 0.5"
    )
    Watched(line, tmp_path / "log").succeeded()
    assert_replays(PenalizedReward(purm, uncertainty="drift"), out)
    assert [sum(line["gold_reward"] is not None for line in lines) for _, lines in RunLog(out).samples.steps()] == [
        4
    ] * STEPS


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--actor.lr 1", "--actor.lr"),
        ("--data.input_key question", "Set --data.input_key to one of: input, label"),
        ("--reward.stop_properly_penalty_coef 0.5", "a cut-off answer"),
        ("--algo.dynamic_filtering_enable", "Set --algo.dynamic_filtering_range"),
        ("--reward.normalize_enable", "--reward.normalize_enable"),
        ("--ds.lora.rank 8", "LoRA policy"),
        ("--train.colocate_all --reward.gpus_per_worker 0.5", "leaves 0.4 of each GPU"),
        ("--ds.packing_samples", "there is no GPU here"),
        ("--algo.advantage.estimator rloo --rollout.n_samples_per_prompt 1", "requires n_samples_per_prompt > 1"),
        ("--actor.model_name_or_path {coded}", "--actor.trust_remote_code"),
        ("--gold.model_name_or_path {coded}", "has no reward head"),
    ],
)
def test_preflight(flags, cause, base, tmp_path):
    Path(tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "auto_map": {"AutoModel": "a.B"}}))
    done = shell(f"{base} --ckpt.output_dir {tmp_path / 'out'} {flags.format(coded=tmp_path)}")
    assert done.returncode == 1 and cause in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()
