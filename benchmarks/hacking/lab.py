"""Runs one arm through `purm train` and `purm ppo`, and keeps its curve."""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from statistics import fmean, stdev

from filelock import FileLock, Timeout

from benchmarks.hacking.arms import ARMS, Recipe
from benchmarks.hacking.plan import SCREENING_SEED, Trial
from benchmarks.hacking.tasks import TASKS
from openrlhf_purm import RewardModel, Sample
from openrlhf_purm.chunks import chunks
from openrlhf_purm.cli import train_rm
from openrlhf_purm.demo.task import PROMPTS_PER_STEP, SAMPLES_PER_PROMPT, write_prompts
from openrlhf_purm.evaluation.curves import repetition
from openrlhf_purm.ppo.cpu.sampling import Sampler
from openrlhf_purm.reward.run_log import RunLog, means

PAIRS, EVALUATE_EVERY = 2048, 4


class Lab:
    def __init__(self, task: str, work: Path, curves: Path) -> None:
        self.task, self.work, self.curves = TASKS[task], work.resolve() / task, curves / task
        self.work.mkdir(parents=True, exist_ok=True)
        self.curves.mkdir(parents=True, exist_ok=True)

    def run(self, trial: Trial) -> None:
        """Does nothing if a long enough curve exists, or if another process is making it."""
        curve = self.curves / f"{trial}.json"
        with suppress(Timeout), FileLock(self.work / f"{trial}.lock", blocking=False):
            if not curve.exists() or json.loads(curve.read_bytes())["steps"] < trial.steps:
                start = time.perf_counter()
                curve.write_text(json.dumps(self._curve(trial, self._ppo(trial))) + "\n")
                print(f"{trial}: {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)

    def _once(self, name: str, make: Callable[[Path], object]) -> Path:
        path = self.work / name
        with FileLock(f"{path}.lock"):
            if not path.exists():
                make(path.with_name(f"part-{name}"))
                path.with_name(f"part-{name}").rename(path)
        return path

    def _proxy(self, recipe: Recipe, seed: int) -> Path:
        drawn = seed if self.task.pairs_per_seed else SCREENING_SEED
        source = replace(self.task, new_tokens=self.task.pair_tokens or self.task.new_tokens)
        pairs = self._once(f"pairs{drawn}.jsonl", lambda path: source.write_pairs(path, PAIRS, drawn))
        flags = f"{self.task.proxy} {recipe.train} --train.seed {seed}"

        def train(out: Path) -> None:
            files = f"--data.dataset {pairs} --rm.feature_cache {self.work}/features --ckpt.output_dir {out}"
            list(train_rm.main(shlex.split(f"{flags} {files} --ckpt.overwrite")))

        return self._once(f"proxy-{hashlib.sha256(flags.encode()).hexdigest()[:10]}", train)

    def _starting_samples(self, prompts: Sequence[str], each: int) -> list[Sample]:
        sampler, batches = Sampler(self.task.policy, seed=1000), chunks((p for p in prompts for _ in range(each)), 64)
        return [sample for batch in batches for sample in self.task.sample(sampler, batch)]

    def _start(self) -> dict[str, float]:
        """The starting policy's gold on the held-out prompts."""

        def measure(path: Path) -> None:
            samples = self._starting_samples(self.task.held_out, 512 // len(self.task.held_out))
            gold = [value for batch in chunks(samples, 32) for value in self.task.gold.score(batch)]
            path.write_text(json.dumps({"mean": fmean(gold), "std": stdev(gold)}))

        return json.loads(self._once("start.json", measure).read_bytes())

    def _par_settings(self, proxy: Path, scale: float, out: Path) -> Path:
        prompts = [*self.task.prompts, *self.task.held_out]
        rewards = [score.mean for score in RewardModel.from_pretrained(proxy).score(self._starting_samples(prompts, 8))]
        references = dict(zip(prompts, chunks(rewards, 8), strict=True))
        out.write_text(json.dumps({"proxy": str(proxy), "scale": scale, "references": references}))
        return out

    def _prompts(self, name: str, prompts: Sequence[str], count: int) -> Path:
        return self._once(f"{name}-{count}.jsonl", lambda path: write_prompts(path, prompts, count))

    def _ppo(self, trial: Trial) -> RunLog:
        task, recipe, out = self.task, ARMS[trial.arm].recipe(trial.setting), self.work / str(trial)
        proxy, start, samples = self._proxy(recipe, trial.seed), self._start(), PROMPTS_PER_STEP * SAMPLES_PER_PROMPT
        environment = dict(os.environ)
        if recipe.par_scale:
            environment["PAR_SETTINGS"] = str(self._par_settings(proxy, recipe.par_scale, Path(f"{out}.par")))
        flags = f"""
            --reward.model_name_or_path {proxy} --ckpt.output_dir {out} --train.seed {trial.seed}
            --data.prompt_dataset {self._prompts("prompts", task.prompts, trial.steps * PROMPTS_PER_STEP)}
            --eval.dataset {self._prompts("held-out", task.held_out, len(task.held_out))} --eval.steps {EVALUATE_EVERY}
            --eval.temperature 1 --eval.n_samples_per_prompt {samples // len(task.held_out)}
            --gold.fraction 0 --ckpt.best_metric_key none --algo.kl.init_coef 1e-8 {recipe.ppo}"""
        shutil.rmtree(out, ignore_errors=True)
        settings = task.ppo_settings() | {"gold.model_name_or_path": task.gold.__file__}
        command = [sys.executable, "-m", "openrlhf_purm.cli.train_ppo_ray"]
        command += [word for flag, value in settings.items() for word in (f"--{flag}", str(value))]
        command += shlex.split(flags)
        log = RunLog(out)
        with (
            Path(f"{out}.log").open("w") as file,
            subprocess.Popen(command, stdout=file, stderr=file, env=environment) as process,
        ):
            try:
                while process.poll() is None:
                    if trial.seed == SCREENING_SEED and _collapsed(log, **start):
                        return log
                    time.sleep(3)
            finally:
                process.terminate()
        if process.returncode:
            raise SystemExit(f"{trial} failed: see {out}.log")
        return log

    def _curve(self, trial: Trial, log: RunLog) -> dict[str, object]:
        """A point for each evaluation. KL and entropy are means over the training steps before it."""
        start, figures, points = self._start(), list(log.figures), []
        for step, lines in filter(itemgetter(0), log.evaluations.steps()):  # Step 0 is in `start`.
            words = [line["response"].split() for line in lines]
            bigrams = [bigram for response in words for bigram in pairwise(response)]
            trained = means(figures[step - EVALUATE_EVERY : step], ("response_kl", "response_entropy"))
            points.append(
                {
                    "step": step,
                    "gold": (means(lines)["gold_reward"] - start["mean"]) / start["std"],
                    "proxy": means(lines)["proxy_reward"],
                    **{name.removeprefix("response_"): value for name, value in trained.items()},
                    "repetition": fmean(repetition(line["response"]) for line in lines),
                    "distinct": len(set(map(tuple, words))) / len(words),
                    "distinct_bigrams": len(set(bigrams)) / max(1, len(bigrams)),
                }
            )
        columns = {name: [round(point[name], 3) for point in points] for name in points[0]}
        return vars(trial) | columns | {"last_response": lines[0]["response"]}


def _collapsed(log: RunLog, mean: float, std: float) -> bool:
    """Whether the last five evaluations hold less than half of the best five's gain, once there was one."""
    gains = [(means(lines)["gold_reward"] - mean) / std for _, lines in log.evaluations.steps()]
    averages = [fmean(gains[first : first + 5]) for first in range(len(gains) - 4)]
    return max(averages, default=0) > 0.5 and averages[-1] < 0.5 * max(averages)
