"""`purm train`, and `deepspeed --module openrlhf_purm.cli.train_rm`."""

import json
from collections.abc import Iterator

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.cli.main import run
from openrlhf_purm.training.config import TrainConfig


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(TrainConfig, "train", argv, "train")

    from openrlhf_purm.data.sources import PairSource
    from openrlhf_purm.evaluation.pairs import evaluate_for_card
    from openrlhf_purm.evaluation.verdict import announce
    from openrlhf_purm.model import card
    from openrlhf_purm.training.run import train

    model = train(flags)
    if model and flags.eval.dataset:
        figures = evaluate_for_card(model, PairSource.of(flags.eval.dataset, flags.data, flags.eval.split))
        if card.is_free(flags.ckpt.output_dir):
            card.write(flags.ckpt.output_dir, model.config, model.facts)
        yield json.dumps({flags.eval.dataset: figures})
    if model:
        announce(model.facts.get("held_out"))


if __name__ == "__main__":
    run(main)
