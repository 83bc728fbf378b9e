"""`purm demo`."""

import os
from collections.abc import Iterator

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.demo.config import DemoConfig


def main(argv: list[str]) -> Iterator[object]:
    config = parse(DemoConfig, "demo", argv)
    # The demo is the same on every machine: on the CPU, with a Ray of its own.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.pop("RAY_ADDRESS", None)

    from openrlhf_purm.demo.story import run_demo

    yield run_demo(config)
