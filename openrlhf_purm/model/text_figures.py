"""Simple features of a response's text, such as its repetition and length, whose weights a repair learns."""

import math
import re
import zlib
from collections.abc import Sequence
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
    figures = np.zeros((len(samples), WIDTH), np.float32)
    for row, sample in zip(figures, samples, strict=True):
        text = sample.response
        words = words_of(text)
        row[: len(NAMED)] = (
            repeated_share(words),
            repeated_share(list(pairwise(words))),
            len(_SYMBOL.findall(text)) / max(1, len(text)),
            math.log1p(len(words)),
            not sample.finished,
        )
        if words:
            buckets = [zlib.crc32(word.encode()) % BUCKETS for word in words]
            row[len(NAMED) :] = np.bincount(buckets, minlength=BUCKETS) / math.sqrt(len(words))
    return torch.from_numpy(figures)
