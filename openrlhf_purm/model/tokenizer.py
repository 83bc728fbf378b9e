"""Loads a model's tokenizer, and makes sure that it can read text."""

import logging
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from openrlhf_purm.errors import require
from openrlhf_purm.model.checkpoint import find_file, loading

log = logging.getLogger(__name__)


def load_tokenizer(name: str, trust_remote_code: bool, config: Any = None, **hub: Any) -> Any:
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, config=config, **hub)
        # transformers rebuilds a tokenizer by the rules of the class that its config names. Some models name a class
        # that does not fit their vocabulary, and then only their tokenizer.json has the right rules.
        if _drops_spaces(tokenizer) and find_file(name, "tokenizer.json", **hub):
            as_saved = PreTrainedTokenizerFast.from_pretrained(name, **hub)
            if not _drops_spaces(as_saved):
                log.info(
                    f"{type(tokenizer).__name__} drops the spaces of {name}, so its tokenizer.json is used instead"
                )
                tokenizer = as_saved
    # Where a vocabulary's file is missing, transformers makes up an empty one.
    known = set(tokenizer("a b c", add_special_tokens=False).input_ids) - {tokenizer.unk_token_id}
    require(len(known) > 1, f"{name} lacks its tokenizer's files, such as tokenizer.json")
    return tokenizer


def _drops_spaces(tokenizer: Any) -> bool:
    return len(tokenizer.decode(tokenizer("one two three", add_special_tokens=False).input_ids).split()) != 3
