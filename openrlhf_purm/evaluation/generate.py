"""Samples a policy's responses with transformers."""

import logging
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from openrlhf_purm.chunks import chunks
from openrlhf_purm.data.prompts import PromptReader
from openrlhf_purm.data.rollouts import RolloutReader
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import require
from openrlhf_purm.evaluation.config import SamplingConfig
from openrlhf_purm.model.checkpoint import loading
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.runtime import device_of, dtype_of
from openrlhf_purm.model.tokenizer import load_tokenizer
from openrlhf_purm.onednn import fast_linears
from openrlhf_purm.progress import progress

log = logging.getLogger(__name__)


def generate(policy: str, source: str, count: int, config: SamplingConfig) -> Iterator[Sample]:
    """Yields `count` responses to each prompt, in the file's order. The policy may be a LoRA adapter."""
    runtime, tally = RuntimeConfig(config.device, config.dtype), Tally()
    with loading(policy):
        tokenizer = load_tokenizer(policy, trust_remote_code=False)
    reader = PromptReader(tokenizer, config.input_key, None, bool(tokenizer.chat_template) and not config.plain)
    prompts = list(reader(source, config.split, tally))
    require(prompts, f"{source} has no prompts")
    log.info(f"{tally.reading}; {len(prompts):,} prompts")
    with loading(policy):
        model = AutoModelForCausalLM.from_pretrained(policy, dtype=dtype_of(runtime), use_safetensors=True)
    model.to(device_of(runtime)).eval()

    own = model.generation_config.eos_token_id
    stops = list({*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id} - {None})
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # As in PPO, the model's own top-k and repetition penalty are not used.
    sampling = {"do_sample": True, "temperature": config.temperature, "top_p": config.top_p, "top_k": 0}
    model.generation_config = GenerationConfig(
        max_new_tokens=config.max_new_tokens,
        eos_token_id=stops,
        pad_token_id=tokenizer.pad_token_id,
        **sampling if config.temperature else {},
    )
    read = RolloutReader(tokenizer)
    torch.manual_seed(config.seed)
    with progress("Sampling", count * len(prompts)) as advance:
        for batch in chunks((prompt for prompt in prompts for _ in range(count)), config.batch_size):
            ids = tokenizer([prompt.text for prompt in batch], add_special_tokens=False).input_ids
            inputs = tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt").to(model.device)
            with fast_linears(model):
                written = model.generate(**inputs)[:, inputs.input_ids.shape[1] :].tolist()
            for prompt, given, new in zip(batch, ids, written, strict=True):
                end = next((place + 1 for place, token in enumerate(new) if token in stops), None)
                tokens = given + new[:end]
                yield read(prompt, tokens, [(len(given), len(tokens))], end is not None)
            advance(len(batch))
