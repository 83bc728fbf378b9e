"""One PPO run, from its flags to its last step."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar

from openrlhf_purm.methods import find_method
from openrlhf_purm.model.checkpoint import read_calibration, read_config
from openrlhf_purm.model.importing import check_reward_model
from openrlhf_purm.ppo.cluster import Cluster
from openrlhf_purm.ppo.config import GoldWorkers, PPOConfig, RewardWorkers
from openrlhf_purm.reward.penalty import Penalty
from openrlhf_purm.reward.sample_log import SampleLog

log = logging.getLogger(__name__)

W = TypeVar("W", RewardWorkers, GoldWorkers)


def run_ppo(config: PPOConfig, openrlhf_flags: list[str]) -> None:
    name = config.reward.model_name_or_path
    check_reward_model(name)
    penalty = Penalty(read_calibration(name), config.penalty, default="drift")
    method = read_config(name)["method"]
    find_method(method)
    output = replace(config.ckpt, output_dir=config.ckpt.output_dir.resolve())
    config = replace(
        config, reward=_absolute(config.reward), gold=_absolute(config.gold), ckpt=output, penalty=penalty.config
    )

    cluster = Cluster.prepare(config.ray.address)
    from openrlhf_purm.ppo import arguments, job, preflight  # These import OpenRLHF, which can now be found.

    cuda = cluster.copy is None
    args = arguments.read_arguments(config, openrlhf_flags, cuda)
    config = arguments.with_stock_placement(config, args, openrlhf_flags)
    preflight.check(config, args, cuda)
    description = {
        "method": method,
        "penalty": asdict(penalty.config),
        "kl": args.algo.kl.init_coef,
        "policy": args.actor.model_name_or_path,
        "reward_model": config.reward.model_name_or_path,
        "gold_model": config.gold.model_name_or_path,
    }
    preflight.claim_output(config, args, description)
    log.info(f"method {method}, {penalty}, KL {description['kl']:g}, gold {description['gold_model'] or 'none'}")
    with cluster.connected(job.gpus_needed(config, args)):
        SampleLog(output.output_dir).describe(**description)
        job.train(config, args)


def _absolute(workers: W) -> W:
    """A cluster's workers start in another folder."""
    name = workers.model_name_or_path
    return replace(workers, model_name_or_path=str(Path(name).resolve())) if name and Path(name).exists() else workers
