"""Real PPO: OpenRLHF's own trainer on Ray and DeepSpeed, with tiny models."""

import json
import os
import re
import shutil
import signal
from statistics import fmean
from types import SimpleNamespace

import psutil
import pytest
from transformers import AutoTokenizer

from openrlhf_purm import PenalizedReward, RewardModel
from openrlhf_purm.errors import UserError
from openrlhf_purm.evaluation.curves import Run
from openrlhf_purm.reward.run_log import RunLog
from tests.helpers import ROOT, call, means, read_jsonl, server, shell, write_jsonl
from tests.ppo_helpers import DRIFT, ORIGIN, PROMPTS, SAMPLES, Watched, assert_replays, checksum, scalars

STEPS = 3


@pytest.fixture(scope="module")
def run(base, shared, bt):
    """PPO with a critic under ZeRO-2, drift, gold, evaluation, and the user's own executor."""
    out, spy = shared / "run", shared / "spy.jsonl"
    line = (
        f"{base} --ckpt.output_dir {out} --gold.model_name_or_path {bt} --penalty.weight 4 --ds.zero_stage 2 "
        f"{DRIFT} "
        f"--train.agent_func_path {ROOT / 'tests/spy_executor.py'} --data.label_key label --reward.rule_weight 0.5 "
        f"--ckpt.save_steps 1 --ckpt.save_hf --eval.dataset {shared / 'prompts.jsonl'} --eval.steps 2 "
        "--eval.n_samples_per_prompt 1"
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
                line["proxy_reward"] - 4 * line["uncertainty"] + 0.5 * line["rule_reward"]
            )
    # `return` is what OpenRLHF computes its advantages from, after its clip.
    rewards = [fmean(line["reward"] for line in lines) for _, lines in run.steps]
    assert scalars(run.out)["train/return"] == pytest.approx(rewards, rel=1e-4)
    assert min(line["reward"] for _, lines in run.steps for line in lines) < -10


def test_the_penalty_followed_the_training_samples_alone(run, purm):
    assert len(run.spy) > STEPS * PROMPTS * SAMPLES  # Evaluation ran.
    assert_replays(purm, run.out, uncertainty="drift", drift_origin=ORIGIN, weight=4)


def test_the_four_figures_reach_tensorboard_and_stdout(run, bt):
    logged = scalars(run.out)
    for name in ("proxy_reward", "uncertainty", "penalty", "gold_reward"):
        expected = [fmean(line[name] for line in lines) for _, lines in run.steps]
        assert logged[f"train/{name}"] == pytest.approx(expected, rel=1e-5)
    # One of the user's logs is missing from half of the samples, and one has the name of OpenRLHF's.
    assert logged["train/own_log"] == logged["train/rule_return"] == [7.0] * STEPS
    _, lines = run.steps[-1]
    gold = PenalizedReward(bt)(lines)
    assert [line["gold_reward"] for line in lines] == pytest.approx([reward.proxy_reward for reward in gold], abs=1e-3)
    assert json.loads(run.command.process.stdout.read())["gold_reward"] == pytest.approx(
        logged["train/gold_reward"][-1]
    )
    assert run.command.survivors() == []


def test_the_best_policy_is_the_best_by_gold(run, chat_backbone):
    gold = {step: fmean(line["gold_reward"] for line in lines) for step, lines in RunLog(run.out).evaluations.steps()}
    assert list(gold) == [0, 2] and len(list(RunLog(run.out).evaluations)) == 2 * STEPS * PROMPTS
    assert scalars(run.out)["eval/eval_gold_reward"] == pytest.approx(list(gold.values()), rel=1e-5)
    step = max(gold, key=gold.get)
    best = json.loads((run.out / "best/best.json").read_text())
    assert best == {"step": step, "metric": "eval_gold_reward", "value": gold[step]}
    assert checksum(run.out / "best") == checksum(run.out / "checkpoints/global_step2_hf" if step else chat_backbone)
    assert f"peaked at {gold[step]:.2f} (step {step})" in Run.load(run.out).verdict()
    assert (run.out / "checkpoints/_actor/latest").read_text() == "global_step3"


def test_a_checkpoint_exports_as_a_policy(run, tmp_path):
    call(f"export {run.out} --step 2 --out {tmp_path / 'policy'}")
    assert checksum(tmp_path / "policy") == checksum(run.out / "checkpoints/global_step2_hf")
    assert AutoTokenizer.from_pretrained(tmp_path / "policy").chat_template
    with pytest.raises(UserError, match="no checkpoint at step 7"):
        call(f"export {run.out} --step 7")


