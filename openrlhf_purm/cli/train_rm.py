"""`purm train`, and `deepspeed --module openrlhf_purm.cli.train_rm`."""

import json
import sys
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
    from openrlhf_purm.training import launch
    from openrlhf_purm.training.memory import lay_out
    from openrlhf_purm.training.run import check, train

    check(flags)
    layout = lay_out(flags)
    if flags.dry_run:
        yield json.dumps(layout.summary() if layout else {"peak_gib": None}, indent=2)
        return
    if layout and layout.ranks and not launch.launched():
        if status := launch.start_ranks(layout.ranks, argv):
            sys.exit(status)
        return
    model = train(layout.config if layout else flags)
    if model and flags.eval.dataset:
        figures = evaluate_for_card(model, PairSource.of(flags.eval.dataset, flags.data, flags.eval.split))
        if card.is_free(flags.ckpt.output_dir):
            card.write(flags.ckpt.output_dir, model.config, model.facts)
        yield json.dumps({flags.eval.dataset: figures})
    if model:
        announce(model.facts.get("held_out"))


if __name__ == "__main__":
    run(main)
