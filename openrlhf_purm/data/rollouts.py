"""Turns a rollout's tokens into a sample: what the policy wrote, and what an agent's environment answered."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from openrlhf_purm.data.messages import Message
from openrlhf_purm.data.prompts import Prompt
from openrlhf_purm.data.queries import QueryParser
from openrlhf_purm.data.rendering import Tokens
from openrlhf_purm.data.sample import Sample


class RolloutReader:
    def __init__(self, tokenizer: Any) -> None:
        """Takes the policy's tokenizer, or its processor."""
        self.processor, self.tokenizer = tokenizer, getattr(tokenizer, "tokenizer", tokenizer)
        added = self.tokenizer.added_tokens_decoder.items()
        self.stops = {self.tokenizer.eos_token_id, *(number for number, token in added if token.special)}

    def __call__(self, prompt: Prompt, tokens: Tokens, actions: Sequence[tuple[int, int]], finished: bool) -> Sample:
        """`actions` are the token spans that the policy wrote. Environment feedback after the last one is dropped."""
        if not actions:
            return Sample(prompt.messages, "", prompt.tools, finished=False)
        messages, tools, opening = prompt.messages, prompt.tools, prompt.opening
        if not self._is_end_of(prompt.text, seen := tokens[: actions[0][0]]):  # The agent's `reset` changed it.
            (messages, opening), tools = self._parser.read_prompt(self._decode(seen)), []
        turns: list[Message] = []
        for number, (start, end) in enumerate(actions):
            if number:
                feedback, opening = self._parser.read_feedback(self._decode(tokens[actions[number - 1][1] : start]))
                turns += feedback
            # Drop only the stop token that ended the turn. Any other special tokens were written by the policy.
            stopped = end > start and tokens[end - 1] in self.stops and (finished or number + 1 < len(actions))
            turns.append(Message("assistant", opening + self._decode(tokens[start : end - stopped])))
        return Sample(messages, turns, tools, finished)

    def _is_end_of(self, text: str, tokens: Tokens) -> bool:
        """Whether `tokens` are a suffix of the tokenized text. OpenRLHF truncates a long prompt on the left."""
        whole = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return whole[max(0, len(whole) - len(tokens)) :] == tokens

    def _decode(self, tokens: Tokens) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    @cached_property
    def _parser(self) -> QueryParser:
        return QueryParser([self.processor])
