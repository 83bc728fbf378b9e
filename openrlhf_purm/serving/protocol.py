"""The bodies of requests: OpenRLHF's for /get_reward, and vLLM's for /classify."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from openrlhf_purm.errors import UserError, require

type Items[T] = Annotated[list[T], Field(fail_fast=True)]
"""A list whose validation stops at the first error, so that a million invalid items do not give a million errors."""
Conversation = Items[dict[str, Any]]

MAX_VALUES = 1_000_000
"""The most JSON values in one body. Parsing blocks all other threads, and a parsed value takes far more memory than its
JSON text."""


class Body(BaseModel):
    step: int | None = None
    """The training step that the samples belong to. A step ends when a request gives a different number."""
    training: bool = True
    """False for evaluation samples, which must not update a stateful penalty."""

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
        """The number of samples in the request."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises an error if the fields are inconsistent with each other."""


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
    """Conversations that are already formatted with a chat template."""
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
    """Estimates the number of JSON values by counting commas and opening brackets outside strings.

    Returns 0 for a body that is too small to exceed the limit.
    """
    if len(data) <= MAX_VALUES:
        return 0
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    in_string = np.bitwise_xor.accumulate(text == ord('"'))
    return int(np.count_nonzero(((text == ord(",")) | (text == ord("[")) | (text == ord("{"))) & ~in_string))
