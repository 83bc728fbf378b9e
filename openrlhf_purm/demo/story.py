"""Runs the demo with the same commands that a user would type."""

import logging
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from openrlhf_purm.demo.config import DemoConfig
from openrlhf_purm.demo.task import PROMPTS_PER_STEP, REVIEWS, write_prompts
from openrlhf_purm.errors import require
from openrlhf_purm.evaluation.curves import Run
from openrlhf_purm.evaluation.report import write_report
from openrlhf_purm.folders import DEMO, DEMO_FILE, claim
from openrlhf_purm.progress import progress
from openrlhf_purm.reward.run_log import RunLog, means

log = logging.getLogger(__name__)

_INTRODUCTION = (
    "A 14M-parameter policy continues the first words of a review. The gold reward favours positive, fluent text "
    "that does not repeat itself. The proxy reward model is trained on pairs that gold labelled, and PPO sees only "
    "the proxy. One run has no penalty and no KL term. The other has the defaults: the posterior uncertainty and a "
    "KL term."
)


def run_demo(config: DemoConfig) -> Path:
    with claim(config.out, DEMO):
        (config.out / DEMO_FILE).touch()
        _write_task(config, config.out)
        return config.out if config.data_only else _run(config, config.out)


def _write_task(config: DemoConfig, out: Path) -> None:
    log.info(f"sampling {config.pairs:,} pairs from {REVIEWS.policy}, for gold to label")
    REVIEWS.write_pairs(out / "pairs.jsonl", config.pairs, config.seed)
    write_prompts(out / "prompts.jsonl", REVIEWS.prompts, config.steps * PROMPTS_PER_STEP)
    write_prompts(out / "held_out.jsonl", REVIEWS.held_out, len(REVIEWS.held_out))
    shutil.copyfile(str(REVIEWS.gold.__file__), out / "gold.py")
    settings = REVIEWS.ppo_settings() | {"data.prompt_dataset": str((out / "prompts.jsonl").resolve())}
    (out / "ppo.yaml").write_text(yaml.safe_dump(settings))


def _run(config: DemoConfig, out: Path) -> Path:
    proxy = out / "proxy"
    log.info("[1/3] training a PURM proxy")
    _purm("train_rm", proxy, config, [*REVIEWS.proxy.split(), "--data.dataset", str(out / "pairs.jsonl")])
    ppo = ["--config", str(out / "ppo.yaml"), "--reward.model_name_or_path", str(proxy)]
    ppo += ["--gold.model_name_or_path", str(out / "gold.py"), "--gold.fraction", "0.5"]  # Gold is slow.
    log.info("[2/3] PPO on the proxy alone")
    _purm("train_ppo_ray", out / "no-penalty", config, [*ppo, "--penalty.weight", "0", "--algo.kl.init_coef", "0"])
    log.info("[3/3] PPO on r − λ·u, with the defaults")
    _purm("train_ppo_ray", out / "penalty", config, ppo)

    runs = [Run.load(out / name) for name in ("no-penalty", "penalty")]
    write_report(runs, out / "report.html", _INTRODUCTION)
    return out / "report.html"


def _purm(module: str, output: Path, config: DemoConfig, flags: list[str]) -> None:
    """Runs a command with its output in a log file, and shows the progress of its steps."""
    flags = [*flags, "--train.seed", str(config.seed), "--ckpt.output_dir", str(output), "--ckpt.overwrite"]
    command = [sys.executable, "-m", f"openrlhf_purm.cli.{module}", *flags]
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
