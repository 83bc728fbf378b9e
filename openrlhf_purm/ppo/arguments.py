"""OpenRLHF's flags, read by OpenRLHF's own parser."""

import ast
import inspect
import math
import sys
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from openrlhf.cli import train_ppo_ray

from openrlhf_purm.errors import UserError
from openrlhf_purm.ppo.config import PPOConfig

_OURS = "agent"
_WITHOUT_CUDA = (
    "--actor.num_gpus_per_node 1 --critic.num_gpus_per_node 1 --ref.num_gpus_per_node 1 "
    "--ds.param_dtype fp32 --ds.attn_implementation sdpa --ds.zero_stage 0 --vllm.sync_backend gloo"
)


def read_arguments(config: PPOConfig, flags: list[str], cuda: bool) -> Any:
    """The arguments for OpenRLHF's `train`. The user's flags come after our defaults, and so win."""
    output = config.ckpt.output_dir.resolve()
    defaults = {
        "--ckpt.output_dir": output,
        "--ckpt.path": output / "checkpoints",
        "--logger.tensorboard_dir": output / "tensorboard",
        "--vllm.num_engines": 1,
        # Having a remote reward keeps OpenRLHF from starting a reward model of its own.
        "--reward.remote_url": _OURS,
    }
    ours = [str(word) for item in defaults.items() for word in item]
    args = _run_parser([*ours, *([] if cuda else _WITHOUT_CUDA.split()), *flags])
    if not _given("--reward.clip", flags):
        args.reward.clip_range = (-math.inf, math.inf)  # OpenRLHF's ±10 comes after the penalty, and could erase it.
    if args.train.colocate_all and not _given("--vllm.gpu_memory", flags):
        args.vllm.gpu_memory_utilization = 0.5  # vLLM's usual 0.95 is not free beside our workers.
    return args


def with_stock_placement(config: PPOConfig, args: Any, flags: list[str]) -> PPOConfig:
    """A script that sizes OpenRLHF's own reward model gets a worker of ours for each of its GPUs."""
    if not _given("--reward.num_gpus_per_node", flags) and not _given("--reward.num_nodes", flags):
        return config
    return replace(
        config, reward=replace(config.reward, num_workers=args.reward.num_nodes * args.reward.num_gpus_per_node)
    )


def _given(flag: str, flags: list[str]) -> bool:
    return any(word.startswith(flag) for word in flags)


def own_reward_urls(args: Any) -> list[str] | None:
    """The user's --reward.remote_url, if there is one."""
    return None if args.reward.remote_url == [_OURS] else args.reward.remote_url


def _run_parser(flags: list[str]) -> Any:
    """Runs the module's `if __name__ == "__main__"` block, which parses and checks the flags, up to `train`."""
    main_block = ast.parse(inspect.getsource(train_ppo_ray)).body[-1]
    parsed: list[Any] = []
    scope = vars(train_ppo_ray) | {"__name__": "__main__", "train": parsed.append}

    def refuse(_: Any, message: str) -> None:
        raise UserError(message)

    with patch.object(sys, "argv", ["purm ppo", *flags]), patch("argparse.ArgumentParser.error", refuse):
        try:
            exec(compile(ast.Module([main_block], []), train_ppo_ray.__file__, "exec"), scope)
        except AssertionError as error:
            raise UserError(f"OpenRLHF refuses these flags: {error}") from None
    return parsed[0]
