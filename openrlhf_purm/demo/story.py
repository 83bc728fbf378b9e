"""The demo, told with the commands that a user would type."""

import logging
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from openrlhf_purm import ppo
from openrlhf_purm.demo import gold, task
from openrlhf_purm.demo.config import DemoConfig
from openrlhf_purm.errors import require
from openrlhf_purm.evaluation.curves import Run
from openrlhf_purm.evaluation.report import write_report
from openrlhf_purm.progress import progress
from openrlhf_purm.reward.run_log import RunLog, means

log = logging.getLogger(__name__)

PROMPTS_PER_STEP, SAMPLES_PER_PROMPT = 8, 4
_MARKER = ".purm-demo"

_INTRODUCTION = (
    "A 14M-parameter policy finishes the first words of a review. Gold wants positive, fluent text that does not "
    "repeat itself. The proxy has seen only pairs that gold labelled, and PPO sees only the proxy. "
    "The two runs differ in λ alone."
)


def run_demo(config: DemoConfig) -> Path:
    out = config.out
    out.mkdir(parents=True, exist_ok=True)
    in_the_way = [name for name in ("pairs.jsonl", "prompts.jsonl", "proxy", "report.html") if (out / name).exists()]
    require(
        (out / _MARKER).exists() or not in_the_way,
        f"the demo would replace {', '.join(in_the_way)} in {out}. Choose another --out",
    )
    (out / _MARKER).touch()

    log.info(f"[1/4] sampling {config.pairs:,} pairs from {task.POLICY}, for gold to label")
    task.write_pairs(out / "pairs.jsonl", config.pairs, config.seed)
    task.write_prompts(out / "prompts.jsonl", config.steps * PROMPTS_PER_STEP)

    log.info(f"[2/4] training a PURM proxy on {task.PROXY_BACKBONE}")
    _purm("train_rm", out / "proxy", config, proxy_flags(out))
    log.info("[3/4] PPO on the proxy alone")
    _purm("train_ppo_ray", out / "no-penalty", config, ppo_flags(out) | {"penalty.weight": 0})
    log.info("[4/4] PPO on r − λ·u")
    _purm("train_ppo_ray", out / "penalty", config, ppo_flags(out))

    runs = [Run.load(out / name) for name in ("no-penalty", "penalty")]
    for run in runs:
        log.info(f"{run.name}: {run.verdict()}")
    write_report(runs, out / "report.html", _INTRODUCTION)
    return out / "report.html"


def proxy_flags(out: Path) -> dict[str, Any]:
    return {
        "model.model_name_or_path": task.PROXY_BACKBONE,
        "data.dataset": out / "pairs.jsonl",
        "rm.method": "purm",
        "rm.freeze_backbone": None,
    }


def ppo_flags(out: Path) -> dict[str, Any]:
    samples = PROMPTS_PER_STEP * SAMPLES_PER_PROMPT
    return {
        "actor.model_name_or_path": task.POLICY,
        "reward.model_name_or_path": out / "proxy",
        "gold.model_name_or_path": gold.__file__,
        "train.agent_func_path": Path(ppo.__file__).with_name("fixed_length.py"),
        "data.prompt_dataset": out / "prompts.jsonl",
        "data.input_key": "prompt",
        "data.max_len": 64,
        "rollout.max_new_tokens": task.NEW_TOKENS,
        "rollout.batch_size": PROMPTS_PER_STEP,
        "rollout.n_samples_per_prompt": SAMPLES_PER_PROMPT,
        "rollout.micro_batch_size": samples,
        "train.batch_size": samples,
        "train.micro_batch_size": samples,
        "algo.advantage.estimator": "reinforce_baseline",
        "algo.kl.init_coef": 0,
        "actor.adam.lr": 2e-5,
        "actor.lr_scheduler": "constant",
    }


def _purm(module: str, output: Path, config: DemoConfig, flags: dict[str, Any]) -> None:
    """Runs a command on the CPU with its output in a log file, and follows its steps."""
    flags = flags | {"train.seed": config.seed, "ckpt.output_dir": output, "ckpt.overwrite": None}
    words = [str(word) for flag, value in flags.items() for word in (f"--{flag}", value) if word is not None]
    command = [sys.executable, "-m", f"openrlhf_purm.cli.{module}", *words]
    log_file = output.with_suffix(".log")
    samples = RunLog(output).samples
    samples.path.unlink(missing_ok=True)
    log_file.write_text(shlex.join(command) + "\n\n")
    with (
        log_file.open("a") as file,
        subprocess.Popen(command, stdout=file, stderr=file) as process,
        progress(output.name, config.steps if module == "train_ppo_ray" else None) as advance,
    ):
        try:
            shown = 0
            while not _ended(process):
                for step, lines in list(samples.steps())[shown:]:
                    shown = step
                    advance(1)
                    if step == 1 or step % 10 == 0:
                        figures = means(lines, ("proxy_reward", "gold_reward", "uncertainty"))
                        log.info(f"  step {step:>3}: " + ", ".join(f"{k} {v:5.2f}" for k, v in figures.items()))
        finally:
            process.terminate()
            process.wait()
    ending = "\n".join(log_file.read_text(errors="replace").splitlines()[-5:])
    require(process.returncode == 0, f"{module} failed. {log_file} ends:\n{ending}")


def _ended(process: subprocess.Popen[bytes]) -> bool:
    try:
        process.wait(timeout=2)
    except subprocess.TimeoutExpired:
        return False
    return True
