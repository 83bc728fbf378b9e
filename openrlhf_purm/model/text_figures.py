"""Simple features of a response's text, such as its repetition and length, whose weights a repair learns."""

import math
import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from openrlhf_purm.data.sample import Sample

NAMED = ("repeated_words", "repeated_bigrams", "symbols", "log_words", "unfinished")
BUCKETS = 512
"""Words are counted in this many buckets, by a hash. Checkpoints hold a weight for each feature, so none may change."""
WIDTH = len(NAMED) + BUCKETS

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W{_UNSPACED}]+")
_SYMBOL = re.compile(r"[^\w ]")


def words_of(text: str) -> list[str]:
    """Returns the words in lower case. In scripts that have no spaces, each character counts as a word."""
    return _WORD.findall(text.lower())


def repeated_share(items: Sequence[object]) -> float:
    """Returns the share of the items that repeat an earlier item."""
    return 1 - len(set(items)) / len(items) if items else 0.0


def text_figures(samples: Sequence[Sample]) -> Tensor:
    """[n, WIDTH] The named features, and then the count in each bucket over the square root of the number of words."""
    rows = [_of_response(sample.response, sample.finished) for sample in samples]
    return torch.from_numpy(np.array(rows, np.float32).reshape(len(rows), WIDTH))


@lru_cache(4096)  # A step with a judge reads each response three times.
def _of_response(text: str, finished: bool) -> np.ndarray:
    words = words_of(text)
    named = (
        repeated_share(words),
        repeated_share(list(pairwise(words))),
        len(_SYMBOL.findall(text)) / max(1, len(text)),
        math.log1p(len(words)),
        not finished,
    )
    hashes = np.fromiter(map(zlib.crc32, map(str.encode, words)), np.int64, len(words))
    counts = np.bincount(hashes % BUCKETS, minlength=BUCKETS) / math.sqrt(max(1, len(words)))
    return np.concatenate([named, counts], dtype=np.float32)
