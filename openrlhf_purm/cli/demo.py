"""`purm demo`."""

import os
from collections.abc import Iterator

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.demo.config import DemoConfig


def main(argv: list[str]) -> Iterator[object]:
    config = parse(DemoConfig, "demo", argv)
    # Always use the CPU and a private Ray instance, so that the demo runs the same way on every machine.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.pop("RAY_ADDRESS", None)

    from openrlhf_purm.demo.story import run_demo

    yield run_demo(config)