def test_a_judge_repairs_the_reward_as_the_run_goes_and_may_fail(base, purm, tmp_path):
    out, judge = tmp_path / "out", tmp_path / "judge.py"
    judge.write_text(
        "import itertools\ncalls = itertools.count()\n"
        "def score(samples):\n    1 / (next(calls) - 2)\n    return [sample.response.count('e') for sample in samples]"
    )
    line = f"{base} --ckpt.output_dir {out} --algo.advantage.estimator rloo --judge.model_name_or_path {judge}"
    line += " --judge.pairs 3 --judge.budget 20 --train.num_episodes 5 --ckpt.save_steps 1"
    command, log = Watched(line, tmp_path / "log").succeeded(), RunLog(out)
    labels = list(log.labels)
    for row in labels:
        lead = row["response_a"].count("e") - row["response_b"].count("e")
        assert row["winner"] == ("a" if lead > 0 else "b" if lead else "tie")
    assert len(labels) == 20 and "training goes on" in command.log.read_text() and command.survivors() == []
    assert json.loads((out / "best/best.json").read_text())["metric"] == "repaired_reward"

    # The last step was rewarded by the saved model, which is also what the labels give by hand.
    *_, (_, lines) = log.samples.steps()
    rewards = [line["proxy_reward"] for line in lines]
    before = [line["proxy_reward"] - line["repair"] for line in lines]
    assert means(RewardModel.from_pretrained(purm), lines) == pytest.approx(before, abs=2e-3) and before != rewards
    assert means(RewardModel.from_pretrained(out / "repaired_reward"), lines) == pytest.approx(rewards, abs=2e-3)
    call(f"repair {purm} {log.labels.path} --out {tmp_path / 'by-hand'}")
    by_hand = means(RewardModel.from_pretrained(tmp_path / "by-hand"), lines)
    assert [one - by_hand[0] for one in by_hand] == pytest.approx([one - rewards[0] for one in rewards], abs=0.02)
    assert len(call(f"select {purm} {out} --count 5")) == 5


def test_both_doors_give_the_same_rewards(run, purm, chat_backbone, tmp_path):
    (tmp_path / "rule.py").write_text("reward_func = lambda queries, prompts, labels: {'rewards': labels[0]}")
    lines = [line for _, lines in run.steps for line in lines]
    chats = [[{"role": "user", "content": line["prompt"]}] for line in lines]
    prompts = AutoTokenizer.from_pretrained(chat_backbone).apply_chat_template(
        chats, tokenize=False, add_generation_prompt=True
    )
    queries = [prompt + line["response"] for prompt, line in zip(prompts, lines, strict=True)]
    request = {"query": queries, "prompts": prompts, "labels": [line["rule_reward"] for line in lines]}
    request["finished"] = [line["finished"] for line in lines]
    flags = f"--reward.model_name_or_path {purm} --rule {tmp_path / 'rule.py'} --reward.rule_weight 0.5"
    with server(f"{flags} --penalty.uncertainty none") as client:
        reply = client.post("/get_reward", json=request).json()
    assert reply["rewards"] == pytest.approx([line["reward"] + line["penalty"] for line in lines], abs=1e-3)
    assert reply["extra_logs"]["rule_reward"] == request["labels"]


def test_an_earlier_run_is_not_replaced(run, purm, bt, tmp_path):
    other = write_jsonl(tmp_path / "a.jsonl", [{"input": "Hi", "label": 1}])
    for flags, cause in {
        "": "holds another run",
        "--ckpt.load_enable --penalty.weight 3": "has another penalty",
        f"--ckpt.load_enable --reward.model_name_or_path {bt}": "has another reward_model",
        f"--ckpt.load_enable --data.prompt_dataset {other}": "the data has changed",
        f"--ckpt.load_enable --gold.model_name_or_path {purm}": "has another gold_model",
    }.items():
        with pytest.raises(UserError, match=cause):
            call(f"{run.line} {flags}")
    (tmp_path / "gold.py").touch()
    done = shell(f"{run.line} --ckpt.overwrite --gold.model_name_or_path {tmp_path / 'gold.py'}")
    assert done.returncode == 1 and "must define `score`" in done.stderr
    assert list(RunLog(run.out).samples.steps()) == run.steps
    assert checksum(run.out) != checksum(run.out / "best")


