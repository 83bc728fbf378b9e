"""One PPO run, from its flags to its last step."""

import io
import logging
import math
import time
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from openrlhf_purm import folders
from openrlhf_purm.errors import UserError
from openrlhf_purm.memory.footprint import Unplannable
from openrlhf_purm.memory.gpus import GIB, Gpus, in_gib
from openrlhf_purm.ppo.cluster import Cluster, absolute
from openrlhf_purm.ppo.plan import memory, placement, preflight, resume
from openrlhf_purm.ppo.plan.config import PPOConfig
from openrlhf_purm.ppo.plan.plan import Plan
from openrlhf_purm.reward.config import GoldConfig
from openrlhf_purm.reward.penalty import resolve
from openrlhf_purm.reward.run_log import RunLog

if TYPE_CHECKING:
    from openrlhf_purm.ppo.openrlhf.job import Job

log = logging.getLogger(__name__)


def run_ppo(config: PPOConfig, openrlhf_flags: list[str]) -> dict[str, Any]:
    """Runs PPO and returns a summary of its plan. A dry run only returns the summary."""
    config = _resolved(config, resuming=any(flag.startswith("--ckpt.load") for flag in openrlhf_flags))
    preflight.check_reward(config)
    cluster = Cluster.prepare(config.ray.address)
    from openrlhf_purm.ppo.openrlhf.job import Job  # This imports OpenRLHF, so it must come after `Cluster.prepare`.

    hardware = cluster.gpus(config)
    job = Job(config, openrlhf_flags, cluster.cuda or bool(hardware), hardware)
    preflight.check(job.plan)
    if imagined := config.dry_run and config.plan.given and hardware:
        _wait_for_room(job.plan, lambda: [placement.Node(imagined.per_node, math.inf, {})] * imagined.nodes, patience=0)
    peaks = _fit(job, hardware) if hardware else {}
    plan = job.plan
    data = job.read_data()
    description = resume.describe(plan, data.training + data.evaluation)
    resume.check(plan, description)
    gold, judge = (part.model_name_or_path or "none" for part in (config.gold, config.judge))
    log.info(f"method {description['method']}, {config.penalty}, KL {plan.kl:g}, gold {gold}, judge {judge}")
    gpus = placement.gpus_needed(plan)
    summary, needed = description | {"gpus": gpus, "resumes_from": plan.resumes_from} | peaks, sum(gpus.values())

    if imagined:
        return summary
    if not cluster.address:
        _wait_for_room(plan, lambda: [cluster.private_node(plan.config, needed)], patience=0)
        if config.dry_run:
            return summary
    with (
        nullcontext() if config.dry_run else folders.claim(plan.folder, folders.PPO_RUN),
        cluster.connected(plan.config, needed),
    ):
        if cluster.address and not config.ray.autoscaling:
            _wait_for_room(plan, cluster.nodes, config.ray.wait)
            if cluster.free_gpus() < needed:
                log.warning(f"only {cluster.free_gpus():g} of the cluster's GPUs are free, so this run waits for more")
        if not config.dry_run:
            # An earlier run is replaced only once the reward model and gold are known to load.
            job.train(data, once_loaded=lambda: resume.begin(plan, description))
    return summary


def _fit(job: "Job", gpus: Gpus) -> dict[str, Any]:
    """Fits the job to the GPUs. Returns the chosen settings, and the peak memory of each group of GPUs."""
    try:
        job.fit_on(gpus)
    except Unplannable as error:
        log.warning(f"cannot estimate the memory that this run needs, so the default memory settings are used: {error}")
        return {}
    peaks = {kind: in_gib(phases) for kind, phases in memory.peaks(job.plan, gpus).items()}
    return {"sizes": vars(job.plan.sizes), "gpu_gib": round(gpus.size / GIB, 1), "peak_gib": peaks}


def _resolved(config: PPOConfig, resuming: bool) -> PPOConfig:
    models = ",".join(f"{name}={absolute(path)}" for name, path in config.reward.models.items())
    earlier = RunLog(config.ckpt.output_dir)
    kept = earlier.description()["penalty"] if resuming and earlier.run.exists() else {}
    # If no penalty is named, use excess when --penalty.trusted is set or when the resumed run used excess.
    excess = "trusted" in config.penalty.options or kept.get("shaping") == "excess"
    penalty = resolve(config.penalty, default="excess" if excess else "posterior")
    return replace(
        config,
        reward=replace(config.reward, model_name_or_path=models),
        gold=_absolute(config.gold),
        judge=_absolute(config.judge),
        ckpt=replace(config.ckpt, output_dir=config.ckpt.output_dir.resolve()),
        penalty=replace(penalty, reference=absolute(penalty.reference)),
    )


def _absolute[Scorer: GoldConfig](part: Scorer) -> Scorer:
    return replace(part, model_name_or_path=absolute(part.model_name_or_path), prompt=absolute(part.prompt))


def openrlhf_help() -> str:
    Cluster.prepare(None)
    from openrlhf_purm.ppo.openrlhf.arguments import run_parser

    with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
        run_parser(["--help"])
    return text.getvalue()


def _wait_for_room(plan: Plan, nodes: Callable[[], list[placement.Node]], patience: float) -> None:
    deadline = time.monotonic() + patience
    while problem := placement.shortage(plan, nodes()):
        if time.monotonic() >= deadline:
            raise UserError(problem)
        time.sleep(1)
