"""`purm ppo`, and `python -m openrlhf_purm.cli.train_ppo_ray`."""

import json
from collections import deque
from collections.abc import Iterator

from openrlhf_purm.cli.flags import parse_known
from openrlhf_purm.cli.main import run
from openrlhf_purm.ppo.config import PPOConfig
from openrlhf_purm.reward.sample_log import SampleLog, means


def main(argv: list[str]) -> Iterator[object]:
    flags, openrlhf_flags = parse_known(PPOConfig, "ppo", argv, "reward")

    from openrlhf_purm.ppo.run import run_ppo

    run_ppo(flags, openrlhf_flags)
    for step, lines in deque(SampleLog(flags.ckpt.output_dir).steps(), maxlen=1):
        yield json.dumps({"step": step, **means(lines)})


if __name__ == "__main__":
    run(main)
