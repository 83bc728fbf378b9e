"""One PPO run, from its flags to its last step."""

import io
import logging
import time
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from dataclasses import asdict, replace
from typing import Any

from openrlhf_purm.disk import PAUSE_FILE, locked
from openrlhf_purm.errors import UserError
from openrlhf_purm.methods import find_method
from openrlhf_purm.model.checkpoint import read_calibration, read_config
from openrlhf_purm.model.formats import check_reward_model
from openrlhf_purm.ppo import output, placement
from openrlhf_purm.ppo.cluster import Cluster, absolute
from openrlhf_purm.ppo.config import PPOConfig
from openrlhf_purm.reward.penalty import Penalty

log = logging.getLogger(__name__)


def run_ppo(config: PPOConfig, openrlhf_flags: list[str]) -> dict[str, Any]:
    """Returns the plan that it carried out, or in a dry run would have."""
    name = config.reward.model_name_or_path
    check_reward_model(name)
    penalty = Penalty(read_calibration(name), config.penalty, default="excess")
    method = read_config(name)["method"]
    find_method(method)
    config = replace(
        config,
        reward=replace(config.reward, model_name_or_path=absolute(name)),
        gold=replace(config.gold, model_name_or_path=absolute(config.gold.model_name_or_path)),
        ckpt=replace(config.ckpt, output_dir=config.ckpt.output_dir.resolve()),
        penalty=penalty.config,
    )

    cluster = Cluster.prepare(config.ray.address)
    from openrlhf_purm.ppo import arguments, job, preflight, prompts  # These import OpenRLHF, which can now be found.

    args = arguments.read_arguments(config, openrlhf_flags, cluster.cuda)
    config = arguments.with_stock_placement(config, args, openrlhf_flags)
    preflight.check(config, args, cluster.cuda)
    rows = prompts.read_prompts(args)
    description = {
        "method": method,
        "penalty": asdict(penalty.config),
        "kl": args.algo.kl.init_coef,
        "policy": args.actor.model_name_or_path,
        "reward_model": config.reward.model_name_or_path,
        "gold_model": config.gold.model_name_or_path,
    }
    output.check(config, args, description)
    log.info(f"method {method}, {penalty}, KL {description['kl']:g}, gold {description['gold_model'] or 'none'}")
    gpus = placement.gpus_needed(config, args)
    plan = description | {"gpus": gpus, "resumes_from": output.resumed_step(args)}

    if not cluster.address:
        _wait_for_room(config, args, lambda: [cluster.private_node(config, sum(gpus.values()))], patience=0)
        if config.dry_run:
            return plan
    with (
        nullcontext() if config.dry_run else locked(config.ckpt.output_dir),
        cluster.connected(config, sum(gpus.values())),
    ):
        if cluster.address and not config.ray.autoscaling:
            _wait_for_room(config, args, cluster.nodes, config.ray.wait)
            if cluster.free_gpus() < sum(gpus.values()):
                log.warning(f"only {cluster.free_gpus():g} of the cluster's GPUs are free, so this run waits for more")
        if not config.dry_run:
            (config.ckpt.output_dir / PAUSE_FILE).unlink(missing_ok=True)
            job.train(config, args, rows, description)
    return plan


def openrlhf_help() -> str:
    Cluster.prepare(None)
    from openrlhf_purm.ppo.arguments import run_parser

    with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
        run_parser(["--help"])
    return text.getvalue()


def _wait_for_room(config: PPOConfig, args: Any, nodes: Callable[[], list[placement.Node]], patience: float) -> None:
    deadline = time.monotonic() + patience
    while problem := placement.shortage(config, args, nodes()):
        if time.monotonic() >= deadline:
            raise UserError(problem)
        time.sleep(1)
