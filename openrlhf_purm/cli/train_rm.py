"""`purm train`, and `deepspeed --module openrlhf_purm.cli.train_rm`."""

import json
import logging
from collections.abc import Iterator

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.cli.main import run
from openrlhf_purm.training.config import TrainConfig


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(TrainConfig, "train", argv, "train")

    from openrlhf_purm.data.layouts import read_pairs
    from openrlhf_purm.data.tally import Tally
    from openrlhf_purm.evaluation.pairs import evaluate
    from openrlhf_purm.training.run import train

    model = train(flags)
    if model and flags.eval.dataset:
        pairs = read_pairs(flags.eval.dataset, flags.data, flags.eval.split, tally := Tally())
        yield json.dumps({flags.eval.dataset: evaluate(model, pairs)})
        logging.getLogger("openrlhf_purm").info(f"{flags.eval.dataset}: {tally.reading}")


if __name__ == "__main__":
    run(main)
