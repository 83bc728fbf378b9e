"""Chooses a reward model's chat template, and builds one template from another."""

from pathlib import Path
from typing import Any

NAMED = {path.stem: path for path in (Path(__file__).parent / "templates").glob("*.jinja")}


def choose_template(tokenizer: Any, template: str | None) -> None:
    """Sets the tokenizer's chat template to `template` (a name or Jinja text), else its own, else `transcript`."""
    chosen = template or tokenizer.chat_template or "transcript"
    if isinstance(chosen, dict):  # transformers takes the one called `tool_use` for a conversation with tools.
        usual = tokenizer.get_chat_template()
        with_tools = chosen.get("tool_use", usual)
        chosen = "{% if tools %}" + _inner(with_tools) + "{% else %}" + _inner(usual) + "{% endif %}"
    tokenizer.chat_template = NAMED[chosen].read_text() if chosen in NAMED else chosen


def then(template: str, expression: str) -> str:
    """Returns a chat template that outputs the Jinja `expression`, in which `text` is the output of `template`."""
    return "{% set text %}" + _inner(template) + "{% endset %}{{ " + expression + " }}"


def end_at_last_token(tokenizer: Any) -> None:
    """Strips white space after the last end-of-turn token, so that the head reads that token's more informative
    state."""
    tokenizer.chat_template = then(tokenizer.chat_template, "text if add_generation_prompt else text.rstrip()")


def _inner(template: str) -> str:
    """Removes a final newline. Jinja drops it at the end of a template, but would keep it inside a longer one."""
    return template.removesuffix("\n")
