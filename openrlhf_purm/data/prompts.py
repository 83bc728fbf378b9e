"""Reads a PPO run's prompts: the formatted text for the policy, and the messages and label for the reward."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from openrlhf_purm.data.dialects import open_reasoning
from openrlhf_purm.data.files import Row, read_rows
from openrlhf_purm.data.messages import Message, has_text, read_messages, read_tools
from openrlhf_purm.data.queries import QueryParser
from openrlhf_purm.data.sides import prompt_column, prompt_in, with_context
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.data.writer import Writer
from openrlhf_purm.errors import UserError, require


@dataclass(frozen=True)
class Prompt:
    text: str
    """What the policy reads."""
    messages: list[Message]
    tools: list[dict[str, Any]]
    opening: str
    """The end of `text` that belongs to the response, such as an opening <think> tag. It is usually empty."""
    label: Any
    """The row's label exactly as it was written, for a user's own reward."""
    datasource: str
    """OpenRLHF groups evaluation metrics by this name."""


@dataclass(frozen=True)
class PromptReader:
    """Reads prompts from a file. `tokenizer` is the policy's, and the other fields are OpenRLHF's --data flags."""

    tokenizer: Any
    input_key: str = "input"
    label_key: str | None = None
    apply_chat_template: bool = False
    input_template: str | None = None

    def __call__(self, source: str, split: str, tally: Tally) -> Iterator[Prompt]:
        column, labelled = None, False
        for row in read_rows(source, split, self.input_key):
            with row.blamed():
                column = column or self._column(row)
                prompt = self._prompt(row, column)
            tally.note_layout(f"`{column}`")
            tally.unread.update(row.unread)
            labelled = labelled or not self.label_key or row.has(self.label_key)
            if prompt:
                yield prompt
            else:
                tally.dropped["empty prompts"] += 1
        require(labelled, f"{source} has no `{self.label_key}`, which --data.label_key names")

    def _column(self, row: Row) -> str:
        """Returns the prompt column. If OpenRLHF's default, `input`, is missing or empty, it is detected by name."""
        if self.input_key == "input" and not has_text(row.fields.get("input")):
            return prompt_column(row) or self.input_key
        return self.input_key

    def _prompt(self, row: Row, column: str) -> Prompt | None:
        if column == "input" and row.has("instruction"):
            column = "instruction"
        if not row.has(column):
            raise UserError(f"no `{column}`. Set --data.input_key to one of: {', '.join(filter(row.has, row.fields))}")
        given, tools = prompt_in(row, column), read_tools(row.get("tools") or row.get("functions"))
        if not (given.strip() if isinstance(given, str) else given):
            return None
        if self.apply_chat_template:
            messages = with_context(row, [Message("user", given)] if isinstance(given, str) else read_messages(given))
            text = self._writer(messages, tools)
            opening = open_reasoning(text)
        else:
            before = with_context(row, [])
            require(
                isinstance(given, str) and not tools and all(message.role == "system" for message in before),
                "a prompt with messages, a history or tools needs --data.apply_chat_template",
            )
            text = (self.input_template or "{}").format("\n\n".join([*(m.content for m in before), given]))
            messages, opening = self._parser.read_prompt(given)  # The user may have applied a template already.
            messages = before + messages
        label = row.get(self.label_key) if self.label_key else ""
        return Prompt(text, messages, tools, opening, label, str(row.get("datasource") or "default"))

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self.tokenizer, for_policy=True)

    @cached_property
    def _parser(self) -> QueryParser:
        return QueryParser([self.tokenizer])
