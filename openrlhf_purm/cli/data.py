"""`purm data`."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tyro.conf import Positional

from openrlhf_purm.chunks import chunks
from openrlhf_purm.cli.flags import parse
from openrlhf_purm.data.config import PairsAsText
from openrlhf_purm.data.preview import Shown, as_json, as_text, read_anything
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import require
from openrlhf_purm.model.config import RuntimeConfig

if TYPE_CHECKING:
    from openrlhf_purm.data.rendering import Renderer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flags:
    """Shows how the first rows of a file are parsed. It reads the whole file, and reports what was dropped."""

    file: Positional[str]
    """Pairs, samples to score, or prompts: a file or a hub data set."""
    rm: str | None = None
    """A reward model, or a backbone to train one on. If given, the exact text that it receives is shown too."""
    rows: int = 5
    """How many rows to show."""
    json: bool = False
    """Print one JSON line for each row instead of text."""
    split: str = "train"
    """The split of a hub data set."""
    data: PairsAsText = field(default_factory=PairsAsText)
    reward: RuntimeConfig = field(default_factory=RuntimeConfig)


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(Flags, "data", argv)
    require(flags.rows >= 0, "--rows must not be negative")
    tally = Tally()
    kind, items = read_anything(flags.file, flags.split, flags.data, tally)
    render = _renderer(flags) if flags.rm and kind != "prompt" else None
    if flags.rm and not render:
        log.info("--rm is ignored, because this file has only prompts and a reward model needs responses too")
    count = 0
    for chunk in chunks(items, 512):
        rendered = iter(render([sample for item in chunk for sample in item.samples.values()]) if render else ())
        for item in chunk:
            count += 1
            texts = {name: next(rendered) for name in item.samples} if render else {}
            tally.prompt_cut += any(text.prompt_cut for text in texts.values())
            tally.response_cut += any(text.response_cut for text in texts.values())
            if count <= flags.rows:
                shown = {name: Shown.of(text, render.tokenizer) for name, text in texts.items()} if render else {}
                yield (
                    json.dumps(as_json(item, shown), ensure_ascii=False)
                    if flags.json
                    else as_text(f"{kind} {count}", item, shown)
                )
    cuts = f"; at {render.max_len:,} tokens, {tally.cuts}" if render else ""
    log.info(f"{tally.reading}; kept {count:,} {kind}s{cuts}")


def _renderer(flags: Flags) -> "Renderer":
    from openrlhf_purm.model.formats import identify
    from openrlhf_purm.model.reward_model import RewardModel

    assert flags.rm
    load = RewardModel.from_pretrained if identify(flags.rm) else RewardModel.from_backbone
    template = flags.data.tokenizer_chat_template
    return load(flags.rm, runtime=flags.reward, max_len=flags.data.max_len, chat_template=template).render
