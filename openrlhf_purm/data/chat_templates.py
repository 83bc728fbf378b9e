"""Chooses a reward model's chat template, and builds one template from another."""

from pathlib import Path
from typing import Any

NAMED = {path.stem: path for path in (Path(__file__).parent / "templates").glob("*.jinja")}


def choose_template(tokenizer: Any, template: str | None) -> None:
    """Gives the tokenizer one chat template: a named one, Jinja text, its own, or else `transcript`."""
    chosen = template or tokenizer.chat_template or "transcript"
    if isinstance(chosen, dict):  # transformers takes the one called `tool_use` for a conversation with tools.
        usual = tokenizer.get_chat_template()
        with_tools = chosen.get("tool_use", usual)
        chosen = "{% if tools %}" + _inner(with_tools) + "{% else %}" + _inner(usual) + "{% endif %}"
    tokenizer.chat_template = NAMED[chosen].read_text() if chosen in NAMED else chosen


def then(template: str, expression: str) -> str:
    """A chat template that writes `expression`, in which `text` is what `template` wrote."""
    return "{% set text %}" + _inner(template) + "{% endset %}{{ " + expression + " }}"


def end_at_last_token(tokenizer: Any) -> None:
    """Drops white space after the final end-of-turn token, whose state says far more about the response."""
    tokenizer.chat_template = then(tokenizer.chat_template, "text if add_generation_prompt else text.rstrip()")


def _inner(template: str) -> str:
    """Jinja drops a newline at the end of a template, and would keep it in the middle of a longer one."""
    return template.removesuffix("\n")
