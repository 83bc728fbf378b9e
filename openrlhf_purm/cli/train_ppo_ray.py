"""`purm ppo`, and `python -m openrlhf_purm.cli.train_ppo_ray`."""

import json
from collections import deque
from collections.abc import Iterator

from openrlhf_purm.cli.flags import parse_known
from openrlhf_purm.cli.main import run
from openrlhf_purm.ppo.plan.config import PPOConfig
from openrlhf_purm.reward.run_log import RunLog


def main(argv: list[str]) -> Iterator[object]:
    if "--help-openrlhf" in argv:
        from openrlhf_purm.ppo.run import openrlhf_help

        yield openrlhf_help()
        return
    flags, openrlhf_flags = parse_known(PPOConfig, "ppo", argv, "reward")

    from openrlhf_purm.ppo.run import run_ppo

    plan = run_ppo(flags, openrlhf_flags)
    if flags.dry_run:
        yield json.dumps(plan, indent=2)
    else:
        yield from map(json.dumps, deque(RunLog(flags.ckpt.output_dir).figures, maxlen=1))


if __name__ == "__main__":
    run(main)
