"""The bodies of requests: OpenRLHF's for /get_reward, and vLLM's for /classify."""

from typing import Annotated, Any, Self, TypeVar

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from openrlhf_purm.errors import UserError, require

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""Without fail_fast, a million wrong items would make a million errors."""
Conversation = Items[dict[str, Any]]

MAX_VALUES = 1_000_000
"""Parsing stops every other thread, and each value takes far more memory than its few bytes of JSON."""


class Body(BaseModel):
    step: int | None = None
    """The training step that the samples belong to. A step ends when another number comes."""
    training: bool = True
    """False for an evaluation's samples, which a penalty that follows the run must not learn from."""

    @classmethod
    def parse(cls, data: bytearray) -> Self:
        require(count_values(data) <= MAX_VALUES, f"the body holds over {MAX_VALUES:,} JSON values, which is the limit")
        try:
            body = cls.model_validate_json(data)
        except ValidationError as error:
            problem = error.errors(include_url=False, include_input=False)[0]
            raise UserError(f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}") from None
        body.check()
        return body

    @property
    def count(self) -> int:
        """Of its samples."""
        raise NotImplementedError

    def check(self) -> None:
        """Refuses fields that do not go together."""


class RewardRequest(Body):
    query: Items[str] | None = None
    prompts: Items[str] | None = None
    messages: Items[Conversation] | None = None
    """Whole conversations, in place of `query` and `prompts`."""
    tools: list[Any] | None = None
    finished: Items[bool] | None = None
    labels: list[Any] | None = None

    @property
    def count(self) -> int:
        return len(self.query or self.messages or ())

    def check(self) -> None:
        require(
            (self.query is None) != (self.messages is None), "query: Field required, or else `messages`, but not both"
        )
        for name in ("prompts", "labels", "tools", "finished"):
            column = getattr(self, name)
            require(column is None or len(column) == self.count, f"`{name}` and the samples differ in length")


class ClassifyRequest(Body):
    model: str | None = None
    input: str | Items[str] | None = None
    """Conversations that a chat template has written."""
    messages: Conversation | None = None
    tools: list[Any] | None = None

    @property
    def texts(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) else self.input or []

    @property
    def count(self) -> int:
        return len(self.texts) if self.messages is None else 1

    def check(self) -> None:
        require((self.input is None) != (self.messages is None), "send either `input` or `messages`")


def count_values(data: bytearray) -> int:
    """About how many values some JSON holds: its commas and opening brackets, outside strings. Small bodies give 0."""
    if len(data) <= MAX_VALUES:
        return 0
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    in_string = np.bitwise_xor.accumulate(text == ord('"'))
    return int(np.count_nonzero(((text == ord(",")) | (text == ord("[")) | (text == ord("{"))) & ~in_string))
