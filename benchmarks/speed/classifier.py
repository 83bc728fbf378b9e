"""Scoring with transformers alone, as a careful user would write it. As a script: MODEL DTYPE BUDGET FILE."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


@torch.inference_mode()
def score(tokenizer: Any, model: Any, texts: list[str], budget: int) -> torch.Tensor:
    """Sorted by length, in batches of up to `budget` tokens."""
    ids = tokenizer(texts, add_special_tokens=False).input_ids
    order = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
    logits, done = [], 0
    while done < len(ids):
        batch = order[done : done + max(1, budget // len(ids[order[done]]))]
        # Padding on the right needs no mask, so attention takes its fastest kernel.
        padded = tokenizer.pad({"input_ids": [ids[i] for i in batch]}, padding_side="right", return_tensors="np")
        logits.append(model(torch.from_numpy(padded.input_ids).to(model.device), use_cache=False).logits[:, 0])
        done += len(batch)
    return torch.cat(logits).float()[torch.tensor(order).argsort()]


if __name__ == "__main__":
    name, dtype, budget, file = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype)
    rows = [json.loads(line)["messages"] for line in Path(file).read_bytes().splitlines()]
    texts = tokenizer.apply_chat_template(rows, tokenize=False)
    for mean in score(tokenizer, model.to("cuda" if torch.cuda.is_available() else "cpu"), texts, int(budget)).tolist():
        print(json.dumps({"mean": mean}))