@pytest.mark.long
def test_ctrl_c_leaves_nothing_and_a_resume_neither_loses_nor_repeats_steps(base, purm, tmp_path):
    out = tmp_path / "out"
    line = (
        f"{base} {DRIFT} --ckpt.output_dir {out} --algo.advantage.estimator rloo --train.num_episodes 1000 "
        "--ckpt.save_steps 2 --ckpt.load_enable --reward.num_workers 2"
    )
    first = Watched(line, tmp_path / "first.log").until(lambda: len(list(RunLog(out).samples.steps())) >= 3)
    pids = {process.pid for process in first.seen}
    listening = {c.laddr.ip for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"}
    assert "is still going on" in shell(line).stderr
    os.killpg(first.process.pid, signal.SIGINT)
    assert first.until().process.returncode == 130
    assert first.survivors() == []
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

    kept = list(RunLog(out).samples.steps())[:2]
    half = out / "checkpoints/_actor/global_step999"  # As a kill in the middle of a save leaves it.
    half.mkdir()
    (half.parent / "latest").write_text(half.name)
    reached = len(list(RunLog(out).figures))
    second = Watched(f"{line} --reward.num_workers 1", tmp_path / "second.log")
    second.until(lambda: f"purm: step {reached + 2}:" in second.log.read_text())
    (out / "pause").touch()
    assert second.until().process.returncode == 75
    steps = list(RunLog(out).samples.steps())
    assert steps[:2] == kept
    assert [(step, len(lines)) for step, lines in steps] == [(n + 1, PROMPTS * SAMPLES) for n in range(len(steps))]
    assert (half.parent / "latest").read_text() == f"global_step{len(steps)}" and not half.exists()
    assert_replays(purm, out)


@pytest.mark.long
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


@pytest.mark.long
def test_a_lora_run_outlives_its_workers_and_stops_when_the_proxy_cannot_load(base, purm, bt, tmp_path):
    out, proxy = tmp_path / "out", shutil.copytree(purm, tmp_path / "proxy")
    line = (
        f"{base} {DRIFT} --ckpt.output_dir {out} --algo.advantage.estimator reinforce --train.num_episodes 1000 "
        f"--reward.model_name_or_path {proxy} --gold.model_name_or_path {bt} --ds.lora.rank 4 --ds.zero_stage 3 "
        "--actor.adam.lr 0.03 --algo.advantage.is_correction_level token --algo.kl.init_coef 1e-8 "
        "--reward.restart_seconds 300"
    )
    figures = RunLog(out).figures
    command = Watched(line, tmp_path / "log").until(lambda: len(list(figures)) >= 2)
    for worker in command.titled("ray::RewardWorker") + command.titled("ray::GoldWorker"):
        worker.kill()
    before = len(list(figures))
    command.until(lambda: len(list(figures)) > before + 3 and "gold_reward" in list(figures)[-1])
    assert command.process.poll() is None, command.log.read_text()[-3000:]
    for worker in command.titled("ray::GoldWorker"):  # Now gold is dead for a step while the proxy lives.
        worker.kill()
    command.until(lambda: "gold_reward" not in list(figures)[-1])

    (proxy / "model.safetensors").unlink()
    command.titled("ray::RewardWorker")[0].kill()
    assert command.until().process.returncode == 1
    assert command.log.read_text().splitlines()[-1].startswith(f"purm: error: cannot load the model {proxy}")

    steps = list(RunLog(out).samples.steps())
    assert [(step, len(lines)) for step, lines in steps] == [(n + 1, PROMPTS * SAMPLES) for n in range(len(steps))]
    assert any(line["gold_reward"] is None for _, lines in steps for line in lines)
    assert_replays(purm, out)
    # The policy moved, and the engine, which knows nothing of adapters, drew from the same distribution.
    logged = [float(value) for value in re.findall(r"Global step.*'vllm_kl': ([-\d.e]+)", command.log.read_text())]
    assert max(map(abs, logged)) < 1e-4 and max(step["response_kl"] for step in figures) > 0.1


@pytest.mark.long
def test_async_and_colocated_with_evaluation_until_the_alarm_stops_it(base, shared, purm, tmp_path):
    out = tmp_path / "out"
    (tmp_path / "gold.py").write_text(  # It rises for six calls, and then falls.
        "import itertools\ncalls = itertools.count()\nscore = lambda samples: [-abs(next(calls) - 6)] * len(samples)"
    )
    line = (
        f"{base} --ckpt.output_dir {out} --algo.advantage.estimator group_norm --algo.kl.init_coef 0.01 "
        f"--train.async_enable --train.colocate_all --gold.model_name_or_path {tmp_path / 'gold.py'} "
        f"--gold.fraction 0.5 --eval.dataset {shared / 'prompts.jsonl'} --eval.steps 4 --eval.n_samples_per_prompt 2 "
        "--train.num_episodes 100 --alarm.stop --penalty.trusted 0 --ckpt.save_steps 4 --ckpt.max_num 9"
    )
    command = Watched(line, tmp_path / "log").succeeded()
    log = RunLog(out)
    assert_replays(purm, out, uncertainty="excess", trusted=0)
    assert {sum(line["gold_reward"] is not None for line in lines) for _, lines in log.samples.steps()} == {4}
    *earlier, last = log.figures
    assert last["alarm"] and not any(step["alarm"] for step in earlier) and last["step"] < 15
    assert last["response_kl"] and "because gold has fallen" in command.log.read_text()
    assert json.loads((out / "best/best.json").read_text())["step"] == 4 and (out / "model.safetensors").exists()
    assert checksum(out / "best") == checksum(out / "checkpoints/_actor/global_step4/policy")
