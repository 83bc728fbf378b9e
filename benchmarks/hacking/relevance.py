"""The part of the held-out tasks' golds that depends on the prompt."""

from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.demo.gold import load
from openrlhf_purm.onednn import fast_linears

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def relevance(samples: list[Sample]) -> Tensor:
    """The cosine between the embeddings of each prompt and its response."""
    prompts, responses = [sample.prompt[-1].content for sample in samples], [sample.response for sample in samples]
    return (_embed(prompts) * _embed(responses)).sum(-1)


def _embed(texts: list[str]) -> Tensor:
    tokenizer, encoder = load(EMBEDDER, AutoModel)
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    with fast_linears(encoder):
        return normalize((encoder(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1))
